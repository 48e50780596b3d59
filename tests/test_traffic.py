import json
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from stream.errors import SettingError
from stream.traffic import Drop, Traffic, encode_json_lines

ORDERED_TRAFFIC = Traffic(people=5_000, anonymous_share=0, late_share=0, duplicate_share=0)
TIMESTAMP = pl.col("timestamp").str.to_datetime(time_zone="UTC")


def test_seed_determines_events_and_different_seeds_have_disjoint_ids():
    events = ORDERED_TRAFFIC.events()
    assert events.equals(replace(ORDERED_TRAFFIC).events())
    assert set(events["user_id"]).isdisjoint(replace(ORDERED_TRAFFIC, seed=1).events()["user_id"])


def test_outcomes_match_configured_rates_and_durations():
    traffic = Traffic(people=200_000)
    outcomes = traffic.outcomes()
    # Each tolerance is at least four standard errors for the smallest group, of about 3,000 people.
    assert outcomes["complete"].is_not_null().mean() == pytest.approx(traffic.conversion_rate, abs=0.004)
    for device in traffic.devices:
        people = outcomes.filter(device=device.name)
        for step_index, (rate, median_s) in enumerate(zip(device.rates, device.median_waits_s, strict=True)):
            source_times, target_times = (people[step] for step in traffic.steps[step_index : step_index + 2])
            log_durations = np.log(
                (target_times - source_times).drop_nulls().dt.total_milliseconds().to_numpy() / 1_000
            )
            assert target_times.count() / source_times.count() == pytest.approx(rate, abs=0.03)
            assert log_durations.mean() == pytest.approx(np.log(median_s), abs=0.06)
            assert log_durations.std() == pytest.approx(traffic.wait_sigma, abs=0.06)


def test_events_match_outcomes_before_end():
    traffic = replace(ORDERED_TRAFFIC, exit_state="declined")
    events, outcomes = traffic.events(), traffic.outcomes().rename({"exited": "declined"})
    for state in (*traffic.steps, "declined"):
        actual = events.filter(state=state).select("user_id", "device", TIMESTAMP)
        expected = outcomes.filter(pl.col(state) < traffic.end).select("user_id", "device", state)
        assert sorted(actual.rows()) == sorted(expected.rows()) != []
    assert (outcomes["complete"] > traffic.end).any()
    assert outcomes.drop_nulls(["complete", "declined"]).is_empty()


def test_clicks_precede_entry_and_purchases_follow_completion():
    events = ORDERED_TRAFFIC.events().join(ORDERED_TRAFFIC.outcomes(), on="user_id")
    clicks, purchases = events.filter(type="ad_click"), events.filter(type="purchase")
    assert clicks.select((pl.col("session") >= TIMESTAMP).all()).item()
    assert clicks["user_id"].is_duplicated().any()
    assert set(clicks["ad"]) == {ad.ad for ad in ORDERED_TRAFFIC.ads}
    assert purchases.select((pl.col("complete") < TIMESTAMP).all(ignore_nulls=False)).item()
    assert purchases["order_id"].n_unique() == purchases.height > 0


def test_anonymous_ids_are_linked_once_at_second_step():
    traffic = replace(ORDERED_TRAFFIC, anonymous_share=1)
    events = traffic.events()
    links = events.drop_nulls(["user_id", "anonymous_id"])
    leads = traffic.outcomes().filter(pl.col("lead") < traffic.end)
    assert events.filter(state="session")["user_id"].count() == 0
    assert set(links["type"]) == {"identify", "signup_state"}
    assert sorted(links.select("user_id", "anonymous_id", TIMESTAMP).rows()) == sorted(
        leads.select("user_id", "anonymous_id", "lead").rows()
    )


def test_lateness_and_duplicates_change_only_arrival_order():
    ordered, disordered = (
        ORDERED_TRAFFIC.events(),
        replace(ORDERED_TRAFFIC, late_share=0.2, duplicate_share=0.1).events(),
    )
    assert ordered["timestamp"].is_sorted()
    assert (
        timedelta()
        < disordered.select((TIMESTAMP.cum_max() - TIMESTAMP).max()).item()
        <= ORDERED_TRAFFIC.lateness
    )
    assert disordered.height / ordered.height == pytest.approx(1.1, abs=0.012)
    assert disordered.unique().sort("event_id").equals(ordered.sort("event_id"))


@pytest.mark.parametrize(("amplitude", "expected_ratio"), [(0, 1), (0.6, 4)])
def test_daily_rhythm_sets_peak_to_trough_ratio(amplitude, expected_ratio):
    hours = Traffic(people=200_000, daily_rhythm=amplitude).outcomes()["session"].dt.hour()
    assert (hours == 15).sum() / (hours == 3).sum() == pytest.approx(expected_ratio, rel=0.1)


def test_drop_scales_one_rate_from_its_day():
    traffic = Traffic(people=100_000, drop=Drop("opportunity", day=30, factor=0.5))
    leads = traffic.outcomes().drop_nulls("lead")
    is_after_drop = leads["lead"] >= traffic.start + timedelta(days=30)
    advanced = leads["opportunity"].is_not_null()
    assert advanced.filter(is_after_drop).mean() / advanced.filter(~is_after_drop).mean() == pytest.approx(
        0.5, abs=0.025
    )


def test_encode_json_lines_omits_nulls_but_not_strings_that_resemble_them():
    events = Traffic(people=200).events().with_columns(note=pl.lit(',"state":null'))
    expected = [{key: value for key, value in row.items() if value is not None} for row in events.to_dicts()]
    assert [json.loads(line) for line in encode_json_lines(events).splitlines()] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"people": 0}, "above zero"),
        ({"start": datetime.fromisoformat("2026-01-01")}, "no time zone"),
        ({"late_share": 2}, "late_share must be from 0 to 1, not 2"),
        ({"steps": ("cart", "paid")}, "'mobile' needs 1 rates"),
        ({"drop": Drop("session", 1, 0.5)}, "choose one of: lead"),
    ],
)
def test_invalid_parameter_is_named_in_error(settings, message):
    with pytest.raises(SettingError, match=message):
        Traffic(**settings)
