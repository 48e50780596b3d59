"""Rolling-origin backtests, and the calibration of forecast intervals from their errors."""

import numpy as np

from stream.columnar.jit import Floats
from stream.engine.measures.step_durations import ADVANCED
from stream.models.funnel_model import MIN_TRANSITIONS
from stream.models.survival.decayed_estimate import compute_estimation_variance, fit_decayed_estimate
from stream.models.survival.distributions import DurationDistributions
from stream.models.survival.tail_extrapolation import extrapolate_tails
from stream.models.survival.training_data import TrainingData

CALIBRATION_FOLD_COUNT = 8
# The prior log error, which dominates until there are folds, and its weight relative to one fold.
_PRIOR_LOG_ERROR = 0.15
_PRIOR_WEIGHT = 0.2
# Errors are clipped and decayed, so that one outlier does not widen the intervals for months.
_MAX_LOG_ERROR = 0.8
_HALF_LIFE_FOLDS = 4
# A drifting rate may continue or revert by this fraction of its drift so far.
_FUTURE_DRIFT_FRACTION = 0.5
_MIN_EXPECTED_CONVERSIONS = 3


class BacktestFold:
    """The forecast at the backtest `origin`, fitted only from the part of `data` before it."""

    def __init__(self, data: TrainingData, origin: int) -> None:
        self.scales, self.origin_us = data.scales, origin * data.scales.backtest_interval_us
        decayed = fit_decayed_estimate(data, origin)
        pending, self._cumulative_conversions = data.build_backtest_state(origin)
        self.estimate = decayed.estimate
        self._distributions = DurationDistributions(extrapolate_tails(decayed.estimate).masses)
        self.pending = decayed.seasonality.deseasonalize(pending, self.origin_us, self.scales.window_us)
        self.has_enough_data = decayed.counts[ADVANCED].sum(axis=(1, 2)).min() >= MIN_TRANSITIONS
        self.drifts = decayed.drifts
        self.probabilities = self.pending.compute_probabilities(self._distributions)

    def count_conversions_by(self, time_us: int) -> float:
        """Return how many of the pending journeys had converted by the first origin at or after `time_us`."""
        interval_count = -(-(time_us - self.origin_us) // self.scales.backtest_interval_us)
        return float(self._cumulative_conversions[min(interval_count, len(self._cumulative_conversions) - 1)])

    def evaluate_forecast(self, until_us: int) -> tuple[float, float, float, float]:
        """Return (total expected conversions, expected by `until_us`, its variance, actual by `until_us`)."""
        sizes, horizon = self.pending.sizes, (until_us - self.origin_us) / self.scales.window_us
        probabilities = self.probabilities
        if horizon < 1:
            probabilities = self.pending.compute_probabilities(self._distributions, horizon)
        binomial_variance = sizes @ (probabilities * (1 - probabilities))
        variance = binomial_variance + compute_estimation_variance(self.estimate, self.pending, probabilities)
        total_expected, expected = float(sizes @ self.probabilities), float(sizes @ probabilities)
        return total_expected, expected, float(variance), self.count_conversions_by(until_us)


def estimate_forecast_error_std(drifts: Floats, folds: list[BacktestFold], until_us: int) -> float:
    """Return the standard deviation of log(actual / expected), excluding sampling variance.

    It combines the errors of `folds`, which are in time order and evaluated at `until_us`, with the current `drifts`.
    """
    evaluations: Floats = np.array([fold.evaluate_forecast(until_us) for fold in folds]).reshape(-1, 4)
    total_expected, expected, variances, actual = evaluations[
        evaluations[:, 1] >= _MIN_EXPECTED_CONVERSIONS
    ].T
    log_errors = np.clip(np.log((actual + 0.5) / (expected + 0.5)), -_MAX_LOG_ERROR, _MAX_LOG_ERROR)
    # An incomplete fold is down-weighted, because its error is mostly one of timing.
    weights = (
        np.exp2(np.arange(-len(log_errors) + 1, 1) / _HALF_LIFE_FOLDS) * (expected / total_expected) ** 2
    )
    excess = (
        weights @ (log_errors**2 - variances / (expected + 0.5) ** 2) + _PRIOR_WEIGHT * _PRIOR_LOG_ERROR**2
    )
    future_drifts = np.minimum(drifts, _MAX_LOG_ERROR) * _FUTURE_DRIFT_FRACTION
    return float(np.sqrt(max(excess, 0) / (weights.sum() + _PRIOR_WEIGHT) + future_drifts @ future_drifts))
