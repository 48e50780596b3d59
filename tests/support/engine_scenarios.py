"""Hypothesis strategies for rules and events. The domains are small, so that ids, names and timestamps collide."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st

from stream.common.time import MICROSECOND
from stream.config.funnel import Funnel
from stream.config.rules import Rules

HOUR = timedelta(hours=1)
# Each start time is a few hours before a midnight, and most are also near a DST change or a leap day.
ZONES_AND_START_TIMES = [
    ("Europe/Paris", datetime(2025, 3, 29, 20, tzinfo=UTC)),
    ("America/New_York", datetime(2025, 11, 2, 1, tzinfo=UTC)),
    ("Australia/Lord_Howe", datetime(2025, 4, 5, 11, tzinfo=UTC)),
    ("UTC", datetime(2024, 2, 29, 20, tzinfo=UTC)),
    ("UTC", datetime(1969, 12, 31, 20, tzinfo=UTC)),
]
USERS = ["7", "70", 'é"\\\n\x01😀x']
ANONYMOUS_IDS = ["7", 'v\t"w']
STEPS = [
    "a,b",
    "a,b,c",
    "a,a",
    "a,b,a",
    "a,a,b",
    "a,b,b,c",
    "ad_click,a,purchase",
    "purchase,b",
    "a,purchase",
    "purchase,purchase",
    'A,q"\\',
]
STATES = ["a", "a", "a", " A ", "b", "b", "b", "c", "x", "y", "other", "purchase", 'q"\\']
DIMENSIONS = ["device", "weekday", "hour", "campaign", "channel", "ad"]
AMOUNTS = ["0.1", "19.999999", "-5.25", "999999999999.999999"]


@dataclass(frozen=True)
class EngineScenario:
    rules: Rules
    events: list
    as_of: datetime


def _optional_values(*values, none_weight=1):
    return st.sampled_from([None] * none_weight + list(values))


def _time_offsets(hour_count):
    jitter_us = st.sampled_from([0, 0, 0, 0, 0, 0, 1, -1, 250_000])
    return st.builds(timedelta, hours=st.sampled_from(range(hour_count)), microseconds=jitter_us)


_COMMON_FIELDS = {
    "device": _optional_values("phone", 'ta"blet\\'),
    "campaign": _optional_values("spring", "fall", none_weight=3),
}
_MONEY_FIELDS = {"company": _optional_values("Acme", "Bolt"), "currency": _optional_values("USD", "EUR")}
_FIELDS_BY_TYPE = {
    "signup_state": {
        "state": st.sampled_from(STATES),
        "is_touch": _optional_values(True, none_weight=2),
        "referrer_host": _optional_values("google.com", "google.com", "t.co"),
        "channel": _optional_values("organic"),
        **_COMMON_FIELDS,
    },
    "ad_click": {
        "ad": st.sampled_from(["banner", "video"]),
        "channel": _optional_values("search"),
        "cost": _optional_values(*AMOUNTS),
        "state": _optional_values("a", none_weight=3),
        **_COMMON_FIELDS,
        **_MONEY_FIELDS,
    },
    "purchase": {
        "product": st.sampled_from(["pen", "ink", "(none)"]),
        "value": _optional_values(*AMOUNTS),
        "order_id": _optional_values("o1", "o1", "o2"),
        "is_refund": _optional_values(True, none_weight=5),
        "line": _optional_values("2", none_weight=3),
        **_COMMON_FIELDS,
        **_MONEY_FIELDS,
    },
    "identify": {},
}
_EVENTS_BY_TYPE = {
    event_type: st.fixed_dictionaries({"type": st.just(event_type), **fields})
    for event_type, fields in _FIELDS_BY_TYPE.items()
}
_TYPE_DISTRIBUTIONS = [
    ["signup_state"] * 9 + ["identify"],
    ["signup_state", "signup_state", "identify"],
    ["signup_state"] * 5 + ["ad_click"] * 2 + ["purchase"] * 2 + ["identify"],
    ["signup_state", "ad_click", "ad_click", "purchase", "purchase"],
]


@st.composite
def funnels(draw, name):
    return Funnel(
        name=name,
        steps=draw(st.sampled_from(STEPS)),
        exits=draw(st.sampled_from(["x,y", "y,x", "x", ""])),
        window=draw(st.sampled_from([2, 1, 3, 6])) * HOUR,
    )


@st.composite
def scenarios(draw):
    zone, start = draw(st.sampled_from(ZONES_AND_START_TIMES))
    rules = Rules(
        funnels=[draw(funnels("first")), draw(funnels('sec"ond'))],
        by=draw(st.lists(st.sampled_from(DIMENSIONS), unique=True, max_size=3)),
        zone=zone,
        lookback=draw(st.sampled_from([1, 3, 24])) * HOUR,
    )
    offsets = _time_offsets(draw(st.sampled_from([10, 6, 3])))
    event_types = st.sampled_from(draw(st.sampled_from(_TYPE_DISTRIBUTIONS)))
    users = st.sampled_from(draw(st.sampled_from([USERS, USERS[:2], USERS[2:]])))
    event_ids = _optional_values("e1", "e2", "e3", none_weight=draw(st.sampled_from([30, 8, 1])))
    events = []
    for _ in range(draw(st.sampled_from([30, 20, 12, 6]))):
        event = draw(_EVENTS_BY_TYPE[draw(event_types)]) | {"timestamp": (start + draw(offsets)).isoformat()}
        event["event_id"] = draw(event_ids)
        has_user_id, has_anonymous_id = draw(st.sampled_from([(1, 0)] * 8 + [(0, 1)] * 6 + [(1, 1)]))
        if has_user_id or event["type"] == "identify":
            event["user_id"] = draw(users)
        if has_anonymous_id or event["type"] == "identify":
            event["anonymous_id"] = draw(st.sampled_from(ANONYMOUS_IDS))
        events.append({name: value for name, value in event.items() if value is not None})
    # Some events are delivered twice.
    events += [dict(event) for event in draw(st.lists(st.sampled_from(events), max_size=2))]
    # The as-of time is often the last microsecond of a window, or the first one after it.
    as_of = datetime.fromisoformat(draw(st.sampled_from(events))["timestamp"]) + rules.funnels[0].window
    as_of += draw(st.sampled_from([MICROSECOND, timedelta(), -HOUR, 3 * HOUR, 12 * HOUR]))
    return EngineScenario(rules, events, as_of)
