"""Builders for native events, and shortcuts that run a report on them. Times are in hours after `START`."""

import warnings
from datetime import UTC, datetime, timedelta

import polars as pl

import stream

START = datetime(2026, 1, 5, tzinfo=UTC)  # A Monday.


def make_timestamp(hour):
    return (START + timedelta(hours=hour)).isoformat()


def make_event(event_type, user, hour, **fields):
    return {"type": event_type, "user_id": user, "timestamp": make_timestamp(hour), **fields}


def make_state(user, name, hour, **fields):
    return make_event("signup_state", user, hour, state=name, **fields)


def make_click(user, ad, hour, **fields):
    return make_event("ad_click", user, hour, ad=ad, **fields)


def make_purchase(user, product, hour, **fields):
    return make_event("purchase", user, hour, product=product, **fields)


def make_states(user, sequence):
    """Return the signup states in `sequence`, where "a@0 b@2" is state `a` at hour 0 and state `b` at hour 2."""
    names_and_hours = (token.split("@") for token in sequence.split())
    return [make_state(user, name, float(hour)) for name, hour in names_and_hours]


def to_frame(events):
    return pl.DataFrame(events, infer_schema_length=None) if isinstance(events, list) else events


def run_report(events, **settings):
    """Return the report of `events`, ignoring warnings. The default funnel is a, b, c within 10 hours."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return stream.report(to_frame(events), **{"steps": "a,b,c", "window": "10h"} | settings)


def run_funnel_report(events, **settings):
    return run_report(events, **settings).funnels[0]


def get_reached_counts(funnel):
    return [step.reached for step in funnel.steps]
