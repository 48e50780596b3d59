"""Extrapolation of hazards to long durations.

Long durations have few observations, and those longer than the history have none. Their empirical hazards are
near zero, which would bias the forecast of every new funnel downward.
"""

import numpy as np

from stream.columnar.jit import Floats
from stream.engine.measures.time_bins import BINS_PER_DOUBLING
from stream.models.numeric import EPSILON
from stream.models.survival.aalen_johansen import Estimate, compute_shrunk_ratios

# Beyond the longest observed duration, a hazard has a Gaussian decay that halves it in this many bins.
_HALF_DECAY_BINS = 0.6 * BINS_PER_DOUBLING


def extrapolate_tails(observed: Estimate) -> Estimate:
    """Return `observed` with its hazards shrunk toward their trend, from the last observed doubling onward."""
    hazards = observed.hazards.copy()
    for step, sizes in enumerate(observed.effective_sizes):
        end_bin = len(np.trim_zeros(sizes, "b"))
        # If the total hazard in the last observed bin is 1, survival is 0 after it and there is no tail.
        if end_bin > 2 * BINS_PER_DOUBLING and hazards[:, step, end_bin - 1].sum() < 1 - EPSILON:
            tail = slice(end_bin - BINS_PER_DOUBLING, None)
            for outcome_hazards in hazards[:, step]:
                trend = _fit_trend(outcome_hazards, sizes, end_bin)[tail]
                ratios = compute_shrunk_ratios((outcome_hazards * sizes)[tail], trend * sizes[tail])
                outcome_hazards[tail] = trend * ratios
    return Estimate(hazards / np.maximum(hazards.sum(axis=0), 1), observed.effective_sizes)


def _fit_trend(hazards: Floats, sizes: Floats, end_bin: int) -> Floats:
    """Return a non-increasing geometric trend through the mean `hazards` of the two doublings before `end_bin`."""
    bins = np.arange(len(sizes))
    (earlier_bin, earlier_hazard), (later_bin, later_hazard) = (
        np.average([bins[doubling], hazards[doubling]], axis=1, weights=sizes[doubling] + EPSILON)
        for doubling in np.arange(end_bin - 2 * BINS_PER_DOUBLING, end_bin).reshape(2, -1)
    )
    ratio = min(1, (later_hazard + EPSILON) / (earlier_hazard + EPSILON))
    decline = ratio ** ((bins - later_bin).clip(0) / (later_bin - earlier_bin))
    trend: Floats = (
        later_hazard * decline * np.exp2(-(((bins + 1 - end_bin).clip(0) / _HALF_DECAY_BINS) ** 2))
    )
    return trend
