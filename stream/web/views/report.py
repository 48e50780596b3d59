"""The report view: the document of `funnelstream report --json`, with forecasts from the cached models."""

from stream.analytics.date_range import DateRange
from stream.analytics.report.builder import build_report
from stream.analytics.report.schema import Report, TrendInterval
from stream.config.funnel import CountMode
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.web.cache.model_cache import forecast_selection
from stream.web.views.filters import override_count_mode, override_rules


def build_report_view(
    snapshot: AggregateSnapshot,
    date_range: DateRange,
    count_mode: CountMode | None,
    trend_interval: TrendInterval | None,
) -> Report:
    """Return the report for the entries in `date_range`, with a trend if `trend_interval` is set."""
    funnels = tuple(override_count_mode(funnel, count_mode) for funnel in snapshot.rules.funnels)
    return build_report(
        override_rules(snapshot, funnels=funnels),
        date_range,
        trend_interval,
        count_mode or "journeys",
        lambda funnel: forecast_selection(snapshot, snapshot, funnel, date_range),
    )
