"""A Naive Bayes classifier of conversion, trained from counts.

The survival model gives a person's prior odds from their segment, step and elapsed time. Each property multiplies
those odds by its likelihood ratio among the journeys that stayed at least as long at the same step. A ratio over
all durations would overrate a value whose people convert quickly, because those of them who are still pending
have mostly dropped out.

- Each value's rate is shrunk toward the step's rate with an empirical Bayes beta prior, which removes the effect
  of a property that is only noise. See `_estimate_rates`.
- Pending journeys are neither excluded nor labelled as lost: they get fractional labels. See `_impute_outcomes`.
- Properties that are correlated with each other, or with the segments, are down-weighted. See `_fit_exponents`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.engine.measures.traits import DURATION_BANDS

# Correlations are shrunk toward 0 as if the sample had this many additional uncorrelated people.
_CORRELATION_PRIOR_SIZE = 5
_MAX_CORRELATION = 0.98
_EPSILON = 1e-9


class PendingFeatures(NamedTuple):
    """The classifier's input. The last axis of each array indexes pending people."""

    # The current step, indexed from 0.
    steps: Ints
    # The time at the current step, as a fraction of the window.
    elapsed: Floats
    # By (step, person): the band of the elapsed or final duration at that step. Negative if it is not reached.
    bands: Array
    # By (property, person).
    value_ids: Ints
    # From the survival model alone.
    prior_probabilities: Floats

    def take(self, indexes: Array) -> Self:
        columns: list[Array] = [column[..., indexes] for column in self]
        return type(self)(*columns)


class ConditionalRates(NamedTuple):
    """Conversion rates of the journeys that reach one duration band of one step, by the values of one property."""

    overall: float
    by_value: Floats
    # The sample size of each value's rate, including the prior's pseudo-counts.
    effective_sizes: Floats

    @property
    def log_likelihood_ratios(self) -> Floats:
        return _to_log_odds(self.by_value) - _to_log_odds(np.full(1, self.overall))


@dataclass(frozen=True)
class NaiveBayesClassifier:
    """Both dictionaries are keyed by (step, band), and their values are indexed by property."""

    rates: dict[tuple[int, int], list[ConditionalRates]]
    exponents: dict[tuple[int, int], Floats]

    def predict_probabilities(self, features: PendingFeatures) -> Floats:
        """Return the posterior conversion probability of each person in `features`."""
        log_odds_shifts = np.zeros(len(features.steps))
        positions = np.interp(features.elapsed, DURATION_BANDS, np.arange(len(DURATION_BANDS)))
        for (step, band), rates in self.rates.items():
            # Interpolate linearly between the two bands adjacent to the elapsed time.
            indexes = np.flatnonzero((features.steps == step) & (np.abs(positions - band) < 1))
            log_ratios = _gather_log_ratios(rates, features.value_ids[:, indexes])
            band_weights = 1 - np.abs(positions[indexes] - band)
            log_odds_shifts[indexes] += self.exponents[step, band] @ log_ratios * band_weights
        priors, odds_ratios = features.prior_probabilities, np.exp(log_odds_shifts)
        posteriors: Floats = priors * odds_ratios / (1 - priors + priors * odds_ratios)
        return posteriors


