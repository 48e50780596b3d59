"""Sequential detection of a drop in a step's transition rate.

Each hourly cohort of arrivals at a step is compared with the cohorts of the same hour on earlier days, at the
same age. That controls for censoring and for daily seasonality without modelling either. The change point is
unknown, so every hour the shortfall is summed over several recent windows: a window-limited generalized
likelihood ratio test. The binomial variance is scaled by the overdispersion among the baseline days, so that
weekends and uneven traffic do not cause false positives.
"""

from math import log, sqrt
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Floats, kernel
from stream.engine.measures.hourly_progression import ARRIVAL_LAG, LAG_BIN_ENDS
from stream.engine.segment_key import decode_segment_key

BASELINE_DAYS = 21
# A full week, so that the baseline includes a weekend.
MIN_BASELINE_DAYS = 7
# Controls the false positive rate. Short windows are tested more often, so they get a higher critical value.
_FALSE_POSITIVE_SCALE_HOURS = 200_000
# The largest observed/expected ratio that counts as a drop. With high traffic, trivial drops are significant too.
_MAX_DROP_RATIO = 0.85
# Sampling noise alone gives dispersion estimates of up to about this, so smaller ones are ignored.
_MAX_IGNORED_DISPERSION = 1.5
# A recovery requires a ratio of at least `_MIN_RECOVERY_RATIO` that is significantly above `_RECOVERY_NULL_RATIO`.
_MIN_RECOVERY_RATIO = 0.93
_RECOVERY_NULL_RATIO = 0.8
_SIGNIFICANT_Z_SCORE = 3
# With fewer expected transitions, two or three random ones would appear significant.
_MIN_EXPECTED_TRANSITIONS = 10
_MAX_SEGMENT_CANDIDATES = 50


class DetectionWindow(NamedTuple):
    """The cohorts of the `hours` before `end_hour`. Their baseline is the days before `baseline_end_hour`."""

    end_hour: int
    hours: int
    baseline_end_hour: int


class BaselineComparison(NamedTuple):
    """The observed and expected transitions in `window`, and the variance of their difference."""

    window: DetectionWindow
    observed: float
    expected: float
    variance: float

    def compute_z_score(self, null_ratio: float = 1) -> float:
        """Return the number of standard deviations by which `observed` is below `null_ratio * expected`."""
        return (null_ratio * self.expected - self.observed) / sqrt(self.variance) if self.variance else 0


