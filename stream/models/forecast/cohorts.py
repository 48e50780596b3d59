"""Forecasts for subsets of the pending people, by segment and by entry day."""

from dataclasses import replace

import numpy as np
import polars as pl

from stream.columnar.jit import Ints
from stream.models.fitting import MAX_PENDING_GROUPS
from stream.models.forecast.conversions import Forecast, forecast_conversions, sample_conversions
from stream.models.funnel_model import FunnelModel
from stream.models.intervals import Interval, build_percentile_intervals
from stream.models.survival.decayed_estimate import compute_estimation_variance
from stream.models.survival.segment_shrinkage import build_segment_index_expr
from stream.models.survival.training_data import TrainingData


def forecast_subset(model: FunnelModel, subset: TrainingData, days: tuple[int, int]) -> Forecast | None:
    """Return the forecast for the pending people in `subset` who entered in `days`, or None with too little data.

    `subset` may have fewer segments than the data from which `model` was fitted.
    """
    pending = subset.build_pending_groups(build_segment_index_expr(model.segments), subset.funnel.count, days)
    return forecast_conversions(
        replace(model, count=subset.funnel.count, pending=pending.downsample(MAX_PENDING_GROUPS))
    )


def forecast_cohorts(
    model: FunnelModel, subset: TrainingData, days: tuple[int, int], first_days: Ints
) -> dict[int, Interval]:
    """Return the expected conversions of each entry cohort in `subset`, keyed by its index in `first_days`.

    `first_days` is ascending, and earlier entries are ignored. The result is empty if `model` has too little data.
    """
    if not model.has_enough_data:
        return {}
    # Encode the cohort in the segment index, so that no pending group mixes cohorts.
    stride = len(model.segments) + 1
    cohort_expr = pl.lit(pl.Series(first_days)).search_sorted(pl.col("day"), side="right").cast(pl.Int64) - 1
    index_expr = cohort_expr * stride + build_segment_index_expr(model.segments)
    cohort_days = (max(days[0], int(first_days[0])), days[1])
    all_groups = subset.build_pending_groups(index_expr, subset.funnel.count, cohort_days)
    cohort_sizes = np.bincount(all_groups.segment // stride, all_groups.sizes)
    sampled = all_groups.take(np.argsort(all_groups.segment // stride, kind="stable")).downsample(
        MAX_PENDING_GROUPS
    )
    cohorts, segments = np.divmod(sampled.segment, stride)
    pending, all_probabilities = model.score_pending(sampled._replace(segment=segments))

    rng, intervals = np.random.default_rng(0), {}
    for cohort in np.unique(cohorts).tolist():
        groups, probabilities = pending.take(cohorts == cohort), all_probabilities[cohorts == cohort]
        groups = groups._replace(sizes=groups.sizes * cohort_sizes[cohort] / groups.sizes.sum())
        variance = compute_estimation_variance(model.observed, groups, probabilities)
        draws = sample_conversions(groups.sizes, probabilities, variance, model.miss_spread, rng)
        (intervals[cohort],) = build_percentile_intervals([groups.sizes @ probabilities], draws[:, None])
    return intervals
