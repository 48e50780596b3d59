"""Sample users through a funnel, drawing each step's outcome and duration by inverse transform sampling.

The generator is counter-based: a user's random numbers depend only on the seed and the user's index. Results are
therefore independent of the chunk size, and a what-if shares its baseline's random numbers, which reduces the
variance of their difference (common random numbers).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream.columnar.hashing import mix_hash
from stream.columnar.jit import Array, Floats, Ints, kernel, subkernel
from stream.engine.matching.layout import CONVERTED, FIRST_EXIT, TIMED_OUT
from stream.engine.measures.step_durations import ADVANCED, EXITED
from stream.engine.measures.time_bins import BINS_PER_DOUBLING, DOUBLINGS

_CHUNK_SIZE = 65_536
_SEGMENT_GUIDE_SIZE = 8_192
_DURATION_GUIDE_SIZE = 128


class SimulationParameters(NamedTuple):
    """The distributions from which users are sampled."""

    # The share of users in each segment.
    shares: Floats
    # By (outcome, step, segment).
    rates: Floats
    # Divisors of the time to advance, by step.
    speeds: Floats
    # The duration CDFs conditional on the outcome, by (outcome, step, segment, bin edge).
    duration_cdfs: Array


class SampledUsers(NamedTuple):
    """A chunk of simulated users. The last axis of each array indexes users."""

    segment: Ints
    # The number of steps reached after the first.
    transition_counts: Ints
    outcome: Ints
    # The time from entry to each transition, by (transition, user). It is NaN if the transition did not occur.
    times: Floats


def sample_users(parameters: SimulationParameters, user_count: int, seed: int) -> Iterator[SampledUsers]:
    """Yield `user_count` users sampled from `parameters`, in chunks."""
    segment_cdf = np.cumsum(np.r_[0, parameters.shares])
    segment_cdf /= segment_cdf[-1]
    tables = (
        segment_cdf,
        _build_guide_tables(segment_cdf, _SEGMENT_GUIDE_SIZE),
        parameters.duration_cdfs,
        _build_guide_tables(parameters.duration_cdfs, _DURATION_GUIDE_SIZE),
    )
    for first_user in range(0, user_count, _CHUNK_SIZE):
        chunk_size = min(_CHUNK_SIZE, user_count - first_user)
        segments, transition_counts, outcomes = np.empty((3, chunk_size), np.int64)
        times = np.full((len(parameters.speeds), chunk_size), np.nan)
        users = SampledUsers(segments, transition_counts, outcomes, times)
        _sample_chunk(*tables, parameters.rates, parameters.speeds, seed, first_user, *users)
        yield users


def _build_guide_tables(cdfs: Array, size: int) -> Array:
    """Return a Chen-Asau guide table for each row of `cdfs`: entry `i` is the last index with CDF <= `i / size`."""
    rows = cdfs.reshape(-1, cdfs.shape[-1])
    slots = np.ceil(rows * size).astype(np.int64) + np.arange(len(rows))[:, None] * (size + 1)
    counts = np.bincount(slots.ravel(), minlength=len(rows) * (size + 1)).reshape(*cdfs.shape[:-1], -1)
    guides: Array = (np.cumsum(counts[..., :size], axis=-1) - 1).astype(np.int16)
    return guides


@subkernel
def _draw_uniform(user_key: int, counter: int) -> float:
    return float((mix_hash(user_key, counter) & 2**53 - 1) / 2**53)


@subkernel
def _search_cdf(cdf: Array, guide: Array, quantile: float) -> int:
    index = int(guide[int(quantile * len(guide))])
    while cdf[index + 1] <= quantile:
        index += 1
    return index


@kernel
def _sample_chunk(
    segment_cdf: Floats,
    segment_guide: Array,
    duration_cdfs: Array,
    duration_guides: Array,
    rates: Floats,
    speeds: Floats,
    seed: int,
    first_user: int,
    segments: Ints,
    transition_counts: Ints,
    outcomes: Ints,
    times: Floats,
) -> None:
    """Fill `segments`, `transition_counts`, `outcomes` and `times` for the users from index `first_user`."""
    for i in range(len(segments)):
        user_key = mix_hash(mix_hash(seed, 0), first_user + i)
        segment = segments[i] = _search_cdf(segment_cdf, segment_guide, _draw_uniform(user_key, 0))
        step, elapsed, outcome = 0, 0.0, CONVERTED
        while step < len(speeds) and outcome == CONVERTED:
            outcome_draw = _draw_uniform(user_key, 2 * step + 1)
            step_outcome = ADVANCED if outcome_draw < rates[ADVANCED, step, segment] else EXITED
            if step_outcome == EXITED and outcome_draw < 1 - rates[EXITED, step, segment]:
                outcome = TIMED_OUT
                break
            cdf, quantile = duration_cdfs[step_outcome, step, segment], _draw_uniform(user_key, 2 * step + 2)
            bin_index = _search_cdf(cdf, duration_guides[step_outcome, step, segment], quantile)
            # Bin 0 is the point mass at duration 0.
            if bin_index:
                position = bin_index - 1 + (quantile - cdf[bin_index]) / (cdf[bin_index + 1] - cdf[bin_index])
                duration = np.exp2(position / BINS_PER_DOUBLING - DOUBLINGS)
                elapsed += duration if step_outcome == EXITED else duration / speeds[step]
            if elapsed > 1:
                outcome = TIMED_OUT
            elif step_outcome == EXITED:
                outcome = FIRST_EXIT
            else:
                times[step, i] = elapsed
                step += 1
        transition_counts[i], outcomes[i] = step, outcome
