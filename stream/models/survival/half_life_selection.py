"""Selection of each step's decay half-life by rolling-origin cross-validation.

From the start of each recent period, every candidate half-life predicts the transitions of the next periods, using
only earlier data. The result is a softmax-weighted average of the candidates, because the single best score is
often due to noise.
"""

import numpy as np

from stream.columnar.jit import Floats
from stream.models.numeric import EPSILON, divide_or_zero
from stream.models.survival.aalen_johansen import estimate_hazards
from stream.models.survival.seasonality import PeriodExposure

# All times are in periods.
_LOG2_CANDIDATES = np.arange(-1.0, 9.0)[:, None]
_ORIGIN_COUNT = 42
_HORIZON = 2
_ERROR_HALF_LIFE = 7
# The inverse temperature of the softmax over relative errors.
_ERROR_SENSITIVITY = 5.0

# The prior on log2(half-life) is Gaussian with a capped penalty. Its mean is about a week if the recent rate differs
# from the full history's by more than the fraction `_DRIFT_THRESHOLD`, and otherwise about two months.
_DRIFT_THRESHOLD = 0.25
_DRIFTING_PRIOR_MEAN = 2.7
_STEADY_PRIOR_MEAN = 6.0
_PRIOR_STD = 0.7
_MAX_PRIOR_PENALTY = 6.0


def compute_decay_weights(half_lives: Floats, period_count: int) -> Floats:
    """Return exponential weights by (half-life, period). The last of the `period_count` periods has weight 1."""
    ages = np.arange(period_count - 1, -1, -1)
    return np.exp2(-np.minimum(ages / half_lives[..., None], 200))


def select_half_lives(counts: Floats, exposure: PeriodExposure) -> Floats:
    """Return each step's half-life in periods, from `counts` by (outcome, step, period, coarse bin)."""
    _, step_count, period_count, _ = counts.shape
    actual, predicted = _predict_transitions(exposure)
    errors = (actual - predicted) ** 2 / (actual + 1)
    scores = (errors + 1) @ compute_decay_weights(np.array(_ERROR_HALF_LIFE), errors.shape[-1]) + EPSILON
    recent_rates, overall_rates = (
        estimate_hazards(counts, compute_decay_weights(np.full(step_count, half_life), period_count)).rates
        for half_life in (2**_DRIFTING_PRIOR_MEAN, np.inf)
    )
    drifts = divide_or_zero(np.abs(recent_rates - overall_rates), overall_rates)
    prior_range = _STEADY_PRIOR_MEAN - _DRIFTING_PRIOR_MEAN
    prior_means = _DRIFTING_PRIOR_MEAN + prior_range / (1 + (drifts / _DRIFT_THRESHOLD) ** 4)
    penalties = np.minimum(0.5 * ((_LOG2_CANDIDATES - prior_means) / _PRIOR_STD) ** 2, _MAX_PRIOR_PENALTY)
    weights = np.exp(_ERROR_SENSITIVITY * (1 - scores / scores.min(axis=0)) - penalties)
    half_lives: Floats = np.exp2((_LOG2_CANDIDATES * weights).sum(axis=0) / weights.sum(axis=0))
    return half_lives


def _predict_transitions(exposure: PeriodExposure) -> tuple[Floats, Floats]:
    """Return the actual transitions by (step, origin), and the predicted ones by (candidate, step, origin)."""
    has_transitions = exposure.transitions.any(axis=(0, 1))
    transitions, at_risk = exposure.transitions[..., has_transitions], exposure.at_risk[..., has_transitions]
    periods = np.arange(at_risk.shape[1])
    ages = periods[1:][-_ORIGIN_COUNT:, None] - periods
    training_weights = np.exp2(-np.clip(ages / 2 ** _LOG2_CANDIDATES[..., None, None], 0, 200)) * (ages > 0)
    test_mask = ((ages <= 0) & (ages > -_HORIZON)).astype(np.float64)
    training_at_risk = training_weights @ at_risk
    hazards = divide_or_zero(training_weights @ transitions, training_at_risk)
    predicted = (hazards * (test_mask @ at_risk)).sum(axis=-1)
    actual = (test_mask @ transitions * (training_at_risk[-1] > 0)).sum(axis=-1)
    return actual, predicted
