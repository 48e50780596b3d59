"""Orders, refunds and visits give the documented results through the public functions."""

import pytest

import stream
from stream.config.rules import Rules
from stream.events.decode import Decoder
from tests.support.engine_driver import decode_events
from tests.support.event_builders import (
    get_reached_counts,
    make_click,
    make_purchase,
    make_state,
    run_funnel_report,
    run_report,
    to_frame,
)

SEARCH_CLICK = make_click("ana", "spring", 0, channel="search")
EMAIL_CLICK = make_click("ana", "help", 3, channel="email")


def make_line(product, hour, value, order_id="o1", **fields):
    return make_purchase("ana", product, hour, value=value, order_id=order_id, **fields)


def make_visit(hour, channel="organic", **fields):
    return make_state("ana", "page", hour, is_touch=True, channel=channel, **fields)


ORDER = [make_line("pen", 1, 30), make_line("ink", 2, 10)]


def get_credits(events, model="last", **settings):
    channels = stream.attribute(to_frame(events), model=model, **settings).channels
    return {row.channel: (row.conversions, row.value) for row in channels if row.conversions or row.value}


def get_ad_revenue(report):
    return {(ad.ad, ad.product): ad.revenue for ad in report.ads if ad.purchases or ad.revenue}


def test_order_is_one_conversion_at_time_of_its_earliest_line():
    events = [SEARCH_CLICK | {"cost": 30}, *ORDER, EMAIL_CLICK, make_line("nib", 20, 5)]
    report = run_report(events, steps="ad_click,purchase,purchase")
    assert get_reached_counts(report.funnels[0]) == [1, 1, 0]
    assert [(step.purchases, step.revenue) for step in report.funnels[0].revenue] == [(1, 45), (0, 0)]
    assert get_ad_revenue(report) == {("spring", "pen"): 30, ("spring", "ink"): 10, ("spring", "nib"): 5}
    credit = stream.attribute(to_frame(events), model="last").channels[0]
    assert (credit.channel, credit.conversions, credit.value, credit.cost_per_conversion) == (
        "search",
        1,
        45,
        30,
    )


@pytest.mark.parametrize("ordering", ["loose", "strict", "any"])
@pytest.mark.parametrize(("product", "expected_revenue"), [("pen", 30), ("ink", 10)])
def test_step_filter_matches_any_line_of_order(ordering, product, expected_revenue):
    steps = ["a", {"event": "purchase", "where": {"product": product}}, "b"]
    events = [make_state("ana", "a", 0), *ORDER, make_line("pen", 2.5, -1, "o2"), make_state("ana", "b", 3)]
    events.append(make_line("pen", -99, 5, "o2"))
    funnel = run_funnel_report(events, steps=steps, ordering=ordering)
    assert get_reached_counts(funnel) == [1, 1, 1]
    assert sum(step.revenue for step in funnel.revenue) == expected_revenue


def test_order_fills_step_for_each_held_product():
    events = [make_state("ana", "view", 0, product=product) for product in ("pen", "ink", "nib")] + ORDER
    funnel = run_funnel_report(events, steps="view,purchase", hold="product", count="journeys")
    assert get_reached_counts(funnel) == [3, 2]


def test_states_that_share_held_order_id_are_not_duplicates():
    events = [make_state("ana", name, hour, order_id="o1") for hour, name in enumerate("abc")]
    assert get_reached_counts(run_funnel_report(events, hold="order_id")) == [1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "expected_duplicates", "expected_revenue"),
    [({}, 1, 30), ({"value": 45}, 0, 75), ({"line": 2}, 0, 60), ({"product": "ink"}, 0, 60)],
)
def test_lines_are_duplicates_only_if_product_line_and_value_agree(
    fields, expected_duplicates, expected_revenue
):
    report = run_report([SEARCH_CLICK, ORDER[0], ORDER[0] | fields], steps="ad_click,purchase")
    assert report.events.duplicate == expected_duplicates
    assert report.funnels[0].revenue[0].revenue == expected_revenue


