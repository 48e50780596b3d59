from collections import Counter
from datetime import UTC, date, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import stream
from stream.analytics.date_range import DateRange
from stream.analytics.loading import load_source
from stream.analytics.report.trend import build_funnel_trend
from stream.errors import SettingError

FUNNEL_SETTINGS = {"steps": "a,b", "window": "2h"}
PERIOD_KEY_FUNCTIONS = {
    "hour": lambda local_time: (local_time.date(), local_time.hour, local_time.utcoffset()),
    "day": lambda local_time: local_time.date(),
    "week": lambda local_time: local_time.isocalendar()[:2],
    "month": lambda local_time: (local_time.year, local_time.month),
}


def make_state_frame(*rows):
    columns = ["user_id", "state", "timestamp", "device"][: len(rows[0])]
    return pl.DataFrame(rows, columns, orient="row").with_columns(type=pl.lit("signup_state"))


def run_trend(events, interval, **overrides):
    return stream.report(events, trend=interval, **FUNNEL_SETTINGS, **overrides).funnels[0].trend


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Paris", "2025-03-30"),
        ("America/New_York", "2025-11-02"),
        ("Australia/Lord_Howe", "2025-04-06"),
        ("Australia/Lord_Howe", "2025-10-05"),
        ("Asia/Kathmandu", "2025-12-31"),
        ("America/Havana", "2025-03-09"),  # Midnight is skipped.
        ("America/Havana", "2025-11-02"),  # Midnight occurs twice.
        ("UTC", "1970-01-01"),
    ],
)
def test_periods_follow_local_time_across_offset_changes(zone, day):
    rng, midpoint = Random(1), datetime.fromisoformat(day).replace(tzinfo=UTC)
    entries = [(midpoint + timedelta(minutes=10 * offset), rng.random() < 0.4) for offset in range(-400, 400)]
    rows = [
        (user, state, time.isoformat())
        for user, (time, converts) in enumerate(entries)
        for state in ("ab" if converts else "a")
    ]
    snapshot = load_source(make_state_frame(*rows), zone=zone, **FUNNEL_SETTINGS).snapshot
    for interval, get_period_key in PERIOD_KEY_FUNCTIONS.items():
        periods = build_funnel_trend(snapshot, snapshot.rules.funnels[0], interval).periods
        keyed_entries = [
            (get_period_key(time.astimezone(ZoneInfo(zone))), converts) for time, converts in entries
        ]
        entered = {get_period_key(period.start): period.entered for period in periods if period.entered}
        converted = {get_period_key(period.start): period.converted for period in periods if period.converted}
        assert entered == Counter(key for key, _ in keyed_entries)
        assert converted == Counter(key for key, converts in keyed_entries if converts)
        assert sum(period.pending for period in periods) == sum(not converts for _, converts in entries[-13:])
        for period in periods:
            previous_second = (period.start.astimezone(UTC) - timedelta(seconds=1)).astimezone(ZoneInfo(zone))
            assert get_period_key(previous_second) != get_period_key(period.start)


@pytest.mark.parametrize(("day", "hour_count"), [("2025-03-30", 23), ("2025-10-26", 25), ("2025-06-01", 24)])
def test_hourly_trend_includes_empty_hours(day, hour_count):
    events = make_state_frame((1, "a", "2025-01-01"), (1, "b", "2025-12-01"))
    periods = run_trend(events, "hour", zone="Europe/Paris", from_day=day, to_day=day).periods
    assert [(period.entered, period.rate) for period in periods] == [(0, None)] * hour_count


@pytest.mark.parametrize("interval", ["hour", "day"])
def test_trend_counts_journeys_unless_top_level_count_is_users(interval, monkeypatch):
    events = make_state_frame((1, "a", "2026-01-05"), (1, "a", "2026-01-07"), (1, "b", "2026-01-07"))

    def list_rates(**overrides):
        periods = run_trend(events, interval, **overrides).periods
        return [(period.start.day, period.rate) for period in periods if period.entered]

    assert list_rates() == [(5, 0), (7, 1)]
    assert list_rates(count="users") == [(5, 1)]
    assert list_rates(funnels=[{"count": "users"}]) == [(5, 0), (7, 1)]
    monkeypatch.setenv("FUNNELSTREAM_COUNT", "users")
    assert list_rates() == [(5, 1)]


@pytest.mark.parametrize("interval", list(PERIOD_KEY_FUNCTIONS))
def test_trend_filters_by_date_range_and_segment(interval):
    rows = [
        (f"{day}{device}", "a", f"2026-01-0{day}", device) for day in "567" for device in ("tv", "pc", "")
    ]
    snapshot = load_source(make_state_frame(*rows), by="device", **FUNNEL_SETTINGS).snapshot

    def count_entered(where, first_day=date(2026, 1, 6)):
        trend = build_funnel_trend(snapshot, snapshot.rules.funnels[0], interval, DateRange(first_day), where)
        return sum(period.entered for period in trend.periods)

    assert [count_entered({"device": values}) for values in ("tv", ["pc", "(none)"], "car")] == [2, 4, 0]
    assert count_entered({}, date(2027, 1, 1)) == 0
    with pytest.raises(SettingError, match="no segment 'plan'; the segments are: device"):
        count_entered({"plan": "pro"})


def test_unknown_interval_and_too_many_periods_raise():
    events = make_state_frame((1, "a", "2001-01-01"), (1, "b", "2026-01-01"))
    with pytest.raises(SettingError, match="choose one of: hour, day, week, month"):
        run_trend(events, "daily")
    with pytest.raises(SettingError, match="at most 100,000 periods"):
        run_trend(events, "hour")
