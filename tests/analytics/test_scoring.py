import csv
import json
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise, product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from scipy.stats import lognorm

import stream
from benchmarks.chances import compute_brier_scores, pool_scores
from stream.analytics.export import export_table
from stream.analytics.loading import apply_query_settings, load_source
from stream.analytics.scoring import score_pending_people
from stream.common.time import to_microseconds
from stream.config.rules import Rules
from stream.engine.measures.outcomes import MODES
from stream.engine.measures.traits import DURATION_BANDS, TRAITS
from stream.engine.queries.pending_people import (
    get_trait_column_name,
    handle_pending_query,
    list_pending_people,
)
from stream.errors import SettingError
from stream.traffic import Traffic, encode_json_records
from tests.reference import Reference
from tests.support.engine_driver import EngineDriver, make_tie_breaker, run_shuffled, seeds
from tests.support.engine_scenarios import scenarios

# Two thirds of these people enter less than one window before the end, so their outcomes may be censored.
CENSORED_TRAFFIC = Traffic(people=90_000, days=45, exit_state="left", seed=5)
SMALL_TRAFFIC = Traffic(people=3_000, seed=6)


def compute_duration_bands(journey, funnel):
    times = list(journey.attempt.step_times)
    if journey.outcome not in ("pending", "converted"):
        times.append(journey.attempt.end)
    return [sum((end - start) / funnel.window >= DURATION_BANDS) - 1 for start, end in pairwise(times)]


@pytest.mark.slow
@settings(max_examples=80)
@given(scenarios(), seeds)
def test_trait_aggregates_and_pending_people_match_reference(scenario, seed):
    traits = ("device", "channel", "weekday")
    scenario = replace(scenario, rules=scenario.rules.model_copy(update={"by": (), "traits": traits}))
    driver = run_shuffled(scenario, seed)
    # The reference has no traits, but resolves segments in the same way.
    reference_rules = scenario.rules.model_copy(update={"by": traits})
    reference = Reference(scenario.events, reference_rules, scenario.as_of, make_tie_breaker(scenario.rules))
    for funnel_index, funnel in enumerate(scenario.rules.funnels):
        trait_counts = Counter()
        for row in driver.read_published_aggregates().get_frame(TRAITS, funnel.name).rows(named=True):
            key = (row["trait"], row["value"] or "(none)", row["step"], row["band"], row["converted"])
            trait_counts[key] += row["count"]
        assert trait_counts == Counter(
            (*trait, step, band, entry.outcome == "converted")
            for entry in reference.get_entries(funnel, "journeys")
            if entry.outcome != "pending"
            for step, band in enumerate(compute_duration_bands(entry, funnel))
            for trait in entry.segment.items()
        )

        pending = pl.concat(list_pending_people(shard, funnel_index) for shard in driver.shards).select(
            "mode",
            "is_user",
            "id",
            "steps_taken",
            "moved_us",
            pl.col(map(get_trait_column_name, traits)).replace("", "(none)"),
        )
        assert sorted(pending.rows()) == sorted(
            (
                mode_code,
                bool(user_id),
                user_id or anonymous_id,
                len(times),
                to_microseconds(times[-1]),
                *entry.segment.values(),
            )
            for mode, mode_code in MODES.items()
            for entry in reference.get_entries(funnel, mode)
            if entry.outcome == "pending"
            for (user_id, anonymous_id), times in [(entry.person, entry.attempt.step_times)]
        )


@pytest.fixture(scope="module")
def censored_events():
    """`system` is redundant with `device`. `shoe`, `email` and `release` are independent of converting."""
    events = CENSORED_TRAFFIC.events()
    shoes = np.random.default_rng(1).choice(list("abcdefgh"), events.height)
    is_recent = pl.col("timestamp") > (CENSORED_TRAFFIC.end - timedelta(days=3)).isoformat()
    return events.with_columns(
        system=pl.col("device").str.reverse(), shoe=shoes, email="event_id", release=is_recent
    )


