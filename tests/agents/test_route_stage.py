"""Watermarks, dead letters and checkpoints of the `route` stage."""

import dataclasses
import json

from msgspec.structs import replace

from stream.agents.session import HEARTBEAT_INTERVAL_S
from stream.common.time import MAX_TIME_US
from stream.protocol.catalog import StopOffsets
from stream.protocol.shard_messages import EventRows, InputCounts, Watermark, decode_messages
from tests.support.stage_driver import parse_time_us


def read_shard_messages(driver, shard_index=0):
    records = driver.read_records(driver.context.get_internal_partition("shards", shard_index))
    return [message for record in records for message in decode_messages(record)]


def read_dead_letters(driver):
    return list(map(json.loads, driver.read_records(driver.context.get_shared_partition("dead-letters"))))


def set_stop_offsets(driver, offsets, time_of_day):
    generation = replace(
        driver.context.generation, stop_offsets=StopOffsets(offsets, parse_time_us(time_of_day))
    )
    driver.context = dataclasses.replace(driver.context, generation=generation)
    driver.restart()


def test_watermark_follows_the_events_to_every_shard(create_driver):
    driver = create_driver(shards=3)
    driver.send_event("ana", "cart", "09:00")
    driver.run_route()

    messages_by_shard = [read_shard_messages(driver, index) for index in range(3)]
    expected = Watermark((0, 1, 2), parse_time_us("09:00"), MAX_TIME_US)
    assert [messages[-1] for messages in messages_by_shard] == [expected] * 3
    assert sum(isinstance(messages[0], EventRows) for messages in messages_by_shard) == 1


def test_lagging_partition_limits_the_low_watermark_until_it_is_read(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.send_event("ana", "paid", "09:10")
    driver.send_event("ben", "cart", "11:00", topic="purchases")

    driver.run_route(max_records=1)
    assert read_shard_messages(driver)[-1] == Watermark((0,), parse_time_us("11:00"), parse_time_us("09:00"))
    assert not driver.get_route_state().is_caught_up

    driver.run_route()
    assert read_shard_messages(driver)[-1] == Watermark((0,), parse_time_us("11:00"), MAX_TIME_US)
    assert driver.get_route_state().is_caught_up


def test_idle_stage_commits_only_a_checkpoint_at_each_heartbeat(driver):
    driver.run_route()
    messages = read_shard_messages(driver)

    driver.clock.advance(HEARTBEAT_INTERVAL_S - 1)
    assert not driver.run_route()
    driver.clock.advance(2)
    assert driver.run_route()
    assert not driver.run_route()
    assert read_shard_messages(driver) == messages


def test_wall_clock_advances_the_watermark_in_whole_seconds(create_driver):
    driver = create_driver(clock="wall")
    driver.run_route()
    driver.clock.advance(0.5)
    driver.run_route()
    driver.clock.advance(0.75)
    driver.run_route()

    times_us = [message.max_event_time_us for message in read_shard_messages(driver)]
    assert times_us == [parse_time_us("12:00:00"), parse_time_us("12:00:01")]


def test_rejected_records_become_dead_letters_with_their_origin(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.send_event("ben", "cart", "09:00", topic="purchases")
    driver.send_record(b"not JSON", topic="purchases")
    driver.run_route()

    (dead_letter,) = read_dead_letters(driver)
    assert (dead_letter["topic"], dead_letter["offset"], dead_letter["record"]) == (
        "purchases",
        1,
        "not JSON",
    )
    assert dead_letter["received"] == "2026-01-01T12:00:00Z"
    assert InputCounts(read_count=3, rejected_count=1) in read_shard_messages(driver)


def test_future_dated_event_does_not_advance_the_watermark(driver):
    driver.send_event("ana", "cart", "09:00")
    driver.send_record(
        b'{"type": "signup_state", "user_id": "ben", "state": "cart", "timestamp": "2027-01-01"}'
    )
    driver.run_route()

    assert "future" in read_dead_letters(driver)[0]["reason"]
    assert driver.get_route_state().max_event_time_us == parse_time_us("09:00")


def test_restart_resumes_from_the_committed_offsets_and_event_time(driver):
    driver.send_event("ana", "cart", "10:00")
    driver.run_route()
    driver.send_event("ben", "cart", "09:00")
    driver.run_route(commit=False)
    driver.restart()
    driver.run_route()

    messages = read_shard_messages(driver)
    assert [message.read_count for message in messages if isinstance(message, InputCounts)] == [1, 1]
    assert messages[-1].max_event_time_us == parse_time_us("10:00")


def test_stop_offsets_limit_the_records_and_the_wall_clock(create_driver):
    driver = create_driver(clock="wall")
    driver.send_event("ana", "cart", "09:00")
    driver.send_event("ben", "cart", "09:00")
    set_stop_offsets(driver, {"signup-states": {0: 1}}, "12:01")

    driver.run_route()
    assert InputCounts(read_count=1, rejected_count=0) in read_shard_messages(driver)
    assert not driver.get_route_state().is_caught_up

    driver.clock.advance(600)
    driver.run_route()
    state = driver.get_route_state()
    assert state.positions["signup-states"] == {0: 1}
    assert state.max_event_time_us == parse_time_us("12:01")
    assert state.is_caught_up
