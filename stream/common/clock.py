"""The source of the current time, injected so that tests can control it."""

import time
from typing import Protocol

from stream.common.time import get_current_time_us


class Clock(Protocol):
    def get_monotonic_s(self) -> float:
        """Return seconds since an arbitrary origin, for measuring intervals."""

    def get_wall_time_us(self) -> int:
        """Return microseconds since the Unix epoch."""


class SystemClock:
    def get_monotonic_s(self) -> float:
        return time.monotonic()

    def get_wall_time_us(self) -> int:
        return get_current_time_us()


SYSTEM_CLOCK: Clock = SystemClock()
