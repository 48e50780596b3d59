"""The store converges to the broker after lost rows, or after either is restored from a backup."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import stream
from stream.client import restored_broker
from stream.engine.aggregates.aggregate_set import RowKey
from stream.errors import ServerError, SettingError, StateError
from stream.store import aggregate_reader
from stream.web.cache.aggregate_cache import AggregateCache
from tests.support.cluster import encode_signup_event
from tests.support.polling import wait_until
from tests.support.server import encode_events, make_event, run_cli
from tests.support.threaded_server import ThreadedServer

pytestmark = pytest.mark.integration

DAY_MINUTES = 1440


def encode_users(start, stop):
    """Return a first step for each user in the range. Each hundred users enter on a different day."""
    return encode_events(make_event(f"user-{n}", minute=n // 100 * DAY_MINUTES) for n in range(start, stop))


def get_entered_count(report):
    return report["funnels"][0]["steps"][0]["reached"]


def copy_database(source_path, target_path):
    with closing(sqlite3.connect(source_path)) as source, closing(sqlite3.connect(target_path)) as target:
        source.backup(target)


def execute_sql(data_directory, statement):
    with closing(sqlite3.connect(data_directory / "store.sqlite")) as connection, connection:
        return connection.execute(statement).fetchall()


def wait_for_entered_count(server, data_directory, expected_count):
    def assert_counts():
        response = server.client.get("api/report")
        assert response.is_success, response.text
        assert get_entered_count(response.json()) == expected_count
        assert get_entered_count(stream.report(data_dir=data_directory).to_dict()) == expected_count
        assert execute_sql(data_directory, "SELECT SUM(count) FROM step_counts") == [(expected_count,)]

    wait_until(assert_counts)


@pytest.mark.parametrize(("file_name", "restored_count"), [("log.sqlite", 100), ("store.sqlite", 130)])
def test_restored_file_next_to_newer_files_gives_exact_counts(tmp_path, file_name, restored_count):
    data_directory, crashed_directory = tmp_path / "data", tmp_path / "crashed"
    with ThreadedServer(data_directory) as server:
        server.ingest_events(encode_users(0, 100))
        copy_database(data_directory / file_name, tmp_path / "backup")
        for start in range(100, 130, 5):
            server.ingest_events(encode_users(start, start + 5))
        shutil.copytree(data_directory, crashed_directory)
    shutil.copy(tmp_path / "backup", crashed_directory / file_name)
    with ThreadedServer(crashed_directory) as server:
        wait_for_entered_count(server, crashed_directory, restored_count)
        server.ingest_events(encode_users(200, 700))
        wait_for_entered_count(server, crashed_directory, restored_count + 500)


def test_report_after_restoring_the_log_is_an_error_until_audit_rewrites_the_store(tmp_path, monkeypatch):
    with ThreadedServer(tmp_path) as server:
        server.ingest_events(encode_users(0, 100))
        copy_database(tmp_path / "log.sqlite", tmp_path / "backup")
        server.ingest_events(encode_users(100, 130))
    copy_database(tmp_path / "backup", tmp_path / "log.sqlite")
    monkeypatch.setattr(restored_broker, "_REWRITE_TIMEOUT_S", 0)
    with pytest.raises(StateError, match=r"restoring a backup.*funnelstream audit"):
        stream.report(data_dir=tmp_path)
    assert "all repaired" in run_cli("audit", "--data-dir", tmp_path, expect_success=False).stdout
    assert get_entered_count(stream.report(data_dir=tmp_path).to_dict()) == 100


def test_replay_keeps_stored_rules_and_restoring_an_earlier_log_undoes_it(tmp_path):
    data_directory, rules = tmp_path / "data", {"steps": "session,paid", "by": "os", "shards": 2}
    with ThreadedServer(data_directory, **rules) as server:
        server.ingest_events(encode_users(0, 100))
        copy_database(data_directory / "log.sqlite", tmp_path / "backup")
        server.ingest_events(encode_users(100, 130))
    run_cli("replay", "--data-dir", data_directory, "--window", "7d", "--switch")
    # `report` raises an error for a setting that differs from the stored one.
    assert get_entered_count(stream.report(data_dir=data_directory, window="7d", **rules).to_dict()) == 130
    # `lead` is a step of the default funnel, so this is invalid unless the stored steps apply.
    with pytest.raises(SettingError, match="computed under other rules"):
        stream.report(data_dir=data_directory, exits="lead")
    run_cli("generations", "--data-dir", data_directory, "--drop", 1)

    copy_database(tmp_path / "backup", data_directory / "log.sqlite")
    with ThreadedServer(data_directory, **rules) as server:
        server.ingest_events(encode_users(200, 210))
        wait_for_entered_count(server, data_directory, 110)
        catalog = server.context.store.read_catalog()
        assert (catalog.live_number, catalog.last_number) == (1, 2)
    assert execute_sql(data_directory, "SELECT DISTINCT generation FROM totals") == [(1,)]


def test_lost_rows_are_an_error_until_a_worker_rewrites_them(tmp_path, monkeypatch):
    with ThreadedServer(tmp_path, shards=2) as server:
        server.ingest_events(encode_users(0, 300))
        for statement in (
            "DELETE FROM totals",
            "DELETE FROM totals WHERE tally = 'outcomes'",
            "DELETE FROM catalog",
        ):
            execute_sql(tmp_path, statement)
            wait_for_entered_count(server, tmp_path, 300)
        execute_sql(tmp_path, "DELETE FROM totals")
        server.ingest_events(encode_users(300, 305))
        assert get_entered_count(stream.report(data_dir=tmp_path).to_dict()) == 305
        wait_for_entered_count(server, tmp_path, 305)

    monkeypatch.setattr(aggregate_reader, "_INCOMPLETE_ROWS_TIMEOUT_S", 0)
    copy_database(tmp_path / "store.sqlite", tmp_path / "backup")
    for statement in (
        "DELETE FROM totals",
        "DELETE FROM totals WHERE shard = 1",
        "DELETE FROM totals WHERE tally = 'outcomes'",
        "UPDATE totals SET version = version - 1 WHERE tally = 'outcomes'",
    ):
        execute_sql(tmp_path, statement)
        with pytest.raises(ServerError, match="lacks rows of `totals`"):
            stream.report(data_dir=tmp_path)
        with pytest.raises(ServerError, match="lacks rows of `totals`"):
            AggregateCache(server.context.store).poll()
        copy_database(tmp_path / "backup", tmp_path / "store.sqlite")


def test_worker_repairs_a_keyspace_that_is_truncated_or_ahead_of_kafka(cluster):
    cluster.configure(shards=2)
    cluster.start_worker()
    cluster.wait_until_ready()
    cluster.produce_records([encode_signup_event(n, "session", f"2025-0{1 + n % 5}-01") for n in range(100)])
    cluster.wait_until_counted()
    cluster.execute_cql("TRUNCATE {keyspace}.totals")
    cluster.produce_records([encode_signup_event("ana", "session")])
    assert wait_until(cluster.count_entered) in (100, 101)
    cluster.wait_until_counted()

    # Publications that Kafka has lost: shard 1's counts in shard 0, at higher versions.
    rows = cluster.store.read_rows(1, 1)
    rows[RowKey("outcomes", "signup", 1)] = next(row for key, row in rows.items() if key.table == "outcomes")
    newer_rows = {key: row._replace(version=row.version + 1000) for key, row in rows.items()}
    cluster.store.write_rows(1, {0: newer_rows}, drop_older=[])
    wait_until(lambda: cluster.count_entered() == 101, "the worker to supersede the rows")
