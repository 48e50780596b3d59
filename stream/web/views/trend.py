"""The trend view: cohorts by period of entry, with a forecast of each unfinished cohort's final rate."""

from dataclasses import dataclass

import numpy as np

from stream.analytics.report.schema import Period, TrendInterval
from stream.analytics.report.trend import build_funnel_trend
from stream.common.time import EPOCH
from stream.config.funnel import CountMode
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.models.forecast.cohorts import forecast_cohorts
from stream.models.intervals import Interval
from stream.models.survival.training_data import TrainingData
from stream.web.cache.model_cache import get_fitted_model
from stream.web.views.filters import ViewFilters


@dataclass(frozen=True)
class Cohort(Period):
    # With a 90% interval. None if no entry is pending, if there is too little data, and for hourly periods.
    final_rate: Interval | None


@dataclass(frozen=True)
class TrendView:
    every: TrendInterval
    count: CountMode
    periods: tuple[Cohort, ...]


def build_trend_view(snapshot: AggregateSnapshot, filters: ViewFilters, interval: TrendInterval) -> TrendView:
    """Return one cohort per `interval` for the entries that `filters` select."""
    filtered, funnel = filters.apply(snapshot)
    periods = build_funnel_trend(filtered, funnel, interval, filters.date_range, None, funnel.count).periods
    forecasts_by_index: dict[int, Interval] = {}
    # Pending entries are aggregated by day of entry, so an hourly cohort cannot be forecast.
    if interval != "hour" and not funnel.unmodelled_feature and any(period.pending for period in periods):
        start_epoch_days = np.array([(period.start.date() - EPOCH.date()).days for period in periods])
        forecasts_by_index = forecast_cohorts(
            get_fitted_model(snapshot, funnel.name),
            TrainingData(filtered, funnel),
            filters.date_range.epoch_days,
            start_epoch_days,
        )
    cohorts = tuple(
        Cohort(**vars(period), final_rate=_compute_final_rate(period, forecasts_by_index.get(index)))
        for index, period in enumerate(periods)
    )
    return TrendView(interval, funnel.count, cohorts)


def _compute_final_rate(period: Period, future_conversions: Interval | None) -> Interval | None:
    if future_conversions is None or not period.pending:
        return None
    estimates = (future_conversions.expected, future_conversions.low, future_conversions.high)
    # The forecast can exceed `pending`, because the two come from tables that are published at different times.
    return Interval(
        *((period.converted + min(count, period.pending)) / period.entered for count in estimates)
    )
