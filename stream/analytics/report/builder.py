"""Assembly of a report from its funnel, forecast, trend and ad sections."""

from collections.abc import Callable
from dataclasses import replace

from stream.analytics.date_range import ALL_DATES, DateRange
from stream.analytics.report.ads import build_ad_results
from stream.analytics.report.funnel import build_funnel_report
from stream.analytics.report.schema import EventCounts, ForecastSummary, FunnelReport, Report, TrendInterval
from stream.analytics.report.trend import build_funnel_trend
from stream.common.time import to_datetime
from stream.config.funnel import CountMode, Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.measures.attribution_paths import AttributionPathMeasure
from stream.engine.measures.hourly_progression import HourlyProgressionMeasure
from stream.engine.measures.journey_durations import JourneyDurationMeasure
from stream.engine.measures.outcomes import DUPLICATES, HOURS
from stream.engine.measures.traits import TraitMeasure
from stream.engine.queries.outlying_entries import list_outlier_warnings
from stream.models.forecast.conversions import Forecast, fit_and_forecast


def list_unused_tables(trend: TrendInterval | None) -> list[TableSchema]:
    """Return the tables that `build_report` does not read for `trend`, which need not be computed from files."""
    return [
        *AttributionPathMeasure.tables,
        *TraitMeasure.tables,
        *HourlyProgressionMeasure.tables,
        *JourneyDurationMeasure.tables,
        *(() if trend else (HOURS,)),
    ]


def build_report(
    snapshot: AggregateSnapshot,
    date_range: DateRange = ALL_DATES,
    trend: TrendInterval | None = None,
    trend_count: CountMode = "journeys",
    get_forecast: Callable[[Funnel], Forecast | None] | None = None,
) -> Report:
    """Return the report of `snapshot` in `date_range`.

    Each funnel's model is fitted here, unless the caller has it cached and passes `get_forecast`.
    """

    def build_section(funnel: Funnel) -> FunnelReport:
        forecast = (
            get_forecast(funnel)
            if get_forecast
            else fit_and_forecast(snapshot, funnel, date_range.epoch_days)
        )
        section = build_funnel_report(snapshot, funnel, date_range, _summarize_forecast(forecast))
        if not trend:
            return section
        return replace(
            section, trend=build_funnel_trend(snapshot, funnel, trend, date_range, count=trend_count)
        )

    duplicate_count = int(snapshot.aggregates.get_frame(DUPLICATES)["count"].sum())
    return Report(
        as_of=None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us),
        zone=snapshot.rules.zone,
        from_day=date_range.first,
        to_day=date_range.last,
        events=EventCounts(
            snapshot.read_count, duplicate_count, snapshot.rejected_count, snapshot.filtered_count
        ),
        funnels=tuple(map(build_section, snapshot.rules.funnels)),
        field_errors=snapshot.field_errors,
        ads=build_ad_results(snapshot.aggregates, date_range),
        warnings=list_outlier_warnings(snapshot),
    )


def _summarize_forecast(forecast: Forecast | None) -> ForecastSummary | None:
    if forecast is None:
        return None
    return ForecastSummary(forecast.expected, forecast.low, forecast.high, forecast.flags)
