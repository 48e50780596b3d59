"""Backtest of the forecast: forecasts from past origins, compared with the actual conversions and two baselines."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from stream.common.time import to_datetime
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.errors import SettingError
from stream.models.backtest import CALIBRATION_FOLD_COUNT, BacktestFold, estimate_forecast_error_std
from stream.models.forecast.baselines import BaselineForecaster
from stream.models.forecast.conversions import sample_conversions
from stream.models.intervals import Interval, build_percentile_intervals
from stream.models.survival.decayed_estimate import compute_estimation_variance
from stream.models.survival.training_data import TrainingData

DEFAULT_FOLD_COUNT, MAX_FOLD_COUNT = 26, 1_000


@dataclass(frozen=True)
class BacktestFoldResult:
    """The journeys `pending` at the forecast origin `at`: their `actual` conversions, and each method's forecast."""

    at: datetime
    pending: int
    actual: int
    model: Interval
    # None for aggregates that an earlier release stored, until a worker has refolded them.
    kaplan_meier: float | None
    converted_over_entered: float


@dataclass(frozen=True)
class Backtest:
    """The result of each fold, and each method's accuracy over all folds."""

    funnel: str
    cuts: tuple[BacktestFoldResult, ...]
    # The sum of the absolute errors divided by the sum of the actuals, or None if that is undefined.
    errors: dict[str, float | None]
    # The number of folds in which the model's 90% interval contained the actual.
    held: int


def run_backtest(snapshot: AggregateSnapshot, funnel: Funnel, fold_count: int) -> Backtest:
    """Return the backtest of `funnel` over the latest `fold_count` origins whose windows have closed.

    A fold with too little training data is skipped. Raise `SettingError` if `fold_count` is out of range.
    """
    if not 1 <= fold_count <= MAX_FOLD_COUNT:
        raise SettingError(f"the number of cuts must be from 1 to {MAX_FOLD_COUNT:,}, not {fold_count}")
    data, rng = TrainingData(snapshot, funnel), np.random.default_rng(0)
    interval_us = data.scales.backtest_interval_us
    last_closed_origin = (data.as_of_us - funnel.window_us) // interval_us
    origins = range(data.origins.start, last_closed_origin + 1)[-fold_count - CALIBRATION_FOLD_COUNT :]
    folds = [BacktestFold(data, origin) for origin in origins]
    results = []
    for index, fold in list(enumerate(folds))[-fold_count:]:
        group_sizes, probabilities = fold.pending.sizes, fold.probabilities
        if not fold.has_enough_data:
            continue
        calibration_folds = folds[max(index - CALIBRATION_FOLD_COUNT, 0) : index]
        error_std = estimate_forecast_error_std(fold.drifts, calibration_folds, fold.origin_us)
        variance = compute_estimation_variance(fold.estimate, fold.pending, probabilities)
        samples = sample_conversions(group_sizes, probabilities, variance, error_std, rng)
        baselines = BaselineForecaster(data, origins[index])
        kaplan_meier = baselines.forecast_by_kaplan_meier()
        results.append(
            BacktestFoldResult(
                at=to_datetime(fold.origin_us),
                pending=round(group_sizes.sum()),
                actual=round(fold.count_conversions_by(data.as_of_us + interval_us)),
                model=build_percentile_intervals([float(group_sizes @ probabilities)], samples[:, None])[0],
                kaplan_meier=None if kaplan_meier is None else round(kaplan_meier, 2),
                converted_over_entered=round(baselines.forecast_by_conversion_ratio(), 2),
            )
        )
    covered_count = sum(result.model.low <= result.actual <= result.model.high for result in results)
    return Backtest(funnel.name, tuple(results), _compute_errors(results), covered_count)


def _compute_errors(results: list[BacktestFoldResult]) -> dict[str, float | None]:
    actuals = np.array([result.actual for result in results])
    forecasts_by_method: dict[str, list[float | None]] = {
        "model": [result.model.expected for result in results],
        "kaplan_meier": [result.kaplan_meier for result in results],
        "converted_over_entered": [result.converted_over_entered for result in results],
    }
    return {
        method: round(float(np.abs(np.array(forecasts) - actuals).sum() / actuals.sum()), 4)
        if actuals.any() and None not in forecasts
        else None
        for method, forecasts in forecasts_by_method.items()
    }
