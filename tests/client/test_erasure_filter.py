"""Which raw records an erasure request covers."""

import json

import pytest

from stream.client.erasure_filter import ErasureFilter
from stream.columnar.string_array import StringArray
from stream.config.rules import Rules
from stream.engine.erasure import ErasureRequest, hash_ids
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.dead_letters import encode_dead_letter
from stream.protocol.records import OutputBatch, TopicPartition

TOKEN = "0123456789abcdef" * 2
PARTITION = TopicPartition("signup-states", 0)
UNTIL_S = 1_767_225_600
UUID = "6F9619FF-8B86-4011-B42D-00C04FC964FF"
HASHES = hash_ids(StringArray.from_strings(["u7", "uana@example.com", f"u{UUID}"]), TOKEN).tobytes()
REQUEST = ErasureRequest(HASHES, UNTIL_S * 10**6, keeps_counts=False)


@pytest.fixture(scope="module")
def erasure_filter():
    generation = Generation(1, Rules().model_dump_json(), (PARTITION.topic,), 0)
    return ErasureFilter(Catalog(1, TOKEN, 1, {1: generation}, 1), [REQUEST])


def filter_events(erasure_filter, *events):
    records = [json.dumps({"timestamp": UNTIL_S} | event).encode() for event in events]
    values, _ = erasure_filter.filter_output(OutputBatch(PARTITION, records)).to_string_arrays()
    return list(map(json.loads, values.to_bytes()))


@pytest.mark.parametrize(
    ("record", "is_erased"),
    [
        (b'{"type": "unknown", "user_id": 7}', True),
        (b'{"type": "purchase", "userId": "7"}', True),
        (b'{"type": "signup_state", "state": "lead", "user_id": [7], "timestamp": 1767225600}', True),
        (b'{"type": "alias", "user_id": "bo", "previous_id": "7"}', True),
        (b'{"user_id": 7, "email": "a@exa', True),
        (b"{'user_id': '7'}", True),
        (b"\xff,ana@example.com,lead", True),
        (b'{"type": "purchase", "value": 7}', False),
        (b'{"user_id": 77, "value": 7, ', False),
        (b'{"type": "unknown", "user_id": "bo", "referrer": "ana@example.com"}', False),
    ],
)
def test_dead_letter_is_erased_if_it_names_the_person_and_predates_the_request(
    erasure_filter, record, is_erased
):
    earlier, later = (
        encode_dead_letter(record, "invalid", PARTITION, 0, REQUEST.until_us + delay_us)
        for delay_us in (0, 1)
    )
    assert erasure_filter.redact_dead_letters([earlier, later]) == (
        [later] if is_erased else [earlier, later]
    )


def test_tombstone_of_an_uppercase_uuid_covers_both_letter_cases(erasure_filter):
    events = [{"event": "lead", "user_id": user_id} for user_id in (UUID, UUID.lower(), "bo")]
    assert [event["user_id"] for event in filter_events(erasure_filter, *events)] == [
        "bo",
        *[REQUEST.surrogate_id[1:]] * 2,
    ]


@pytest.mark.parametrize(("user_id", "previous_id"), [("7", "bo"), ("bo", "7")])
def test_late_alias_is_stored_without_the_erased_id(erasure_filter, user_id, previous_id):
    (alias,) = filter_events(
        erasure_filter, {"type": "alias", "user_id": user_id, "previous_id": previous_id}
    )
    assert (alias["type"], alias["user_id"], alias["previous_id"]) == (
        "alias",
        REQUEST.surrogate_id[1:],
        "bo",
    )
