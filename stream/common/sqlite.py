"""A SQLite database that threads and processes share, for the embedded broker and store. All calls block."""

import fcntl
import logging
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stream.common.sqlite_wal import has_stale_wal, increment_sequence_number, remove_wal
from stream.errors import ServerError, StateError

logger = logging.getLogger(__name__)

_BUSY_TIMEOUT_S = 30
_PRAGMAS = """
    PRAGMA synchronous = FULL;  -- A commit returns only once it is durable,
    PRAGMA fullfsync = ON;  -- on macOS too.
    PRAGMA secure_delete = ON;  -- Deleted content is overwritten.
    PRAGMA journal_size_limit = 67108864;
"""


class SqliteDatabase:
    """A connection pool for the existing file at `path`, whose format must be `version`."""

    def __init__(self, path: Path, version: int) -> None:
        if not path.exists():
            raise StateError(
                f"{path.parent} is not a data directory: it has no {path.name}; check --data-dir"
            )
        self.path = path
        self._idle_connections: list[sqlite3.Connection] = []
        # SQLite waits for its write lock by polling, so threads queue on this lock instead.
        self._write_lock = threading.Lock()
        weakref.finalize(self, _close_connections, self._idle_connections, _lock_database(path))
        with self._borrow_connection("open") as connection:
            file_version = connection.execute("PRAGMA user_version").fetchone()[0]
        if file_version != version:
            raise StateError(
                f"{path} has format {file_version}, but this release reads format {version}; "
                "it was written by another release of funnelstream, or by another program"
            )

    @staticmethod
    def create_file(path: Path, version: int, schema: str) -> None:
        """Atomically create a database with `schema` and format `version` at `path`, unless the file exists."""
        if path.exists():
            return
        temporary_path = path.with_suffix(".new")
        # The journal of a file that was deleted must not be applied to the new one.
        remove_wal(path)
        temporary_path.unlink(missing_ok=True)
        with _translate_sqlite_errors("create", path):
            connection = sqlite3.connect(temporary_path)
            connection.executescript(
                f"PRAGMA page_size = 16384; BEGIN; {schema}; PRAGMA user_version = {version}; COMMIT;"
                "PRAGMA journal_mode = WAL"
            )
            connection.close()
        temporary_path.rename(path)
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory_descriptor)
        os.close(directory_descriptor)

    @contextmanager
    def read_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that reads from one snapshot. It never waits for a writer."""
        with self._borrow_connection("read") as connection, connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection whose writes are committed atomically and durably when the block exits."""
        with self._write_lock, self._borrow_connection("write to") as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            initial_change_count = connection.total_changes
            yield connection
            if connection.total_changes != initial_change_count:
                increment_sequence_number(connection)

    def truncate_wal(self) -> None:
        """Empty the write-ahead log, which otherwise retains copies of pages from before a deletion."""
        with self._write_lock, self._borrow_connection("write to") as connection:
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise ServerError(
                    f"cannot truncate {self.path}-wal while another program reads it; try again"
                )

    @contextmanager
    def _borrow_connection(self, action: str) -> Iterator[sqlite3.Connection]:
        with _translate_sqlite_errors(action, self.path):
            try:
                connection = self._idle_connections.pop()
            except IndexError:
                connection = sqlite3.connect(
                    self.path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
                )
                connection.executescript(_PRAGMAS)
            try:
                yield connection
            finally:
                self._idle_connections.append(connection)


@contextmanager
def _translate_sqlite_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ServerError(f"cannot {action} {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise StateError(f"cannot {action} {path}: {error}; restore it from a backup") from error


def _lock_database(path: Path) -> IO[bytes]:
    """Return a lock file that marks the database at `path` as in use. Its first user removes a stale log."""
    # A lock needs no write access, which a reader lacks if another user created the file.
    lock_file = os.fdopen(os.open(path.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT, 0o666), "rb")
    with suppress(BlockingIOError):
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if has_stale_wal(path):
            logger.warning("%s was replaced; removing the write-ahead log of the previous file", path)
            remove_wal(path)
    fcntl.flock(lock_file, fcntl.LOCK_SH)
    return lock_file


def _close_connections(connections: list[sqlite3.Connection], lock_file: IO[bytes]) -> None:
    while connections:
        connections.pop().close()
    lock_file.close()
