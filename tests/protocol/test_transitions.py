"""The serialized form of transitions, which consumers depend on."""

import json
from datetime import timedelta

import msgspec
import pytest

from stream.common.time import to_microseconds
from stream.config.rules import Rules
from stream.engine.shard import Shard
from stream.engine.transitions import TransitionCollector
from stream.events.decode import Decoder
from stream.protocol.transition_json import TransitionSerializer
from stream.protocol.transitions import Transition, decode_transition, retract_record
from tests.support.engine_driver import decode_events
from tests.support.event_builders import START, make_state

RULES = Rules(
    funnels=[
        {"name": "f", "steps": "a,b", "window": "2h"},
        {"name": "g", "steps": "a,b", "window": "2h", "hold": "sku"},
    ],
    by="device",
)
EVENTS = [
    make_state('é"', "a", 0, device="phone"),
    make_state('é"', "b", 0.0001),
    make_state(None, "a", 1, anonymous_id="v", sku="x"),
]
GOLDEN_RECORDS = [
    '{"id":"1f754fb841bddc86e7b10f75a0818c6e","funnel":"f","from":null,"to":"a","user_id":"é\\u0022",'
    '"anonymous_id":null,"timestamp":"2026-01-05T00:00:00Z","wait_s":null,"segment":{"device":"phone"},'
    '"generation":3,"retracted":false}',
    '{"id":"bad08265156ba5231f899e26ba7b8003","funnel":"f","from":"a","to":"b","user_id":"é\\u0022",'
    '"anonymous_id":null,"timestamp":"2026-01-05T00:00:00.360Z","wait_s":0.360,"segment":{"device":"phone"},'
    '"generation":3,"retracted":false}',
    '{"id":"fecc7b102f353e5010aafa52ed4fbd9b","funnel":"f","from":null,"to":"a","user_id":null,'
    '"anonymous_id":"v","timestamp":"2026-01-05T01:00:00Z","wait_s":null,"segment":{"device":"(none)"},'
    '"generation":3,"retracted":false}',
    '{"id":"16e8f43c0172df97fa420b9e884011b6","funnel":"f","from":"a","to":"(timed out)","user_id":null,'
    '"anonymous_id":"v","timestamp":"2026-01-05T03:00:00Z","wait_s":7200,"segment":{"device":"(none)"},'
    '"generation":3,"retracted":false}',
    '{"id":"3ae98a7a4382633b1044daff1dcc8e43","funnel":"g","from":null,"to":"a","user_id":null,'
    '"anonymous_id":"v","timestamp":"2026-01-05T01:00:00Z","wait_s":null,"segment":{"device":"(none)"},'
    '"held":{"sku":"x"},"generation":3,"retracted":false}',
    '{"id":"2dd3c5d435ae17fcad4bbc7abba9fa85","funnel":"g","from":"a","to":"(timed out)","user_id":null,'
    '"anonymous_id":"v","timestamp":"2026-01-05T03:00:00Z","wait_s":7200,"segment":{"device":"(none)"},'
    '"held":{"sku":"x"},"generation":3,"retracted":false}',
]


@pytest.fixture(scope="module")
def batches():
    shard = Shard(RULES)
    collector = TransitionCollector(shard)
    shard.add_events(decode_events(Decoder(RULES), EVENTS))
    shard.advance_to(shard.get_latest_version(to_microseconds(START + timedelta(hours=4))), collector)
    return collector.take_batches()


@pytest.fixture(scope="module")
def serializer():
    return TransitionSerializer(RULES, generation=3)


def serialize_values(serializer, batches):
    return [value for batch in batches for value in serializer.serialize(batch).values.to_bytes()]


def test_serialized_records_match_golden_bytes(serializer, batches):
    assert serialize_values(serializer, batches) == [record.encode() for record in GOLDEN_RECORDS]
    keys = [key for batch in batches for key in serializer.serialize(batch).keys.to_list()]
    assert keys == ['é"'] * 2 + ["v"] * 4


def test_record_with_held_value_has_exactly_the_schema_fields(serializer, batches):
    record = json.loads(serialize_values(serializer, batches)[-1])
    assert set(record) == {field.encode_name for field in msgspec.structs.fields(Transition)}


def test_decoded_records_match_columns(serializer, batches):
    for batch in batches:
        transitions = list(map(decode_transition, serialize_values(serializer, [batch])))
        assert [transition.id for transition in transitions] == serializer.compute_ids(batch)
        assert [transition.person_id for transition in transitions] == batch.person_ids.to_bytes()
        assert [transition.source_time_us for transition in transitions] == (
            batch.time_us - batch.wait_us
        ).tolist()


def test_retraction_differs_only_in_retracted_flag(serializer, batches):
    expected = [record.replace('"retracted":false', '"retracted":true').encode() for record in GOLDEN_RECORDS]
    assert serialize_values(serializer, [batch.to_retractions() for batch in batches]) == expected
    assert [retract_record(record.encode()) for record in GOLDEN_RECORDS] == expected
