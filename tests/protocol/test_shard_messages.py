"""Stored event rows open under the attribute fields of this release."""

import numpy as np
import pytest

from stream.config.rules import CORE_FIELDS, Rules
from stream.errors import StateError
from stream.events.decode import Decoder
from stream.protocol.shard_messages import pack_rows
from tests.support.engine_driver import decode_events
from tests.support.event_builders import make_purchase, make_state

EVENTS = [make_state("ana", "cart", 0, device="phone"), make_purchase("ana", "pen", 1)]


def decode_batch(rules):
    return decode_events(Decoder(rules), EVENTS)


def pack_batch(rules):
    events = decode_batch(rules)
    [message] = pack_rows(events, np.arange(len(events.rows)), rules.attribute_fields)
    return message


def test_rows_stored_without_shadow_fields_open_under_settings_that_name_type_or_state():
    message, rules = pack_batch(Rules(by="device")), Rules(by="state,device,type")
    assert message.fields == (*CORE_FIELDS, "device", "landing_page")
    events = message.to_events(rules.attribute_fields)
    assert events.attribute_sets.to_bytes() == decode_batch(rules).attribute_sets.to_bytes()


def test_rows_stored_with_other_properties_are_refused():
    with pytest.raises(StateError, match="replay --switch"):
        pack_batch(Rules()).to_events(Rules(by="state,device").attribute_fields)
