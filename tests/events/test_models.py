"""The event models are the reference for the value rules, and the compiled decoder must agree with them."""

from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from stream.common.time import HOUR_US, to_microseconds
from stream.config.rules import CORE_FIELDS
from stream.events.models import MODELS, Activity

EDGE_CASES = [
    None,
    "",
    " ",
    "null",
    "NULL",
    "[object Object]",
    "NaN",
    float("nan"),
    True,
    "False",
    [],
    {"a": 1},
]
EDGE_CASES += [
    "\ud800",
    "x" * 4096,
    "é" * 2049,
    " 7.00 ",
    "007",
    7.0,
    1e16,
    "1.2E+15",
    "1e5",
    "\xa0x\0",
    "-.0",
]
valid_scalars = st.sampled_from(["ana", "Bo", "é😀", 7, 2**70])
any_values = valid_scalars | valid_scalars | st.sampled_from(EDGE_CASES) | st.text(max_size=3)
numbers = st.from_regex(r"[+-]?[0-9]{0,13}(\.[0-9]{0,9})?([eE][+-]?[0-9]{0,2})?", fullmatch=True)
zones = st.none() | st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
datetimes = st.datetimes(datetime(1899, 1, 1), datetime(2027, 1, 1), timezones=zones)  # noqa: DTZ001
iso_like = st.from_regex(
    r"(1900|2000|2023|2024)(-(0[0-4]|1[23])-(0[01]|2[89]|3[01])|0229)"
    r"([Tt ](09|23|24):?(00|59|60)(:?(00|59|60)([.,][0-9]{0,9})?)?( ?([Zz]|UTC|[+-](05|24)(:?(30|60))?))?)?",
    fullmatch=True,
)
times = datetimes.map(datetime.isoformat) | iso_like | numbers | st.integers(-(10**16), 10**16) | any_values
amounts = (
    numbers | st.floats() | st.sampled_from(["999999999999.9999994", "999999999999.9999995"]) | any_values
)
VALID_FIELDS = {"timestamp": 1, "user_id": 1, "anonymous_id": 2, "state": "s", "ad": "a", "product": "p"}
FIELD_STRATEGIES = {
    name: any_values for model in MODELS.values() for name in model.model_fields if name != "type"
}
FIELD_STRATEGIES |= {"timestamp": times, "cost": amounts, "value": amounts}
field_overrides = st.sampled_from([*FIELD_STRATEGIES, *["timestamp", "value"] * 4]).flatmap(
    lambda name: st.tuples(st.just(name), FIELD_STRATEGIES[name])
)


@pytest.mark.slow
@settings(max_examples=1000, derandomize=True, deadline=None)
@given(st.sampled_from(list(MODELS)), st.lists(field_overrides, min_size=1, max_size=3))
@example("purchase", [("timestamp", -99_999_999_999)])
@example("purchase", [("currency", "usd é")])
@example("signup_state", [("timestamp", "2024-01-01T24:00")])
@example("ad_click", [("currency", True)])
def test_decoder_agrees_with_the_models(driver, event_type, overrides):
    record = {"type": event_type, **VALID_FIELDS, **dict(overrides)}
    rows, reasons = driver.decode_records(record)
    try:
        event = MODELS[event_type].model_validate(record)
    except ValidationError:
        assert list(reasons) == [0]
        return
    time = event.timestamp.replace(tzinfo=event.timestamp.tzinfo or UTC)
    if to_microseconds(time) > driver.now_us + HOUR_US:
        assert "in the future" in reasons[0]
        return
    assert not reasons
    assert {row.time for row in rows} == {time}
    links = [(f"a{event.anonymous_id}", f"u{event.user_id}")] if event.user_id and event.anonymous_id else []
    if event_type == "alias":
        # An alias of an id to itself is a link, which replaces an equal one.
        prefix = "a" if event.previous_id == event.user_id else "u"
        links = list(dict.fromkeys([(prefix + event.previous_id, f"u{event.user_id}"), *links]))
    assert [(row.person, row.other) for row in rows if row.attributes is None] == links
    assert len(rows) == len(links) + isinstance(event, Activity)
    if isinstance(event, Activity):
        row, attributes = rows[-1], event.model_dump(include=set(CORE_FIELDS), exclude_none=True)
        assert row.attributes == attributes
        assert row.person == (f"u{event.user_id}" if event.user_id else f"a{event.anonymous_id}")
        assert row.amount == (vars(event).get("value") or vars(event).get("cost") or 0) * 10**6
        assert bool(row.event_key) == bool(event.event_id)
        assert bool(row.order_key) == any(map(vars(event).get, ("order_id", "referrer_host")))


@pytest.mark.parametrize(("currency", "expected"), [(" usd ", "USD"), ("zł", "Zł"), ("", None)])
def test_currency_is_upper_cased_in_ascii_only(currency, expected):
    event = MODELS["purchase"].model_validate({"type": "purchase", **VALID_FIELDS, "currency": currency})
    assert event.currency == expected
