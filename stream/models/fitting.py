"""Fit a `FunnelModel` from aggregates. The cost depends on the number of aggregate rows, not of events."""

import numpy as np

from stream.columnar.jit import Floats
from stream.common.time import SECOND_US
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.measures.step_durations import ADVANCED, CENSORED
from stream.errors import SettingError
from stream.models.backtest import CALIBRATION_FOLD_COUNT, BacktestFold, estimate_forecast_error_std
from stream.models.funnel_model import FunnelModel, StepFit
from stream.models.numeric import divide_or_zero
from stream.models.revenue import fit_revenue
from stream.models.survival.aalen_johansen import count_outcomes
from stream.models.survival.decayed_estimate import DecayedEstimate, fit_decayed_estimate
from stream.models.survival.goodness_of_fit import check_step_fit
from stream.models.survival.kde import select_bandwidths, smooth_masses
from stream.models.survival.segment_shrinkage import fit_hazard_factors, read_segment_counts
from stream.models.survival.training_data import TrainingData

MAX_PENDING_GROUPS = 8_192


def fit_model(
    snapshot: AggregateSnapshot,
    funnel: Funnel,
    *,
    days: tuple[int, int] | None = None,
    bandwidth: float | None = None,
) -> FunnelModel:
    """Return the model of `funnel` fitted from `snapshot`.

    `days` restricts the pending people to an inclusive range of entry days. `bandwidth` overrides the
    cross-validated KDE bandwidths. Raise `SettingError` if `funnel` uses a feature that cannot be modelled.
    """
    if funnel.unmodelled_feature:
        raise SettingError(
            f"the funnel {funnel.name!r} has {funnel.unmodelled_feature}, which the models cannot describe; "
            "for forecasts, chances and simulations, add a funnel without that option"
        )
    data = TrainingData(snapshot, funnel)
    decayed = fit_decayed_estimate(data)
    counts, scales, is_drifting = decayed.counts, data.scales, decayed.drifts > 0
    observed_masses, squared_weights = decayed.estimate.masses, _sum_squared_weights(decayed)
    bandwidths = select_bandwidths(observed_masses, squared_weights)
    if bandwidth is not None:
        bandwidths[:] = bandwidth
    smoothed_masses = smooth_masses(observed_masses, bandwidths)
    segments = read_segment_counts(data)
    half_lives_s = decayed.half_lives * scales.period_us / SECOND_US
    step_fits = tuple(
        StepFit(
            waits=round(counts[:, step].sum()),
            moves=round(counts[ADVANCED, step].sum()),
            bandwidth=float(bandwidths[ADVANCED, step]),
            half_life_s=float(half_life_s),
            is_drifting=bool(is_drifting[step]),
            check=check_step_fit(
                observed_masses[ADVANCED, step],
                smoothed_masses[ADVANCED, step],
                squared_weights[ADVANCED, step],
            ),
        )
        for step, half_life_s in enumerate(half_lives_s)
    )
    forecast_error_std = estimate_forecast_error_std(
        decayed.drifts,
        [BacktestFold(data, origin) for origin in data.origins[-CALIBRATION_FOLD_COUNT:]],
        data.as_of_us,
    )
    return FunnelModel(
        format=1,
        funnel=funnel.name,
        steps=funnel.steps,
        window_us=funnel.window_us,
        count=funnel.count,
        zone=snapshot.rules.zone,
        as_of_us=data.as_of_us,
        fitted_as_of_us=data.as_of_us,
        history_s=(data.as_of_us - data.first_period * scales.period_us) / SECOND_US,
        fits=step_fits,
        rhythm=decayed.seasonality,
        miss_spread=forecast_error_std,
        observed=decayed.estimate,
        overall=smoothed_masses,
        segments=segments.keys,
        factors=fit_hazard_factors(segments, smoothed_masses),
        waits=segments.counts.sum(axis=(0, 3)) if segments.keys else counts.sum(axis=(0, 2, 3))[:, None],
        revenue=fit_revenue(data, segments),
        pending=data.build_pending_groups(segments.index_expr, funnel.count, days).downsample(
            MAX_PENDING_GROUPS
        ),
    )


def _sum_squared_weights(decayed: DecayedEstimate) -> Floats:
    """Return the sum of the squared probability masses of single observations, by (outcome, step, bin)."""
    weight_powers = np.stack([decayed.weights, decayed.weights**2], axis=1)
    weight_sums, squared_sums = np.moveaxis(count_outcomes(weight_powers @ decayed.counts[:CENSORED]), 2, 0)
    squared_weights: Floats = divide_or_zero(decayed.estimate.masses, weight_sums) ** 2 * squared_sums
    return squared_weights
