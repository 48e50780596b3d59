from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import stream
from stream.analytics.backtest import run_backtest
from stream.analytics.loading import load_source
from stream.analytics.report.builder import build_report
from stream.common.outliers import find_inlier_slice
from stream.config.alerts import AlertSettings
from stream.models import fit_model
from stream.models.alerts import alerts_in
from stream.web.views.filters import ViewFilters
from stream.web.views.metadata import build_metadata_view
from stream.web.views.trend import build_trend_view

START = datetime(2025, 3, 1, tzinfo=UTC)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SETTINGS = {"steps": "view,cart,buy", "window": "10d", "by": "device"}
STRAY_TIMES = {
    "1970": [EPOCH + timedelta(seconds=15)],
    "1900": [datetime(1900, 1, 1, tzinfo=UTC)],
    "months before": [START - timedelta(200)],
    "months after": [START + timedelta(200)],
    "handful": [EPOCH, *(START + timedelta(days) for days in (-4_000, -300, -150, 190, 400))],
}


def build_events(days=40):
    rng, count = np.random.default_rng(1), 3_000
    times = np.cumsum([rng.uniform(0, days, count), *rng.exponential(2, (2, count))], axis=0)
    depths, devices = rng.integers(1, 4, count), rng.choice(["mobile", "desktop"], count).tolist()
    rows = [
        (f"p{person}", name, START + timedelta(times[step, person]), devices[person])
        for person in range(count)
        for step, name in enumerate(["view", "cart", "buy"][: depths[person]])
        if times[step, person] < days
    ]
    return pl.DataFrame(rows, ["user_id", "event", "timestamp", "device"], orient="row")


EVENTS = build_events()


def add_strays(events, times, user=None, event="view", device="mobile"):
    rows = [(user or f"stray{index}", event, time, device) for index, time in enumerate(times)]
    return pl.concat([events, pl.DataFrame(rows, events.schema, orient="row")])


def compute_estimates(events):
    """Return every result that an outlier must not change."""
    snapshot = load_source(events, **SETTINGS).snapshot
    funnel, report = snapshot.rules.funnels[0], build_report(snapshot, trend="hour")
    chances = stream.chances(
        events.with_columns(plan="device"), on_warning=lambda _: None, traits="plan", **SETTINGS
    )
    return {
        "as_of": report.as_of,
        "forecast": report.funnels[0].forecast,
        "trend": report.funnels[0].trend,
        "model": fit_model(snapshot, funnel).to_json(),
        "backtest": run_backtest(snapshot, funnel, 3),
        "chances": (chances.people.drop("entered").rows(), chances.properties, chances.notes),
        "cohorts": build_trend_view(
            snapshot, ViewFilters(None, "journeys", segments=("device=mobile",)), "day"
        ),
    }


@pytest.fixture(scope="module")
def expected_estimates():
    return compute_estimates(EVENTS)


@pytest.mark.parametrize("times", STRAY_TIMES.values(), ids=STRAY_TIMES)
def test_outliers_are_counted_and_reported_but_change_no_estimate(expected_estimates, times):
    events, warnings = add_strays(EVENTS, times), []
    assert compute_estimates(events) == expected_estimates
    report = stream.report(events, on_warning=warnings.append, **SETTINGS)
    assert report.funnels[0].entered == 3_000 + len(times)
    assert f"{times[0].isoformat()} at " in warnings[0]
    assert f"row {EVENTS.height + 1}" in warnings[0]
    assert times[0].date().isoformat() in report.warnings[0]


@pytest.mark.parametrize(
    ("entry_index", "stray", "event"),
    [(-1, "1970", "view"), (-1, "months after", "cart"), (0, "1970", "view"), (0, "months after", "view")],
)
def test_outlier_of_a_real_person_changes_no_estimate(expected_estimates, entry_index, stray, event):
    """The person with the first entry has finished, and the one with the last entry is pending."""
    entry = EVENTS.filter(event="view").sort("timestamp").row(entry_index, named=True)
    events = add_strays(EVENTS, STRAY_TIMES[stray], entry["user_id"], event, entry["device"])
    assert compute_estimates(events) == expected_estimates
    snapshot = load_source(events, **SETTINGS).snapshot
    assert len(build_trend_view(snapshot, ViewFilters(None, "users"), "day").periods) == 40