def add_ground_truth(people):
    """Add the columns `converts`, the eventual outcome, and `true_chance`, the generator's own probability."""
    traffic = CENSORED_TRAFFIC
    outcomes = traffic.outcomes().with_columns(
        converts=pl.col("complete").is_not_null(), true_device="device"
    )
    people = pl.concat(
        people.join(outcomes.select(key, "converts", "true_device"), key)
        for key in ("user_id", "anonymous_id")
    )
    probabilities = np.zeros(people.height)
    for device, (step_index, step) in product(traffic.devices, enumerate(traffic.steps[:-1])):
        mask = ((people["true_device"] == device.name) & (people["step"] == step)).to_numpy()
        survival = lognorm.sf(
            people["waited_s"].filter(mask), traffic.wait_sigma, scale=device.median_waits_s[step_index]
        )
        will_advance = device.rates[step_index] * survival
        will_not_advance = (1 - device.rates[step_index]) * (1 - traffic.exit_share * (1 - survival))
        later_steps_rate = np.prod(device.rates[step_index + 1 :])
        probabilities[mask] = will_advance / (will_advance + will_not_advance) * later_steps_rate
    return people.with_columns(true_chance=probabilities)


def compute_mean_absolute_error(people):
    # Near-zero probabilities are numerous and easy to predict, so they would hide the errors on the others.
    people = people.filter(pl.col("true_chance") > 0.02)
    return (people["chance"] - people["true_chance"]).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"traits": "device"},
        {"traits": "device,system,shoe,email,release"},
        {"by": "device", "traits": "device,system"},
    ],
    ids=["one trait", "redundant and noise traits", "traits redundant with segment"],
)
def test_probabilities_are_calibrated_under_censoring(censored_events, overrides):
    people = add_ground_truth(stream.chances(censored_events, exits="left", **overrides).people)
    bins = people.group_by((pl.col("chance") * 10).floor().alias("bin")).agg(pl.mean("chance", "true_chance"))
    # The smallest groups have a few thousand people, so their rates have a standard error of up to 0.01.
    assert bins["chance"].to_list() == pytest.approx(bins["true_chance"].to_list(), abs=0.03)
    assert compute_mean_absolute_error(people) < 0.01
    # The 1,400 conversions have a standard deviation of about 30.
    assert people["chance"].sum() == pytest.approx(people["converts"].sum(), abs=100)


@pytest.mark.slow
def test_omitting_informative_trait_increases_error(censored_events):
    people = add_ground_truth(stream.chances(censored_events, exits="left").people)
    assert compute_mean_absolute_error(people) > 0.02


@pytest.mark.slow
def test_redundant_property_does_not_change_probabilities(censored_events):
    def compute_probabilities(**overrides):
        people = stream.chances(censored_events, exits="left", **overrides).people
        return people.sort("user_id", "anonymous_id")["chance"].to_numpy()

    by_segment, by_trait = compute_probabilities(by="device"), compute_probabilities(traits="device")
    assert (compute_probabilities(by="device", traits="device") == by_segment).all()
    assert compute_probabilities(by="device", traits="system") == pytest.approx(by_segment, abs=0.003)
    assert compute_probabilities(traits="device,system") == pytest.approx(by_trait, abs=0.003)


@pytest.mark.slow
def test_only_significant_properties_are_listed_with_eventual_rates(censored_events):
    # Almost all journeys on the recent release are censored, which must not lower its rate.
    associations = stream.chances(
        censored_events, exits="left", traits="device,shoe,email,release"
    ).properties
    rates = {association.value: association.rate for association in associations}
    assert (associations[0].value, associations[-1].value) == ("desktop", "mobile")
    assert {association.property for association in associations} == {"device"}
    for device in CENSORED_TRAFFIC.devices[:2]:
        # 0.007 is three standard errors for desktop.
        assert rates[device.name] == pytest.approx(np.prod(device.rates), abs=0.007)


