"""The views, built from the aggregates of generated events with no server."""

import json

import polars as pl

from stream.analytics.attribution.summary import encode_attribution_summary
from stream.analytics.loading import load_source
from stream.common.json import to_json
from stream.traffic import Traffic
from stream.web.views.attribution import MAX_ATTRIBUTION_ROWS, build_attribution_view
from stream.web.views.filters import ViewFilters
from stream.web.views.funnel import build_funnel_view
from stream.web.views.trend import build_trend_view


def test_final_rate_intervals_cover_true_rates_of_unfinished_cohorts():
    traffic = Traffic(people=40_000, days=50, seed=3)
    cohorts = build_trend_view(load_source(traffic.events()).snapshot, ViewFilters(), "day").periods[-12:]
    people = traffic.outcomes()
    is_converted = ((people["complete"] - people["session"]).dt.total_days() < 30).fill_null(False)
    true_rates = [
        is_converted.filter(people["session"].dt.date() == cohort.start.date()).mean() for cohort in cohorts
    ]
    covered_count = sum(
        cohort.final_rate.low <= true_rate <= cohort.final_rate.high
        for cohort, true_rate in zip(cohorts, true_rates, strict=True)
    )
    # With 12 independent 90% intervals, fewer than 8 cover with a probability of about 1 in 200.
    assert covered_count >= 8
    assert cohorts[-1].rate < true_rates[-1] / 4


def test_unmodelled_funnel_has_counts_and_trend_but_no_forecast():
    steps = ["session", {"name": "lead", "optional": True}, "complete"]
    snapshot = load_source(Traffic(people=500).events(), steps=steps).snapshot
    view = build_funnel_view(snapshot, ViewFilters())
    assert (view.counts.entered, view.forecast) == (500, None)
    last_cohort = build_trend_view(snapshot, ViewFilters(), "week").periods[-1]
    assert last_cohort.pending > 0
    assert last_cohort.final_rate is None


def test_attribution_view_matches_published_summary_and_limits_rows():
    events = []
    for index in range(MAX_ATTRIBUTION_ROWS + 5):
        user = {"user_id": f"user-{index}"}
        click = {"type": "ad_click", "ad": "banner", "channel": f"channel-{index}", "landing_page": "/"}
        events.append(user | click | {"timestamp": "2026-01-05T10:00:00Z"})
        purchase = {"type": "purchase", "product": "pen", "value": index + 1}
        events.append(user | purchase | {"timestamp": "2026-01-05T11:00:00Z"})
    snapshot = load_source(pl.DataFrame(events)).snapshot

    view = json.loads(to_json(build_attribution_view(snapshot)))

    summary = json.loads(encode_attribution_summary(snapshot))
    assert view == {field: summary[field] for field in view}
    assert len(view["models"]["last"]) == len(view["landings"]) == MAX_ATTRIBUTION_ROWS
