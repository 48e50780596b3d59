import gzip
import json
from collections import Counter
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest

import stream
from stream.analytics.loading import MAX_SAMPLED_REJECTS, apply_query_settings, load_source
from stream.analytics.report.builder import build_report
from stream.analytics.report.schema import TimeToConvert
from stream.common.json import to_json
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.errors import InputError, SettingError
from stream.traffic import Traffic, encode_json_lines
from tests.support import ad_matrix
from tests.support.event_builders import (
    get_reached_counts,
    make_click,
    make_purchase,
    make_state,
    make_states,
    make_timestamp,
    run_funnel_report,
    run_report,
    to_frame,
)

TRAFFIC = Traffic(people=3_000, seed=4)
STORED_SETTINGS = {"by": "device,channel", "window": "10d"}
PUBLIC_DATASETS = {
    "bpi": ("bpi-2012.csv.gz", {"user": "case", "event": "activity"}),
    "ecom": ("ecom.csv.gz", {}),
}


@pytest.fixture(scope="module")
def events():
    return TRAFFIC.events()


@pytest.fixture(scope="module")
def stored_snapshot(events):
    return load_source(events, **STORED_SETTINGS).snapshot


@pytest.mark.slow
@pytest.mark.parametrize("dataset", PUBLIC_DATASETS)
def test_public_dataset_funnels_match_clickhouse(shared_data, dataset):
    file_name, columns = PUBLIC_DATASETS[dataset]
    rows = json.loads((shared_data / "expected-funnels.json").read_text())
    rows = [row for row in rows if row["dataset"] == dataset]
    funnels = [{"name": row["window"], "steps": row["steps"], "window": row["window"]} for row in rows]
    report = stream.report(shared_data / file_name, funnels=funnels, **columns)
    assert [get_reached_counts(funnel) for funnel in report.funnels] == [
        row["users_reaching_step"] for row in rows
    ]
    assert report.events.rejected == 0


def test_ad_results_match_ad_matrix_and_wilson_intervals():
    ads = run_report(ad_matrix.generate_ad_matrix_events()).ads
    assert [(ad.company, ad.ad, ad.product, ad.clicks, ad.conversions, ad.revenue) for ad in ads] == [
        ("Apple", ad, product, ad_matrix.CLICKS[ad], count, count * Decimal(ad_matrix.PRICES[product]))
        for ad, counts in ad_matrix.CONVERSIONS.items()
        for product, count in counts.items()
    ]
    assert [round(100 * ad.rate, 1) for ad in ads] == [1.2, 0.0, 0.9, 0.0, 5.0, 0.0, 0.1, 0.0, 0.1]
    for ad in ads:
        expected = binomtest(ad.conversions, ad.clicks).proportion_ci(0.9, "wilson")
        assert (ad.rate_low, ad.rate_high) == pytest.approx(tuple(expected))


def test_report_is_independent_of_input_format(events, tmp_path):
    events.write_csv(tmp_path / "events.csv")
    events.write_parquet(tmp_path / "events.parquet")
    (tmp_path / "events.jsonl").write_bytes(encode_json_lines(events))
    for file_name in ("events.csv", "events.jsonl"):
        (tmp_path / f"{file_name}.gz").write_bytes(gzip.compress((tmp_path / file_name).read_bytes(), 1))
    expected = stream.report(events, by="device")
    assert expected.funnels[0].entered == TRAFFIC.people
    for path in tmp_path.iterdir():
        assert stream.report(path, by="device") == expected, path.name
    assert stream.report([events[5_000:], events[:5_000]], by="device") == expected


def test_overlapping_exports_are_deduplicated(events):
    events = events.unique("event_id", maintain_order=True).drop("event_id")
    overlapping = stream.report([events[:6_000], events[4_000:]], count="journeys")
    assert replace(overlapping, events=None) == replace(stream.report(events, count="journeys"), events=None)


