"""Recognize a write-ahead log that does not belong to its SQLite file.

SQLite applies any `-wal` file that it finds. After a crash and the restore of a backup, that would mix the pages
of two states. Each commit therefore increments a sequence number in the database header, of which the log then
has a copy.
"""

import sqlite3
import struct
from pathlib import Path

_DATABASE_HEADER_BYTES = 100
# The header field `application_id`, which SQLite leaves to the application.
_SEQUENCE_NUMBER_BYTES = slice(68, 72)
_SEQUENCE_MODULUS = 2**31
# The page size and the salts.
_WAL_HEADER = struct.Struct(">8xI4x8s8x")
# The page number, the salts, and as much of the page as the database header takes.
_FRAME_PREFIX = struct.Struct(f">I4x8s8x{_DATABASE_HEADER_BYTES}s")


def increment_sequence_number(connection: sqlite3.Connection) -> None:
    """Give the open write transaction of `connection` the next sequence number."""
    (sequence_number,) = connection.execute("PRAGMA application_id").fetchone()
    connection.execute(f"PRAGMA application_id = {(sequence_number + 1) % _SEQUENCE_MODULUS}")


def has_stale_wal(path: Path) -> bool:
    """Return whether the database at `path` has a log that neither continues it nor was checkpointed into it.

    No connection to the database may be open.
    """
    if not (logged_headers := _read_logged_headers(Path(f"{path}-wal"))):
        return False
    with path.open("rb") as file:
        header = file.read(_DATABASE_HEADER_BYTES)
    first_logged_number = int.from_bytes(logged_headers[0][_SEQUENCE_NUMBER_BYTES])
    increment = (first_logged_number - int.from_bytes(header[_SEQUENCE_NUMBER_BYTES])) % _SEQUENCE_MODULUS
    # Schema changes, other programs and earlier releases commit without an increment.
    return increment > 1 and header not in logged_headers


def remove_wal(path: Path) -> None:
    """Delete the write-ahead log of the database at `path`, and its index, if they exist."""
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _read_logged_headers(wal_path: Path) -> list[bytes]:
    """Return each version of the database header in the log at `wal_path`, oldest first."""
    if not wal_path.exists() or (wal_bytes := wal_path.stat().st_size) < _WAL_HEADER.size:
        return []
    headers = []
    with wal_path.open("rb") as file:
        page_bytes, wal_salts = _WAL_HEADER.unpack(file.read(_WAL_HEADER.size))
        frame_bytes = _FRAME_PREFIX.size - _DATABASE_HEADER_BYTES + page_bytes
        for offset in range(_WAL_HEADER.size, wal_bytes - _FRAME_PREFIX.size + 1, frame_bytes):
            file.seek(offset)
            page_number, salts, header = _FRAME_PREFIX.unpack(file.read(_FRAME_PREFIX.size))
            # Frames with other salts are left over from before the log's last reset.
            if salts != wal_salts:
                break
            if page_number == 1:
                headers.append(header)
    return headers
