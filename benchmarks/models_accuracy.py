"""Measure forecasts against actual conversions, on generated traffic and on two public data sets.

Each forecast is fitted with the default settings, from a separate aggregation of the events up to its origin.
"""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.analytics.loading import load_source
from stream.models import fit_and_forecast
from stream.models.forecast.baselines import BaselineForecaster
from stream.models.intervals import Interval
from stream.models.survival.training_data import TrainingData
from stream.traffic import Drop, Traffic

BPI_STEPS = ("A_SUBMITTED", "A_PREACCEPTED", "A_ACCEPTED", "A_FINALIZED", "A_ACTIVATED")
# The last day whose 30-day window ends inside the log. It is a Monday.
BPI_LAST_ORIGIN = datetime(2012, 2, 13, tzinfo=UTC)
OLIST_FIRST_ORIGIN = datetime(2018, 1, 15, tzinfo=UTC)
_PLAIN_TRAFFIC = {"clicking_share": 0, "anonymous_share": 0, "late_share": 0, "duplicate_share": 0}


class AccuracyScore(NamedTuple):
    """The errors are weighted absolute percentage errors, as fractions."""

    error: float
    bias: float
    coverage: float
    kaplan_meier_error: float

    def __str__(self):
        return "error {:.1%}, bias {:+.1%}, interval coverage {:.0%}; Kaplan-Meier error {:.1%}".format(*self)


def score_forecasts(cases):
    """Return the accuracy over `cases`, each a snapshot and its actual conversions. A missing forecast counts as 0."""
    rows = []
    for snapshot, actual in cases:
        funnel = snapshot.rules.funnels[0]
        forecast = fit_and_forecast(snapshot, funnel) or Interval(0, 0, 0)
        baseline = BaselineForecaster(TrainingData(snapshot, funnel)).forecast_by_kaplan_meier()
        rows.append((forecast.expected, forecast.low <= actual <= forecast.high, baseline, actual))
    expected, is_covered, baseline, actual = np.array(rows).T
    error, baseline_error = (np.abs(values - actual).sum() / actual.sum() for values in (expected, baseline))
    return AccuracyScore(error, expected.sum() / actual.sum() - 1, is_covered.mean(), baseline_error)


def build_cases(events, steps, window_days, origins, **settings):
    """Yield a case for each of `origins`. In `events`, a user must enter once and never skip one of `steps`."""
    entry_time, conversion_time = (
        pl.col("time").filter(pl.col("event") == step).min() for step in (steps[0], steps[-1])
    )
    users = events.group_by("user").agg(entered=entry_time, converted=conversion_time)
    converters = users.filter(pl.col("converted") - pl.col("entered") <= timedelta(window_days))
    settings |= {
        "user": "user",
        "time": "time",
        "event": "event",
        "steps": steps,
        "window": f"{window_days}d",
    }
    for origin in origins:
        actual = converters.filter(pl.col("entered") <= origin, pl.col("converted") > origin).height
        yield load_source(events, as_of=origin.isoformat(), **settings).snapshot, actual


def load_bpi_cases(data_directory, days_earlier=0):
    log = pl.read_csv(data_directory / "bpi-2012.csv.gz", try_parse_dates=True)
    events = log.select(user="case", time="timestamp", event="activity")
    origins = [BPI_LAST_ORIGIN - timedelta(days_earlier + 7 * week) for week in range(17)]
    return build_cases(events, BPI_STEPS, 30, origins, exits="A_DECLINED,A_CANCELLED")


def load_olist_cases(data_directory, days_earlier=0):
    events = pl.concat(
        pl.read_csv(data_directory / file_name, try_parse_dates=True).select(
            user="mql_id", time=pl.col(time_column).cast(pl.Datetime("us", "UTC")), event=pl.lit(event)
        )
        for file_name, time_column, event in (
            ("olist-leads.csv", "first_contact_date", "lead"),
            ("olist-deals.csv", "won_date", "won"),
        )
    )
    origins = [OLIST_FIRST_ORIGIN + timedelta(14 * index - days_earlier) for index in range(13)]
    return build_cases(events, ("lead", "won"), 90, origins)


def generate_cases(runs, people=20_000, dropped_step=None, history_days=None):
    """Yield `runs` cases of generated traffic, by default with about two months of history.

    The rate of `dropped_step` falls by 30% ten days before the origin.
    """
    for seed in range(runs):
        days = history_days or 60 + seed % 7
        drop = dropped_step and Drop(dropped_step, days - 10, 0.7)
        traffic = Traffic(people=people, days=days, seed=seed, drop=drop, **_PLAIN_TRAFFIC)
        is_in_window = pl.col("complete") - pl.col("session") <= timedelta(30)
        actual = traffic.outcomes().filter(pl.col("complete") > traffic.end, is_in_window).height
        yield load_source(traffic.events(), as_of=traffic.end.isoformat(), by="device").snapshot, actual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory with bpi-2012.csv.gz and the two Olist files")
    parser.add_argument("--runs", type=int, default=300)
    options = parser.parse_args()
    print("steady:", score_forecasts(generate_cases(options.runs)))
    for step in Traffic.steps[1:]:
        print(f"drop at {step}:", score_forecasts(generate_cases(options.runs // 10, 35_000, step)))
    for days in (3, 7, 14):
        score = score_forecasts(generate_cases(options.runs // 10, 1_000 * days, history_days=days))
        print(f"{days} days of history:", score)
    if options.data:
        for days_earlier in range(7):
            score = score_forecasts(load_bpi_cases(options.data, days_earlier))
            print(f"BPI, {BPI_LAST_ORIGIN - timedelta(days_earlier):%A}s:", score)
        for days_earlier in (0, 7, 14):
            score = score_forecasts(load_olist_cases(options.data, days_earlier))
            print(f"Olist, from {OLIST_FIRST_ORIGIN - timedelta(days_earlier):%d %B}:", score)


if __name__ == "__main__":
    main()