@pytest.mark.parametrize(
    ("user_count", "gap_days", "window"),
    [(30, 50, "7d"), (300, 21, "7d"), (50, 200, "30d"), (3_000, 25, "30d"), (5, 400, "500d")],
)
def test_last_event_of_a_small_file_or_within_the_window_sets_the_as_of_time(user_count, gap_days, window):
    events = add_strays(EVENTS.clear(), [START] * user_count)
    events, warnings = add_strays(events, [START + timedelta(gap_days)], "stray0", "buy"), []
    report = stream.report(events, steps="view,buy", window=window, on_warning=warnings.append)
    assert (report.as_of, warnings) == (START + timedelta(gap_days), [])


def test_warning_about_a_late_outlier_has_the_as_of_time_that_includes_it():
    [time] = STRAY_TIMES["months after"]
    [warning] = load_source(add_strays(EVENTS, [time]), **SETTINGS).outlier_warnings
    assert f"--as-of {time.isoformat()} includes them" in warning


def test_outlier_does_not_hide_a_short_history():
    events = add_strays(build_events(days=6), STRAY_TIMES["1970"])
    assert "short_history" in stream.forecast(events, on_warning=lambda _: None, **SETTINGS).flags


def test_outlier_does_not_start_the_history_of_a_threshold_alert():
    settings = {"alert_thresholds": [{"step": "view", "of": "count", "below": 10, "over": "1d"}]}
    snapshot = load_source(add_strays(build_events(days=3), [START - timedelta(20)]), **SETTINGS).snapshot
    assert alerts_in(snapshot, AlertSettings(**settings)) == []


def test_stored_aggregates_name_the_day_of_an_outlying_entry():
    loaded = load_source(add_strays(EVENTS, STRAY_TIMES["1970"]), **SETTINGS)
    [warning] = replace(loaded, shard=None, outlier_warnings=()).list_warnings()
    assert "1 outlying entry on 1970-01-01" in warning
    assert build_metadata_view(loaded.snapshot).warnings == (warning,)


def test_explicit_date_range_lists_an_outlying_period():
    events = add_strays(EVENTS, STRAY_TIMES["months before"])
    report = stream.report(
        events, trend="month", from_day="2024-01-01", on_warning=lambda _: None, **SETTINGS
    )
    assert report.funnels[0].trend.periods[0].entered == 1


@pytest.mark.parametrize(
    ("days", "counts", "expected_days"),
    [
        pytest.param([0, 17_000], [1, 1], [17_000], id="two entries"),
        pytest.param([0, 17_000, 17_001], [900, 50, 50], [17_000, 17_001], id="mostly zero dates"),
        pytest.param([100, 130, 161, 191, 250], [1, 90, 90, 90, 1], None, id="monthly data"),
        pytest.param([100, 101, 400, 401], [300, 300, 900, 900], None, id="two campaigns"),
        pytest.param([100, *range(125, 225)], [2] * 101, None, id="low traffic"),
        pytest.param([100, 200], [1, 2], None, id="too few events to tell"),
    ],
)
def test_find_inlier_slice(days, counts, expected_days):
    assert days[find_inlier_slice(np.array(days), np.array(counts))] == (expected_days or days)


@pytest.mark.parametrize(
    ("file_name", "settings"),
    [
        ("bpi-2012.csv.gz", {"steps": "A_SUBMITTED,A_ACTIVATED"}),
        ("ecom.csv.gz", {"steps": "checkout_bug,purchase", "window": "1h"}),
        (
            "olist-leads.csv",
            {"user": "mql_id", "time": "first_contact_date", "event": "origin", "steps": "display,email"},
        ),
        (
            "olist-deals.csv",
            {"user": "mql_id", "time": "won_date", "event": "lead_type", "steps": "offline,industry"},
        ),
    ],
)
def test_sparse_real_data_has_no_outliers(shared_data, file_name, settings):
    assert [
        text for text in load_source(shared_data / file_name, **settings).list_warnings() if "outl" in text
    ] == []
