"""Per-segment hazards, estimated as smoothed and shrunk multiples of a parent's hazards.

The factor is the ratio of observed outcomes to those expected under the parent, kernel-smoothed on log duration
and shrunk toward 1. With several dimensions, a combination's parent is the product of its values' main effects,
so a combination with little data still resembles both its device and its weekday.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Floats, Ints
from stream.engine.measures.outcomes import JOURNEYS
from stream.engine.measures.step_durations import CENSORED, SEGMENT_STEP_DURATIONS
from stream.engine.measures.time_bins import (
    BINS_PER_COARSE_BIN,
    FULL_WINDOW_COARSE_BIN,
    to_coarse_bins,
    to_duration_bins,
)
from stream.engine.segment_key import decode_segment_key
from stream.models.numeric import EPSILON, divide_or_zero, scatter_add
from stream.models.survival.aalen_johansen import compute_shrunk_ratios, count_at_risk, count_outcomes
from stream.models.survival.distributions import POOLED_SEGMENT, sum_coarse_bins
from stream.models.survival.kde import BIN_WIDTH
from stream.models.survival.training_data import TrainingData

# These limits keep a model under 4 MB. The smallest segments beyond them use the pooled distributions.
MAX_DISTRIBUTIONS = 4_096
MAX_SEGMENT_KEY_BYTES = 400_000

# Cross-validation candidates: (bandwidth, the pseudo-count of outcomes given to the parent's shape).
_SMOOTHING_CANDIDATES = ((0.2, 0.25), (0.4, 0.5), (0.4, 4.0), (0.8, 1.0), (0.8, 16.0), (0.8, 1e9))
_MAX_VALIDATION_GROUPS = 64
_MAX_WEIGHT_HALVINGS = 8


class SegmentCounts(NamedTuple):
    """The segments that are modelled separately, and their decay-weighted duration counts."""

    keys: tuple[str, ...]
    # Maps the `segment` column to segment indexes.
    index_expr: pl.Expr
    # By (outcome, step, segment, coarse bin). Here `POOLED_SEGMENT` counts only the segments that are not in `keys`.
    counts: Floats


def compute_long_period_weights(data: TrainingData, long_periods: Array) -> Floats:
    """Return the decay weights of `long_periods`: 1 for the latest two, halving with each earlier one."""
    current_long_period = data.as_of_us // data.scales.long_period_us
    weights: Floats = np.exp2(np.clip(long_periods + 1 - current_long_period, -_MAX_WEIGHT_HALVINGS, 0))
    return weights


def read_segment_counts(data: TrainingData) -> SegmentCounts:
    """Return the counts of the largest segments in `data`, with pending journeys as censored observations."""
    shape = (CENSORED + 1, data.step_count, 1, FULL_WINDOW_COARSE_BIN + 1)
    if not data.snapshot.rules.by:
        return SegmentCounts((), pl.lit(POOLED_SEGMENT), np.zeros(shape))
    closed = data.get_frame(SEGMENT_STEP_DURATIONS).filter(pl.col("count") > 0)
    entry_frames = (
        closed.lazy().filter(pl.col("step") == 0),
        data.pending_frame.lazy().filter((pl.col("step") == 0) & (pl.col("mode") == JOURNEYS)),
    )
    keys = (
        pl.concat(frame.select("segment", "count") for frame in entry_frames)
        .group_by("segment")
        .sum()
        .sort("count", "segment", descending=[True, False])
        .filter(pl.col("segment").str.len_bytes().cum_sum() <= MAX_SEGMENT_KEY_BYTES)
        .head(MAX_DISTRIBUTIONS // data.step_count)
        .collect()["segment"]
    )
    index_expr = build_segment_index_expr(keys)
    shape = (*shape[:2], len(keys) + 1, shape[3])
    coordinates = closed.select("ending", "step", index_expr, "coarse_bin")
    closed_weights = compute_long_period_weights(data, closed["era"].to_numpy()) * closed["count"].to_numpy()
    counts = scatter_add(shape, tuple(column.to_numpy() for column in coordinates), closed_weights)

    pending = data.build_pending_groups(index_expr, "journeys")
    start_times_us = data.as_of_us - pending.elapsed * data.scales.window_us
    pending_weights = compute_long_period_weights(data, start_times_us // data.scales.long_period_us)
    bins = to_coarse_bins(to_duration_bins(pending.elapsed))
    counts[CENSORED] += scatter_add(
        shape[1:], (pending.step, pending.segment, bins), pending_weights * pending.sizes
    )
    return SegmentCounts(tuple(keys), index_expr, counts)


def fit_hazard_factors(segments: SegmentCounts, pooled_masses: Floats) -> Array:
    """Return the multipliers of the pooled hazards for `segments`, by (outcome, step, segment, coarse bin)."""
    coarse_masses = sum_coarse_bins(pooled_masses)
    outcome_counts, at_risk = count_outcomes(segments.counts), count_at_risk(segments.counts)
    pooled_hazards = divide_or_zero(outcome_counts.sum(axis=2), at_risk.sum(axis=1))
    factors = np.ones_like(outcome_counts[:, :, 1:])
    groupings = _build_groupings(segments.keys)
    for outcome, step in zip(*np.nonzero(outcome_counts[:, :, 1:].any(axis=(2, 3))), strict=True):
        bins = np.flatnonzero(pooled_hazards[outcome, step] + coarse_masses[outcome, step])
        observed = outcome_counts[outcome, step, 1:][:, bins]
        expected = (at_risk[step, 1:] * pooled_hazards[outcome, step])[:, bins]
        step_factors = np.ones_like(observed)
        for groups in groupings:
            group_factors = _fit_group_factors(
                _sum_by_group(observed, groups), _sum_by_group(expected * step_factors, groups), bins
            )
            step_factors *= group_factors[groups]
        factors[outcome, step][:, bins] = step_factors
    return np.minimum(factors, np.finfo(np.float16).max).astype(np.float16)


def _build_groupings(segment_keys: tuple[str, ...]) -> list[Ints]:
    """Return each segment's group index for every main effect, and then for the full interaction."""
    dimensions = list(zip(*(decode_segment_key(key).values() for key in segment_keys), strict=True))
    main_effects = [np.unique(np.array(values, object), return_inverse=True)[1] for values in dimensions]
    return [*main_effects, np.arange(len(segment_keys))] if len(main_effects) > 1 else main_effects


