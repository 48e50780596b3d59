"""The Aalen-Johansen estimate with exponential decay and a seasonal adjustment, and its estimation variance."""

from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Floats
from stream.engine.measures.step_durations import ADVANCED
from stream.engine.measures.time_bins import FULL_WINDOW_BIN, to_coarse_bins, to_duration_bins
from stream.models.numeric import EPSILON, divide_or_zero, scatter_add
from stream.models.survival.aalen_johansen import Estimate, estimate_hazards
from stream.models.survival.distributions import compute_survival, sum_coarse_bins
from stream.models.survival.half_life_selection import compute_decay_weights, select_half_lives
from stream.models.survival.pending_groups import Pending
from stream.models.survival.seasonality import (
    Rhythm,
    compute_period_exposure,
    compute_seasonal_bin_mask,
    fit_seasonality,
)
from stream.models.survival.training_data import TrainingData

# A rate is drifting if its change exceeds both of these.
_MIN_DRIFT_Z_SCORE = 3.5
_MIN_RELATIVE_DRIFT = 0.05


class DecayedEstimate(NamedTuple):
    """An estimate in which older periods have exponentially smaller weights."""

    # Unweighted, by (outcome, step, period, bin).
    counts: Floats
    # In periods, by step.
    half_lives: Floats
    # By (step, period).
    weights: Floats
    estimate: Estimate
    seasonality: Rhythm
    # By step: |log(decayed rate / full history's rate)| where the difference is significant, and otherwise 0.
    drifts: Floats


def fit_decayed_estimate(data: TrainingData, origin: int | None = None) -> DecayedEstimate:
    """Return the estimate from all of `data`, or from the part before the backtest `origin`."""
    counts, seasonal_mask = data.count_durations(origin), compute_seasonal_bin_mask(data.scales)
    coarse_counts = sum_coarse_bins(counts)
    exposure = compute_period_exposure(coarse_counts, data.scales)
    first_period, last_period = data.get_period_range(origin)
    seasonal_transitions = data.count_transitions_by_end_period(origin, seasonal_mask)
    seasonality = fit_seasonality(exposure, seasonal_transitions, last_period, data.scales)
    period_factors = seasonality.pace[:, np.arange(first_period, last_period + 1) % 7]
    adjusted_exposure = exposure._replace(
        at_risk=exposure.at_risk * period_factors[..., None] ** seasonal_mask
    )
    half_lives = select_half_lives(coarse_counts, adjusted_exposure)
    weights = compute_decay_weights(half_lives, counts.shape[2])

    # Without this correction, a short half-life would mistake a recent weekend for a fall in the rates.
    seasonal_at_risk = exposure.at_risk @ seasonal_mask + EPSILON
    decayed_factors = np.average(period_factors, 1, seasonal_at_risk * weights)
    mean_factors = np.average(period_factors, 1, seasonal_at_risk)
    hazards, effective_sizes = estimate_hazards(counts, weights)
    fine_mask = seasonal_mask[to_coarse_bins(np.arange(FULL_WINDOW_BIN))]
    hazards *= (mean_factors / decayed_factors)[:, None] ** fine_mask

    estimate = Estimate(hazards / np.maximum(hazards.sum(axis=0), 1), effective_sizes)
    drifts = _compute_drifts(estimate, estimate_hazards(coarse_counts, np.ones_like(weights)))
    return DecayedEstimate(counts, half_lives, weights, estimate, seasonality, drifts)


def _compute_drifts(decayed: Estimate, unweighted: Estimate) -> Floats:
    standard_errors = np.sqrt(np.maximum(decayed.rate_variances - unweighted.rate_variances, 0))
    min_differences = np.maximum(_MIN_DRIFT_Z_SCORE * standard_errors, _MIN_RELATIVE_DRIFT * unweighted.rates)
    is_drifting = np.abs(decayed.rates - unweighted.rates) > min_differences
    return np.where(is_drifting, np.abs(np.log((decayed.rates + EPSILON) / (unweighted.rates + EPSILON))), 0)


def compute_estimation_variance(estimate: Estimate, pending: Pending, probabilities: Floats) -> float:
    """Return the variance of `pending`'s expected conversions that is due to the finite sample behind `estimate`."""
    expected = pending.sizes * probabilities
    bins = np.minimum(to_duration_bins(pending.elapsed), FULL_WINDOW_BIN - 1)
    conversions = scatter_add(estimate.effective_sizes.shape, (pending.step, bins), expected)
    # People who convert from an earlier step enter each later step at duration 0.
    conversions[1:, 0] += np.cumsum(conversions.sum(axis=1))[:-1]
    remaining_masses = np.cumsum(estimate.masses[ADVANCED, :, ::-1], axis=1)[:, ::-1]
    advance_probabilities = divide_or_zero(remaining_masses, compute_survival(estimate.hazards))
    entrants = divide_or_zero(conversions, advance_probabilities * (advance_probabilities > EPSILON))
    return float(estimate.compute_variance(entrants).sum())
