from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy import stats

import stream
from benchmarks.models_accuracy import generate_cases, load_bpi_cases, load_olist_cases, score_forecasts
from stream.analytics.backtest import run_backtest
from stream.analytics.loading import load_source
from stream.common.time import DAY_US, to_microseconds
from stream.models import forecast_conversions
from stream.traffic import Drop, Traffic
from tests.support.synthetic_logs import (
    START_US,
    build_log,
    fit_first_funnel,
    load_snapshot_at,
    sample_durations,
)

TRAFFIC = Traffic(people=60_000, seed=3)


def forecast_log(entry_days, duration_days, as_of_day, **settings):
    snapshot = load_snapshot_at(build_log(entry_days, duration_days), as_of_day, **settings)
    return forecast_conversions(fit_first_funnel(snapshot))


@pytest.mark.slow
def test_forecast_is_unbiased_and_calibrated_on_steady_traffic():
    score = score_forecasts(generate_cases(runs=100))
    assert abs(score.bias) < 0.02
    assert 0.87 <= score.coverage <= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("step", ["opportunity", "complete"])
def test_forecast_adapts_within_ten_days_of_a_drop(step):
    assert score_forecasts(generate_cases(runs=15, people=35_000, dropped_step=step)).error <= 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load_cases", "max_error", "min_coverage"), [(load_bpi_cases, 0.095, 0.8), (load_olist_cases, 0.29, 0.8)]
)
def test_forecast_has_lower_error_than_kaplan_meier_on_real_logs(
    shared_data, load_cases, max_error, min_coverage
):
    score = score_forecasts(load_cases(shared_data))
    assert score.error <= max_error < score.kaplan_meier_error
    assert score.coverage >= min_coverage


def test_durations_longer_than_the_history_are_extrapolated():
    assert abs(score_forecasts(generate_cases(runs=10, people=7_000, history_days=7)).bias) < 0.1


def test_fixed_duration_is_not_smoothed_in_the_forecast():
    rng = np.random.default_rng(1)
    entry_days, durations = rng.uniform(0, 60, 3_000), sample_durations(rng, 3_000, 0.4, 14, log_std=0.001)
    forecast = forecast_log(entry_days, durations, 60, window="20d")
    assert forecast.expected == pytest.approx(0.4 * (entry_days > 46).sum(), rel=0.08)
    assert sum(day.expected for day in forecast.days[15:]) < 0.02 * forecast.expected


@pytest.mark.parametrize(
    ("overrides", "expected_flags"),
    [({}, ()), ({"drop": Drop("opportunity", 50, 0.7)}, ("drift",)), ({"days": 20}, ("short_history",))],
    ids=["steady", "drift", "short history"],
)
def test_forecast_flags_drift_and_short_history(overrides, expected_flags):
    assert stream.forecast(Traffic(people=30_000, **overrides).events()).flags == expected_flags


def test_daily_intervals_cover_actual_conversions():
    forecast = stream.forecast(TRAFFIC.events(), by="device", as_of=TRAFFIC.end.isoformat())
    conversion_dates = TRAFFIC.outcomes().filter(pl.col("complete") > TRAFFIC.end)["complete"].dt.date()
    is_covered = [day.low <= (conversion_dates == day.day).sum() <= day.high for day in forecast.days[:15]]
    assert sum(is_covered) >= 12
    assert forecast.days[0].high < 1.5 * forecast.days[0].low
    assert sum(day.expected for day in forecast.days) == pytest.approx(forecast.expected)


def test_revenue_is_forecast_per_currency():
    currency = pl.when(pl.col("product") == "Team").then(pl.lit("JPY")).otherwise(pl.lit("EUR"))
    forecast = stream.forecast(TRAFFIC.events().with_columns(currency=currency))
    per_conversion = {
        code: revenue.expected / forecast.expected for code, revenue in forecast.revenue.items()
    }
    assert per_conversion == pytest.approx({"JPY": 0.35 * 79, "EUR": 0.55 * 19 + 0.1 * 249}, rel=0.07)
    daily_total = sum(day.revenue["JPY"].expected for day in forecast.days)
    assert daily_total == pytest.approx(forecast.revenue["JPY"].expected)


