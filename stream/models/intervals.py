"""Point estimates with intervals."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

import numpy as np

from stream.columnar.jit import Array

_DECIMAL_PLACES = 6
# The 95th percentile of the standard normal distribution, for a two-sided 90% interval.
_Z_SCORE_90 = 1.6448536269514722


@dataclass(frozen=True)
class Interval:
    expected: float
    low: float
    high: float


def build_interval(expected: float, low: float, high: float) -> Interval:
    """Return a rounded interval from `low` to `high`, widened if necessary to contain `expected`."""
    values = expected, min(low, expected), max(high, expected)
    return Interval(*(round(float(value), _DECIMAL_PLACES) for value in values))


def build_normal_interval(
    expected: float, variance: float, minimum: float = -np.inf, maximum: float = np.inf
) -> Interval:
    """Return the 90% normal-approximation interval around `expected`, clipped to [`minimum`, `maximum`]."""
    margin = _Z_SCORE_90 * np.sqrt(variance)
    return build_interval(expected, max(expected - margin, minimum), min(expected + margin, maximum))


def build_percentile_intervals(expected: Iterable[float], draws: Array) -> list[Interval]:
    """Return the interval from the 5th to the 95th percentile of each column of `draws`."""
    sorted_draws = np.sort(draws, axis=0)
    lows, highs = sorted_draws[len(draws) // 20], sorted_draws[-1 - len(draws) // 20]
    return [build_interval(*values) for values in zip(expected, lows, highs, strict=True)]


def compute_wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """Return the 90% Wilson score interval of `successes / trials`, which is valid at rates of 0 and 1.

    >>> [round(bound, 3) for bound in compute_wilson_interval(0, 10)]
    [0.0, 0.213]
    """
    centre, scale = successes + _Z_SCORE_90**2 / 2, trials + _Z_SCORE_90**2
    margin = _Z_SCORE_90 * sqrt(successes * (trials - successes) / trials + _Z_SCORE_90**2 / 4)
    low, high = (centre - margin) / scale, (centre + margin) / scale
    return (low if successes else 0.0), (high if successes < trials else 1.0)
