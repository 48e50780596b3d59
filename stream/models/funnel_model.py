"""The fitted model from which forecasts, simulations and conversion probabilities are computed.

The names of these classes and their fields are published in `schemas/model.json`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.common.time import SECOND_US
from stream.config.funnel import CountMode
from stream.engine.segment_key import decode_segment_key
from stream.models.numeric import EPSILON, divide_or_zero
from stream.models.revenue import Revenue
from stream.models.serialization import decode_json, encode_json
from stream.models.survival.aalen_johansen import Estimate
from stream.models.survival.distributions import POOLED_SEGMENT, DurationDistributions
from stream.models.survival.goodness_of_fit import StepCheck
from stream.models.survival.pending_groups import Pending
from stream.models.survival.seasonality import Rhythm
from stream.models.survival.tail_extrapolation import extrapolate_tails

# Every step must have this many observed transitions before the model is used.
MIN_TRANSITIONS = 5

ModelFlag = Literal["drift", "short_history", "stale_fit"]


@dataclass(frozen=True)
class StepFit:
    """The fit of one step's duration. Over the full history, `waits` reached the step and `moves` advanced."""

    waits: int
    moves: int
    # The KDE bandwidth, on the natural logarithm of the duration.
    bandwidth: float
    half_life_s: float
    # Whether the recent transition rate differs significantly from that of the full history.
    is_drifting: bool
    check: StepCheck


@dataclass(frozen=True, eq=False)
class FunnelModel:
    """A fitted funnel. Durations in its arrays are fractions of the window.

    Segments are indexed from 1 in the order of `segments`. Index 0 is the pooled population.
    """

    format: Literal[1]
    funnel: str
    steps: tuple[str, ...]
    window_us: int
    count: CountMode
    zone: str
    # The time of `pending`.
    as_of_us: int
    # The time of the distributions, which is earlier than `as_of_us` if a refit failed its check.
    fitted_as_of_us: int
    history_s: float
    fits: tuple[StepFit, ...]
    # The standard deviation of log(actual / expected) in backtests, excluding sampling variance.
    miss_spread: float
    # Weekly seasonality.
    rhythm: Rhythm
    # The pooled Aalen-Johansen estimate, before smoothing.
    observed: Estimate
    # The pooled probability masses after smoothing, by (outcome, step, bin).
    overall: Floats
    segments: tuple[str, ...]
    # Multipliers of the pooled hazards, by (outcome, step, segment, coarse bin).
    factors: Array
    # Recent observations, by (step, segment). Here index 0 counts only the segments that are not in `segments`.
    waits: Floats
    revenue: tuple[Revenue, ...]
    pending: Pending

    @cached_property
    def distributions(self) -> DurationDistributions:
        """The smoothed distributions, for simulation and display."""
        return DurationDistributions(self.overall, self.factors)

    @cached_property
    def forecast_distributions(self) -> DurationDistributions:
        """The unsmoothed distributions. Smoothing increases the mean duration, which would inflate a forecast."""
        return DurationDistributions(extrapolate_tails(self.observed).masses, self.factors)

    @property
    def window_s(self) -> float:
        return self.window_us / SECOND_US

    @property
    def passes_check(self) -> bool:
        return all(fit.check.passes for fit in self.fits)

    @property
    def has_enough_data(self) -> bool:
        return min(fit.moves for fit in self.fits) >= MIN_TRANSITIONS

    @property
    def flags(self) -> tuple[ModelFlag, ...]:
        flags: dict[ModelFlag, bool] = {
            "drift": any(fit.is_drifting for fit in self.fits),
            "short_history": self.history_s < self.window_s,
            "stale_fit": self.fitted_as_of_us < self.as_of_us,
        }
        return tuple(flag for flag, is_set in flags.items() if is_set)

    @cached_property
    def segment_values(self) -> list[dict[str, str]]:
        """Each segment's value by dimension, in the order of `segments`."""
        return [decode_segment_key(key) for key in self.segments]

    @property
    def dimensions(self) -> tuple[str, ...]:
        return tuple(self.segment_values[0]) if self.segments else ()

    @cached_property
    def sample_sizes(self) -> Floats:
        """The effective sample size of each transition rate, by (step, segment)."""
        rates, variances = self.observed.rates, self.observed.rate_variances
        pooled_sizes = np.where(
            variances > EPSILON,
            divide_or_zero(rates * (1 - rates), variances),
            self.observed.effective_sizes[:, 0],
        )
        return pooled_sizes[:, None] * divide_or_zero(self.waits, self.waits.sum(axis=1, keepdims=True))

    def get_segment_indexes(self, segment_keys: Iterable[str]) -> Ints:
        """Return the index of each of `segment_keys`, or `POOLED_SEGMENT` for one that is not modelled."""
        indexes = {key: index for index, key in enumerate(self.segments, 1)}
        return np.array([indexes.get(key, POOLED_SEGMENT) for key in segment_keys], np.int64)

    def score_pending(self, pending: Pending) -> tuple[Pending, Floats]:
        """Return `pending` with weekly seasonality removed, and each group's conversion probability."""
        pending = self.rhythm.deseasonalize(pending, self.as_of_us, self.window_us)
        return pending, pending.compute_probabilities(self.forecast_distributions)

    def replace_pending(self, newer_model: Self) -> Self:
        """Return this model with the pending groups of `newer_model`, for use when that fails its check."""
        indexes = np.r_[POOLED_SEGMENT, self.get_segment_indexes(newer_model.segments)]
        pending = newer_model.pending._replace(segment=indexes[newer_model.pending.segment])
        return replace(self, as_of_us=newer_model.as_of_us, count=newer_model.count, pending=pending)

    def to_json(self) -> bytes:
        return encode_json(self)

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        """Return the model encoded in `text`. Raise `StateError` if it is malformed or in another format."""
        return decode_json(text, cls)
