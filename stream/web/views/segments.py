"""The segments view: one funnel's counts and conversion rate for each segment."""

from dataclasses import dataclass

from stream.analytics.report.funnel import build_funnel_report
from stream.analytics.report.schema import Segment
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.errors import SettingError
from stream.models.intervals import compute_wilson_interval
from stream.web.views.filters import ViewFilters, override_rules


@dataclass(frozen=True)
class SegmentRate(Segment):
    """A segment with its conversion rate so far, and a 90% interval for that rate."""

    rate: float
    rate_low: float
    rate_high: float


@dataclass(frozen=True)
class SegmentsView:
    by: tuple[str, ...]
    # Over all segments. None if there are no entries.
    rate: float | None
    segments: tuple[SegmentRate, ...]


def build_segments_view(
    snapshot: AggregateSnapshot, filters: ViewFilters, dimension: str | None = None
) -> SegmentsView:
    """Return the segments of `dimension`, or of all dimensions combined if it is None.

    Raise `SettingError` if `dimension` is not one of the rules' `by`.
    """
    all_dimensions = snapshot.rules.by
    if dimension is not None and dimension not in all_dimensions:
        raise SettingError(
            f"there is no segment {dimension!r}; the segments are: {', '.join(all_dimensions) or 'none'}"
        )
    dimensions = all_dimensions if dimension is None else (dimension,)
    filtered, funnel = filters.apply(snapshot)
    report = build_funnel_report(override_rules(filtered, by=dimensions), funnel, filters.date_range, None)
    return SegmentsView(
        by=dimensions,
        rate=report.converted / report.entered if report.entered else None,
        segments=tuple(map(_add_rate, report.segments)),
    )


def _add_rate(segment: Segment) -> SegmentRate:
    low, high = compute_wilson_interval(segment.converted, segment.entered)
    return SegmentRate(
        **vars(segment), rate=segment.converted / segment.entered, rate_low=low, rate_high=high
    )
