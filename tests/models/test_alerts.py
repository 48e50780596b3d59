from datetime import timedelta

import polars as pl
import pytest

from stream.analytics.loading import aggregate_files
from stream.common.time import HOUR_US
from stream.config.loader import load_settings
from stream.config.rules import Rules
from stream.errors import SettingError
from stream.models.alerts import AlertEvaluator, alerts_in
from stream.traffic import Drop, Traffic

START = Traffic.start
EVENT_TIME = pl.col("timestamp").str.to_datetime(time_zone="UTC")
MINUTE_US = HOUR_US // 60


def generate_events(days=24, **settings):
    return Traffic(people=1_500 * days, days=days, clicking_share=0, anonymous_share=0, **settings).events()


def build_snapshot(events):
    return aggregate_files(events, Rules(by="device")).snapshot


def get_alert_day(alert):
    return (alert.at - START) / timedelta(days=1)


@pytest.fixture(scope="module")
def steady_snapshot():
    return build_snapshot(generate_events())


def test_daily_seasonality_fires_no_alert(steady_snapshot):
    assert alerts_in(steady_snapshot) == []


def test_surge_of_pending_people_is_not_a_drop():
    surge = Traffic(people=20_000, days=0.5, start=START + timedelta(days=23.5), seed=1, clicking_share=0)
    assert alerts_in(build_snapshot([generate_events(), surge.events()])) == []


def test_step_with_no_weekend_traffic_is_not_a_drop():
    events = generate_events(days=35).filter(
        (pl.col("state") != "opportunity") | (EVENT_TIME.dt.weekday() < 6)
    )
    assert alerts_in(build_snapshot(events), days=14) == []


def test_drop_fires_once_with_its_segment_and_resolves_once():
    events = generate_events()
    is_in_outage = EVENT_TIME.is_between(START + timedelta(days=18), START + timedelta(days=21))
    lost_users = events.filter(is_in_outage, device="mobile", state="session")["user_id"].gather_every(2)
    events = events.filter((pl.col("state") == "session") | ~pl.col("user_id").is_in(lost_users.implode()))
    firing, resolved = alerts_in(build_snapshot(events))
    assert (firing.kind, firing.status, firing.step) == ("drop", "firing", "lead")
    assert firing.segment == {"device": "mobile"}
    assert 18 < get_alert_day(firing) < 18.75
    assert "device = mobile" in firing.text
    assert (resolved.id, resolved.status) == (firing.id, "resolved")
    assert 21 < get_alert_day(resolved) < 22


def test_drop_in_all_segments_reports_no_segment():
    (firing,) = alerts_in(build_snapshot(generate_events(drop=Drop("opportunity", day=19, factor=0.6))))
    assert (firing.step, firing.segment) == ("opportunity", None)
    assert firing.observed / firing.expected == pytest.approx(0.6, abs=0.15)


def test_threshold_fires_once_and_resolves_once():
    is_in_outage = EVENT_TIME.is_between(START + timedelta(days=10), START + timedelta(days=12))
    snapshot = build_snapshot(generate_events(days=15).filter(~is_in_outage))
    thresholds = [{"step": "Session", "of": "count", "below": 700}, {"step": "lead", "above": 0.99}]
    firing, resolved = alerts_in(snapshot, load_settings(alert_drops=False, alert_thresholds=thresholds))
    assert (firing.kind, firing.step, resolved.id) == ("threshold", "session", firing.id)
    assert firing.observed < 700 <= resolved.observed
    assert 10 < get_alert_day(firing) < 11 < 12 < get_alert_day(resolved) < 13


def test_silence_fires_once_and_is_resolved_after_a_restart(steady_snapshot):
    last_read_us = steady_snapshot.as_of_us
    evaluator = AlertEvaluator(steady_snapshot, load_settings(), [])
    assert evaluator.evaluate_silence(last_read_us, 0, last_read_us + 9 * MINUTE_US) == []
    (firing,) = evaluator.evaluate_silence(last_read_us, 0, last_read_us + 60 * MINUTE_US)
    assert evaluator.evaluate_silence(last_read_us, 0, last_read_us + 90 * MINUTE_US) == []

    restarted = AlertEvaluator(steady_snapshot, load_settings(), [firing])
    assert restarted.evaluate_silence(None, last_read_us + 2 * HOUR_US, last_read_us + 4 * HOUR_US) == []
    (resolved,) = restarted.evaluate_silence(last_read_us + 5 * HOUR_US, 0, last_read_us + 5 * HOUR_US)
    assert (resolved.id, resolved.status) == (firing.id, "resolved")


def test_silence_in_sparse_traffic_fires_no_alert():
    snapshot = build_snapshot(Traffic(people=500, days=24).events())
    evaluator = AlertEvaluator(snapshot, load_settings(), [])
    assert evaluator.evaluate_silence(snapshot.as_of_us, 0, snapshot.as_of_us + 6 * HOUR_US) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alert_thresholds": [{"step": "laed", "below": 0.2}]}, "'laed', which no funnel has"),
        ({"alert_thresholds": [{"step": "lead", "below": 20}]}, "from 0 to 1"),
        ({"alert_thresholds": [{"step": "lead"}]}, "one of below and above"),
        ({"alert_webhook": "hooks.example/secret"}, "alert_webhook: it must be an http or https URL$"),
    ],
)
def test_invalid_alert_settings_are_rejected(settings, message):
    with pytest.raises(SettingError, match=message):
        load_settings(**settings)
