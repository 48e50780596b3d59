"""The number of events per day in a set of files, from which the records with outlying timestamps are found."""

from datetime import date
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.common.outliers import find_inlier_slice
from stream.common.time import DAY_US, EPOCH, to_datetime
from stream.engine.queries.outlying_entries import MAX_LISTED_DAYS
from stream.events.readers.event_reader import EventChunk

_MIN_DAY, _MAX_DAY = ((day - EPOCH.date()).days for day in (date.min, date.max))


class OutlyingRecords(NamedTuple):
    warnings: tuple[str, ...]
    # The time of the last event before the late outliers, or None if there are none.
    last_inlier_time_us: int | None


class EventDayCounter:
    """Count events by UTC day, and keep the origin of a record on each of the earliest and latest days."""

    def __init__(self) -> None:
        # Indexed from `_MIN_DAY`. Only the pages that are written take memory.
        self._counts = np.zeros(_MAX_DAY - _MIN_DAY + 1, np.int64)
        self._days: list[int] = []
        self._examples: dict[int, str] = {}

    def add_rows(self, rows: Array, chunk: EventChunk) -> None:
        """Count `rows`, which are events of `chunk`."""
        first_times_us = np.empty(len(rows), np.int64)
        new_day_count = _count_days(rows, self._counts, first_times_us)
        times_us = sorted(first_times_us[:new_day_count].tolist())
        self._days += [time_us // DAY_US for time_us in times_us]
        for time_us in {*times_us[:MAX_LISTED_DAYS], *times_us[-MAX_LISTED_DAYS:]}:
            # `decoded.times_us` has each record's earliest time, so a later step of a wide row has no match.
            indexes = np.flatnonzero(chunk.decoded.times_us == time_us)
            origin = chunk.format_origin(int(indexes[0])) if len(indexes) else chunk.source
            self._examples[time_us // DAY_US] = f"{to_datetime(time_us).isoformat()} at {origin}"

    def find_outliers(self, times_us: Ints, window_us: int) -> OutlyingRecords:
        """Return a warning for the early outliers and one for the late outliers, and where the latter start.

        `times_us` are the times of the counted rows, and `window_us` is the longest window of a funnel.
        """
        days = np.array(sorted(self._days), np.int64)
        inliers = find_inlier_slice(days, self._counts[days - _MIN_DAY], window_us)
        early_days, inlier_days, late_days = np.split(days, [inliers.start, inliers.stop])
        warnings = []
        if len(early_days):
            warnings.append(self._format_warning(early_days, inlier_days[0] - early_days[-1], "before"))
        if not len(late_days):
            return OutlyingRecords(tuple(warnings), None)
        warnings.append(
            self._format_warning(late_days[::-1], late_days[0] - inlier_days[-1], "after")
            + "; the default as-of time ignores them, and "
            + f"--as-of {to_datetime(int(times_us.max())).isoformat()} includes them"
        )
        day_start_us = inlier_days[-1] * DAY_US
        last_time_us = times_us.max(initial=day_start_us, where=times_us < day_start_us + DAY_US)
        return OutlyingRecords(tuple(warnings), int(last_time_us))

    def _format_warning(self, days: Ints, gap_days: int, side: str) -> str:
        """Return the warning about `days`, the outlying days on one `side` of the other events, farthest first."""
        count, examples = self._counts[days - _MIN_DAY].sum(), days[:MAX_LISTED_DAYS].tolist()
        listing = "; ".join(self._examples[day] for day in examples) + "; ..." * int(count > len(examples))
        return (
            f"{count:,} outlying timestamp{'s' * int(count > 1)}, {gap_days:,} days {side} the other events "
            f"({listing}); outliers are counted, but excluded from forecasts, alerts and trends"
        )


@kernel
def _count_days(rows: Array, counts: Ints, first_times_us: Ints) -> int:
    """Add `rows` to `counts`. Write a time of each day that had no count to `first_times_us`, and return how many."""
    new_day_count = 0
    for i in range(len(rows)):
        time_us = rows[i].time_us
        # An event with two ids is preceded by a link row.
        if rows[i].attribute_set_id < 0 and i + 1 < len(rows) and rows[i + 1].time_us == time_us:
            continue
        index = time_us // DAY_US - _MIN_DAY
        if 0 <= index < len(counts):
            if not counts[index]:
                first_times_us[new_day_count] = time_us
                new_day_count += 1
            counts[index] += 1
    return new_day_count