def test_report_json_is_independent_of_event_and_row_order(events, stored_snapshot):
    snapshot = load_source(events.sample(fraction=1, shuffle=True, seed=1), **STORED_SETTINGS).snapshot
    rows, aggregates = list(snapshot.aggregates.take_all_rows().items()), AggregateSet()
    Random(2).shuffle(rows)
    aggregates.add_rows(rows)
    assert to_json(build_report(replace(snapshot, aggregates=aggregates))) == to_json(
        build_report(stored_snapshot)
    )


def test_time_to_convert_matches_numpy_overall_and_by_segment(events):
    funnel = stream.report(events, by="device", window="90d").funnels[0]
    converted = TRAFFIC.outcomes().filter(pl.col("complete") < TRAFFIC.end)
    for counts, people in (
        (funnel, converted),
        *((segment, converted.filter(**segment.values)) for segment in funnel.segments),
    ):
        durations_s = (people["complete"] - people["session"]).dt.total_microseconds().to_numpy() / 1e6
        actual = counts.time_to_convert_s
        assert counts.converted == len(durations_s)
        assert actual.mean == pytest.approx(durations_s.mean(), rel=1e-12)
        expected_quantiles = np.quantile(durations_s, [0.5, 0.9], method="inverted_cdf")
        assert [actual.median, actual.p90] == pytest.approx(expected_quantiles, rel=0.01)


def test_forecast_is_close_to_eventual_conversions():
    traffic, window = Traffic(people=20_000, seed=1), timedelta(days=30)
    forecast = stream.report(traffic.events()).funnels[0].forecast
    converts_later = pl.col("complete").is_between(traffic.end, pl.col("session") + window)
    actual = traffic.outcomes().filter(converts_later).height
    assert forecast.low < forecast.expected < forecast.high
    # The tolerance is four standard deviations of a Poisson count.
    assert forecast.expected == pytest.approx(actual, abs=4 * actual**0.5)


def test_forecast_requires_data_and_covers_only_date_range(events):
    assert run_funnel_report(make_states("ana", "a@0 b@1")).forecast is None
    january = stream.report(events, to_day="2026-01-20").funnels[0]
    assert (january.pending, january.forecast.high) == (0, 0)


def test_quantiles_are_observed_durations():
    events = [event for hours in range(10) for event in make_states(f"u{hours}", f"a@0 b@0 c@{hours}")]
    assert run_funnel_report(events).time_to_convert_s == TimeToConvert(4.5 * 3600, 4 * 3600, 8 * 3600)
    assert run_funnel_report(make_states("ana", "a@0")).time_to_convert_s == TimeToConvert(None, None, None)


def test_segment_counts_sum_to_funnel_counts(stored_snapshot):
    funnel = build_report(stored_snapshot).funnels[0]
    assert funnel.converted + funnel.pending + funnel.lost == funnel.entered
    segment_counts = [get_reached_counts(segment) for segment in funnel.segments]
    assert np.sum(segment_counts, axis=0).tolist() == get_reached_counts(funnel)
    for field in ("converted", "pending", "lost", "timed_out"):
        assert sum(getattr(segment, field) for segment in funnel.segments) == getattr(funnel, field) > 0


def test_rare_dimension_values_are_merged_into_other():
    pages = [f"p{index:04}" for index in range(1_005)] + ["p1004"]
    events = [
        make_state(f"u{index}", "a", 0, page=page, count=str(index % 2)) for index, page in enumerate(pages)
    ]
    entered_by_page = Counter()
    for segment in run_funnel_report(events, by="page,count").segments:
        assert segment.values["count"] in "01"
        entered_by_page[segment.values["page"]] += segment.entered
    assert entered_by_page == {"(other)": 5, "p1004": 2} | dict.fromkeys(pages[:999], 1)


def test_date_range_filters_by_local_entry_date_without_truncating_windows():
    events = (
        make_states("before", "a@4") + make_states("within", "a@28 b@30 c@31") + make_states("after", "a@29")
    )
    events += [
        make_click("within", "video", 28),
        make_purchase("within", "pen", 40),
        make_click("after", "video", 29),
    ]
    report = run_report(events, from_day="2026-01-05", to_day=date(2026, 1, 5), zone="America/New_York")
    assert get_reached_counts(report.funnels[0]) == [1, 1, 1]
    assert [(ad.clicks, ad.conversions) for ad in report.ads] == [(1, 1)]