class HourlyCohorts:
    """The arrivals at one step, by hour in [`first_hour`, `end_hour`).

    `progression` contains the step's rows of `HOURLY_PROGRESSION`.
    """

    def __init__(self, progression: pl.DataFrame, first_hour: int, end_hour: int) -> None:
        self._progression = progression.filter(pl.col("hour").is_between(first_hour, end_hour, closed="left"))
        self._first_hour, self._end_hour = first_hour, end_hour
        hours, lags, counts = (self._progression[name].to_numpy() for name in ("hour", "lag", "count"))
        # Column 0 is the cohort's size, and column `b + 1` is its cumulative transitions through lag bin `b`.
        self._counts = np.zeros((end_hour - first_hour, len(LAG_BIN_ENDS) + 1))
        np.add.at(self._counts, (hours - first_hour, lags - ARRIVAL_LAG), counts)
        self._counts[:, 1:] = self._counts[:, 1:].cumsum(axis=1)
        self._first_data_hour = int(hours.min(initial=end_hour))

    def get_arrivals(self, first_hour: int, end_hour: int) -> Floats:
        """Return the cohort sizes for the hours in [`first_hour`, `end_hour`)."""
        return self._counts[max(first_hour - self._first_hour, 0) : max(end_hour - self._first_hour, 0), 0]

    def has_history_at(self, hour: int) -> bool:
        """Return whether the data starts at or before `hour`."""
        return self._first_data_hour <= hour

    def compare_with_baseline(self, window: DetectionWindow) -> BaselineComparison:
        """Return the comparison for `window`, or zeros if its baseline is shorter than `MIN_BASELINE_DAYS`."""
        offset_days = -((window.baseline_end_hour - window.end_hour) // 24)
        if not self.has_history_at(
            window.end_hour - window.hours - 24 * (offset_days + MIN_BASELINE_DAYS - 1)
        ):
            return BaselineComparison(window, 0, 0, 0)
        end_row, day_sums = window.end_hour - self._first_hour, np.zeros((2, BASELINE_DAYS))
        sums = _compare_cohorts(self._counts, LAG_BIN_ENDS, end_row, window.hours, offset_days, day_sums)
        return BaselineComparison(window, *sums)

    def detect_drop(self, end_hour: int, min_start_hour: int) -> BaselineComparison | None:
        """Return the most significant drop that starts at or after `min_start_hour`, or None."""
        comparisons = (
            self.compare_with_baseline(DetectionWindow(end_hour, hours, end_hour - hours))
            for hours in LAG_BIN_ENDS.tolist()
            if hours <= end_hour - min_start_hour
        )
        return max(filter(_is_drop, comparisons), key=BaselineComparison.compute_z_score, default=None)

    def detect_recovery(
        self, end_hour: int, drop_start_hour: int, alert_hour: int
    ) -> BaselineComparison | None:
        """Return the shortest window after `alert_hour` whose rate is back at its level before the drop, or None."""
        for hours in LAG_BIN_ENDS[end_hour - alert_hour >= LAG_BIN_ENDS].tolist():
            comparison = self.compare_with_baseline(DetectionWindow(end_hour, hours, drop_start_hour))
            if _is_recovery(comparison):
                return comparison
        return None

    def find_affected_segment(self, drop: BaselineComparison) -> dict[str, str] | None:
        """Return the `{dimension: value}` that explains `drop`, or None.

        The value must account for over half of the shortfall, and its rate must have fallen significantly more
        than that of the other values.
        """
        sizes = self._progression.group_by("segment").agg(pl.col("count").sum())
        rows = [
            (*pair, key, size) for key, size in sizes.iter_rows() for pair in decode_segment_key(key).items()
        ]
        candidates = (
            pl.DataFrame(rows, ["dimension", "value", "segment", "size"], orient="row")
            .group_by("dimension", "value")
            .agg("segment", pl.col("size").sum())
            .sort("size", "dimension", "value", descending=True)
        )
        best_segment, best_z_score = None, float(_SIGNIFICANT_Z_SCORE)
        for dimension, value, segments, _ in candidates.head(_MAX_SEGMENT_CANDIDATES).iter_rows():
            has_value = pl.col("segment").is_in(segments)
            inside, outside = (
                self._filter_rows(predicate).compare_with_baseline(drop.window)
                for predicate in (has_value, ~has_value)
            )
            if (
                inside.expected
                and outside.expected
                and inside.expected - inside.observed > (drop.expected - drop.observed) / 2
            ):
                ratio_gap = outside.observed / outside.expected - inside.observed / inside.expected
                z_score = ratio_gap / sqrt(
                    sum(side.variance / side.expected**2 for side in (inside, outside))
                )
                if z_score > best_z_score:
                    best_segment, best_z_score = {dimension: value}, z_score
        return best_segment

    def _filter_rows(self, predicate: pl.Expr) -> HourlyCohorts:
        return HourlyCohorts(self._progression.filter(predicate), self._first_hour, self._end_hour)


def _is_drop(comparison: BaselineComparison) -> bool:
    return (
        comparison.expected >= _MIN_EXPECTED_TRANSITIONS
        and comparison.observed <= _MAX_DROP_RATIO * comparison.expected
        and comparison.compute_z_score()
        >= sqrt(2 * log(_FALSE_POSITIVE_SCALE_HOURS / comparison.window.hours))
    )


def _is_recovery(comparison: BaselineComparison) -> bool:
    return (
        comparison.expected >= _MIN_EXPECTED_TRANSITIONS
        and comparison.observed >= _MIN_RECOVERY_RATIO * comparison.expected
        and comparison.compute_z_score(_RECOVERY_NULL_RATIO) <= -_SIGNIFICANT_Z_SCORE
    )


@kernel
def _compare_cohorts(
    counts: Floats, lag_bin_ends: np.ndarray, end_row: int, hours: int, offset_days: int, day_sums: Floats
) -> tuple[float, float, float]:
    """Return the observed transitions, expected transitions and variance of the `hours` rows before `end_row`.

    The latest baseline day is `offset_days` earlier. `day_sums` is a zeroed buffer that accumulates each baseline
    day's residual (row 0) and binomial variance (row 1), from which the dispersion is estimated.
    """
    observed = expected = variance = 0.0
    column = 1
    for age in range(hours):
        # Use only the lag bins that are complete for this cohort, and the same bins for its baseline.
        while column < len(lag_bin_ends) and lag_bin_ends[column] <= age + 1:
            column += 1
        row = end_row - 1 - age
        baseline_row = row - 24 * offset_days
        day_count = min(day_sums.shape[1], baseline_row // 24 + 1)
        baseline_arrivals = baseline_transitions = 0.0
        for day in range(day_count):
            baseline_arrivals += counts[baseline_row - 24 * day, 0]
            baseline_transitions += counts[baseline_row - 24 * day, column]
        if baseline_arrivals <= 0:
            continue
        rate = baseline_transitions / baseline_arrivals
        smoothed_rate = (baseline_transitions + 0.5) / (baseline_arrivals + 1)
        unit_variance = smoothed_rate * (1 - smoothed_rate)
        observed += counts[row, column]
        expected += counts[row, 0] * rate
        variance += counts[row, 0] * unit_variance * (1 + counts[row, 0] / baseline_arrivals)
        for day in range(day_count):
            arrivals = counts[baseline_row - 24 * day, 0]
            day_sums[0, day] += counts[baseline_row - 24 * day, column] - arrivals * rate
            day_sums[1, day] += arrivals * unit_variance * (1 - arrivals / baseline_arrivals)
    squared_residuals = binomial_variance = 0.0
    for day in range(day_sums.shape[1]):
        squared_residuals += day_sums[0, day] ** 2
        binomial_variance += day_sums[1, day]
    if squared_residuals > _MAX_IGNORED_DISPERSION * binomial_variance > 0:
        variance *= squared_residuals / binomial_variance
    return observed, expected, variance
