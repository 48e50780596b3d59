"""Retry delays with exponential growth and jitter."""

import random

_MAX_JITTER_FRACTION = 0.25


class ExponentialBackoff:
    """Compute the delay before each retry. The caller does the waiting.

    The base delay starts at `initial_delay_s` and doubles. Jitter adds up to a quarter, so that clients which
    failed together do not retry together. A delay is never below `initial_delay_s` or above `max_delay_s`.
    """

    def __init__(
        self, initial_delay_s: float, max_delay_s: float, *, rng: random.Random | None = None
    ) -> None:
        self._initial_delay_s = initial_delay_s
        self._max_delay_s = max_delay_s
        self._rng = rng or random.Random()
        self._base_delay_s = initial_delay_s
        self.failure_count = 0

    def record_failure(self) -> float:
        """Count a failure and return the seconds to wait before the next attempt."""
        # The base delay stops short of the maximum, so that the longest delays still have jitter.
        max_base_delay_s = max(self._initial_delay_s, self._max_delay_s / (1 + _MAX_JITTER_FRACTION))
        delay_s = min(self._base_delay_s, max_base_delay_s)
        self._base_delay_s = 2 * delay_s
        self.failure_count += 1
        return min(delay_s * (1 + self._rng.uniform(0, _MAX_JITTER_FRACTION)), self._max_delay_s)

    def reset(self) -> None:
        """Return to `initial_delay_s` after a success."""
        self._base_delay_s = self._initial_delay_s
        self.failure_count = 0
