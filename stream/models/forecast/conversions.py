"""The forecast of how many pending people will convert, on which days, and with what revenue.

Expected values are computed directly. Prediction intervals come from Monte Carlo draws over a fixed number of
probability strata, so the cost is independent of the number of pending people. Each draw includes binomial
sampling variance, estimation variance, and the forecast error that was measured in backtests.
"""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Literal, Self

import numpy as np

from stream.columnar.jit import Floats, Ints
from stream.common.time import DAY_US, EPOCH, to_datetime
from stream.common.timezones import get_time_zone_converter
from stream.config.funnel import CountMode, Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.models.fitting import fit_model
from stream.models.funnel_model import FunnelModel, ModelFlag
from stream.models.intervals import Interval, build_percentile_intervals
from stream.models.numeric import EPSILON, compute_prefix_sums, divide_or_zero
from stream.models.revenue import Revenue
from stream.models.serialization import decode_json, encode_json
from stream.models.survival.decayed_estimate import compute_estimation_variance
from stream.models.survival.pending_groups import Pending

# With a longer window, each row covers several days.
MAX_DAY_ROWS = 366
_DRAW_COUNT = 2_000
_DAILY_DRAW_COUNT = 500
_STRATUM_COUNT = 8
# The daily distribution is computed from this many pending groups, and interpolated between this many horizons.
_MAX_TIMING_GROUPS = 128
_MAX_TIMING_HORIZONS = 64


@dataclass(frozen=True)
class Day(Interval):
    """Conversions from the start of the local `day` until that of the next row, with revenue by currency."""

    day: date
    revenue: dict[str, Interval]


@dataclass(frozen=True)
class Forecast(Interval):
    """The number of pending people who will convert within their windows, with 90% prediction intervals."""

    format: Literal[1]
    funnel: str
    count: CountMode
    as_of: datetime
    pending: int
    revenue: dict[str, Interval]
    days: tuple[Day, ...]
    flags: tuple[ModelFlag, ...]

    def to_json(self) -> bytes:
        return encode_json(self)

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        """Return the forecast encoded in `text`. Raise `StateError` if it is malformed or in another format."""
        return decode_json(text, cls)


def fit_and_forecast(
    snapshot: AggregateSnapshot, funnel: Funnel, days: tuple[int, int] | None = None, seed: int = 0
) -> Forecast | None:
    """Return the forecast for `funnel`, or None if it cannot be modelled or has too little data.

    `days` is an inclusive range of local entry days since the epoch.
    """
    if funnel.unmodelled_feature:
        return None
    return forecast_conversions(fit_model(snapshot, funnel, days=days), seed)


def forecast_conversions(model: FunnelModel, seed: int = 0) -> Forecast | None:
    """Return the forecast for `model.pending`, or None if `model` has too little data."""
    if not model.has_enough_data:
        return None
    rng = np.random.default_rng(seed)
    pending, probabilities = model.score_pending(model.pending)
    expected = pending.sizes * probabilities
    total = float(expected.sum())
    variance = compute_estimation_variance(model.observed, pending, probabilities)
    draws = sample_conversions(pending.sizes, probabilities, variance, model.miss_spread, rng)

    days, daily_shares = _compute_daily_shares(model, pending._replace(sizes=expected))
    daily_noise = rng.lognormal(0, model.rhythm.daily_spread, (_DAILY_DRAW_COUNT, len(daily_shares)))
    noisy_shares = daily_shares * daily_noise
    daily_draws = rng.multinomial(
        draws[:_DAILY_DRAW_COUNT], noisy_shares / noisy_shares.sum(axis=1, keepdims=True)
    )
    daily_conversions = build_percentile_intervals(total * daily_shares, daily_draws)

    total_revenue, daily_revenue = {}, {}
    for revenue in model.revenue:
        mean = float(expected @ revenue.means[pending.segment] / max(total, EPSILON))
        (total_revenue[revenue.currency],) = build_percentile_intervals(
            [total * mean], _sample_revenue(revenue, mean, draws[:, None], rng)
        )
        daily_revenue[revenue.currency] = build_percentile_intervals(
            total * mean * daily_shares, _sample_revenue(revenue, mean, daily_draws, rng)
        )
    return Forecast(
        **vars(build_percentile_intervals([total], draws[:, None])[0]),
        format=1,
        funnel=model.funnel,
        count=model.count,
        as_of=to_datetime(model.as_of_us),
        pending=round(pending.sizes.sum()),
        revenue=total_revenue,
        days=tuple(
            Day(
                **vars(conversions),
                day=day,
                revenue={currency: intervals[row] for currency, intervals in daily_revenue.items()},
            )
            for row, (day, conversions) in enumerate(zip(days, daily_conversions, strict=True))
        ),
        flags=model.flags,
    )


