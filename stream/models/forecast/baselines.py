"""Two baseline forecasts that a backtest reports beside the model's.

Both count journeys, and have the model's pending journeys and exits. Neither knows the step that a journey is at.
"""

import numpy as np
import polars as pl

from stream.columnar.jit import Floats
from stream.engine.measures.journey_durations import JOURNEY_DURATIONS
from stream.engine.measures.step_durations import ADVANCED, CENSORED
from stream.engine.measures.time_bins import FULL_WINDOW_BIN
from stream.models.numeric import scatter_add
from stream.models.survival.aalen_johansen import estimate_hazards
from stream.models.survival.distributions import POOLED_SEGMENT, DurationDistributions, to_durations
from stream.models.survival.training_data import TrainingData


class BaselineForecaster:
    """Baseline forecasts from `data` as it was at the backtest `origin`, or at its as-of time if that is None."""

    def __init__(self, data: TrainingData, origin: int | None = None) -> None:
        self._data, self._origin = data, origin
        if origin is None:
            self._origin_us = data.as_of_us
            self._pending = data.build_pending_groups(pl.lit(POOLED_SEGMENT), "journeys")
        else:
            self._origin_us = origin * data.scales.backtest_interval_us
            self._pending = data.build_backtest_state(origin).pending

    def forecast_by_conversion_ratio(self) -> float:
        """Return the number of pending journeys times the ratio of conversions to entries."""
        counts = self._data.count_durations(self._origin)
        return float(self._pending.sizes.sum() * counts[ADVANCED, -1].sum() / max(counts[:, 0].sum(), 1))

    def forecast_by_kaplan_meier(self) -> float | None:
        """Return the expected conversions of the pending journeys, from one curve of the time since entry.

        Exits compete with conversions, so this is the Aalen-Johansen form of the estimator. Return None if
        `JOURNEY_DURATIONS` has no rows before the origin, as in aggregates that an earlier release stored.
        """
        counts = self._count_journey_durations()
        if not counts.any():
            return None
        estimate = estimate_hazards(counts[:, None, None], np.ones((1, 1)))
        pending = self._pending._replace(
            step=np.zeros_like(self._pending.step), elapsed=1 - self._pending.remaining
        )
        return float(pending.sizes @ pending.compute_probabilities(DurationDistributions(estimate.masses)))

    def _count_journey_durations(self) -> Floats:
        """Return the journeys that had entered by the origin, by (outcome, bin of the time since entry)."""
        _, last_period = self._data.get_period_range(self._origin)
        rows = self._data.get_frame(JOURNEY_DURATIONS).filter(pl.col("began") <= last_period)
        has_ended = (pl.col("ending") != CENSORED) & (pl.col("ended") <= last_period)
        endings, bins, ended_counts = rows.filter(has_ended).select("ending", "bin", "count").to_numpy().T
        counts = scatter_add((CENSORED + 1, FULL_WINDOW_BIN + 1), (endings, bins), ended_counts)

        # Only the period of entry is known, so a censored journey's age is uniform within that period.
        censored = rows.filter(~has_ended).group_by("began").agg(pl.sum("count")).sort("began")
        scales = self._data.scales
        max_ages_us = np.maximum(
            self._origin_us - censored["began"].to_numpy()[:, None] * scales.period_us, 1
        )
        min_ages_us = np.maximum(max_ages_us - scales.period_us, 0)
        bin_starts_us = to_durations(np.arange(FULL_WINDOW_BIN + 1)) * scales.window_us
        cdfs = np.clip((bin_starts_us - min_ages_us) / (max_ages_us - min_ages_us), 0, 1)
        counts[CENSORED] = censored["count"].to_numpy() @ np.diff(cdfs, append=1)
        return counts
