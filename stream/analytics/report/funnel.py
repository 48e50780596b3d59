"""The funnel section of a report: a funnel's aggregates, summed overall and by segment."""

from collections import defaultdict
from itertools import accumulate
from typing import Any, NamedTuple

import polars as pl

from stream.analytics.date_range import DateRange
from stream.analytics.report.ads import sum_revenue
from stream.analytics.report.schema import (
    DropOff,
    ForecastSummary,
    FunnelReport,
    NextEvent,
    Segment,
    StepCount,
    StepRevenue,
    TimeToConvert,
)
from stream.analytics.steps import has_reached_step
from stream.config.funnel import Funnel
from stream.config.rules import MISSING_VALUE
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.aggregates.table_schema import MILLION, TableSchema
from stream.engine.matching.layout import CONVERTED, FIRST_EXIT, PENDING, TIMED_OUT
from stream.engine.measures.outcomes import DURATIONS, MODES, NEXT_EVENTS, OUTCOMES
from stream.engine.measures.step_revenue import STEP_REVENUE
from stream.engine.segment_key import decode_segment_column

MAX_DIMENSION_VALUES = 1_000
MAX_NEXT_EVENTS = 20
OTHER = "(other)"

# A segment's dimension values, or () for the entire funnel.
GroupValues = tuple[str, ...]
SummedRows = list[tuple[Any, ...]]


class _FunnelFrames(NamedTuple):
    outcomes: pl.DataFrame
    durations: pl.DataFrame
    revenue: pl.DataFrame


def build_funnel_report(
    snapshot: AggregateSnapshot, funnel: Funnel, date_range: DateRange, forecast: ForecastSummary | None
) -> FunnelReport:
    """Return the counts of the entries into `funnel` within `date_range`, with `forecast` attached."""

    def read_frame(table: TableSchema) -> pl.DataFrame:
        frame = snapshot.aggregates.get_frame(table, funnel.name)
        return date_range.filter_rows(frame).filter(mode=MODES[funnel.count])

    frames = _FunnelFrames(read_frame(OUTCOMES), read_frame(DURATIONS), read_frame(STEP_REVENUE))
    return FunnelReport(
        **_count_by_group(funnel, frames, []).get((), _build_count_fields(funnel, [], [], [])),
        name=funnel.name,
        count=funnel.count,
        window_s=funnel.window.total_seconds(),
        options=funnel.option_descriptions,
        optional_steps=tuple(
            position for position, step in enumerate(funnel.definitions, 1) if step.optional
        ),
        forecast=forecast,
        unmodelled=funnel.unmodelled_feature,
        drop_offs=_build_drop_offs(funnel, frames.outcomes, read_frame(NEXT_EVENTS)),
        segments=_build_segments(funnel, frames, snapshot.rules.by) if snapshot.rules.by else (),
    )


def _build_drop_offs(
    funnel: Funnel, outcomes: pl.DataFrame, next_events: pl.DataFrame
) -> tuple[DropOff, ...]:
    lost_by_depth = _sum_by_group(outcomes.filter(pl.col("outcome") >= TIMED_OUT), [], "depth")[()]
    # Names that differ only in case are one event, listed under its most frequent case variant.
    event_counts = (
        next_events.group_by("depth", "event")
        .agg(pl.sum("count"))
        .sort("count", "event", descending=[True, False])
        .group_by("depth", key=pl.col("event").str.to_lowercase())
        .agg(pl.first("event"), pl.sum("count"))
        .sort("count", "event", descending=[True, False])
    )
    drop_offs = []
    for depth, lost_count in sorted(lost_by_depth):
        step_events = event_counts.filter(depth=depth).select("event", "count")
        events = [NextEvent(*row) for row in step_events.head(MAX_NEXT_EVENTS).iter_rows()]
        if other_count := int(step_events["count"].slice(MAX_NEXT_EVENTS).sum()):
            events.append(NextEvent(OTHER, other_count))
        inactive_count = lost_count - sum(event.count for event in events)
        drop_offs.append(DropOff(depth, funnel.steps[depth - 1], lost_count, tuple(events), inactive_count))
    return tuple(drop_offs)


