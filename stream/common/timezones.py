"""Vectorized conversion between UTC and local time."""

from bisect import bisect_left
from datetime import UTC, datetime
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stream.common.time import DAY_US, HOUR_US, MIN_TIME_US, SECOND_US, load_time_zone

type _Int64Array = NDArray[np.int64]

_SCAN_START_S, _SCAN_END_S = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (1900, 2100))
# No time zone has changed its UTC offset twice within three days.
_SCAN_STEP_S = 3 * DAY_US // SECOND_US


class TimeZoneConverter:
    """A table of one time zone's UTC offset transitions from 1900 to 2100."""

    def __init__(self, name: str) -> None:
        zone = load_time_zone(name)

        def get_offset_s(time_s: int) -> int:
            offset = datetime.fromtimestamp(time_s, zone).utcoffset()
            return int(offset.total_seconds()) if offset else 0

        transitions_us, offsets_s = [MIN_TIME_US], [get_offset_s(_SCAN_START_S)]
        has_fixed_offset = zone.utcoffset(None) is not None
        for probe_s in () if has_fixed_offset else range(_SCAN_START_S, _SCAN_END_S, _SCAN_STEP_S):
            if (offset_s := get_offset_s(probe_s)) != offsets_s[-1]:
                candidates_s = range(probe_s - _SCAN_STEP_S, probe_s + 1)
                index = bisect_left(
                    candidates_s, True, key=lambda time_s: get_offset_s(time_s) != offsets_s[-1]
                )
                transitions_us.append(candidates_s[index] * SECOND_US)
                offsets_s.append(offset_s)
        self._transitions_us = np.array(transitions_us, np.int64)
        self._offsets_us = np.array(offsets_s, np.int64) * SECOND_US
        previous_offsets_us = np.concatenate([self._offsets_us[:1], self._offsets_us[:-1]])
        self._local_transitions_us = self._transitions_us + np.maximum(previous_offsets_us, self._offsets_us)

    def to_local(self, times_us: _Int64Array) -> _Int64Array:
        return times_us + self._find_offsets(self._transitions_us, times_us)

    def to_utc(self, local_us: _Int64Array) -> _Int64Array:
        """Return `local_us` in UTC. An ambiguous or skipped time uses the offset before the transition."""
        return local_us - self._find_offsets(self._local_transitions_us, local_us)

    def to_local_days(self, times_us: _Int64Array) -> _Int64Array:
        """Return the local dates of `times_us`, as days since the epoch."""
        return self.to_local(times_us) // DAY_US

    def floor_to_local_hour(self, times_us: _Int64Array) -> _Int64Array:
        """Return the UTC start of each time's local hour. An offset transition starts a new hour."""
        if len(self._transitions_us) == 1:
            return times_us - (times_us + self._offsets_us) % HOUR_US
        indices = np.searchsorted(self._transitions_us[1:], times_us, side="right")
        return np.maximum(
            times_us - (times_us + self._offsets_us[indices]) % HOUR_US, self._transitions_us[indices]
        )

    def _find_offsets(self, transitions_us: _Int64Array, times_us: _Int64Array) -> _Int64Array:
        if len(transitions_us) == 1:
            return self._offsets_us
        return self._offsets_us[np.searchsorted(transitions_us[1:], times_us, side="right")]


@cache
def get_time_zone_converter(name: str) -> TimeZoneConverter:
    """Return the cached converter for the time zone `name`."""
    return TimeZoneConverter(name)