def test_daily_forecast_follows_weekly_seasonality():
    rng = np.random.default_rng(0)
    entry_days = rng.uniform(0, 90, 20_000)
    conversion_days = entry_days + sample_durations(rng, 20_000, 0.4, 8, 0.4)
    # Day 0 is a Friday, so this delays each weekend conversion by two days.
    conversion_days += 2 * np.isin(conversion_days // 1 % 7, (1, 2))
    week = forecast_log(entry_days, conversion_days - entry_days, 90).days[:7]
    weekend_total = sum(day.expected for day in week if day.day.weekday() >= 5)
    assert weekend_total < 0.02 * sum(day.expected for day in week)


@pytest.mark.parametrize(("window", "scale_days"), [("1h", 1 / 720), ("30d", 1), ("1095d", 36.5)])
def test_forecast_accuracy_is_independent_of_window_length(window, scale_days):
    rng = np.random.default_rng(4)
    entry_days, durations = rng.uniform(0, 90, 60_000), sample_durations(rng, 60_000, 0.4, 6)
    forecast = forecast_log(entry_days * scale_days, durations * scale_days, 90 * scale_days, window=window)
    actual = np.count_nonzero((entry_days + durations > 90) & (durations <= 30))
    # The standard error is 2.3%, so this is three standard errors.
    assert forecast.expected == pytest.approx(actual, rel=0.07)


def test_date_only_timestamps_cover_the_whole_last_day():
    rng = np.random.default_rng(5)
    entry_days, durations = rng.integers(0, 41, 80_000), np.round(sample_durations(rng, 80_000, 0.4, 1.5))
    actual = np.count_nonzero(entry_days + durations > 40)
    assert forecast_log(entry_days, durations, 40).expected == pytest.approx(actual, rel=0.07)


@pytest.mark.parametrize("count", ["users", "journeys"])
def test_forecast_matches_report_for_each_count_mode_and_date_range(count):
    events = Traffic(people=4_000, anonymous_share=0).events()
    reentries = events.filter(pl.col("state") == "session").with_columns(
        event_id=pl.col("event_id") + "b", timestamp=pl.lit("2026-02-25T12:00:00Z")
    )
    for date_range in ({}, {"from_day": "2026-02-10", "to_day": "2026-02-20"}):
        (funnel,) = stream.report([events, reentries], count=count, **date_range).funnels
        forecast = stream.forecast([events, reentries], count=count, **date_range)
        assert (forecast.pending, forecast.expected) == (funnel.pending, funnel.forecast.expected)


def test_forecast_is_none_with_too_little_data():
    assert forecast_log([0] * 4, [1] * 4, 2) is None


def test_forecast_is_zero_with_no_pending_people():
    forecast = forecast_log([0] * 9, [1] * 9, 2)
    assert (forecast.pending, forecast.expected, forecast.high) == (0, 0, 0)


def test_backtest_folds_match_forecasts_made_at_their_origins():
    traffic = Traffic(people=30_000, days=70, exit_state="left", drop=Drop("complete", 36, 0.3))
    events, outcomes = traffic.events(), traffic.outcomes()
    snapshot = load_source(events, exits="left").snapshot
    folds = run_backtest(snapshot, snapshot.rules.funnels[0], 3).cuts
    assert len(folds) == 3
    for fold in folds:
        forecast = stream.forecast(events, exits="left", count="journeys", as_of=fold.at.isoformat())
        converts_later = pl.col("complete").is_between(fold.at, pl.col("session") + timedelta(30))
        assert fold.actual == outcomes.filter(pl.col("session") < fold.at, converts_later).height
        assert fold.pending == forecast.pending
        assert fold.model.expected == pytest.approx(forecast.expected, rel=0.03)


def compute_scipy_forecast(entry_days, duration_days, converts, origin_day, window_days):
    """Return the number pending at `origin_day`, and their conversions by SciPy's Kaplan-Meier curve of any ending."""
    has_entered = entry_days < origin_day
    ages = np.minimum(origin_day - entry_days[has_entered], window_days)
    durations, converts = duration_days[has_entered], converts[has_entered]
    has_ended = durations <= ages
    survival = stats.ecdf(stats.CensoredData.right_censored(np.fmin(durations, ages), ~has_ended)).sf
    # Durations are distinct, so each drop of the curve belongs to one conversion or one exit.
    conversion_ages = durations[has_ended & converts]
    drops = survival.evaluate(np.nextafter(conversion_ages, 0)) - survival.evaluate(conversion_ages)
    pending_ages = ages[~has_ended & (ages < window_days)]
    return len(pending_ages), (
        (conversion_ages > pending_ages[:, None]) @ drops / survival.evaluate(pending_ages)
    ).sum()


@pytest.mark.parametrize("exit_share", [0, 0.6])
def test_kaplan_meier_baseline_matches_scipy(exit_share):
    rng, count = np.random.default_rng(2), 6_000
    entry_days, converts = rng.uniform(0, 70, count), rng.random(count) >= exit_share
    durations = sample_durations(rng, count, 0.8, 1, log_std=1) * np.where(converts, 6, 1)
    events = build_log(entry_days, durations, converts=converts).with_columns(
        state=pl.when((pl.col("state") == "out") & ~pl.col("converts"))
        .then(pl.lit("left"))
        .otherwise("state")
    )
    snapshot = load_snapshot_at(events, 70, exits="left")
    folds = run_backtest(snapshot, snapshot.rules.funnels[0], 26).cuts
    assert len(folds) >= 5
    for fold in folds:
        origin_day = (to_microseconds(fold.at) - START_US) / DAY_US
        pending_count, expected = compute_scipy_forecast(entry_days, durations, converts, origin_day, 30)
        assert fold.pending == pending_count
        # Entries are aggregated by day, which matters most when the history has only a few days.
        assert fold.kaplan_meier == pytest.approx(expected, rel=0.06 if origin_day < 7 else 0.015)


def test_kaplan_meier_baseline_is_accurate_on_a_stationary_single_step():
    rng = np.random.default_rng(6)
    events = build_log(rng.uniform(0, 120, 60_000), sample_durations(rng, 60_000, 0.4, 3))
    snapshot = load_snapshot_at(events, 120)
    errors = run_backtest(snapshot, snapshot.rules.funnels[0], 8).errors
    assert max(errors["kaplan_meier"], errors["model"]) < 0.06 < errors["converted_over_entered"]