def train_classifier(
    closed_counts: list[Floats],
    open_journeys: PendingFeatures,
    get_band_priors: Callable[[int], Floats],
    dimension_count: int,
) -> NaiveBayesClassifier:
    """Return a classifier trained on closed and open journeys.

    `closed_counts` has an array per property, which counts closed journeys by (step, band, converted, value).
    `get_band_priors(band)` returns the prior probabilities that `open_journeys` had at the start of `band` at their
    current step. The first `dimension_count` properties are the segment dimensions, which the priors include.
    """
    classifier = NaiveBayesClassifier({}, {})
    # Train from the last step backward, so that journeys at later steps are labelled with their final posteriors.
    for step in reversed(range(len(open_journeys.bands) if closed_counts else 0)):
        posteriors = classifier.predict_probabilities(open_journeys)
        for band in range(len(DURATION_BANDS)):
            indexes = np.flatnonzero(open_journeys.bands[step] >= band)
            value_ids, is_at_step = open_journeys.value_ids[:, indexes], open_journeys.steps[indexes] == step
            imputed = _impute_outcomes(get_band_priors(band)[indexes], posteriors[indexes])
            outcomes = np.where(is_at_step, imputed, [1 - posteriors[indexes], posteriors[indexes]])
            rates = classifier.rates[step, band] = []
            for counts, ids in zip(closed_counts, value_ids, strict=True):
                open_counts = [np.bincount(ids, outcome, counts.shape[-1]) for outcome in outcomes]
                rates.append(_estimate_rates(*(counts[step, band:].sum(axis=0) + open_counts)))
            log_ratios = _gather_log_ratios(rates, value_ids)
            exponents = classifier.exponents[step, band] = _fit_exponents(log_ratios)
            exponents[:dimension_count] -= _fit_exponents(log_ratios[:dimension_count])
    return classifier


def _impute_outcomes(initial: Floats, current: Floats) -> tuple[Floats, Floats]:
    """Return the fractional losses and conversions implied by a change from `initial` to `current` probability.

    An unchanged probability contributes nothing, and one that has halved contributes half a loss. One that has
    risen, because the usual time for exits has passed, contributes part of a conversion.
    """
    conversions = np.maximum(current - initial, 0) / np.maximum(1 - initial, _EPSILON)
    relative_decreases = np.maximum(initial - current, 0) / np.maximum(initial, _EPSILON)
    return np.where(initial > _EPSILON, relative_decreases, 1 - conversions), conversions


def _estimate_rates(losses: Floats, conversions: Floats) -> ConditionalRates:
    """Return beta-binomial posterior rates. The prior's size is estimated from the excess of Pearson's chi-squared."""
    counts = conversions + losses
    total = max(float(counts.sum()), _EPSILON)
    overall = float(conversions.sum()) / total
    variance, residuals = max(overall * (1 - overall), _EPSILON), conversions - counts * overall
    chi_squared = (residuals**2 / np.maximum(counts * variance, _EPSILON)).sum()
    degrees_of_freedom = max(np.minimum(counts, 1).sum() - 1, 1)
    excess = chi_squared - degrees_of_freedom
    prior_size = (total - (counts**2).sum() / total) / excess - 1 if excess > 0 else np.inf
    # The prior includes at least one of the rarer outcome, so that a single conversion cannot dominate a rate.
    effective_sizes = counts + max(prior_size, 1 / variance)
    return ConditionalRates(overall, overall + residuals / effective_sizes, effective_sizes)


def _fit_exponents(log_ratios: Floats) -> Floats:
    """Return the exponent of each property's likelihood ratio: 1 if independent, and 0.5 each for duplicates.

    Each row of `log_ratios` is the outcome's regression on one property, so its covariance with the outcome equals
    its variance. The covariances among the rows are therefore sufficient to solve the joint regression.
    """
    property_count, person_count = log_ratios.shape
    centred = log_ratios - log_ratios.sum(axis=1, keepdims=True) / max(person_count, 1)
    covariances = centred @ centred.T + np.eye(property_count) * _EPSILON
    off_diagonal_factor = min(person_count / (person_count + _CORRELATION_PRIOR_SIZE), _MAX_CORRELATION)
    shrinkage = np.where(np.eye(property_count), 1, off_diagonal_factor)
    exponents: Floats = np.linalg.solve(covariances * shrinkage, np.diag(covariances)).clip(0, 1)
    return exponents


def _gather_log_ratios(rates: list[ConditionalRates], value_ids: Ints) -> Floats:
    """Return the log likelihood ratios of `value_ids`, by (property, person)."""
    return np.stack(
        [
            property_rates.log_likelihood_ratios[ids]
            for property_rates, ids in zip(rates, value_ids, strict=True)
        ]
    )


def _to_log_odds(rates: Floats) -> Floats:
    log_odds: Floats = np.log(np.maximum(rates, _EPSILON) / np.maximum(1 - rates, _EPSILON))
    return log_odds
