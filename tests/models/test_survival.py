from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy.stats import gaussian_kde, lognorm

from benchmarks.models_density import LOG_DAYS, MIXTURES, compute_squared_error, fit_density, generate_sample
from stream.analytics.loading import load_source
from stream.analytics.step_durations import summarize_step_durations
from stream.common.time import MAX_TIME_US, to_microseconds
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.measures.conversion_value import CONVERSION_VALUES, CONVERSIONS
from stream.engine.measures.step_durations import (
    ADVANCED,
    BACKTEST_STATES,
    OPEN_STEP_DURATIONS,
    PENDING_ENTRIES,
    SEGMENT_STEP_DURATIONS,
    STEP_DURATIONS,
)
from stream.engine.shard import Shard
from stream.errors import StateError
from stream.events.readers.event_reader import read_events
from stream.models import FunnelModel, fit_model, forecast_conversions
from stream.traffic import Traffic
from tests.support.synthetic_logs import build_log, fit_first_funnel, load_snapshot_at, sample_durations

DAY_S = 86_400
TRAFFIC = Traffic(people=30_000, days=40, exit_state="left", seed=2)
MODEL_TABLES = (
    STEP_DURATIONS,
    SEGMENT_STEP_DURATIONS,
    OPEN_STEP_DURATIONS,
    PENDING_ENTRIES,
    BACKTEST_STATES,
    CONVERSION_VALUES,
    CONVERSIONS,
)


def load_traffic_snapshot(as_of):
    return load_source(TRAFFIC.events(), by="device", exits="left", as_of=as_of.isoformat()).snapshot


@pytest.fixture(scope="module")
def snapshot():
    return load_traffic_snapshot(TRAFFIC.end)


@pytest.fixture(scope="module")
def model(snapshot):
    return fit_first_funnel(snapshot)


def test_segment_rates_and_percentiles_match_the_true_parameters(model):
    devices = {device.name: device for device in TRAFFIC.devices}
    covered_count = 0
    for index, step in enumerate(summarize_step_durations(model).steps):
        for segment in step.segments:
            device = devices[segment.values["device"]]
            # The smallest segment has 900 observations, so these tolerances are about three standard errors.
            assert segment.rate.expected == pytest.approx(device.rates[index], abs=0.05)
            assert segment.exit_rate.expected == pytest.approx((1 - device.rates[index]) * 0.4, abs=0.04)
            for name, quantile in (("p10", 0.1), ("p50", 0.5), ("p90", 0.9)):
                expected_s = lognorm.ppf(quantile, TRAFFIC.wait_sigma, scale=device.median_waits_s[index])
                assert segment.wait_s[name] == pytest.approx(expected_s, rel=0.2)
            covered_count += segment.rate.low <= device.rates[index] <= segment.rate.high
            assert segment.rate.high - segment.rate.low < 0.08
    assert covered_count >= 7


def test_censoring_does_not_bias_the_rate_or_the_duration():
    rng = np.random.default_rng(0)
    events = build_log(rng.uniform(0, 20, 20_000), sample_durations(rng, 20_000, 0.4, 5, 0.4))
    (step,) = summarize_step_durations(fit_first_funnel(load_snapshot_at(events, 20))).steps
    assert step.moves / step.waits < 0.3
    assert step.rate.expected == pytest.approx(0.4, abs=0.016)
    assert step.wait_s["p50"] == pytest.approx(5 * DAY_S, rel=0.03)


@pytest.mark.parametrize("mixture", MIXTURES)
def test_density_error_on_censored_data_is_at_most_a_fifth_of_scipys(mixture):
    components = MIXTURES[mixture]
    model_error = scipy_error = 0
    for seed in range(10):
        snapshot, log_durations = generate_sample(components, seed)
        model_error += compute_squared_error(fit_density(snapshot), components)
        scipy_error += compute_squared_error(gaussian_kde(log_durations)(LOG_DAYS), components)
    assert model_error <= scipy_error / 5


def test_uncensored_density_matches_scipy_at_the_same_bandwidth():
    snapshot, log_durations = generate_sample(
        [(0.6, 0.1, 0.7), (0.4, 1, 0.4)], seed=0, days=1, is_censored=False
    )
    expected = gaussian_kde(log_durations, 0.3 / log_durations.std(ddof=1))(LOG_DAYS)
    assert fit_density(snapshot, bandwidth=0.3) == pytest.approx(expected, abs=0.005 * expected.max())


@pytest.mark.parametrize(
    ("duration_days", "rate", "median_s"),
    [
        ([np.nan] * 5, 0, None),
        ([2], 1, 2 * DAY_S),
        ([2] * 50 + [np.nan] * 50, 0.5, 2 * DAY_S),
        ([0] * 50, 1, 0),
        ([0] * 30 + [1] * 20, 1, 0),
        ([30] * 20 + [np.nan] * 60, 0.25, 30 * DAY_S),
    ],
    ids=["none", "one", "all equal", "all zero", "some zero", "full window"],
)
def test_degenerate_durations_fit_with_percentiles_inside_the_window(duration_days, rate, median_s):
    events = build_log([0] * len(duration_days), np.array(duration_days, float))
    model = fit_first_funnel(load_snapshot_at(events, 40))
    (step,) = summarize_step_durations(FunnelModel.from_json(model.to_json())).steps
    assert step.rate.expected == pytest.approx(rate, abs=1e-6)
    assert step.wait_s["p50"] == (None if median_s is None else pytest.approx(median_s, rel=0.045))
    assert all(
        0 <= percentile_s <= 30 * DAY_S for percentile_s in step.wait_s.values() if percentile_s is not None
    )
    assert step.check.passes


