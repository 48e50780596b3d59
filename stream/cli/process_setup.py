"""Process-wide configuration: logging, and memory management for large batches."""

import ctypes
import gc
import logging
import sys
import time

from stream.cli.output import escape_unprintable

_LIBRARY_LOG_INTERVAL_S = 10
# The parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class _LibraryRateLimitFilter(logging.Filter):
    """Pass one record per library per `_LIBRARY_LOG_INTERVAL_S`. During an outage the clients log thousands."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged_s: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        library = record.name.partition(".")[0]
        if library == "stream":
            return True
        now_s = time.monotonic()
        if now_s - self._last_logged_s.get(library, -_LIBRARY_LOG_INTERVAL_S) < _LIBRARY_LOG_INTERVAL_S:
            return False
        self._last_logged_s[library], record.exc_info = now_s, None
        return True


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


def log_to_stderr(level: int = logging.INFO) -> None:
    """Log this package's records of at least `level` to stderr.

    Libraries log nothing until `enable_library_logging`, so that a start-up failure is reported only once.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.addFilter(_LibraryRateLimitFilter())
    logging.basicConfig(handlers=[handler], level=logging.CRITICAL + 1, force=True)
    logging.getLogger("stream").setLevel(level)


def enable_library_logging() -> None:
    """Log the errors of the Kafka, Cassandra and Faust libraries."""
    for library in ("aiokafka", "cassandra", "faust", "mode"):
        logging.getLogger(library).setLevel(logging.ERROR)


def tune_for_batches() -> None:
    """Configure the garbage collector and the allocator of a long-running process. Call it after the imports."""
    # Imported objects live until exit, so the cycle collector need not scan them again.
    gc.collect()
    gc.freeze()
    # A small reference cycle can retain an entire batch, so collections must be frequent.
    gc.set_threshold(5_000, 5, 5)
    tune_allocator()


def tune_allocator() -> None:
    """Make glibc reuse freed memory. By default it maps each batch's arrays, and page faults cost 20% of CPU time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_ARENA_MAX, 2)
