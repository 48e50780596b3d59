"""The records of the `live-checks` topic: statistics of the steps and checks of a live recipe on one worker.

The field names are the keys of these records and of the HTTP API, so they must not change.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass
class LiveCheckStats:
    check: str
    # `verdict` and `result` describe the last batch.
    verdict: str
    result: str
    batches: int
    breaches: int
    last_breach: str | None


@dataclass
class LiveStepStats:
    step: str
    description: str
    rows_in: int
    rows_out: int
    refused: int
    last_error: str | None
    checks: list[LiveCheckStats]


@dataclass(frozen=True)
class LiveReport:
    """The statistics of the interval from `since` to `at`."""

    format: Literal[1]
    since: datetime
    at: datetime
    steps: list[LiveStepStats]


def merge_step_stats(step_stats: Iterable[LiveStepStats]) -> list[LiveStepStats]:
    """Return one sum for each step of `step_stats`, which must be in time order and is modified in place."""
    stats_by_step: dict[str, LiveStepStats] = {}
    for stats in step_stats:
        if previous := stats_by_step.get(stats.step):
            stats.rows_in += previous.rows_in
            stats.rows_out += previous.rows_out
            stats.refused += previous.refused
            stats.last_error = stats.last_error or previous.last_error
            for previous_check, check in zip(previous.checks, stats.checks, strict=False):
                if previous_check.check == check.check:
                    check.batches += previous_check.batches
                    check.breaches += previous_check.breaches
                    check.last_breach = check.last_breach or previous_check.last_breach
        stats_by_step[stats.step] = stats
    return list(stats_by_step.values())
