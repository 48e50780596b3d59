"""`stream.report`: funnels, forecasts and ads."""

from datetime import date
from typing import Any

from stream.analytics.date_range import DateRange
from stream.analytics.loading import Sources
from stream.analytics.report.builder import build_report, list_unused_tables
from stream.analytics.report.schema import Report
from stream.analytics.report.trend import parse_trend_interval
from stream.api.inputs import WarningCallback, load_input
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.events.readers.event_reader import ProgressCallback


def report(
    source: Sources = None,
    *,
    from_day: str | date | None = None,
    to_day: str | date | None = None,
    trend: str | None = None,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Report:
    """Return the report of the entries from `from_day` to `to_day`, with a `trend` by hour, day, week or month.

    `source` is a path, a data frame or a list of them, or None for stored aggregates. `settings` are those of the
    command line, such as `steps`, `window`, `by`, `as_of` and `cassandra`. `stream.api` describes the callbacks.

    >>> import polars as pl
    >>> visits = pl.DataFrame({"who": [1, 1, 2], "page": ["cart", "paid", "cart"], "at": "2026-01-05"})
    >>> funnel = report(visits, user="who", event="page", time="at", steps=["cart", "paid"]).funnels[0]
    >>> funnel.converted, funnel.pending
    (1, 1)
    """
    result, _ = load_report(
        source,
        from_day=from_day,
        to_day=to_day,
        trend=trend,
        progress=progress,
        on_warning=on_warning,
        **settings,
    )
    return result


def load_report(
    source: Sources,
    *,
    from_day: str | date | None,
    to_day: str | date | None,
    trend: str | None,
    progress: ProgressCallback | None,
    on_warning: WarningCallback | None,
    include_all_tables: bool = False,
    **settings: Any,
) -> tuple[Report, AggregateSnapshot]:
    """Return the result of `report`, and the aggregates that it was built from.

    Tables that the report does not read are computed only with `include_all_tables`.
    """
    date_range = DateRange.parse(from_day, to_day)
    interval = parse_trend_interval(trend) if trend else None
    omitted_tables = [] if include_all_tables else list_unused_tables(interval)
    loaded = load_input(source, settings, progress, on_warning, omitted_tables=omitted_tables)
    return build_report(loaded.snapshot, date_range, interval, loaded.trend_count), loaded.snapshot
