"""`funnelstream replay` and its cutover on Kafka and Cassandra."""

import asyncio
import json
import shlex
import threading
import time
from datetime import UTC, datetime

import pytest

from stream.admin.replay.offset_bounds import ReplayBound
from stream.client.progress import read_progress
from stream.errors import SettingError
from stream.protocol.records import TopicPartition
from tests.admin.patched_worker import start_patched_worker
from tests.support.cluster import build_ad_matrix, encode_signup_event, get_comparable_counts
from tests.support.polling import wait_until


def read_generation_states(cluster, *arguments):
    generations = json.loads(cluster.run_command("generations", "--json", *arguments).stdout)["generations"]
    return {generation["number"]: generation["state"] for generation in generations}


def run_worker_until_counted(cluster):
    worker = cluster.start_worker()
    cluster.wait_until_counted()
    cluster.stop_process(worker)


def count_public_records(cluster):
    return [len(cluster.consume_records(topic)) for topic in ("transitions", "dead-letters")]


def get_error_output(cluster, *arguments):
    return cluster.run_command(*arguments, expect_success=False).stderr


def test_replay_matches_the_live_generation_publishes_nothing_and_can_be_dropped(cluster, traffic_file):
    cluster.configure(by="device")
    cluster.send_files(traffic_file())
    cluster.produce_records([b"not an event"])
    cluster.start_worker()
    cluster.wait_until_counted()
    initial_record_counts = count_public_records(cluster)

    result = cluster.run_command("replay")
    assert "No figure differs between generation 1 and generation 2" in result.stdout
    assert "generation 2: " in result.stderr
    assert (
        json.loads(cluster.run_command("report", "--json", "--generation", 2).stdout) == cluster.get_report()
    )
    assert count_public_records(cluster) == initial_record_counts
    assert read_generation_states(cluster) == {1: "live", 2: "ready"}

    assert "is live" in get_error_output(cluster, "generations", "--drop", 1)
    assert read_generation_states(cluster, "--drop", 2) == {1: "live"}
    assert not asyncio.run(cluster.broker.get_partition_counts([cluster.get_topic_name("shards.g2")]))
    assert not cluster.store.read_rows(2, 0)
    assert "no generation 2" in get_error_output(cluster, "report", "--generation", 2)


def test_command_suggested_for_changed_rules_applies_them_without_a_worker(cluster, traffic_file):
    path = traffic_file()
    cluster.send_files(path)
    run_worker_until_counted(cluster)
    changed_rules = {"steps": "session,opportunity,complete", "by": "device", "shards": 3}
    flags = [argument for name, value in changed_rules.items() for argument in (f"--{name}", value)]
    error_output = get_error_output(cluster, "worker", *flags)
    _, *suggested_arguments = shlex.split(error_output.partition("rebuild with: ")[2])
    assert "2. opportunity" in cluster.run_command(*suggested_arguments).stdout

    cluster.configure(**changed_rules)
    expected = cluster.get_report(path, count="journeys")
    assert get_comparable_counts(cluster.get_report(count="journeys")) == get_comparable_counts(expected)
    rows = cluster.execute_cql("SELECT step, count FROM {keyspace}.step_counts")
    assert {step: count for step, count in rows if count} == {
        step["name"]: step["reached"] for step in expected["funnels"][0]["steps"]
    }
    rows = cluster.execute_cql("SELECT company, ad, product, count FROM {keyspace}.conversion_rate")
    assert {row[:3]: row[3] for row in rows if row[3]} == build_ad_matrix(expected)
    assert read_generation_states(cluster) == {1: "retired", 2: "live"}


def test_transitions_are_exact_across_a_cutover_under_traffic(cluster, traffic_file):
    path = traffic_file(people=6_000)
    lines = path.read_bytes().splitlines()
    cluster.start_worker()
    cluster.wait_until_ready()
    cluster.produce_records(lines[:3_000])
    assert cluster.run_replay()["generation"] == 2
    cutover_finished = threading.Event()

    def send_remaining_lines():
        sent_count = 3_000
        while not cutover_finished.wait(0.1) and sent_count < len(lines) - 1_000:
            cluster.produce_records(lines[sent_count : sent_count + 20])
            sent_count += 20
        # The last lines must reach the new generation, however long the cutover takes.
        cutover_finished.wait()
        cluster.produce_records(lines[sent_count:])

    sender = threading.Thread(target=send_remaining_lines)
    sender.start()
    try:
        result = cluster.run_replay("--switch")
    finally:
        cutover_finished.set()
        sender.join()
    assert (result["generation"], result["exact_seam"], result["differences"]) == (2, True, [])
    # This fails on a duplicate transition, and on a retraction of one that was never published.
    cluster.assert_matches_files(path)
    assert {transition["generation"] for transition in cluster.consume_json("transitions")} == {1, 2}


