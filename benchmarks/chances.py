"""Score conversion probabilities on held-out weeks of the BPI Challenge 2012 log, against a funnel-wide baseline."""

import argparse
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import stream

WINDOW = timedelta(days=30)
STEPS = ("A_SUBMITTED", "A_PREACCEPTED", "A_ACCEPTED", "A_FINALIZED", "A_ACTIVATED")
EXITS = ("A_DECLINED", "A_CANCELLED")
# The last origin is more than a window before the end of the log, so every outcome is known.
ORIGINS = [datetime(2011, 10, 22, tzinfo=UTC) + timedelta(weeks=week) for week in range(17)]


def summarize_cases(log):
    """Return each case's entry time, and the seconds until its conversion and its exit (infinite if absent)."""

    def find_first_time(*activities):
        return pl.col("timestamp").filter(pl.col("activity").is_in(activities)).min()

    def compute_delay_s(*activities):
        delay = find_first_time(*activities) - find_first_time(STEPS[0])
        return (delay.dt.total_microseconds() / 1e6).fill_null(np.inf)

    return log.group_by(user_id=pl.col("case").cast(pl.String)).agg(
        start=find_first_time(STEPS[0]),
        conversion_s=compute_delay_s(STEPS[-1]),
        exit_s=compute_delay_s(*EXITS),
    )


def predict_funnel_wide(cases, origin, ages_s):
    """Return the probability of converting between each of `ages_s` and the window's end, from the age alone.

    Exits compete with conversions, so this is the Aalen-Johansen form of the Kaplan-Meier estimator.
    """
    cases = cases.filter(pl.col("start") <= origin)
    censoring_s = np.minimum(
        (origin - cases["start"]).dt.total_microseconds() / 1e6, WINDOW.total_seconds()
    ).to_numpy()
    conversion_s, exit_s = cases["conversion_s"].to_numpy(), cases["exit_s"].to_numpy()
    event_s = np.minimum(conversion_s, exit_s)
    observed_s = np.minimum(event_s, censoring_s)
    order = np.argsort(observed_s, kind="stable")
    at_risk = np.arange(len(order), 0, -1)
    survival = np.r_[1, np.cumprod(1 - (event_s <= censoring_s)[order] / at_risk)]
    is_conversion = (conversion_s <= censoring_s) & (conversion_s == event_s)
    incidence = np.r_[0, np.cumsum(survival[:-1] * is_conversion[order] / at_risk)]
    indexes = np.searchsorted(observed_s[order], ages_s, side="right")
    return (incidence[-1] - incidence[indexes]) / survival[indexes]


def compute_brier_scores(path, origins=ORIGINS):
    """Return a row for each of `origins`, with the number of pending cases and each method's Brier score."""
    log = pl.read_csv(path, try_parse_dates=True)
    cases, rows = summarize_cases(log), []
    settings = {"user": "case", "event": "activity", "steps": STEPS, "exits": EXITS, "window": WINDOW}
    for origin in origins:
        history = log.filter(pl.col("timestamp") <= origin)
        without_traits, with_traits = (
            stream.chances(history, as_of=origin, traits=traits, **settings)
            .people.join(cases, "user_id")
            .sort("user_id")
            for traits in ((), ("amount",))
        )
        ages_s = ((origin - without_traits["start"]).dt.total_microseconds() / 1e6).to_numpy()
        labels = without_traits["conversion_s"].to_numpy() <= WINDOW.total_seconds()
        predictions = {
            "Kaplan-Meier": predict_funnel_wide(cases, origin, ages_s),
            "step and wait": without_traits["chance"].to_numpy(),
            "with amount": with_traits["chance"].to_numpy(),
        }
        scores = {
            method: np.mean((probabilities - labels) ** 2) for method, probabilities in predictions.items()
        }
        rows.append({"origin": origin.date(), "pending": len(labels), **scores})
    return pl.DataFrame(rows)


def pool_scores(scores):
    """Return the mean of `scores` over the origins, weighted by the number of pending cases."""
    weighted_means = pl.exclude("origin", "pending").dot("pending") / pl.sum("pending")
    return scores.select(pl.sum("pending"), weighted_means).row(0, named=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="the log as CSV, with columns case, activity, timestamp and amount"
    )
    scores = compute_brier_scores(parser.parse_args().file)
    with pl.Config(tbl_rows=len(ORIGINS), float_precision=4):
        print(scores, pl.DataFrame([pool_scores(scores)]), sep="\n")


if __name__ == "__main__":
    main()
