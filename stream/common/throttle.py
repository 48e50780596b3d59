"""Limit work whose cost grows with the data to a fixed fraction of the time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from stream.common.clock import SYSTEM_CLOCK, Clock

# An idle caller has CPU time to spare, so its cooldown factor is at most this.
_IDLE_FACTOR = 2
# One stall, or a first run that compiles kernels, must not defer the task for minutes. The cooldown is capped
# at `_COOLDOWN_CAP_S` or `_CAP_FACTOR` times the last run's duration, whichever is longer.
_COOLDOWN_CAP_S = 20
_CAP_FACTOR = 10


class Throttle:
    """Limit a task's duty cycle.

    The interval between runs is `cooldown_factor` times the last run's duration, and at least `min_interval_s`.
    """

    def __init__(self, min_interval_s: float, cooldown_factor: float, clock: Clock = SYSTEM_CLOCK) -> None:
        self._min_interval_s = min_interval_s
        self._cooldown_factor = cooldown_factor
        self._clock = clock
        self._last_end_s = -math.inf
        self._last_duration_s = 0.0

    def is_due(self, *, is_idle: bool = False) -> bool:
        """Return whether the interval since the last run has elapsed. `is_idle` shortens the cooldown."""
        factor = min(self._cooldown_factor, _IDLE_FACTOR) if is_idle else self._cooldown_factor
        max_cooldown_s = max(_COOLDOWN_CAP_S, _CAP_FACTOR * self._last_duration_s)
        cooldown_s = min(factor * self._last_duration_s, max_cooldown_s)
        return self._clock.get_monotonic_s() - self._last_end_s >= max(self._min_interval_s, cooldown_s)

    @contextmanager
    def measure_run(self) -> Iterator[None]:
        """Record the block as a run of the task, even if it raises."""
        start_s = self._clock.get_monotonic_s()
        try:
            yield
        finally:
            self._last_end_s = self._clock.get_monotonic_s()
            self._last_duration_s = self._last_end_s - start_s
