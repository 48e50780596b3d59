"""Funnel entries with outlying timestamps, which are counted but excluded from models, alerts and trends.

They are found from the aggregates alone, so files and stored aggregates give the same result.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from stream.common.outliers import MARGIN_DAYS, MIN_GAP_DAYS, find_inlier_slice
from stream.common.time import DAY_US, HOUR_US, MAX_TIME_US, MIN_TIME_US, SECOND_US, to_datetime
from stream.common.timezones import get_time_zone_converter
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot, AggregateSource
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.measures.outcomes import JOURNEYS, OUTCOMES
from stream.engine.measures.time_bins import BLOCK_BITS, compute_time_scales
from stream.engine.measures.traits import TRAIT_PERIOD_DAYS

MAX_LISTED_DAYS = 3


class OutlyingEntries:
    """The local days on which journeys entered `funnel` in `snapshot`, divided into inliers and outliers."""

    def __init__(self, snapshot: AggregateSnapshot, funnel: Funnel) -> None:
        self._snapshot, self._funnel = snapshot, funnel
        outcomes = (snapshot.unfiltered_aggregates or snapshot.aggregates).get_frame(OUTCOMES, funnel.name)
        is_journey = outcomes["mode"].to_numpy() == JOURNEYS
        days, day_indexes = np.unique(outcomes["day"].to_numpy()[is_journey], return_inverse=True)
        counts = np.bincount(day_indexes, outcomes["count"].to_numpy()[is_journey]).astype(np.int64)
        inliers = find_inlier_slice(days, counts, funnel.window_us)
        # A file's as-of time disregards outlying events, so an entry that is well after it is one of them.
        as_of_day = (snapshot.as_of_us or 0) // DAY_US
        stop = min(inliers.stop, int(np.searchsorted(days, as_of_day + MIN_GAP_DAYS - MARGIN_DAYS)))
        self._days, self._counts = days, counts
        self._inliers = slice(inliers.start, stop) if inliers.start < stop else slice(0, len(days))

    @property
    def inlier_days(self) -> tuple[int | None, int | None]:
        """The first and last day with an inlying entry. Each is None if there is no outlier on its side."""
        start, stop = self._inliers.start, self._inliers.stop
        return (
            int(self._days[start]) if start else None,
            int(self._days[stop - 1]) if stop < len(self._days) else None,
        )

    @cached_property
    def inlier_range_us(self) -> tuple[int, int]:
        """The start and end of a time range that has every step of the inlying journeys, and no outlying entry."""
        first_day, last_day = self.inlier_days
        start_us, end_us = MIN_TIME_US, MAX_TIME_US
        if first_day is not None:
            start_us = (first_day - MARGIN_DAYS) * DAY_US
        if last_day is not None:
            converter = get_time_zone_converter(self._snapshot.rules.zone)
            end_us = min(
                int(converter.to_utc(np.array([last_day + 1]) * DAY_US)[0]) + self._funnel.window_us,
                (self._snapshot.as_of_us or 0) + DAY_US,
            )
        return start_us, end_us

    def exclude_outliers(self) -> AggregateSnapshot:
        """Return the snapshot without the funnel's aggregate rows that lie wholly outside `inlier_range_us`."""
        if self.inlier_days == (None, None):
            return self._snapshot
        source = _TimeRangeAggregates(self._snapshot.aggregates, self._funnel, *self.inlier_range_us)
        return replace(self._snapshot, aggregates=source)

    def list_warnings(self) -> list[str]:
        """Return a message for the early outliers and one for the late outliers, if there are any."""
        messages = []
        for side, indexes in (
            ("before", slice(self._inliers.start)),
            ("after", slice(self._inliers.stop, None)),
        ):
            dates = [to_datetime(day * DAY_US).date().isoformat() for day in self._days[indexes].tolist()]
            if dates:
                count = self._counts[indexes].sum()
                listed_dates = ", ".join(dates[:MAX_LISTED_DAYS]) + ", ..." * (len(dates) > MAX_LISTED_DAYS)
                messages.append(
                    f"the funnel {self._funnel.name!r} has {count:,} outlying {'entry' if count == 1 else 'entries'} "
                    f"on {listed_dates}, long {side} the others; outliers are counted, but excluded from "
                    "forecasts, alerts and trends"
                )
        late_days = self._days[self._inliers.stop :]
        if len(late_days) and late_days[0] - MARGIN_DAYS < (self._snapshot.as_of_us or 0) // DAY_US:
            messages[-1] += "; the as-of time has reached them, so all earlier windows have closed"
        return messages


@dataclass(frozen=True, eq=False)
class _TimeRangeAggregates:
    """The rows of `source` whose time key overlaps [`start_us`, `end_us`), in the time units of `funnel`."""

    source: AggregateSource
    funnel: Funnel
    start_us: int
    end_us: int

    def get_frame(self, table: TableSchema, funnel: str = "") -> pl.DataFrame:
        scales = compute_time_scales(self.funnel.window_us)
        # A table's first match is its time key. `block` precedes `day`, since a user whose first entry is an outlier
        # may be pending in a later attempt.
        units_us = {
            "block": scales.quantum_us << BLOCK_BITS,
            "day": DAY_US,
            "start_s": SECOND_US,
            "hour": HOUR_US,
            "began": scales.period_us,
            "cut": scales.backtest_interval_us,
            "era": scales.long_period_us,
            "period": TRAIT_PERIOD_DAYS * DAY_US,
        }
        key = next(key for key in units_us if key in table.keys)
        is_in_range = pl.col(key).is_between(self.start_us // units_us[key], self.end_us // units_us[key])
        return self.source.get_frame(table, funnel).filter(is_in_range)


def list_outlier_warnings(snapshot: AggregateSnapshot) -> tuple[str, ...]:
    """Return the messages about the outlying entries of every funnel in `snapshot`."""
    return tuple(
        message
        for funnel in snapshot.rules.funnels
        for message in OutlyingEntries(snapshot, funnel).list_warnings()
    )
