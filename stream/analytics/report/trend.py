"""The trend section of a report: a funnel's entries, grouped by local hour, day, week or month of entry."""

import unicodedata
from collections.abc import Collection, Mapping
from typing import cast, get_args

import numpy as np
import polars as pl

from stream.analytics.date_range import ALL_DATES, DateRange
from stream.analytics.report.schema import Period, Trend, TrendInterval
from stream.analytics.steps import has_reached_step
from stream.columnar.arrays import sort_unique
from stream.columnar.jit import Ints
from stream.common.time import DAY_US, HOUR_US, MIN_TIME_US, SECOND_US, load_time_zone, to_datetime
from stream.common.timezones import TimeZoneConverter, get_time_zone_converter
from stream.config.funnel import CountMode, Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.matching.layout import PENDING
from stream.engine.measures.outcomes import HOURS, MODES, OUTCOMES
from stream.engine.queries.outlying_entries import OutlyingEntries
from stream.engine.segment_key import decode_segment_key
from stream.engine.state.field_values import list_elements
from stream.errors import SettingError

MAX_PERIODS = 100_000
_MIN_PERIOD_US = {"hour": HOUR_US, "day": DAY_US, "week": 7 * DAY_US, "month": 28 * DAY_US}
_FIRST_MONDAY_EPOCH_DAY = 4

# The accepted value or values of each filtered dimension.
SegmentFilter = Mapping[str, str | Collection[str]]


def parse_trend_interval(text: str) -> TrendInterval:
    """Return `text` as a `TrendInterval`, or raise `SettingError`."""
    intervals = get_args(TrendInterval)
    if text not in intervals:
        raise SettingError(f"{text!r} is not a trend interval; choose one of: {', '.join(intervals)}")
    return cast(TrendInterval, text)


def build_funnel_trend(
    snapshot: AggregateSnapshot,
    funnel: Funnel,
    interval: TrendInterval,
    date_range: DateRange = ALL_DATES,
    where: SegmentFilter | None = None,
    count: CountMode = "journeys",
) -> Trend:
    """Return every period in `date_range` from `funnel`'s first entry to the as-of time, including empty ones.

    Outlying entries are omitted on each side on which `date_range` is open. Raise `SettingError` if there would be
    more than `MAX_PERIODS`.
    """
    converter = get_time_zone_converter(snapshot.rules.zone)
    rows = _read_entry_rows(snapshot, funnel, interval, count, converter)
    outliers, as_of_us = OutlyingEntries(snapshot, funnel), snapshot.as_of_us
    first_day, last_day = outliers.inlier_days
    if first_day is not None and date_range.first is None:
        rows = rows.filter(pl.col("day") >= first_day)
    if last_day is not None and date_range.last is None:
        rows = rows.filter(pl.col("day") <= last_day)
        as_of_us = min(as_of_us or 0, outliers.inlier_range_us[1])
    period_starts_us = _list_period_starts(rows, as_of_us, interval, date_range, converter)
    rows = filter_segments(date_range.filter_rows(rows), snapshot.rules.by, where or {})
    if interval == "hour":
        row_starts_us = rows["start_s"].to_numpy() * SECOND_US
    else:
        row_starts_us = _floor_to_period(rows["day"].to_numpy(), interval, converter)
    rows = rows.with_columns(period=np.searchsorted(period_starts_us, row_starts_us))
    sums = rows.group_by("period").agg(
        pl.sum("pending"), *(_count_reached(index).alias(str(index)) for index in range(len(funnel.steps)))
    )
    counts = np.zeros((len(period_starts_us), 1 + len(funnel.steps)), np.int64)
    counts[sums["period"].to_numpy()] = sums.drop("period").to_numpy()
    zone = load_time_zone(snapshot.rules.zone)
    periods = (
        Period(
            start=to_datetime(start_us).astimezone(zone),
            reached=tuple(reached),
            entered=reached[0],
            converted=reached[-1],
            pending=pending,
            lost=reached[0] - reached[-1] - pending,
            rate=reached[-1] / reached[0] if reached[0] else None,
        )
        for start_us, (pending, *reached) in zip(period_starts_us.tolist(), counts.tolist(), strict=True)
    )
    return Trend(interval, count, tuple(periods))


