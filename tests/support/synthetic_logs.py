"""Two-step event logs with specified durations, and helpers that fit models from them."""

import numpy as np
import polars as pl

from stream.analytics.loading import load_source
from stream.common.time import DAY_US
from stream.models import fit_model

# Day 0 of every log, which is a Friday.
START_US = 12_006 * DAY_US


def build_log(entry_days, duration_days, **properties):
    """Return an `in` event at each of `entry_days`, and an `out` event `duration_days` later unless that is NaN."""
    people = pl.DataFrame({"entry": entry_days, "duration": duration_days, **properties})
    people = people.with_row_index("user_id").with_columns(pl.col("duration").cast(pl.Float64).fill_nan(None))
    events = pl.concat(
        people.with_columns(state=pl.lit(state), day=day.cast(pl.Float64))
        for state, day in (("in", pl.col("entry")), ("out", pl.col("entry") + pl.col("duration")))
    )
    timestamp = (pl.col("day") * DAY_US).round().cast(pl.Int64) + START_US
    return events.drop_nulls("day").select(
        "user_id", "state", *properties, timestamp=timestamp, type=pl.lit("signup_state")
    )


def load_snapshot_at(events, day, **settings):
    """Return the aggregates of `events` as of `day`."""
    return load_source(
        events, as_of=START_US + round(day * DAY_US), **{"steps": "in,out"} | settings
    ).snapshot


def fit_first_funnel(snapshot):
    return fit_model(snapshot, snapshot.rules.funnels[0])


def sample_durations(rng, count, rate, median_days, log_std=0.6):
    """Return `count` durations in days: lognormal with probability `rate`, and otherwise NaN."""
    return np.where(rng.random(count) < rate, median_days * rng.lognormal(0, log_std, count), np.nan)
