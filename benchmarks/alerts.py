"""Measure the false positive rate of drop alerts, and their delay after a 30% drop, against a daily threshold.

The baseline is a threshold on each step's daily count divided by the previous step's, evaluated at midnight. The
thresholds are tuned on the same steady runs, so that 1 in 20 of those runs crosses one.
"""

import argparse
from datetime import timedelta

import numpy as np
import polars as pl

from stream.analytics.loading import aggregate_files
from stream.config.rules import Rules
from stream.models.alerts import alerts_in
from stream.traffic import Drop, Traffic

# The warm-up provides the detector's baseline, and lets the funnel reach a steady state.
WARM_UP_DAYS, MONITORED_DAYS, DROP_DAYS = 21, 30, 14
FALSE_POSITIVE_RATE = 0.05
_PLAIN_TRAFFIC = {"clicking_share": 0, "anonymous_share": 0, "duplicate_share": 0, "late_share": 0}


def build_traffic(daily_entries, days, seed, drop=None):
    return Traffic(people=int(daily_entries * days), days=days, seed=seed, drop=drop, **_PLAIN_TRAFFIC)


def evaluate_traffic(traffic):
    """Return the firing alerts for `traffic` after the warm-up, and its rates by (step, day)."""
    events, days = traffic.events().drop_nulls("state"), int(traffic.days)
    alerts = alerts_in(aggregate_files(events, Rules(by="device")).snapshot, days=days - WARM_UP_DAYS)
    day = (pl.col("timestamp").str.to_datetime(time_zone="UTC") - traffic.start).dt.total_days()
    counts = np.array(
        [
            np.bincount(events.filter(state=step).select(day).to_series(), minlength=days)
            for step in traffic.steps
        ]
    )
    return [alert for alert in alerts if alert.status == "firing"], counts[1:] / np.maximum(counts[:-1], 1)


def tune_thresholds(steady_rates):
    """Return a threshold per step, at the common z-score that `FALSE_POSITIVE_RATE` of the runs cross.

    `steady_rates` is by (run, step, day).
    """
    means, stds = steady_rates.mean(axis=(0, 2)), steady_rates.std(axis=(0, 2))
    min_z_scores = ((steady_rates.min(axis=2) - means) / stds).min(axis=1)
    return means + np.quantile(min_z_scores, FALSE_POSITIVE_RATE) * stds


def measure_detection_delays_h(daily_entries, step, threshold, seed):
    """Return the hours from a drop at `step` to the alert and to the crossing of `threshold`.

    A missed drop counts as detected at the end of the run.
    """
    step_name, drop_day = Traffic.steps[step], WARM_UP_DAYS + np.random.default_rng(seed).random()
    traffic = build_traffic(daily_entries, WARM_UP_DAYS + DROP_DAYS, seed, Drop(step_name, drop_day, 0.7))
    alerts, rates = evaluate_traffic(traffic)
    alert_days = [
        (alert.at - traffic.start) / timedelta(days=1) for alert in alerts if alert.step == step_name
    ]
    crossing_days = np.flatnonzero(rates[step - 1] < threshold) + 1
    return [
        24 * (min((day for day in days if day > drop_day), default=traffic.days) - drop_day)
        for days in (alert_days, crossing_days)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daily", type=int, default=2_000, help="people entering per day")
    parser.add_argument("--runs", type=int, default=100, help="steady runs")
    parser.add_argument("--drops", type=int, default=20, help="runs with a drop, for each step")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    steady_runs = [
        evaluate_traffic(build_traffic(options.daily, WARM_UP_DAYS + MONITORED_DAYS, seed)) for seed in seeds
    ]
    print(f"steady runs with any alert: {sum(bool(alerts) for alerts, _ in steady_runs)} of {options.runs}")
    thresholds = tune_thresholds(np.array([rates[:, WARM_UP_DAYS:] for _, rates in steady_runs]))
    for step, threshold in enumerate(thresholds, 1):
        delays_h = [
            measure_detection_delays_h(options.daily, step, threshold, seeds.stop + run)
            for run in range(options.drops)
        ]
        alert_delay_h, threshold_delay_h = np.mean(delays_h, axis=0)
        print(
            f"{Traffic.steps[step]:12} alert {alert_delay_h:5.1f} h, threshold {threshold_delay_h:5.1f} h: "
            f"{threshold_delay_h / alert_delay_h:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
