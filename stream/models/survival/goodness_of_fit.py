"""A Kolmogorov-Smirnov check of a fitted duration distribution against the observed one."""

from dataclasses import dataclass

import numpy as np

from stream.columnar.jit import Floats
from stream.models.numeric import divide_or_zero

# The distance that is allowed in addition to sampling error.
_TOLERANCE = 0.05
# The critical value of sqrt(n) times the Kolmogorov-Smirnov distance, at a significance level of 0.001.
_KS_CRITICAL_VALUE = 1.95


@dataclass(frozen=True)
class StepCheck:
    """The Kolmogorov-Smirnov distance between fitted and observed durations of those who advance, and its limit."""

    distance: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.distance <= self.limit


def compute_cdf(masses: Floats) -> Floats:
    """Return the normalized cumulative sums of `masses` along the last axis, or zeros for an empty row."""
    sums = np.cumsum(masses, axis=-1)
    return divide_or_zero(sums, sums[..., -1:])


def compute_ks_distance(first_masses: Floats, second_masses: Floats) -> float:
    """Return the Kolmogorov-Smirnov distance between two binned distributions."""
    return float(np.abs(compute_cdf(first_masses) - compute_cdf(second_masses)).max())


def check_step_fit(observed: Floats, fitted: Floats, squared_weights: Floats) -> StepCheck:
    """Return the check of `fitted` against `observed` masses. `squared_weights` gives the effective sample size."""
    inverse_root_size = divide_or_zero(
        np.sqrt(squared_weights.sum(keepdims=True)), observed.sum(keepdims=True)
    )
    limit = _TOLERANCE + _KS_CRITICAL_VALUE * inverse_root_size.item()
    return StepCheck(compute_ks_distance(observed, fitted), limit)