def build_segment_index_expr(keys: Sequence[str] | pl.Series) -> pl.Expr:
    """Return the position of the column `segment` in `keys`, counted from 1, or `POOLED_SEGMENT` if it is absent."""
    indexes = pl.int_range(1, len(keys) + 1, eager=True)
    return pl.col("segment").replace_strict(
        pl.Series(keys, dtype=pl.String), indexes, default=POOLED_SEGMENT, return_dtype=pl.Int64
    )


def _sum_by_group(values: Floats, groups: Ints) -> Floats:
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(values[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))


def _fit_group_factors(observed: Floats, expected: Floats, bins: Ints) -> Floats:
    """Return the multipliers of the parent's hazard by (group, bin): a level for each group, times a smooth shape."""
    levels = compute_shrunk_ratios(observed.sum(axis=1), expected.sum(axis=1))[:, None]
    expected = expected * levels
    distances = np.minimum(np.abs(bins - bins[:, None]) * (BINS_PER_COARSE_BIN * BIN_WIDTH), 5)
    stride = -(-len(observed) // _MAX_VALIDATION_GROUPS)
    validation_rows = np.argsort(-observed.sum(axis=1), kind="stable")[::stride]

    def smooth_ratios(rows: Ints | slice, bandwidth: float, prior_size: float, held_out_count: int) -> Floats:
        kernel = np.exp(-0.5 * (distances / bandwidth) ** 2)
        smoothed_counts: Floats = np.maximum(observed[rows] @ kernel - held_out_count, 0) + prior_size
        ratios: Floats = smoothed_counts / (expected[rows] @ kernel + prior_size)
        return ratios

    def score_candidate(candidate: tuple[float, float]) -> float:
        """Return the leave-one-out Poisson log-likelihood of `candidate`."""
        leave_one_out = smooth_ratios(validation_rows, *candidate, 1)
        in_sample = smooth_ratios(validation_rows, *candidate, 0)
        terms = observed[validation_rows] * np.log(leave_one_out) - expected[validation_rows] * in_sample
        return float(terms.sum())

    shapes = smooth_ratios(slice(None), *max(_SMOOTHING_CANDIDATES, key=score_candidate), 0)
    # Smoothing must preserve each group's expected total.
    normalizers = (expected.sum(axis=1) + EPSILON) / ((expected * shapes).sum(axis=1) + EPSILON)
    factors: Floats = levels * shapes * normalizers[:, None]
    return factors