def test_replay_killed_during_the_recount_and_during_the_cutover_loses_nothing(cluster, traffic_file):
    # The cutover's lease lasts for two session timeouts.
    cluster.configure(session_timeout="6s")
    first_path, second_path = traffic_file(), traffic_file(seed=1)
    cluster.send_files(first_path)
    cluster.start_worker()
    cluster.wait_until_counted()

    def kill_replay_when(condition, description):
        process = cluster.start_command("replay", "--switch")
        wait_until(
            lambda: process.poll() is not None or condition(), description, timeout_s=120, poll_interval_s=0
        )
        assert process.poll() is None, process.log_path.read_text()
        process.kill()
        process.wait()

    def has_started_recount():
        generation = cluster.read_catalog().generations.get(2)
        return bool(generation) and any(
            asyncio.run(read_progress(cluster.broker, generation)).positions.values()
        )

    def is_live_generation_paused():
        return cluster.read_catalog().get_generation(1).stop_offsets is not None

    kill_replay_when(has_started_recount, "the replay to read input")
    kill_replay_when(is_live_generation_paused, "the replay to pause the live generation")
    assert cluster.read_catalog().live_number == 1
    cluster.send_files(second_path)
    wait_until(lambda: not is_live_generation_paused(), "the lease to expire")
    cluster.wait_until_counted()
    assert cluster.run_replay("--switch")["generation"] == 2
    cluster.assert_matches_files(first_path, second_path)


def test_cutover_under_the_wall_clock_times_each_person_out_once(cluster):
    cluster.configure(clock="wall", window="1s")
    cluster.start_worker()
    cluster.wait_until_ready()
    # A window closes every 0.1 s before, during and after the cutover.
    now_s = time.time()
    cluster.produce_records(
        encode_signup_event(f"user-{index}", "session", timestamp=now_s + index / 10) for index in range(600)
    )
    assert cluster.run_replay("--switch")["exact_seam"]

    def assert_timeouts_are_contiguous():
        timeouts = [
            transition for transition in cluster.read_net_transitions() if transition["to"] == "(timed out)"
        ]
        assert {timeout["generation"] for timeout in timeouts} == {1, 2}
        assert {timeout["user_id"] for timeout in timeouts} == {
            f"user-{index}" for index in range(len(timeouts))
        }

    wait_until(assert_timeouts_are_contiguous, "timeouts from both generations")


def test_bounds_are_record_times_or_offsets(cluster):
    cluster.configure(shards=1)
    run_worker_until_counted(cluster)
    for day, event_count in enumerate((1, 10, 100, 1000), 1):
        time_ms = int(1000 * datetime(2026, 2, day, tzinfo=UTC).timestamp())
        events = [encode_signup_event(f"{day}-{index}", "session") for index in range(event_count)]
        cluster.produce_records(events, timestamp_ms=time_ms)
    result = cluster.run_replay("--from", "2026-02-02", "--to", "2026-02-04")
    assert cluster.count_entered(generation=result["generation"]) == 110
    assert {"figure": ["funnel", "signup", "1. session"], "live": 0, "replayed": 110} in result["differences"]
    result = cluster.run_replay("--from", 5, "--to", f"{cluster.get_topic_name('signup-states')}:0=12")
    assert cluster.count_entered(generation=result["generation"]) == 7
    assert "past the end" in get_error_output(cluster, "replay", "--from", 1_767_225_600)
    assert "--to" in get_error_output(cluster, "replay", "--to", 5, "--switch")


@pytest.mark.parametrize("arguments", [["soon"], ["a:b=1"], ["1", "2026-01-01"]])
def test_bound_that_is_not_one_time_or_offset_is_rejected(arguments):
    with pytest.raises(SettingError, match="--from"):
        ReplayBound.parse_flag("--from", arguments, "UTC")


def test_expired_input_requires_allow_gaps_and_the_stalled_generation_is_replaced(cluster):
    cluster.configure(shards=1)
    run_worker_until_counted(cluster)
    cluster.produce_records(encode_signup_event(f"user-{index}", "session") for index in range(10))
    partition = TopicPartition(cluster.get_topic_name("signup-states"), 0)
    asyncio.run(cluster.broker.trim_partitions({partition: 4}))
    assert f"offsets 0 to 3 of {partition} have expired" in get_error_output(cluster, "replay", "--switch")
    assert "have expired" in get_error_output(cluster, "replay", "--from", "2020-01-01")
    assert list(cluster.read_catalog().generations) == [1]

    result = cluster.run_replay("--switch", "--allow-gaps")
    assert (result["switched"], result["exact_seam"]) == (True, False)
    assert cluster.count_entered() == 6


def test_generation_with_a_deleted_topic_is_replaced(cluster):
    cluster.configure(shards=1)
    run_worker_until_counted(cluster)
    cluster.produce_records([encode_signup_event("ana", "session")])
    asyncio.run(cluster.broker.delete_topics([cluster.get_topic_name("shards.g1")]))
    assert "may lack some records" in cluster.run_command("replay", "--switch").stderr
    assert cluster.count_entered() == 1


def test_event_rejected_as_in_the_future_is_rejected_again_by_a_later_replay(cluster):
    cluster.configure(shards=1)
    start_patched_worker(cluster, "clock-two-hours-behind")
    cluster.wait_until_ready()
    # The second event is two hours ahead of the live worker's clock, and in the past for the replay's.
    cluster.produce_records(
        [encode_signup_event("ben", "session"), encode_signup_event("ana", "session", timestamp=time.time())]
    )
    cluster.wait_until_counted()
    assert cluster.get_report()["events"]["rejected"] == 1
    result = cluster.run_replay()
    assert result["differences"] == []
    assert cluster.count_entered(generation=result["generation"]) == 1
