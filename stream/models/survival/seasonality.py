"""Weekly seasonality of transition hazards, estimated from exposure by calendar period."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Floats
from stream.common.time import DAY_US
from stream.engine.measures.step_durations import ADVANCED
from stream.engine.measures.time_bins import BINS_PER_COARSE_BIN, FULL_WINDOW_COARSE_BIN, TimeScales
from stream.models.numeric import EPSILON, compute_prefix_sums, divide_or_zero, interpolate_rows
from stream.models.survival.aalen_johansen import compute_shrunk_ratios, count_at_risk, count_outcomes
from stream.models.survival.distributions import to_durations
from stream.models.survival.pending_groups import Pending

_COARSE_BIN_MIDPOINTS = to_durations((np.arange(FULL_WINDOW_COARSE_BIN) - 0.5) * BINS_PER_COARSE_BIN + 1)
# The seasonal adjustment of a duration grows linearly up to this length.
_RAMP_DAYS = 2
_DISPERSION_DAYS = 28
# With transitions on fewer days, one busy day would be mistaken for seasonality.
_MIN_ACTIVE_DAYS = 10


class PeriodExposure(NamedTuple):
    """Transitions and risk set sizes by (step, calendar period, coarse bin)."""

    transitions: Floats
    at_risk: Floats


@dataclass(frozen=True)
class Rhythm:
    """Weekly seasonality. `pace` has hazard factors by (step, UTC weekday from Thursday), with a mean of 1."""

    pace: Floats
    # The coefficient of variation of daily conversions, excluding seasonality and Poisson noise.
    daily_spread: float

    def deseasonalize(self, pending: Pending, as_of_us: int, window_us: int) -> Pending:
        """Return `pending` with its durations in operational time, in which every day has the same activity.

        For example, after an inactive weekend the elapsed operational time is less than the calendar time.
        """
        lead_days = compute_prefix_sums(self.pace - 1)
        lead_days -= lead_days[:, 1:].mean(axis=1, keepdims=True)
        weekday = np.full(len(pending.step), as_of_us / DAY_US % 7)
        slopes = interpolate_rows(lead_days, pending.step, weekday) / _RAMP_DAYS
        ramp_duration = _RAMP_DAYS * DAY_US / window_us
        return pending._replace(
            elapsed=np.maximum(pending.elapsed + slopes * np.minimum(pending.elapsed, ramp_duration), 0),
            remaining=np.maximum(
                pending.remaining - slopes * np.minimum(pending.remaining, ramp_duration), 0
            ),
        )


def compute_period_exposure(counts: Floats, scales: TimeScales) -> PeriodExposure:
    """Return `counts`, which is by (outcome, step, start period, coarse bin), reindexed by calendar period."""
    lags = np.round(_COARSE_BIN_MIDPOINTS * scales.window_us / scales.period_us).astype(np.int64)
    start_periods = np.arange(counts.shape[2])[:, None] - lags
    flat_indexes = np.maximum(start_periods, 0) * len(lags) + np.arange(len(lags))
    transitions, at_risk = (
        values.reshape(len(values), -1).take(flat_indexes, axis=-1) * (start_periods >= 0)
        for values in (count_outcomes(counts)[ADVANCED], count_at_risk(counts))
    )
    return PeriodExposure(transitions, at_risk)


def compute_seasonal_bin_mask(scales: TimeScales) -> Floats:
    """Return 1 for the coarse bins that depend on the weekday, which are those of a day or more, and otherwise 0.

    The mask is all 0 if the periods of `scales` are longer than a day.
    """
    return np.where(
        _COARSE_BIN_MIDPOINTS * scales.window_us >= DAY_US, float(scales.period_us == DAY_US), 0.0
    )


def fit_seasonality(
    exposure: PeriodExposure, seasonal_transitions: Floats, last_period: int, scales: TimeScales
) -> Rhythm:
    """Return weekday factors as shrunk ratios of observed to expected transitions.

    `seasonal_transitions` counts the transitions in seasonal bins, by (step, end period). Its final period,
    `last_period`, may be incomplete and is ignored.
    """
    hazards = divide_or_zero(exposure.transitions.sum(axis=1), exposure.at_risk.sum(axis=1))
    seasonal_hazards = hazards * compute_seasonal_bin_mask(scales)
    expected = (exposure.at_risk * seasonal_hazards[:, None]).sum(axis=2)[:, :-1]
    observed = seasonal_transitions[:, :-1]
    weekdays = np.arange(last_period - observed.shape[1], last_period) % 7
    one_hot = weekdays[:, None] == np.arange(7)
    weekday_factors = np.array(
        [compute_shrunk_ratios(*sums) for sums in zip(observed @ one_hot, expected @ one_hot, strict=True)]
    )
    weekday_factors[np.count_nonzero(observed, axis=1) < _MIN_ACTIVE_DAYS] = 1
    weekday_factors /= weekday_factors.mean(axis=1, keepdims=True)
    adjusted = expected * weekday_factors[:, weekdays]
    daily_variation = _estimate_daily_variation(
        observed[-1, -_DISPERSION_DAYS:], adjusted[-1, -_DISPERSION_DAYS:]
    )
    return Rhythm(weekday_factors, daily_variation)


def _estimate_daily_variation(observed: Floats, expected: Floats) -> float:
    """Return the extra-Poisson coefficient of variation of `observed`, by the method of moments."""
    expected = expected * observed.sum() / (expected.sum() + EPSILON)
    excess_variance = ((observed - expected) ** 2 - expected).sum() / ((expected**2).sum() + 1)
    return float(np.sqrt(np.clip(excess_variance, 0, 1)))
