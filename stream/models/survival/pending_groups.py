"""Pending people, represented as a bounded number of homogeneous groups."""

from typing import NamedTuple, Self

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.models.survival.distributions import DurationDistributions


class Pending(NamedTuple):
    """Groups of pending people, as columns: segment, step, time at the step, time left in the window, and size."""

    segment: Ints
    step: Ints
    elapsed: Floats
    remaining: Floats
    sizes: Floats

    def take(self, indexes: Array) -> Self:
        return type(self)(
            self.segment[indexes],
            self.step[indexes],
            self.elapsed[indexes],
            self.remaining[indexes],
            self.sizes[indexes],
        )

    def compute_probabilities(
        self, distributions: DurationDistributions, horizon: Floats | float = 1.0
    ) -> Floats:
        """Return each group's probability of converting within both `horizon` and its remaining time."""
        return distributions.compute_conversion_probabilities(
            self.segment, self.step, self.elapsed, np.minimum(self.remaining, horizon)
        )

    def downsample(self, max_groups: int) -> Self:
        """Return at most `max_groups` groups by stratified resampling, which unlike averaging adds no bias."""
        if len(self.sizes) <= max_groups:
            return self
        cumulative_sizes = np.cumsum(self.sizes)
        stratum_size = cumulative_sizes[-1] / max_groups
        # Golden-ratio offsets, because a regular spacing could alias with the order of the groups.
        offsets = np.arange(max_groups) * (np.sqrt(5) - 1) / 2 % 1
        indexes, sample_counts = np.unique(
            np.searchsorted(cumulative_sizes, (np.arange(max_groups) + offsets) * stratum_size),
            return_counts=True,
        )
        return self.take(indexes)._replace(sizes=sample_counts * stratum_size)