def _build_segments(
    funnel: Funnel, frames: _FunnelFrames, dimensions: tuple[str, ...]
) -> tuple[Segment, ...]:
    """Return the segments, largest first. Values beyond a dimension's `MAX_DIMENSION_VALUES` merge into `OTHER`."""
    # Positional column names, since a dimension's name may collide with an aggregate column.
    columns = [f"value_{index}" for index in range(len(dimensions))]
    values = decode_segment_column(pl.col("segment"), dimensions).struct.rename_fields(columns)
    lookup = frames.outcomes.group_by("segment").agg(pl.sum("count"))
    lookup = lookup.with_columns(values.alias("values")).unnest("values")
    for column in columns:
        value_counts = lookup.group_by(column).agg(pl.sum("count"))
        top_values = value_counts.sort("count", column, descending=[True, False])[column].head(
            MAX_DIMENSION_VALUES
        )
        is_top_value = pl.col(column).is_in(top_values.implode())
        lookup = lookup.with_columns(pl.when(is_top_value).then(column).otherwise(pl.lit(OTHER)))
    frames = _FunnelFrames(*(frame.join(lookup.drop("count"), "segment") for frame in frames))
    segments = [
        Segment(**count_fields, values=dict(zip(dimensions, group, strict=True)))
        for group, count_fields in _count_by_group(funnel, frames, columns).items()
    ]
    return tuple(sorted(segments, key=lambda segment: (-segment.entered, *segment.values.values())))


def _count_by_group(
    funnel: Funnel, frames: _FunnelFrames, group_columns: list[str]
) -> dict[GroupValues, dict[str, Any]]:
    outcomes = _sum_by_group(frames.outcomes, group_columns, "depth", "skipped", "outcome")
    duration_bins = _sum_by_group(frames.durations, group_columns, "bin")
    sales = _sum_by_group(frames.revenue, group_columns, "step", "currency")
    return {
        group: _build_count_fields(funnel, outcomes[group], duration_bins[group], sales[group])
        for group in outcomes
    }


def _sum_by_group(frame: pl.DataFrame, group_columns: list[str], *keys: str) -> dict[GroupValues, SummedRows]:
    """Return, for each value of `group_columns`, one `(*keys, *sums)` row per value of `keys`."""
    sum_columns = [name for name in DURATIONS.sums if name in frame.columns]
    groups = defaultdict(list)
    for row in frame.group_by(*group_columns, *keys).agg(pl.sum(*sum_columns)).iter_rows():
        groups[row[: len(group_columns)]].append(row[len(group_columns) :])
    return groups


def _build_count_fields(
    funnel: Funnel, outcomes: SummedRows, duration_bins: SummedRows, sales: SummedRows
) -> dict[str, Any]:
    """Return the keyword arguments of a `FunnelCounts`."""
    reached_counts, outcome_counts = [0] * len(funnel.steps), [0] * (FIRST_EXIT + len(funnel.exit_outcomes))
    for depth, skipped, outcome, count in outcomes:
        for step_index in range(depth):
            if has_reached_step(depth, skipped, step_index):
                reached_counts[step_index] += count
        outcome_counts[outcome] += count
    exited_count = sum(outcome_counts[FIRST_EXIT:])
    return {
        "steps": tuple(map(StepCount, funnel.steps, reached_counts, strict=True)),
        "converted": outcome_counts[CONVERTED],
        "pending": outcome_counts[PENDING],
        "lost": exited_count + outcome_counts[TIMED_OUT],
        "exited": exited_count,
        "timed_out": outcome_counts[TIMED_OUT],
        "exits": dict(zip(funnel.exit_outcomes, outcome_counts[FIRST_EXIT:], strict=True)),
        "time_to_convert_s": _compute_time_to_convert(duration_bins),
        "revenue": tuple(_build_step_revenue(funnel, index, sales) for index in funnel.purchase_steps),
    }


def _build_step_revenue(funnel: Funnel, step_index: int, sales: SummedRows) -> StepRevenue:
    step_sales = [
        (currency or MISSING_VALUE, count, units, millionths)
        for sale_step_index, currency, count, units, millionths in sales
        if sale_step_index == step_index
    ]
    return StepRevenue(
        step_index + 1,
        funnel.steps[step_index],
        sum(count for _, count, _, _ in step_sales),
        *sum_revenue((currency, units, millionths) for currency, _, units, millionths in step_sales),
    )


def _compute_time_to_convert(duration_bins: SummedRows) -> TimeToConvert:
    """Return the mean and quantiles of `duration_bins`.

    Each quantile is the mean of its bin, which is exact if the bin has one distinct value.
    """
    if not duration_bins:
        return TimeToConvert()
    _, counts, seconds, microseconds = zip(*sorted(duration_bins), strict=True)
    total_count = sum(counts)

    def compute_mean_s(bins: slice) -> float:
        return float((sum(seconds[bins]) * MILLION + sum(microseconds[bins])) / (sum(counts[bins]) * MILLION))

    def compute_quantile_s(percent: int) -> float:
        bin_index = next(
            index
            for index, cumulative_count in enumerate(accumulate(counts))
            if 100 * cumulative_count >= percent * total_count
        )
        return compute_mean_s(slice(bin_index, bin_index + 1))

    return TimeToConvert(compute_mean_s(slice(None)), compute_quantile_s(50), compute_quantile_s(90))
