"""Event-time timers, which select the people to refold when the as-of time advances."""

from pathlib import Path

import numpy as np

from stream.columnar.growable_array import GrowableArray
from stream.columnar.jit import Ints
from stream.common.time import MAX_TIME_US

_BLOCK_SIZE = 256


class TimerIndex:
    """One deadline per person, with a lower bound per block of people so that scans skip most blocks."""

    def __init__(self, scratch_directory: Path | None) -> None:
        self._deadlines_us = GrowableArray(np.int64, scratch_directory)
        self._lower_bounds_us = GrowableArray(np.int64)
        self._block_count = 0

    def set_deadlines(self, people: Ints, deadlines_us: Ints) -> None:
        block_count = int(people.max()) // _BLOCK_SIZE + 1
        if block_count > self._block_count:
            old_capacity, new_capacity = self._block_count * _BLOCK_SIZE, block_count * _BLOCK_SIZE
            self._deadlines_us.reserve(new_capacity)[old_capacity:new_capacity] = MAX_TIME_US
            self._lower_bounds_us.reserve(block_count)[self._block_count : block_count] = MAX_TIME_US
            self._block_count = block_count
        self._deadlines_us.array[people] = deadlines_us
        np.minimum.at(self._lower_bounds_us.array, people // _BLOCK_SIZE, deadlines_us)

    def limit_advance(self, as_of_us: int, max_expired: int) -> int:
        """Return `as_of_us`, or an earlier time at which about `max_expired` deadlines have expired."""
        candidate_blocks = np.count_nonzero(self._lower_bounds_us.array[: self._block_count] < as_of_us)
        if _BLOCK_SIZE * candidate_blocks <= max_expired:
            return as_of_us
        deadlines_us = self._deadlines_us.array[self.find_expired(as_of_us)]
        if len(deadlines_us) <= max_expired:
            return as_of_us
        return int(np.partition(deadlines_us, max_expired)[max_expired]) + 1

    def find_expired(self, as_of_us: int) -> Ints:
        """Return the people whose deadline is before `as_of_us`."""
        blocks = np.flatnonzero(self._lower_bounds_us.array[: self._block_count] < as_of_us)
        capacity = self._block_count * _BLOCK_SIZE
        deadlines_us = self._deadlines_us.array[:capacity].reshape(-1, _BLOCK_SIZE)[blocks]
        self._lower_bounds_us.array[blocks] = deadlines_us.min(axis=1)
        expired = np.flatnonzero(deadlines_us < as_of_us)
        people: Ints = blocks[expired // _BLOCK_SIZE] * _BLOCK_SIZE + expired % _BLOCK_SIZE
        return people
