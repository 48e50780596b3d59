"""Histories and tombstones that have a UUID in upper case apply to the lower-case id that is decoded now."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from stream.config.rules import Rules
from stream.events.decode import Decoder
from stream.events.person_ids import to_uppercase_uuids
from tests.engine.test_erasure import make_tombstones
from tests.support.cluster import encode_signup_event
from tests.support.engine_driver import decode_events
from tests.support.event_builders import START, make_state
from tests.support.stage_driver import StageDriver

USER, DEVICE = "6F9619FF-8B86-4011-B42D-00C04FC964FF", "E621E1F8-C36C-495A-93FC-0C247A3E6E5F"


def send_events(driver, step, id_pairs):
    for user_id, anonymous_id in id_pairs:
        driver.send_record(encode_signup_event(user_id, step, anonymous_id=anonymous_id))
    driver.drain()


@pytest.mark.parametrize(
    ("stored_ids", "new_ids"),
    [
        pytest.param([(USER, None)], (USER, None), id="user"),
        pytest.param([(None, DEVICE)], (None, DEVICE), id="visitor"),
        pytest.param([(None, DEVICE)], (USER, DEVICE), id="visitor who is linked later"),
        pytest.param([(None, DEVICE), (USER, DEVICE)], (None, DEVICE), id="linked visitor"),
    ],
)
def test_stored_person_goes_on_counting(tmp_path, stored_ids, new_ids):
    driver, pack_events = StageDriver(tmp_path, shards=3), Decoder.pack_events

    def pack_in_upper_case(*arguments):
        decoded = pack_events(*arguments)
        return replace(decoded, events=replace(decoded.events, ids=to_uppercase_uuids(decoded.events.ids)))

    # The first batch of a shard starts its only search for such ids.
    send_events(driver, "other", [("ann", None)])
    with patch.object(Decoder, "pack_events", pack_in_upper_case):
        send_events(driver, "cart", stored_ids)
    assert {user_id for user_id, _ in driver.read_transitions()} <= {USER, None}
    for _ in range(2):
        driver.restart()
        send_events(driver, "paid", [new_ids])
        assert driver.read_step_counts() == {"cart": 1, "paid": 1}


def test_uppercase_tombstone_covers_the_lowercase_id():
    events = decode_events(Decoder(Rules()), [make_state(USER, "a", hour) for hour in (0, 1)])
    assert len(make_tombstones([f"u{USER}"], START).filter_erased(events)) == 1
