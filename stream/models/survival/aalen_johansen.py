"""The Aalen-Johansen estimator on binned step durations, with advancing and exiting as competing risks.

Pending people are right-censored. Ignoring them would bias recent data toward short durations, and counting them
as lost would bias it toward low rates.
"""

from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Floats
from stream.engine.measures.step_durations import ADVANCED, CENSORED
from stream.models.numeric import EPSILON, divide_or_zero
from stream.models.survival.distributions import compute_survival


class Estimate(NamedTuple):
    """Cause-specific hazards by (outcome, step, bin), then the effective number at risk by (step, bin)."""

    hazards: Floats
    effective_sizes: Floats

    @property
    def masses(self) -> Floats:
        """The increments of the cumulative incidence functions, by (outcome, step, bin)."""
        return self.hazards * compute_survival(self.hazards)

    @property
    def rates(self) -> Floats:
        """The probability of advancing, by step."""
        rates: Floats = self.masses[ADVANCED].sum(axis=-1)
        return rates

    @property
    def rate_variances(self) -> Floats:
        return self.compute_variance(np.eye(1, self.effective_sizes.shape[-1]))

    def compute_variance(self, entrants: Floats) -> Floats:
        """Return, by step, the delta-method variance of the expected number of `entrants` who advance.

        `entrants` is the number of people who enter the risk set in each bin.
        """
        survival = compute_survival(self.hazards)
        advances, exits = self.hazards
        at_risk = np.cumsum(entrants / np.maximum(survival, EPSILON), axis=-1) * survival
        later = compute_later_transition_probabilities(self.hazards)
        second_moments = advances * (1 - later) ** 2 + exits * later**2
        bin_variances = np.maximum(second_moments - (advances - (advances + exits) * later) ** 2, 0)
        variance: Floats = divide_or_zero(at_risk**2 * bin_variances, self.effective_sizes).sum(axis=-1)
        return variance


def estimate_hazards(counts: Floats, weights: Floats) -> Estimate:
    """Return the estimate from `counts` by (outcome, step, period, bin), with `weights` by (step, period)."""
    weighted, squared_weighted = np.moveaxis(np.stack([weights, weights**2], axis=1) @ counts, 2, 0)
    at_risk = count_at_risk(weighted)
    kish_effective_sizes = divide_or_zero(at_risk**2, count_at_risk(squared_weighted))
    return Estimate(divide_or_zero(count_outcomes(weighted), at_risk), kish_effective_sizes)


def count_at_risk(counts: Floats) -> Floats:
    """Return the size of each bin's risk set, from `counts` by (outcome, ..., bin).

    The full-window bin is merged into the previous one. An observation that is censored within a bin counts as
    half in that bin (the actuarial adjustment).
    """
    at_risk = np.cumsum(counts.sum(axis=0)[..., ::-1], axis=-1)[..., :0:-1]
    at_risk[..., 1:] -= counts[CENSORED, ..., 1:-1] / 2
    return at_risk


def count_outcomes(counts: Floats) -> Floats:
    """Return the uncensored part of `counts`, in the same bins as `count_at_risk`."""
    uncensored = counts[:CENSORED, ..., :-1].copy()
    uncensored[..., -1] += counts[:CENSORED, ..., -1]
    return uncensored


def compute_shrunk_ratios(observed: Floats, expected: Floats) -> Floats:
    """Return `observed / expected` for Poisson counts, shrunk toward 1 by gamma-Poisson empirical Bayes."""
    excess_variance = (((observed - expected) ** 2 - observed) / (expected + 1)).sum()
    ratio_variance = excess_variance / ((expected**2 / (expected + 1)).sum() + EPSILON)
    prior_size = 1 / np.clip(ratio_variance, 0.005, 1)
    ratios: Floats = (observed + prior_size) / (expected + prior_size)
    return ratios


def compute_later_transition_probabilities(hazards: Floats) -> Floats:
    """Return, for each bin of `hazards`, the probability of advancing later given survival through that bin."""
    survival = compute_survival(hazards)
    masses = hazards[ADVANCED] * survival
    remaining_masses = masses.sum(axis=-1, keepdims=True) - np.cumsum(masses, axis=-1)
    return np.clip(divide_or_zero(remaining_masses, survival * (1 - hazards.sum(axis=0))), 0, 1)
