"""Each step's transition rate and duration, overall and by segment, with a goodness-of-fit check."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from stream.analytics.arguments import validate_seed
from stream.columnar.jit import Floats
from stream.common.time import to_datetime
from stream.engine.measures.step_durations import ADVANCED, EXITED
from stream.engine.measures.time_bins import FULL_WINDOW_BIN, to_duration_bins
from stream.models.funnel_model import FunnelModel, ModelFlag
from stream.models.intervals import Interval, build_interval, compute_wilson_interval
from stream.models.numeric import divide_or_zero
from stream.models.simulation.parameters import build_simulation_parameters
from stream.models.simulation.sampler import SimulationParameters, sample_users
from stream.models.survival.distributions import POOLED_SEGMENT, compute_percentiles, to_durations
from stream.models.survival.goodness_of_fit import compute_cdf, compute_ks_distance

_SAMPLE_COUNT = 100_000
# The probability mass that the plotted series omit from each tail.
_TRIMMED_TAIL_MASS = 0.0005


@dataclass(frozen=True)
class StepEstimate:
    """The probabilities of advancing and of exiting within one window, and the percentiles of the time to advance."""

    rate: Interval
    exit_rate: Interval
    wait_s: dict[str, float | None]


@dataclass(frozen=True)
class SegmentWait(StepEstimate):
    values: dict[str, str]


@dataclass(frozen=True)
class FitCheck:
    """Kolmogorov-Smirnov distances from the observed durations, and three histograms with bin edges `edges_s`."""

    passes: bool
    distance: float
    limit: float
    sampled_distance: float
    zero_share: float
    edges_s: list[float]
    observed: list[float]
    fitted: list[float]
    sampled: list[float]


@dataclass(frozen=True)
class StepWaits(StepEstimate):
    """The transition from `step` to `to`. Over all history, `waits` journeys reached `step` and `moves` advanced."""

    step: str
    to: str
    waits: int
    moves: int
    bandwidth: float
    half_life_s: float
    is_drifting: bool
    check: FitCheck
    segments: tuple[SegmentWait, ...]


@dataclass(frozen=True)
class Waits:
    funnel: str
    # None before the first event.
    as_of: datetime | None
    flags: tuple[ModelFlag, ...]
    steps: tuple[StepWaits, ...]


def summarize_step_durations(model: FunnelModel, seed: int = 0) -> Waits:
    """Return the rates, durations and fit check of each step of `model`. `seed` determines the sampled series."""
    validate_seed(seed)
    masses = model.distributions.compute_masses(np.arange(len(model.segments) + 1))[ADVANCED]
    sample_sizes = model.sample_sizes.copy()
    sample_sizes[:, POOLED_SEGMENT] = sample_sizes.sum(axis=1)
    pooled_parameters = build_simulation_parameters(model, np.array([POOLED_SEGMENT]), np.ones(1))

    def build_estimate_fields(step: int, segment: int) -> dict[str, Any]:
        rates, sample_size = model.distributions.rates[:, step, segment], sample_sizes[step, segment]
        estimate = StepEstimate(
            rate=_build_rate_interval(rates[ADVANCED], sample_size),
            exit_rate=_build_rate_interval(rates[EXITED], sample_size),
            wait_s=compute_percentiles(masses[step, segment], model.window_s),
        )
        return vars(estimate)

    steps = tuple(
        StepWaits(
            **build_estimate_fields(step, POOLED_SEGMENT),
            step=model.steps[step],
            to=model.steps[step + 1],
            waits=fit.waits,
            moves=fit.moves,
            bandwidth=fit.bandwidth,
            half_life_s=fit.half_life_s,
            is_drifting=fit.is_drifting,
            check=_build_fit_check(
                model, step, _sample_histogram(pooled_parameters, step, seed) * bool(fit.moves)
            ),
            segments=tuple(
                SegmentWait(**build_estimate_fields(step, segment), values=values)
                for segment, values in enumerate(model.segment_values, 1)
            ),
        )
        for step, fit in enumerate(model.fits)
    )
    return Waits(
        model.funnel, to_datetime(model.as_of_us) if model.fits[0].waits else None, model.flags, steps
    )


def sample_step_durations(parameters: SimulationParameters, step: int, count: int, seed: int) -> Floats:
    """Return `count` durations of `step`, as fractions of the window.

    They come from the simulator's sampler, run on a one-step funnel in which every user advances.
    """
    single_step = SimulationParameters(
        parameters.shares, np.ones((2, 1, 1)), np.ones(1), parameters.duration_cdfs[:, step : step + 1].copy()
    )
    return np.concatenate([users.times[0] for users in sample_users(single_step, count, seed)])


def _build_rate_interval(rate: float, sample_size: float) -> Interval:
    rate = min(rate, 1)
    return build_interval(
        rate, *(compute_wilson_interval(rate * sample_size, sample_size) if sample_size else (0, 1))
    )


def _sample_histogram(parameters: SimulationParameters, step: int, seed: int) -> Floats:
    durations = sample_step_durations(parameters, step, _SAMPLE_COUNT, seed)
    bins = np.minimum(to_duration_bins(durations), FULL_WINDOW_BIN - 1)
    return np.bincount(bins, minlength=FULL_WINDOW_BIN).astype(np.float64)


def _build_fit_check(model: FunnelModel, step: int, sampled: Floats) -> FitCheck:
    check, observed = model.fits[step].check, model.observed.masses[ADVANCED, step]
    series = np.stack([observed, model.overall[ADVANCED, step], sampled])
    series = divide_or_zero(series, series.sum(axis=1, keepdims=True))
    # Bin 0 holds the zero durations, which a log axis cannot show.
    cdf = compute_cdf(series[1, 1:])
    first_bin, last_bin = (
        np.searchsorted(cdf, [_TRIMMED_TAIL_MASS, 1 - _TRIMMED_TAIL_MASS]) + 1 if cdf.any() else (1, 0)
    )
    trimmed = series[:, first_bin : last_bin + 1].round(8).tolist()
    edge_positions = np.arange(first_bin, last_bin + 2) + 1e-12
    return FitCheck(
        passes=check.passes,
        distance=check.distance,
        limit=check.limit,
        sampled_distance=compute_ks_distance(observed, sampled),
        zero_share=float(series[0, 0]),
        edges_s=(to_durations(edge_positions) * model.window_s).tolist() if trimmed[0] else [],
        observed=trimmed[0],
        fitted=trimmed[1],
        sampled=trimmed[2],
    )
