"""Every component that decides whether an event is accepted must agree with the worker, live steps included."""

import asyncio
import json

import numpy as np
import pytest

from stream.admin.dead_letters import DeadLetterFilter, read_dead_letter_topic, resend_dead_letters
from stream.admin.preflight import run_preflight
from stream.broker import open_broker
from stream.client.bootstrap import get_input_topics
from stream.columnar.string_array import StringArray
from stream.config.loader import load_settings
from stream.errors import StateError
from stream.events.marking import mark_segment
from stream.events.readers.event_reader import read_events
from stream.events.transform_decoder import create_decoder
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from stream.transforms.live_recipe import attach_live_recipe
from tests.support.polling import wait_until
from tests.support.threaded_server import ThreadedServer

RECIPE = """
steps:
  - {transform: {name: filter, where: "CAST(seats AS INTEGER) > 0"}, reads: seats}
  - transform: {name: derive, columns: {state: "NULLIF(state, 'internal')"}}
"""
VALID_EVENT = {"user_id": "ana", "timestamp": "2025-03-01T10:00:00Z", "state": "lead", "seats": 1}
RECORDS = [
    json.dumps(VALID_EVENT | overrides).encode()
    for overrides in ({}, {"timestamp": "soon"}, {"seats": "many"}, {"seats": 0}, {"state": "internal"})
]
# Record 0 is accepted, and record 3 is dropped by a step without being rejected.
EXPECTED_REASON_PREFIXES = {
    1: "timestamp 'soon' is not a time",
    2: "the live step",
    4: "after the live steps,",
}


@pytest.fixture
def recipe_path(write_file):
    return write_file(RECIPE, "live.yaml")


@pytest.fixture
def settings(recipe_path):
    return attach_live_recipe(load_settings(live_recipe=recipe_path))


@pytest.fixture
def decoder(settings):
    return create_decoder(settings.rules, settings.get_live_transform(settings.rules))


@pytest.fixture
def expected_reasons(driver, decoder):
    """The rejection reasons for `RECORDS` by index, from the call that the worker makes."""
    decoded = decoder.decode_json(StringArray.from_bytes(RECORDS), np.full(len(RECORDS), driver.now_us))
    return dict(decoded.rejected)


def test_live_steps_reject_events_that_pass_validation(expected_reasons):
    assert expected_reasons.keys() == EXPECTED_REASON_PREFIXES.keys()
    for index, prefix in EXPECTED_REASON_PREFIXES.items():
        assert expected_reasons[index].startswith(prefix)


def test_find_errors_agrees_with_decode_json_across_mappings(driver, decoder):
    message = {"type": "track", "userId": "bo", "event": "lead", "timestamp": 1, "properties": {"seats": "x"}}
    segment_records = mark_segment(StringArray.from_strings([json.dumps(message)])).to_bytes()
    records = StringArray.from_bytes(segment_records + RECORDS)
    received_us = np.full(records.size, driver.now_us)
    rejections, _ = decoder.find_errors(records, received_us)
    assert rejections == decoder.decode_json(records, received_us).rejected
    assert [rejection.index for rejection in rejections] == [0, 2, 3, 5]


def test_missing_transform_raises_unless_it_is_optional(driver, settings):
    records, received_us = StringArray.from_bytes(RECORDS), np.full(len(RECORDS), driver.now_us)
    with pytest.raises(StateError, match="set live_recipe"):
        create_decoder(settings.rules).find_errors(records, received_us)
    rejections, _ = create_decoder(settings.rules, require_transform=False).find_errors(records, received_us)
    assert [rejection.index for rejection in rejections] == [1]


def test_file_reader_rejects_the_same_records(driver, settings, write_file, expected_reasons):
    path = write_file(b"\n".join(RECORDS), "events.jsonl")
    transform = settings.get_live_transform(settings.rules)
    [chunk] = read_events(path, settings.rules, now_us=driver.now_us, transform=transform)
    assert dict(chunk.rejected) == expected_reasons


@pytest.mark.integration
def test_http_response_worker_and_resend_reject_the_same_records(tmp_path, recipe_path, expected_reasons):
    with ThreadedServer(tmp_path / "data", live_recipe=recipe_path) as server:
        response = server.client.post("api/events", content=b"\n".join(RECORDS)).raise_for_status().json()
        assert {entry["index"]: entry["reason"] for entry in response["rejected"]} == expected_reasons

        settings = server.context.settings
        broker = open_broker(settings)

        async def read_worker_reasons():
            return {
                RECORDS.index(dead_letter.original_record): dead_letter.reason
                async for batch in read_dead_letter_topic(broker, DeadLetterFilter())
                for dead_letter in batch
            }

        def assert_worker_agrees():
            assert asyncio.run(read_worker_reasons()) == expected_reasons

        wait_until(assert_worker_agrees)

        resend_reasons = {}

        def on_reject(dead_letter, reason):
            resend_reasons[RECORDS.index(dead_letter.original_record)] = reason

        batches = read_dead_letter_topic(broker, DeadLetterFilter())
        result = asyncio.run(resend_dead_letters(settings, broker, batches, on_reject))
        assert (result.sent, resend_reasons) == (0, expected_reasons)


async def test_preflight_rejects_the_same_records(kafka, namespace, recipe_path, expected_reasons):
    settings = attach_live_recipe(load_settings(kafka=kafka, namespace=namespace, live_recipe=recipe_path))
    broker, topic = open_broker(settings), get_input_topics(settings)[0]
    await broker.create_topics([TopicSpec(topic, 1)])
    try:
        await broker.send_batches(OutputBatch(TopicPartition(topic, 0), RECORDS))
        [sample] = (await run_preflight(settings)).samples
    finally:
        await broker.delete_topics([topic])
    assert sample.reasons == dict.fromkeys(expected_reasons.values(), 1)


async def test_preflight_reports_invalid_fields_and_absent_paths(kafka, namespace):
    mapping = {"fields": {"value": {"field": "price", "times": "qty"}}}
    settings = load_settings(kafka=kafka, namespace=namespace, mapping=mapping)
    broker, topic = open_broker(settings), get_input_topics(settings)[0]
    record = json.dumps(VALID_EVENT | {"type": "purchase", "price": "free"}).encode()
    await broker.create_topics([TopicSpec(topic, 1)])
    try:
        await broker.send_batches(OutputBatch(TopicPartition(topic, 0), [record]))
        messages = "\n".join(finding.message for finding in (await run_preflight(settings)).findings)
    finally:
        await broker.delete_topics([topic])
    assert "value 'free' is not an amount" in messages
    assert f"{topic} has no column 'qty'" in messages
