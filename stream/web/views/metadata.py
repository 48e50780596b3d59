"""The metadata view: the funnels and segment values that the dashboard's filters offer."""

from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime

import polars as pl

from stream.analytics.date_range import ALL_DATES, DateRange
from stream.common.time import to_datetime
from stream.config.funnel import CountMode, Funnel, Ordering
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.measures.outcomes import JOURNEYS, OUTCOMES
from stream.engine.queries.outlying_entries import list_outlier_warnings
from stream.engine.segment_key import decode_segment_key

MAX_DIMENSION_VALUES = 200


@dataclass(frozen=True)
class FunnelMetadata:
    name: str
    steps: tuple[str, ...]
    # For each step, whether it may be skipped.
    optional: tuple[bool, ...]
    ordering: Ordering
    count: CountMode
    window_s: float
    # The feature that rules out a forecast, if any.
    unmodelled: str | None


@dataclass(frozen=True)
class SegmentDimension:
    name: str
    # The most frequent first.
    values: tuple[str, ...]


@dataclass(frozen=True)
class MetadataView:
    as_of: datetime | None
    zone: str
    read: int
    rejected: int
    funnels: tuple[FunnelMetadata, ...]
    dimensions: tuple[SegmentDimension, ...]
    # The date range of a saved report.
    from_day: date | None
    to_day: date | None
    # Messages about funnel entries with outlying timestamps.
    warnings: tuple[str, ...]


def build_metadata_view(snapshot: AggregateSnapshot, date_range: DateRange = ALL_DATES) -> MetadataView:
    """Return the metadata of `snapshot`. `date_range` is only copied to the result."""
    return MetadataView(
        as_of=None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us),
        zone=snapshot.rules.zone,
        read=snapshot.read_count,
        rejected=snapshot.rejected_count,
        funnels=tuple(map(_describe_funnel, snapshot.rules.funnels)),
        dimensions=_list_dimensions(snapshot),
        from_day=date_range.first,
        to_day=date_range.last,
        warnings=list_outlier_warnings(snapshot),
    )


def _list_dimensions(snapshot: AggregateSnapshot) -> tuple[SegmentDimension, ...]:
    rules = snapshot.rules
    if not rules.by:
        return ()
    outcomes = pl.concat(snapshot.aggregates.get_frame(OUTCOMES, funnel.name) for funnel in rules.funnels)
    # Sorted, so that values with equal counts have a deterministic order.
    segment_counts = outcomes.filter(mode=JOURNEYS).group_by("segment").agg(pl.sum("count")).sort("segment")
    counts_by_dimension: dict[str, Counter[str]] = {dimension: Counter() for dimension in rules.by}
    for segment_key, count in segment_counts.iter_rows():
        for dimension, value in decode_segment_key(segment_key).items():
            counts_by_dimension[dimension][value] += count
    return tuple(
        SegmentDimension(dimension, tuple(value for value, _ in counts.most_common(MAX_DIMENSION_VALUES)))
        for dimension, counts in counts_by_dimension.items()
    )


def _describe_funnel(funnel: Funnel) -> FunnelMetadata:
    return FunnelMetadata(
        name=funnel.name,
        steps=funnel.steps,
        optional=tuple(step.optional for step in funnel.definitions),
        ordering=funnel.ordering,
        count=funnel.count,
        window_s=funnel.window.total_seconds(),
        unmodelled=funnel.unmodelled_feature or None,
    )
