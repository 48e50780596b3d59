"""Opening a SQLite file next to the write-ahead log that a crash left."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from stream.common.sqlite import SqliteDatabase


def insert_rows(database, row_count):
    for _ in range(row_count):
        with database.write_transaction() as connection:
            connection.execute("INSERT INTO items VALUES (zeroblob(20000))")


def count_rows(path):
    with SqliteDatabase(path, 1).read_transaction() as connection:
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        return connection.execute("SELECT COUNT(*) FROM items").fetchone()[0]


@pytest.fixture
def database(tmp_path):
    (directory := tmp_path / "running").mkdir()
    SqliteDatabase.create_file(directory / "log.sqlite", 1, "CREATE TABLE items (data BLOB)")
    return SqliteDatabase(directory / "log.sqlite", 1)


def copy_as_after_crash(database, tmp_path):
    """Return the path of a copy of the open `database`, which includes its log."""
    return shutil.copytree(database.path.parent, tmp_path / "crashed") / "log.sqlite"


@pytest.mark.parametrize("checkpoint_mode", [None, "PASSIVE", "TRUNCATE"])
@pytest.mark.parametrize("later_row_count", [0, 2])
def test_log_of_a_crash_is_applied(database, tmp_path, checkpoint_mode, later_row_count):
    insert_rows(database, 3)
    if checkpoint_mode:
        with closing(sqlite3.connect(database.path)) as connection:
            connection.execute(f"PRAGMA wal_checkpoint({checkpoint_mode})")
    insert_rows(database, later_row_count)
    assert count_rows(copy_as_after_crash(database, tmp_path)) == 3 + later_row_count


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_log_of_a_crash_is_not_applied_to_a_restored_backup(database, tmp_path, is_checkpointed):
    insert_rows(database, 3)
    with database.read_transaction() as connection, closing(sqlite3.connect(tmp_path / "backup")) as backup:
        connection.backup(backup)
    insert_rows(database, 2)
    if is_checkpointed:
        database.truncate_wal()
    insert_rows(database, 2)
    path = copy_as_after_crash(database, tmp_path)
    shutil.copy(tmp_path / "backup", path)
    assert count_rows(path) == 3
