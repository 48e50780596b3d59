"""Detection of outlying days: a few events that a long gap separates from all the others."""

import numpy as np
from numpy.typing import NDArray

from stream.common.time import DAY_US

MIN_GAP_DAYS = 14
# The margin for days in local time, and for events that are slightly ahead of the as-of time.
MARGIN_DAYS = 2
# A gap must also be this many times the usual gap beside it, so that sparse data has no outliers.
_MIN_GAP_RATIO = 10
_NEIGHBOR_GAP_COUNT = 5
# Unless it has `_MEDIUM_GAP_DAYS`, it must also lack this many events at the daily rate beside it.
_MIN_MISSING_EVENTS = 200
_MEDIUM_GAP_DAYS, _LONG_GAP_DAYS = 60, 365
# For a short, a medium and a long gap: the largest share of the events that the outliers on one side can be, and
# the same for more than `_SMALL_COUNT` outliers. So a small data set has outliers only beyond a long gap.
_MAX_SHARES, _MAX_BULK_SHARES = np.array([0.001, 0.01, 0.25]), np.array([0.001, 0.001, 0.005])
_SMALL_COUNT = 20
# A missing time is often exported as a date in or before 1970. Any number of those are outliers before a long gap.
_LAST_PLACEHOLDER_DAY, _PLACEHOLDER_GAP_DAYS = 364, 3_650


def find_inlier_slice(days: NDArray[np.int64], counts: NDArray[np.int64], window_us: int = 0) -> slice:
    """Return the slice of `days` that are not outliers. `days` are ascending epoch days, with `counts` events each.

    The gap before late outliers also exceeds `window_us`, so that none can be a step of an earlier journey.

    >>> find_inlier_slice(np.array([0, 20_000, 20_001, 20_002, 20_200]), np.array([1, 90, 90, 90, 2]))
    slice(1, 4, None)
    """
    gaps = np.diff(days)
    min_late_gap_days = max(-(-window_us // DAY_US) + MARGIN_DAYS, MIN_GAP_DAYS)
    is_placeholder_gap = (days[:-1] <= _LAST_PLACEHOLDER_DAY) & (gaps >= _PLACEHOLDER_GAP_DAYS)
    start = int(np.flatnonzero(is_placeholder_gap).max(initial=-1)) + 1
    gaps, counts = gaps[start:], counts[start:]
    return slice(
        start + _count_leading_outliers(gaps, counts, MIN_GAP_DAYS),
        len(days) - _count_leading_outliers(gaps[::-1], counts[::-1], min_late_gap_days),
    )


def _count_leading_outliers(gaps: NDArray[np.int64], counts: NDArray[np.int64], min_gap_days: int) -> int:
    """Return how many of the first days are outliers. `gaps[i]` is the distance from day `i` to the next."""
    total_count = counts.sum()
    gap_classes = np.digitize(gaps, (_MEDIUM_GAP_DAYS, _LONG_GAP_DAYS))
    max_counts = np.minimum(
        _MAX_SHARES[gap_classes] * total_count,
        np.maximum(_MAX_BULK_SHARES[gap_classes] * total_count, _SMALL_COUNT),
    )
    candidates = np.flatnonzero((gaps >= min_gap_days) & (np.cumsum(counts[:-1]) <= max_counts))
    for index in candidates[::-1].tolist():
        gap, neighbors = gaps[index], slice(index + 1, index + 1 + _NEIGHBOR_GAP_COUNT)
        # The largest neighbor is ignored, since in a short history it may lead to the other side's outliers.
        usual_gap = np.sort(gaps[neighbors])[:-1].max(initial=1)
        is_long = gap >= _MEDIUM_GAP_DAYS or gap * counts[neighbors].mean() >= _MIN_MISSING_EVENTS
        if is_long and gap >= _MIN_GAP_RATIO * usual_gap:
            return int(index) + 1
    return 0
