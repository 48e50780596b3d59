"""The funnel view: one funnel's counts, drop-offs and forecast."""

from dataclasses import dataclass

import polars as pl

from stream.analytics.report.funnel import build_funnel_report
from stream.analytics.report.schema import FunnelReport
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.matching.layout import PENDING
from stream.engine.measures.outcomes import MODES, OUTCOMES
from stream.models import Forecast
from stream.web.cache.model_cache import forecast_selection
from stream.web.views.filters import ViewFilters, override_rules


@dataclass(frozen=True)
class StepDropOff:
    """The entries that got no further than a step, by outcome."""

    pending: int
    lost: int


@dataclass(frozen=True)
class FunnelView:
    # Its `segments`, `forecast` and `trend` are empty.
    counts: FunnelReport
    # One for each step except the last.
    stops: tuple[StepDropOff, ...]
    forecast: Forecast | None


def build_funnel_view(snapshot: AggregateSnapshot, filters: ViewFilters) -> FunnelView:
    """Return the view of the funnel and the entries that `filters` select."""
    filtered, funnel = filters.apply(snapshot)
    outcome_counts = (
        filters.date_range.filter_rows(filtered.aggregates.get_frame(OUTCOMES, funnel.name))
        .filter(mode=MODES[funnel.count])
        .group_by("depth", is_pending=pl.col("outcome") == PENDING)
        .agg(pl.sum("count"))
    )
    counts = {(depth, is_pending): count for depth, is_pending, count in outcome_counts.iter_rows()}
    return FunnelView(
        counts=build_funnel_report(override_rules(filtered, by=()), funnel, filters.date_range, None),
        stops=tuple(
            StepDropOff(pending=counts.get((depth, True), 0), lost=counts.get((depth, False), 0))
            for depth in range(1, len(funnel.steps))
        ),
        forecast=forecast_selection(snapshot, filtered, funnel, filters.date_range),
    )