def filter_segments(frame: pl.DataFrame, dimensions: tuple[str, ...], where: SegmentFilter) -> pl.DataFrame:
    """Return the rows of `frame` whose segment matches `where`.

    Raise `SettingError` if `where` has a key that is not in `dimensions`.
    """
    if unknown := where.keys() - set(dimensions):
        raise SettingError(
            f"there is no segment {min(unknown)!r}; the segments are: {', '.join(dimensions) or 'none'}"
        )
    if not where:
        return frame
    accepted = {
        name: {
            unicodedata.normalize("NFC", value) for value in ([values] if isinstance(values, str) else values)
        }
        for name, values in where.items()
    }
    segments = {key: decode_segment_key(key) for key in frame["segment"].unique()}
    matching_keys = [
        key
        for key, segment in segments.items()
        if all(accepted[name] & {segment[name], *list_elements(segment[name])} for name in accepted)
    ]
    return frame.filter(pl.col("segment").is_in(matching_keys))


def _count_reached(step_index: int) -> pl.Expr:
    return pl.col("count").filter(has_reached_step(pl.col("depth"), pl.col("skipped"), step_index)).sum()


def _read_entry_rows(
    snapshot: AggregateSnapshot,
    funnel: Funnel,
    interval: TrendInterval,
    count: CountMode,
    converter: TimeZoneConverter,
) -> pl.DataFrame:
    """Return the hourly or daily aggregates, both with the columns `day`, `count` and `pending`."""
    if interval != "hour":
        rows = snapshot.aggregates.get_frame(OUTCOMES, funnel.name).filter(mode=MODES[count])
        return rows.with_columns(pending=pl.col("count") * (pl.col("outcome") == PENDING))
    rows = snapshot.aggregates.get_frame(HOURS, funnel.name)
    days = converter.to_local_days(rows["start_s"].to_numpy() * SECOND_US)
    return rows.with_columns(day=days, count=count, pending=f"pending_{count}")


def _list_period_starts(
    rows: pl.DataFrame,
    as_of_us: int | None,
    interval: TrendInterval,
    date_range: DateRange,
    converter: TimeZoneConverter,
) -> Ints:
    if rows.is_empty():
        return np.zeros(0, np.int64)
    now_us, entry_days = MIN_TIME_US if as_of_us is None else as_of_us, rows["day"].to_numpy()
    today = converter.to_local_days(np.array([now_us]))[0]
    first_day = max(entry_days.min(), date_range.epoch_days[0])
    # Stored aggregates may include entries that are ahead of the workers' clock.
    last_day = min(max(entry_days.max(), today), date_range.epoch_days[1])
    day_count = last_day + 1 - first_day
    if day_count * DAY_US > MAX_PERIODS * _MIN_PERIOD_US[interval]:
        raise SettingError(
            f"a trend has at most {MAX_PERIODS:,} periods, and {day_count:,} days by {interval} exceed that; "
            "choose a longer interval or a shorter range of days"
        )
    if interval != "hour":
        return sort_unique(_floor_to_period(np.arange(first_day, last_day + 1), interval, converter))
    # A change of UTC offset can leave a partial hour as short as 15 minutes.
    probes_us = np.arange((first_day - 1) * DAY_US, (last_day + 2) * DAY_US, HOUR_US // 4)
    starts_us = sort_unique(converter.floor_to_local_hour(probes_us))
    start_days = converter.to_local_days(starts_us)
    max_start_us = max(now_us, rows["start_s"].to_numpy().max() * SECOND_US)
    return starts_us[(first_day <= start_days) & (start_days <= last_day) & (starts_us <= max_start_us)]


def _floor_to_period(days: Ints, interval: TrendInterval, converter: TimeZoneConverter) -> Ints:
    """Return the start, in UTC microseconds, of the day, week or month that contains each of the local `days`."""
    if interval == "week":
        days = days - (days - _FIRST_MONDAY_EPOCH_DAY) % 7
    elif interval == "month":
        days = days.astype("datetime64[D]").astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
    return converter.to_utc(days * DAY_US)