def test_small_segment_shrinks_toward_the_pooled_rate_and_large_segment_does_not():
    rng = np.random.default_rng(1)
    durations = np.r_[sample_durations(rng, 3_000, 0.2, 1), sample_durations(rng, 3_000, 0.3, 1), 1, 1]
    events = build_log([0] * 6_002, durations, plan=["a"] * 3_000 + ["b"] * 3_000 + ["small"] * 2)
    (step,) = summarize_step_durations(fit_first_funnel(load_snapshot_at(events, 40, by="plan"))).steps
    rates = {segment.values["plan"]: segment.rate.expected for segment in step.segments}
    assert rates["a"] == pytest.approx(np.isfinite(durations[:3_000]).mean(), abs=0.01)
    assert step.rate.expected < rates["small"] < 0.5


def test_small_combination_shrinks_toward_its_main_effects():
    model = fit_first_funnel(load_source(TRAFFIC.events(), by="device,weekday,hour").snapshot)
    is_desktop = [values["device"] == "desktop" for values in model.segment_values]
    rates = model.distributions.rates[ADVANCED, 0, 1:][is_desktop]
    assert rates.mean() == pytest.approx(0.62, abs=0.02)
    assert rates.std() < 0.04


def test_oversmoothed_fit_fails_the_goodness_of_fit_check(snapshot, model):
    assert model.passes_check
    assert not fit_model(snapshot, snapshot.rules.funnels[0], bandwidth=2.0).passes_check


def test_sampled_durations_match_the_fitted_distribution(model):
    for step in summarize_step_durations(model).steps:
        cdf_differences = np.cumsum(step.check.sampled) - np.cumsum(step.check.fitted)
        assert np.abs(cdf_differences).max() < 0.007


def test_model_is_bit_identical_for_any_order_of_aggregate_rows(snapshot):
    rows, shuffled = list(snapshot.aggregates.take_all_rows().items()), AggregateSet()
    for index in np.random.default_rng(0).permutation(len(rows)):
        shuffled.add_rows([rows[index]])
    assert (
        fit_first_funnel(replace(snapshot, aggregates=shuffled)).to_json()
        == fit_first_funnel(snapshot).to_json()
    )


def test_model_aggregates_are_independent_of_batching_and_event_order(snapshot):
    shard = Shard(snapshot.rules)
    for batch in TRAFFIC.events().sample(fraction=1, shuffle=True, seed=0).iter_slices(20_000):
        for chunk in read_events(batch, snapshot.rules, now_us=MAX_TIME_US // 2):
            shard.add_events(shard.add_events(chunk.decoded.events))
        shard.advance_to(shard.get_latest_version(to_microseconds(TRAFFIC.end)))
    for table in MODEL_TABLES:
        actual = shard.aggregates.get_frame(table, "signup").sort(table.keys)
        assert actual.height
        assert actual.equals(snapshot.aggregates.get_frame(table, "signup").sort(table.keys))


def test_model_with_thousands_of_segments_is_bounded_and_keeps_all_pending_people():
    events = TRAFFIC.events().with_columns(
        device=(pl.col("event_id").hash(0) % 9_000).cast(pl.String) + "x" * 150
    )
    segmented, pooled = (fit_first_funnel(load_source(events, by=by).snapshot) for by in ("device", ""))
    assert len(segmented.segments) > 1_000
    assert len(segmented.to_json()) < 4_000_000
    actual, expected = forecast_conversions(segmented), forecast_conversions(pooled)
    assert actual.pending == expected.pending
    assert actual.expected == pytest.approx(expected.expected, rel=0.05)


def test_json_round_trip_preserves_the_forecast(model):
    assert forecast_conversions(FunnelModel.from_json(model.to_json())) == forecast_conversions(model)


def test_from_json_rejects_another_format_version(model):
    with pytest.raises(StateError, match="this release"):
        FunnelModel.from_json(model.to_json().replace(b'"format":1', b'"format":2'))


def test_replace_pending_forecasts_the_newer_pending_with_a_stale_flag(model):
    older_model = fit_first_funnel(load_traffic_snapshot(TRAFFIC.end - timedelta(5)))
    stale, fresh = forecast_conversions(older_model.replace_pending(model)), forecast_conversions(model)
    assert (stale.as_of, stale.pending, stale.flags) == (fresh.as_of, fresh.pending, ("stale_fit",))
    assert stale.expected == pytest.approx(fresh.expected, rel=0.05)