@pytest.mark.parametrize(
    "as_of", ["2026-01-05 10:00", "2026-01-05T01:00:00Z", 1_767_574_800, make_timestamp(1)]
)
def test_as_of_accepts_event_timestamp_formats(as_of):
    report = run_report(make_states("ana", "a@0 b@1 c@1.1"), as_of=as_of, zone="Asia/Tokyo")
    assert report.as_of == datetime(2026, 1, 5, 1, tzinfo=UTC)
    assert get_reached_counts(report.funnels[0]) == [1, 1, 0]


def test_ads_without_sales_and_purchases_without_clicks_are_listed():
    ads = run_report(
        [make_click("ana", "video", 0), make_purchase("bo", "pen", 0, value="2.5", company="Acme")]
    ).ads
    assert [(ad.company, ad.ad, ad.product, ad.clicks, ad.revenue, ad.rate) for ad in ads] == [
        ("(none)", "video", "(none)", 1, 0, 0),
        ("Acme", "(none)", "pen", 0, Decimal("2.5"), None),
    ]


def test_currencies_are_not_summed():
    amounts = [("0.1", "USD"), ("0.2", "usd"), ("7", "EUR")]
    events = [make_purchase("ana", "pen", 0, value=value, currency=currency) for value, currency in amounts]
    (ad,) = run_report(events).ads
    assert (ad.revenue, ad.revenue_by_currency) == (None, {"EUR": 7, "USD": Decimal("0.3")})


def test_revenue_keeps_full_precision_in_json():
    events = [make_purchase("ana", "pen", hour, value="999999999999.000001") for hour in range(20)]
    assert b'"revenue":19999999999980.00002,' in to_json(run_report(events))


def test_file_without_rows_gives_empty_report(tmp_path):
    (tmp_path / "empty.csv").write_text("user_id,timestamp,state,device\n")
    with pytest.warns(UserWarning, match="no events"):
        report = stream.report(tmp_path / "empty.csv", by="device")
    assert (report.as_of, get_reached_counts(report.funnels[0]), report.ads) == (None, [0, 0, 0, 0], ())


def test_unmatched_step_issues_warning():
    with pytest.warns(UserWarning, match="the step 'payed' .* most common names are 'paid', 'cart'"):
        stream.report(to_frame(make_states("ana", "cart@0 paid@1 paid@2")), steps="Cart,payed")


def test_all_rejects_are_counted_and_first_are_sampled():
    invalid_events = [make_state("ana", "a", 0) | {"timestamp": f"day {index}"} for index in range(50)]
    loaded = load_source(to_frame(invalid_events + make_states("ana", "a@0")), steps="a,a")
    assert (loaded.snapshot.read_count, loaded.snapshot.rejected_count) == (51, 50)
    assert len(loaded.rejects) == MAX_SAMPLED_REJECTS
    assert "40 more" in loaded.list_warnings()[-1]


def test_source_with_only_rejects_raises():
    with pytest.raises(InputError, match=r"every record was rejected.*'soon' is not a"):
        stream.report(to_frame([make_state("ana", "a", 0) | {"timestamp": "soon"}]))


@pytest.mark.parametrize(
    "overrides",
    [{}, {"count": "journeys"}, {"by": "channel"}, {"by": "channel,device"}, {"by": "", "window": "240h"}],
)
def test_stored_aggregates_support_either_count_mode_and_fewer_dimensions(events, stored_snapshot, overrides):
    expected = stream.report(events, **STORED_SETTINGS | overrides)
    assert build_report(apply_query_settings(stored_snapshot, overrides)) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("window", "30d"), ("steps", "a,b"), ("by", "device,hour"), ("zone", "Asia/Tokyo"), ("user", "who")],
)
def test_stored_aggregates_reject_other_rule_changes(stored_snapshot, name, value):
    with pytest.raises(SettingError, match=rf"\b{name} is [^;]* here and [^;]* there\."):
        apply_query_settings(stored_snapshot, {name: value})
