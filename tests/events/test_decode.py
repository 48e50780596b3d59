import json
from datetime import UTC, datetime

import numpy as np
import pytest

from stream.columnar.string_array import StringArray
from stream.common.time import HOUR_US, MAX_TIME_US, MIN_TIME_US
from stream.config.rules import Rules
from stream.events.batch import encode_attribute_sets
from stream.events.decode import Decoder

LEAD = {"type": "signup_state", "user_id": "ana", "timestamp": "2025-03-01T10:00:00Z", "state": "lead"}
PURCHASE = LEAD | {"type": "purchase", "state": None, "product": "iPad"}
TEN_O_CLOCK = datetime(2025, 3, 1, 10, tzinfo=UTC)


def encode_records(*records):
    return StringArray.from_strings(map(json.dumps, records))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b"", "not a JSON object"),
        (b"\xff\x00", "not a JSON object"),
        (b'{"type": "signup_state", "user_id": "a', "not valid JSON"),
        (LEAD | {"note": "x" * 2**20}, "larger than 1 MB"),
        (LEAD | {"type": "click"}, "type 'click' is not one of"),
        (LEAD | {"type": None, "state": None}, "type is missing"),
        (LEAD | {"state": " "}, "state is missing"),
        (LEAD | {"type": "identify"}, "anonymous_id is missing"),
        (LEAD | {"user_id": "undefined"}, "user_id and anonymous_id are both missing"),
        (LEAD | {"user_id": False}, "user_id 'false' is not an id"),
        (LEAD | {"user_id": 1e17}, "user_id '1e+17' is a rounded number"),
        (LEAD | {"timestamp": None}, "timestamp is missing"),
        (LEAD | {"timestamp": "2025-02-30"}, "timestamp '2025-02-30' is not a time"),
        (LEAD | {"timestamp": "0001-01-01"}, "timestamp '0001-01-01' is before 1900"),
        (LEAD | {"timestamp": "2026-01-01T01:00:00.000001Z"}, "is in the future"),
        (LEAD | {"state": {"os": "ios"}}, """state '{"os": "ios"}' is an object"""),
        (LEAD | {"state": "x" * 4097}, "longer than 4096 bytes"),
        (LEAD | {"state": "\ud800"}, "not valid UTF-8"),
        (json.dumps(LEAD).encode().replace(b"ana", b"\xc0\x80"), "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_is_rejected_with_reason_and_does_not_affect_others(driver, record, reason):
    rows, reasons = driver.decode_records(LEAD, record, PURCHASE, by="device")
    assert list(reasons) == [1]
    assert reason in reasons[1]
    assert rows == driver.decode_records(LEAD, PURCHASE, by="device")[0]


def test_unused_fields_are_not_validated(driver):
    rows, reasons = driver.decode_records(
        LEAD | {"value": "lots", "order_id": [1], "note": "\ud800" * 5000, "event": {}}
    )
    assert (rows, reasons) == driver.decode_records(LEAD)


def test_decode_json_does_not_modify_records(driver):
    records = encode_records(
        LEAD | {"state": 'é"', "currency": "usd"}, LEAD | {"state": "é", "timestamp": "no"}
    )
    original = records.to_bytes()
    Decoder(Rules()).decode_json(records, np.full(2, driver.now_us))
    assert records.to_bytes() == original


def test_numeric_and_string_ids_identify_the_same_user(driver):
    rows, _ = driver.decode_records(
        *(LEAD | {"user_id": user} for user in (7, "7", 7.0, " 7 ", "007", 2**70))
    )
    assert [row.person for row in rows] == ["u7"] * 4 + ["u007", f"u{2**70}"]


def test_max_event_time_is_capped_at_receipt_time_and_ignores_rejected_records():
    decoder, received_us = Decoder(Rules()), 1_700_000_000_000_000
    times_us = [received_us - 5, received_us + HOUR_US, received_us + HOUR_US + 1]
    decoded = decoder.decode_json(
        encode_records(*(LEAD | {"timestamp": time_us} for time_us in times_us)), np.full(3, received_us)
    )
    assert decoded.times_us.tolist() == [received_us - 5, received_us, MAX_TIME_US]
    assert (decoded.record_count, decoded.max_event_time_us) == (3, received_us)
    assert decoded.events.rows["time_us"].tolist() == times_us[:2]
    assert decoder.decode_json(encode_records(), np.full(0, received_us)).max_event_time_us == MIN_TIME_US


def test_configured_zone_applies_only_to_timestamps_without_offset(driver):
    times = ["2025-03-01 11:00", "2025-03-01T10:00Z", "20250301T050000-0500", 1740823200, 1740823200000]
    rows, _ = driver.decode_records(*(LEAD | {"timestamp": time} for time in times), zone="Europe/Paris")
    assert [row.time for row in rows] == [TEN_O_CLOCK] * 5


def test_amounts_round_half_to_even(driver):
    values = ["0.0000005", "0.0000015", "0.00000050001", "-19.99", "1.25e2", "123456789012.345678"]
    rows, _ = driver.decode_records(*(PURCHASE | {"value": value} for value in values))
    assert [row.amount for row in rows] == [0, 2, 1, -19_990_000, 125_000_000, 123_456_789_012_345_678]


def test_event_key_and_order_key_depend_on_event_id_and_order_line(driver):
    order = PURCHASE | {"order_id": 5, "line": 1}
    duplicate, overrides = (
        order | {"order_id": "5", "value": 9},
        [{"line": 2}, {"product": "iPod"}, {"order_id": 6}],
    )
    rows, _ = driver.decode_records(
        order | {"event_id": "e1"}, duplicate, *(order | override for override in overrides)
    )
    assert [row.event_key for row in rows[:2]] == [StringArray.from_strings(["e1"]).compute_hashes()[0], 0]
    assert rows[0].order_key == rows[1].order_key
    assert len({row.order_key for row in rows}) == 4


def test_attribute_sets_are_encoded_and_deduplicated(driver):
    records = encode_records(*[PURCHASE | {"currency": "usd", "paid": True}] * 2)
    rules = Rules(by="paid")
    events = Decoder(rules).decode_json(records, np.full(2, driver.now_us)).events
    values = {"type": "purchase", "product": "iPad", "currency": "USD", "paid": "true"}
    fields = [values.get(name, "") for name in rules.attribute_fields]
    assert (
        events.attribute_sets.to_bytes()
        == encode_attribute_sets([StringArray.from_strings([field]) for field in fields]).to_bytes()
    )


def test_mapped_fields_fall_back_to_native_fields(driver):
    mapping = {"user": "case", "time": "at", "event": "activity", "time_format": "%d.%m.%Y %Hh%M"}
    mapped = {"case": "ana", "at": "01.03.2025 10h00", "activity": "lead", "type": "other", "user_id": [1]}
    rows, reasons = driver.decode_records(mapped, LEAD, mapped | {"at": "soon"}, mapping=mapping)
    assert rows == driver.decode_records(LEAD, LEAD)[0]
    assert reasons[2].startswith("at 'soon' is not a time")


def test_event_name_is_a_state_unless_it_is_a_click_or_a_purchase(driver):
    record = {"user_id": 1, "timestamp": 1}
    rows, _ = driver.decode_records(record | {"event": "identify"}, record | {"event": "Purchase"})
    assert [row.attributes for row in rows] == [
        {"type": "signup_state", "state": "identify"},
        {"type": "purchase", "product": "(none)"},
    ]