def sample_conversions(
    sizes: Floats,
    probabilities: Floats,
    estimation_variance: float,
    error_std: float,
    rng: np.random.Generator,
) -> Ints:
    """Return Monte Carlo draws of the total conversions of groups with `sizes` and `probabilities`.

    Each draw scales all probabilities by a lognormal factor that combines `estimation_variance` with `error_std`,
    the standard deviation of the log forecast error.
    """
    strata = np.minimum(probabilities * _STRATUM_COUNT, _STRATUM_COUNT - 1).astype(np.int64)
    stratum_sizes = np.diff(np.round(np.cumsum(np.bincount(strata, sizes, _STRATUM_COUNT))), prepend=0)
    expected = np.bincount(strata, sizes * probabilities, _STRATUM_COUNT)
    log_std = np.sqrt(np.log1p(estimation_variance / max(expected.sum(), EPSILON) ** 2) + error_std**2)
    factors = rng.lognormal(0, log_std, (_DRAW_COUNT, 1))
    stratum_probabilities = np.minimum(factors * expected / np.maximum(stratum_sizes, 1), 1)
    draws: Ints = rng.binomial(stratum_sizes.astype(np.int64), stratum_probabilities).sum(axis=1)
    return draws


def _compute_daily_shares(model: FunnelModel, converters: Pending) -> tuple[list[date], Floats]:
    """Return the first day of each forecast row, and each row's share of the conversions of `converters`."""
    time_zone, window_end_us = get_time_zone_converter(model.zone), model.as_of_us + model.window_us
    first_day, last_day = time_zone.to_local_days(np.array([model.as_of_us, window_end_us]))
    start_days = np.arange(first_day, last_day + 1, -(-(last_day + 1 - first_day) // MAX_DAY_ROWS))
    row_ends_us = np.r_[time_zone.to_utc(start_days[1:] * DAY_US), window_end_us]
    # In operational time, a weekday's length is proportional to its seasonal factor.
    weeks, weekdays = np.divmod(np.r_[model.as_of_us, row_ends_us] / DAY_US, 7)
    operational_days = 7 * weeks + np.interp(
        weekdays, np.arange(8), compute_prefix_sums(model.rhythm.pace[-1])
    )
    horizons = (operational_days[1:] - operational_days[0]) / (operational_days[-1] - operational_days[0])
    knot_rows = np.round(np.linspace(0, 1, _MAX_TIMING_HORIZONS) ** 2 * (len(horizons) - 1)).astype(int)
    knots = np.unique(horizons[knot_rows])
    groups = converters.take(converters.sizes > 0).downsample(_MAX_TIMING_GROUPS)
    group_count = len(groups.sizes)
    tiled_groups = groups.take(np.tile(np.arange(group_count), len(knots)))
    probabilities = tiled_groups.compute_probabilities(
        model.forecast_distributions, np.repeat(knots, group_count)
    )
    probabilities = probabilities.reshape(len(knots), -1)
    expected_by_knot = probabilities @ divide_or_zero(groups.sizes, probabilities[-1])
    cumulative = np.maximum.accumulate(expected_by_knot) + EPSILON * knots
    shares = np.diff(np.interp(horizons, knots, cumulative / cumulative[-1]), prepend=0)
    return [EPOCH.date() + timedelta(int(day)) for day in start_days], shares


def _sample_revenue(revenue: Revenue, mean: float, conversions: Ints, rng: np.random.Generator) -> Floats:
    """Return gamma draws matched to the mean and variance of the total, including the uncertainty of `mean`."""
    variance = conversions * (revenue.variance + conversions * revenue.mean_variance)
    shapes = (conversions * mean) ** 2 / (variance + EPSILON) + EPSILON
    totals: Floats = rng.gamma(shapes) / shapes * conversions * mean
    return totals
