"""Timeouts, publications, snapshots and restore in the `track` stage."""

import pytest

from stream.agents.session import HEARTBEAT_INTERVAL_S
from stream.protocol import codec
from stream.protocol.queries import QUERY_RESPONSE_FORMAT, REPUBLISH_QUERY, QueryResponse
from stream.protocol.shard_messages import ShardQuery, encode_messages

# Includes a timeout, and a late event that retracts it.
EVENTS = [
    ("ana", "cart", "09:00"),
    ("ben", "cart", "09:05"),
    ("ana", "paid", "09:10"),
    ("cy", "cart", "10:00"),
    ("ben", "paid", "09:20"),
    ("di", "cart", "11:00"),
]


def count_records(driver, topic):
    return len(driver.read_records(driver.context.get_internal_partition(topic, 0)))


def execute_query(driver, kind, arguments=b""):
    driver.send_record(encode_messages([ShardQuery("query-1", kind, arguments)]), topic="shards.g1")
    driver.run_track()
    (record,) = driver.read_records(driver.context.get_shared_partition("answers"))
    return codec.decode_record(record, QueryResponse, QUERY_RESPONSE_FORMAT)


def test_event_time_times_out_a_journey_and_a_late_event_retracts_the_timeout(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.send_event("ben", "cart", "09:31")
    driver.run_stages()
    assert ("ana", "(timed out)") in driver.read_transitions()

    driver.send_event("ana", "paid", "09:10")
    driver.run_stages()
    assert sorted(driver.read_transitions()[3:]) == [("ana", "-(timed out)"), ("ana", "paid")]


def test_backlog_delays_timeouts_so_none_is_retracted(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.send_event("ana", "paid", "09:10")
    driver.send_event("ben", "cart", "11:00", topic="purchases")
    driver.run_stages(max_records=1)
    driver.run_stages(max_records=1)

    assert sorted(driver.read_transitions()) == [("ana", "cart"), ("ana", "paid"), ("ben", "cart")]


@pytest.mark.parametrize(
    ("clock", "expected_targets"), [("wall", ["cart", "(timed out)"]), ("events", ["cart"])]
)
def test_only_the_wall_clock_times_out_a_journey_without_further_events(
    create_driver, clock, expected_targets
):
    driver = create_driver(clock=clock)
    driver.send_event("ana", "cart", "12:00")
    driver.run_stages()
    driver.clock.advance(29 * 60)
    driver.run_stages()
    assert driver.read_transitions() == [("ana", "cart")]

    driver.clock.advance(2 * 60)
    driver.run_stages()
    assert [target for _, target in driver.read_transitions()] == expected_targets


def test_transitions_are_immediate_and_aggregates_wait_for_the_publish_interval(driver):
    driver.run_stages()
    for user in ("ana", "ben"):
        driver.send_event(user, "cart", "09:00")
        driver.run_stages()
    assert driver.read_transitions() == [("ana", "cart"), ("ben", "cart")]
    assert driver.read_step_counts() == {"cart": 1}
    assert not driver.get_track_state().is_published

    driver.clock.advance(0.5)
    driver.run_track()
    assert driver.read_step_counts() == {"cart": 2}
    assert driver.get_track_state().is_published


def test_large_batches_publish_less_often(driver):
    published_counts = []
    for batch_index in range(3):
        for user_index in range(8_000):
            driver.send_event(f"{batch_index}-{user_index}", "cart", "09:00")
        driver.run_stages()
        published_counts.append(driver.read_step_counts()["cart"])
        driver.clock.advance(2)

    assert published_counts == [8_000, 8_000, 24_000]


def test_idle_shard_commits_only_at_each_heartbeat(driver):
    driver.run_stages()
    checkpoint_id = driver.get_track_state().checkpoint_id

    driver.clock.advance(HEARTBEAT_INTERVAL_S - 1)
    assert not driver.run_track()
    driver.clock.advance(2)
    assert driver.run_track()
    assert driver.get_track_state().checkpoint_id != checkpoint_id
    assert driver.get_track_state().version == 1


def test_snapshot_is_extended_every_snapshot_every_rows_and_supersedes_the_shard_records(create_driver):
    driver = create_driver(snapshot_every=2)
    record_counts = []
    for event in EVENTS[:4]:
        driver.send_event(*event)
        driver.run_stages()
        record_counts.append((count_records(driver, "snapshots"), count_records(driver, "shards")))

    assert record_counts == [(0, 1), (1, 0), (1, 1), (2, 0)]


@pytest.mark.parametrize("snapshot_every", [1, 4, 1_000])
@pytest.mark.parametrize("crash_index", range(len(EVENTS)))
def test_crash_before_a_commit_gives_the_results_of_an_uninterrupted_run(
    create_driver, snapshot_every, crash_index
):
    uninterrupted, recovered = create_driver(shards=2), create_driver(shards=2, snapshot_every=snapshot_every)
    for index, event in enumerate(EVENTS):
        uninterrupted.send_event(*event)
        uninterrupted.drain()
        recovered.send_event(*event)
        if index == crash_index:
            recovered.run_route()
            assert recovered.run_track(commit=False)
            recovered.restart()
        recovered.drain()

    assert ("ben", "-(timed out)") in recovered.read_transitions()
    assert recovered.read_transitions() == uninterrupted.read_transitions()
    assert recovered.read_step_counts() == {"cart": 4, "paid": 2}


def test_restored_shard_publishes_the_aggregates_that_were_unpublished_at_its_checkpoint(driver):
    for user in ("ana", "ben", "cy"):
        driver.send_event(user, "cart", "09:00")
        driver.run_stages()
    assert driver.read_step_counts() == {"cart": 2}

    driver.restart()
    driver.run_track()
    assert driver.read_step_counts() == {"cart": 3}
    assert len(driver.read_transitions()) == 3
    # The full publication supersedes the earlier ones.
    assert count_records(driver, "tallies") == 1


def test_republish_query_forces_a_full_publication_above_the_requested_version(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.drain()

    assert execute_query(driver, REPUBLISH_QUERY, b"40") == QueryResponse("query-1", 0, b"")
    state = driver.get_track_state()
    assert (state.version, state.full_version) == (41, 41)
    assert driver.read_step_counts() == {"cart": 1}


def test_unknown_query_gets_an_error_response_and_the_shard_continues(driver):
    assert "no-such-kind" in execute_query(driver, "no-such-kind").error

    driver.send_event("ana", "cart", "09:00")
    driver.run_stages()
    assert driver.read_transitions() == [("ana", "cart")]
