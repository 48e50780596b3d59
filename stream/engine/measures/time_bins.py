"""The time units and duration bins of the tables that models are fitted from. All scale with the funnel's window."""

from functools import cache
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.common.time import DAY_US

# A duration is binned by its fraction of the window. Bin 0 is a zero duration, bins 1 to 512 have equal width on a
# log scale, and the last bin is the full window. A coarse bin merges four of the 512.
DOUBLINGS = 32
BINS_PER_DOUBLING = 16
FULL_WINDOW_BIN = DOUBLINGS * BINS_PER_DOUBLING + 1
BINS_PER_COARSE_BIN = 4
FULL_WINDOW_COARSE_BIN = (FULL_WINDOW_BIN - 1) // BINS_PER_COARSE_BIN + 1

# A window has about 2**24 time quanta. A time bucket has 2**12 quanta and a block has 2**20.
QUANTUM_BITS, TIME_BUCKET_BITS, BLOCK_BITS = 24, 12, 20

# A lookup table from the exponent and leading mantissa bits of a float64 fraction to its bin.
_MANTISSA_BITS = 10
_MIN_PREFIX = (1023 - DOUBLINGS << _MANTISSA_BITS) - 1
_MIDPOINT_BITS = (np.arange(DOUBLINGS << _MANTISSA_BITS) + _MIN_PREFIX + 1.5) * 2.0 ** (52 - _MANTISSA_BITS)
_MIDPOINT_LOGS = np.log2(_MIDPOINT_BITS.astype(np.int64).view(np.float64)) + DOUBLINGS
_BIN_LOOKUP = np.concatenate([[0], _MIDPOINT_LOGS * BINS_PER_DOUBLING + 1, [FULL_WINDOW_BIN]]).astype(
    np.int16
)


class TimeScales(NamedTuple):
    window_us: int
    quantum_us: int
    # Step durations are grouped by the period in which they began: one day, unless the window is very long.
    period_us: int
    # Every multiple of this is a forecast origin for backtests. It is a multiple of `period_us`.
    backtest_interval_us: int
    # The period of per-segment tables, which is long because segments multiply the number of groups.
    long_period_us: int


@cache
def compute_time_scales(window_us: int) -> TimeScales:
    """Return the time units of a funnel whose window is `window_us`.

    >>> [length_us // DAY_US for length_us in compute_time_scales(30 * DAY_US)[2:]]
    [1, 7, 56]
    """
    period_us = -(-window_us // (128 * DAY_US)) * DAY_US
    backtest_interval_us = min(max(window_us // (4 * period_us), 1), 14) * period_us
    return TimeScales(
        window_us=window_us,
        quantum_us=max(window_us >> QUANTUM_BITS, 1),
        period_us=period_us,
        backtest_interval_us=backtest_interval_us,
        long_period_us=8 * max(backtest_interval_us, 7 * DAY_US),
    )


def to_duration_bins(window_fractions: Array) -> Ints:
    """Return the bin of each of `window_fractions`.

    The bin is derived from the floating-point representation, since logarithms differ between machines.

    >>> to_duration_bins(np.array([0, 0.25, 0.5, 0.999, 1])).tolist()
    [0, 481, 497, 512, 513]
    """
    prefixes = window_fractions.view(np.int64) >> 52 - _MANTISSA_BITS
    return _BIN_LOOKUP.take(prefixes - _MIN_PREFIX, mode="clip").astype(np.int64)


def to_coarse_bins(bins: Ints) -> Ints:
    return (bins + (BINS_PER_COARSE_BIN - 1)) // BINS_PER_COARSE_BIN