@pytest.mark.parametrize(
    ("refunds", "expected_pen", "expected_ink"),
    [
        pytest.param([make_line("pen", 900, -30)], 0, 10, id="by order and product"),
        pytest.param([make_line("pen", 0.5, -30)], 0, 10, id="dated before its order"),
        pytest.param([make_line("pen", 5, -30, None)], 0, 10, id="by product"),
        pytest.param([make_line("pen", 5, -30, "unknown")], 0, 10, id="by product if the order is unknown"),
        pytest.param([make_line("(none)", 5, -20)], 15, 5, id="spread over the order"),
        pytest.param([make_line("pen", 5, -5)] * 2, 20, 10, id="equal refunds"),
        pytest.param(
            [make_line("pen", hour, -5, event_id="r") for hour in (5, 6)], 25, 10, id="one event_id"
        ),
        pytest.param([make_line("pen", 5, 5, is_refund=True)], 25, 10, id="positive value"),
        pytest.param([make_line("pen", 5, 0, is_refund=True)], 30, 10, id="zero value"),
        pytest.param([make_line("(none)", 5, None, is_refund=True)] * 2, 0, 0, id="full, twice"),
        pytest.param([make_line("ink", 5, None, is_refund=True)], 30, 0, id="full for one product"),
        pytest.param(
            [make_line("pen", 5, None, "unknown", is_refund=True)], 30, 10, id="full of an unknown order"
        ),
        pytest.param(
            [make_line("pen", 5, -5), make_line("(none)", 6, None, is_refund=True)],
            0,
            0,
            id="partial, then full",
        ),
    ],
)
def test_refund_lowers_revenue_where_its_order_was_credited(refunds, expected_pen, expected_ink):
    events, expected_total = [SEARCH_CLICK, *ORDER, EMAIL_CLICK, *refunds], expected_pen + expected_ink
    report = run_report(events, steps="ad_click,purchase,purchase")
    assert get_reached_counts(report.funnels[0]) == [1, 1, 0]
    assert report.funnels[0].revenue[0].revenue == expected_total
    assert get_ad_revenue(report) == {("spring", "pen"): expected_pen, ("spring", "ink"): expected_ink}
    for model in ("last", "time-decay", "markov"):
        assert get_credits(events, model) == {"search": pytest.approx((1, expected_total))}


def test_refund_with_no_order_has_no_ad_and_fills_no_step():
    events = [SEARCH_CLICK, make_line("pen", 1, -5)]
    report = run_report(events, steps="ad_click,purchase")
    assert get_reached_counts(report.funnels[0]) == [1, 0]
    assert get_ad_revenue(report) == {("(none)", "pen"): -5}
    assert get_credits(events) == {"(unattributed)": (0, -5)}


@pytest.mark.parametrize(("currency", "expected"), [(None, {"USD": 25}), ("EUR", {"USD": 30, "EUR": -5})])
def test_refund_has_currency_of_its_order_unless_it_names_another(currency, expected):
    events = [
        SEARCH_CLICK,
        make_line("pen", 1, 30, currency="USD"),
        make_line("pen", 5, -5, currency=currency),
    ]
    report = run_report(events, steps="ad_click,purchase")
    assert report.funnels[0].revenue[0].revenue_by_currency == report.ads[0].revenue_by_currency == expected


@pytest.mark.parametrize("currencies", [("USD", None), (None, "USD")])
def test_line_without_currency_has_that_of_its_order(currencies):
    lines = [line | {"currency": currency} for line, currency in zip(ORDER, currencies, strict=True)]
    events = [SEARCH_CLICK, *lines, make_line("ink", 5, -4, currency="USD")]
    assert run_funnel_report(events, steps="ad_click,purchase").revenue[0].revenue_by_currency == {"USD": 36}
    assert stream.attribute(to_frame(events)).value_by_currency == {"USD": 36}


def test_visit_is_touch_but_no_click():
    events = [SEARCH_CLICK, make_visit(0.5, landing_page="/plans"), *ORDER]
    assert get_credits(events, "linear") == {"search": (0.5, 20), "organic": (0.5, 20)}
    assert get_credits(events, attribute_by="ad") == {"organic": (1, 40)}
    landings = stream.attribute(to_frame(events)).landings
    assert {row.channel: (row.clicks, row.conversions) for row in landings} == {
        "search": (1, 0),
        "organic": (1, 1),
    }
    report = run_report(events, steps="ad_click,page,purchase", ordering="strict")
    assert get_reached_counts(report.funnels[0]) == [1, 1, 1]
    assert {(ad.ad, ad.clicks) for ad in report.ads} == {("spring", 1)}
    assert get_reached_counts(run_funnel_report(events, steps="ad_click,ad_click")) == [1, 0]


def test_entry_inherits_channel_from_visit_and_ad_from_click():
    events = [
        SEARCH_CLICK,
        make_visit(1),
        make_state("ana", "page", 1.5, channel="app"),
        make_state("ana", "a", 2),
    ]
    (segment,) = run_funnel_report(events, by="channel,ad").segments
    assert segment.values == {"channel": "organic", "ad": "spring"}


def test_explanation_lists_refund_with_its_resolved_amount():
    events = [SEARCH_CLICK, *ORDER, EMAIL_CLICK, make_line("(none)", 5, None, is_refund=True)]
    explanation = stream.explain("ana", to_frame(events), steps="ad_click,purchase")
    assert [(event.amount, event.duplicate) for event in explanation.events if event.refund] == [(-40, False)]
    assert [(refund.value, refund.ad) for refund in explanation.refunds] == [(-40, "spring")]
    assert "takes 40 from the order at 2026-01-05 01:00:00" in explanation.why_credited[-1]


def test_order_key_without_line_equals_key_of_previous_release():
    (row,) = decode_events(Decoder(Rules()), [make_line("pen", 1, 30)]).rows
    assert row["order_key"] == 3967947168422292575