@pytest.mark.slow
def test_brier_score_beats_the_funnel_wide_baseline_on_held_out_bpi_weeks(shared_data):
    scores = pool_scores(compute_brier_scores(shared_data / "bpi-2012.csv.gz"))
    assert max(scores["step and wait"], scores["with amount"]) < scores["Kaplan-Meier"]


@pytest.mark.parametrize("query_settings", [{}, {"by": "device", "count": "journeys"}])
def test_sharded_scoring_matches_file_scoring(query_settings):
    stored_settings = {"by": "device,weekday", "traits": "channel"}
    events, as_of = SMALL_TRAFFIC.events(), SMALL_TRAFFIC.end
    driver = EngineDriver(Rules(**stored_settings), shard_count=3)
    driver.send_events([json.loads(record) for record in encode_json_records(events)])
    driver.catch_up(as_of)
    snapshot = load_source(events, as_of=as_of, **stored_settings).snapshot
    snapshot = apply_query_settings(
        replace(snapshot, aggregates=driver.read_published_aggregates()), query_settings
    )
    pending = pl.concat(pl.read_ipc(handle_pending_query(shard, b"signup")) for shard in driver.shards)
    actual = score_pending_people(snapshot, snapshot.rules.funnels[0], pending)
    expected = stream.chances(events, as_of=as_of, **stored_settings | query_settings)
    assert actual.people.equals(expected.people)
    assert actual.properties == expected.properties


def test_totals_match_report_pending_count_and_forecast():
    events = SMALL_TRAFFIC.events()
    result, funnel = stream.chances(events), stream.report(events).funnels[0]
    assert result.pending == result.people.height == funnel.pending
    # Approximate, since the forecast groups people by elapsed time.
    assert result.expected == pytest.approx(funnel.forecast.expected, rel=0.02)


def make_entry_events(user_ids, **properties):
    return pl.DataFrame({"user_id": user_ids, "state": "a", "timestamp": "2026-01-01", **properties})


@pytest.mark.filterwarnings("ignore:no event matches")
def test_insufficient_data_lists_people_without_probabilities():
    result = stream.chances(
        make_entry_events(["ana"], step="7", age="37"), steps="a,b", traits="step,age,plam"
    )
    assert result.people.select("user_id", "chance", "step", "property:step", "age").rows() == [
        ("ana", None, "a", "7", "30 to <40")
    ]
    assert result.expected is None
    assert "no chances until" in result.notes[0]
    assert "trait 'plam'" in result.notes[1]


def test_no_people_are_listed_after_all_windows_close():
    as_of = SMALL_TRAFFIC.end + timedelta(days=31)
    result = stream.chances(SMALL_TRAFFIC.events(), as_of=as_of, by="device", traits="channel")
    assert (result.pending, result.expected, result.people.height) == (0, 0, 0)
    assert result.properties[0].value == "desktop"


def test_unknown_funnel_error_lists_choices():
    with pytest.raises(SettingError, match="no funnel 'trial'; choose one of: signup"):
        stream.chances(SMALL_TRAFFIC.events(), funnel="trial")


@pytest.mark.filterwarnings("ignore:no event matches")
def test_export_escapes_formulas_in_csv_only(tmp_path):
    user_ids = ["=1+1", "@cmd", "007", "a=b"]
    people = stream.chances(make_entry_events(user_ids), steps="a,b").people
    export_table(people, tmp_path / "out.csv")
    export_table(people, tmp_path / "out.parquet")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert {row["user_id"] for row in csv.DictReader(lines)} == {"'=1+1", "'@cmd", "007", "a=b"}
    assert all(line.startswith('"') for line in lines)
    assert set(pl.read_parquet(tmp_path / "out.parquet")["user_id"]) == set(user_ids)
    with pytest.raises(SettingError, match=r"end its name with \.csv or \.parquet"):
        export_table(people, tmp_path / "out.xlsx")
