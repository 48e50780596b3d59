"""The time at which an input record counts as received. Events dated far beyond it are rejected."""

import numpy as np

from stream.columnar.jit import Ints


def compute_receipt_times(times_ms: Ints, now_us: int) -> Ints:
    """Return, in microseconds, the earlier of `now_us` and each record timestamp in `times_ms` that is set."""
    times_us = 1000 * times_ms.clip(max=now_us // 1000 + 1)
    return np.where(times_us > 0, np.minimum(times_us, now_us), now_us)
