"""`funnelstream forget`, `funnelstream explain` and retention on Kafka and Cassandra."""

import asyncio
import json
import time

import polars as pl

from stream.client.progress import read_progress
from stream.store.cql_schema import TABLES
from tests.admin.patched_worker import start_patched_worker
from tests.support.polling import wait_until

# Users set the retention of these topics, and Kafka cannot erase individual records from them.
PUBLIC_TOPICS = ("signup-states", "ad-clicks", "purchases", "transitions", "dead-letters")


def write_events(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def build_journeys(*names):
    """Return, newest first, the events of people who start on a phone, convert, and then share that phone."""
    events = []
    for name in names:
        user, phone = {"user_id": f"{name}-user"}, {"anonymous_id": f"{name}-phone"}
        journey = [
            {"type": "ad_click", "ad": "banner", "company": "Acme", **phone},
            {"type": "signup_state", "state": "session", **phone},
            {"type": "identify", **user, **phone},
            *(
                {"type": "signup_state", "state": state, **user}
                for state in ("lead", "opportunity", "complete")
            ),
            {"type": "purchase", "product": "pen", "value": 3, **user},
            {"type": "identify", "user_id": "housemate", **phone},
        ]
        events += [event | {"timestamp": f"2026-01-02T0{hour}:00:00Z"} for hour, event in enumerate(journey)][
            ::-1
        ]
    return events


def read_stored_bytes(cluster):
    """Return the content of Cassandra and of every internal topic."""
    topics = {topic.partition(".")[2] for topic in cluster.list_topics()}.difference(PUBLIC_TOPICS)
    records = [record.value for topic in topics for record in cluster.consume_records(topic)]
    rows = [row for table in TABLES for row in cluster.execute_cql(f"SELECT * FROM {{keyspace}}.{table}")]
    return b"\n".join([*records, repr(rows).encode()])


def assert_erased(cluster, *names):
    stored_bytes = read_stored_bytes(cluster)
    assert b"retained-user" in stored_bytes
    assert [name for name in names if name.encode() in stored_bytes] == []


def wait_until_erased(cluster, *names):
    wait_until(lambda: assert_erased(cluster, *names), f"{names} to be erased")


def count_unpurged_shards(cluster):
    """Return the number of shards that have applied an erasure request but not purged its records."""
    progress = asyncio.run(read_progress(cluster.broker, cluster.read_catalog().get_generation()))
    return sum(
        shard.track.applied_erasure_count > shard.track.purged_erasure_count for shard in progress.shards
    )


def test_erased_people_leave_no_data_and_are_not_restored_by_an_old_export(cluster, traffic_file, tmp_path):
    cluster.configure(snapshot_every=50)
    retained_paths = [
        traffic_file(people=300),
        write_events(tmp_path / "retained.jsonl", build_journeys("retained")),
    ]
    erased_path = write_events(tmp_path / "erased.jsonl", build_journeys("erased-a", "erased-b"))
    cluster.send_files(*retained_paths, erased_path)
    worker = cluster.start_worker()
    cluster.wait_until_counted()
    explain_arguments = ("explain", "erased-a-phone", "--anonymous", "--json")
    explanation = json.loads(cluster.run_command(*explain_arguments).stdout)
    assert explanation == json.loads(
        cluster.run_command(*explain_arguments, *retained_paths, erased_path).stdout
    )
    assert (explanation["user_id"], explanation["event_count"]) == ("erased-a-user", 6)
    assert b"erased-b-phone" in read_stored_bytes(cluster)

    # This many ids need several records.
    ids_path = tmp_path / "ids.txt"
    ids_path.write_text("\n".join(["erased-a-user", *(f"unknown-{index:030}" for index in range(30_000))]))
    result = json.loads(cluster.run_command("forget", "--file", ids_path, "--json").stdout)
    assert (result["user_ids"], result["anonymous_ids"]) == (30_001, 1)
    assert_erased(cluster, "erased-a", "unknown-")

    # Without a worker, the command starts a temporary one.
    cluster.stop_process(worker)
    assert (
        "1 user id(s) and 1 anonymous"
        in cluster.run_command("forget", "erased-b-phone", "--anonymous").stdout
    )
    assert_erased(cluster, "erased-a", "erased-b")
    assert cluster.get_report()["funnels"] == cluster.get_report(*retained_paths)["funnels"]

    cluster.start_worker()
    cluster.send_files(erased_path)
    cluster.assert_matches_files(*retained_paths)
    wait_until_erased(cluster, "erased-a", "erased-b")
    cluster.run_command("replay", "--switch")
    cluster.assert_matches_files(*retained_paths)
    assert "forgotten" in cluster.run_command("explain", "erased-a-user", expect_success=False).stderr

    new_event = {
        "type": "signup_state",
        "state": "session",
        "user_id": "erased-a-user",
        "timestamp": time.time(),
    }
    new_path = write_events(tmp_path / "new.jsonl", [new_event])
    cluster.send_files(new_path)
    cluster.wait_until_counted()
    # The new event is a late outlier, so it does not set the default as-of time of the files.
    cluster.assert_matches_files(*retained_paths, new_path, as_of=cluster.get_report()["as_of"])
    assert json.loads(cluster.run_command("forget", "erased-a-user", "--json").stdout)["generations"] == [
        1,
        2,
    ]
    wait_until_erased(cluster, "erased-a", "erased-b")


def test_retained_counts_survive_a_kill_before_the_purge_and_a_second_request(
    cluster, traffic_file, tmp_path
):
    cluster.configure(session_timeout="6s")
    events = build_journeys("retained", "erased-a", "erased-b")
    paths = [traffic_file(people=300), write_events(tmp_path / "people.jsonl", events)]
    cluster.send_files(*paths)
    worker = start_patched_worker(cluster, "blocked-purge")
    cluster.wait_until_counted()

    command = cluster.start_command("forget", "erased-a-user", "--keep-counts")
    wait_until(lambda: count_unpurged_shards(cluster) > 0, "a shard to apply the request", timeout_s=120)
    assert command.poll() is None, command.log_path.read_text()
    # The command goes first, since it would replace a dead worker with a temporary one.
    for process in (command, worker):
        process.kill()
        process.wait()
    assert count_unpurged_shards(cluster) > 0

    cluster.run_command("forget", "erased-a-user", "erased-b-user", "--keep-counts")
    assert count_unpurged_shards(cluster) == 0
    assert_erased(cluster, "erased-a", "erased-b")
    cluster.start_worker()
    cluster.send_files(*paths)
    cluster.assert_matches_files(*paths)


def test_retention_evicts_inactive_histories_and_retains_their_counts(cluster, tmp_path):
    cluster.configure(window="5s", lookback="5s", retention="10s")
    start_s = 1_767_225_600
    step_times_s = {"evicted": [0, 1, 2, 3], "evicted-timed-out": [0, 2], "retained": [0, 58], "clock": [60]}
    path = tmp_path / "events.parquet"
    pl.DataFrame(
        {"type": "signup_state", "user_id": f"{name}-user", "state": state, "timestamp": start_s + time_s}
        for name, times_s in step_times_s.items()
        for state, time_s in zip(("session", "lead", "opportunity", "complete"), times_s, strict=False)
    ).write_parquet(path)
    cluster.send_files(path)
    worker = cluster.start_worker()
    cluster.wait_until_counted()
    wait_until_erased(cluster, "evicted")
    cluster.stop_process(worker)
    cluster.start_worker()
    result = wait_until(
        lambda: cluster.run_command("explain", "retained-user", "--json"), "the worker to respond"
    )
    assert json.loads(result.stdout)["event_count"] == 2
    cluster.assert_matches_files(path)


def test_forget_fails_until_the_archive_is_erased_too(cluster, tmp_path):
    archive_directory = tmp_path / "archive"
    events = build_journeys("retained", "erased")
    cluster.send_files(write_events(tmp_path / "people.jsonl", events))
    cluster.start_worker(
        environment={"FUNNELSTREAM_ARCHIVE": str(archive_directory), "FUNNELSTREAM_ARCHIVE_EVERY": "1s"}
    )

    def read_archived_records():
        return [
            value for path in archive_directory.rglob("*.parquet") for value in pl.read_parquet(path)["value"]
        ]

    wait_until(lambda: len(read_archived_records()) == len(events), "every event to be archived")
    assert "not from the archive" in cluster.run_command("forget", "erased-user", expect_success=False).stderr
    cluster.configure(archive=archive_directory)
    assert "from the archive" in cluster.run_command("forget", "erased-user").stdout
    archived_bytes = b"".join(read_archived_records())
    assert b"retained-user" in archived_bytes
    assert b"erased-" not in archived_bytes
