"""Attribution paths, time-decay credit and landing pages match a naive implementation for any arrival order."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.config.rules import Rules
from stream.engine.measures.attribution_paths import (
    LANDING_PAGES,
    PATHS,
    TIME_DECAY_CREDIT,
    TOUCH_KEYS,
)
from stream.engine.measures.path_facts import MAX_LOOKBACK_CLICKS, MAX_TOUCHES
from tests.reference import Reference, get_event_time, list_touches
from tests.reference_orders import list_amounts
from tests.support.engine_driver import (
    EngineDriver,
    collect_groups,
    make_tie_breaker,
    run_in_order,
    run_shuffled,
    seeds,
)
from tests.support.engine_scenarios import HOUR, scenarios
from tests.support.reference_assertions import drop_zero_groups, get_amount

START = datetime(2026, 1, 1, tzinfo=UTC)
PURCHASE = {"type": "purchase", "product": "pen", "value": 3}


def truncate_path(clicks):
    return clicks if len(clicks) <= MAX_TOUCHES else [clicks[0], *clicks[1 - MAX_TOUCHES :]]


def list_expected_paths(history, lookback):
    """Return `(purchase, clicks)` for each order, followed by `(None, clicks)` for each non-converting path."""
    clicks, paths = list_touches(history), []
    for purchase in (event for event in history if event["type"] == "purchase"):
        eligible_clicks = [
            click
            for click in clicks
            if timedelta() <= get_event_time(purchase) - get_event_time(click) <= lookback
            and any(
                len({click.get("company"), line.get("company")} - {None}) < 2 for line in purchase["lines"]
            )
        ]
        paths.append((purchase, eligible_clicks))
    converting_clicks, previous = {id(click) for _, path in paths for click in path}, None
    for click in (click for click in clicks if id(click) not in converting_clicks):
        if previous is None or get_event_time(click) - get_event_time(previous) > lookback:
            paths.append((None, []))
        paths[-1][1].append(click)
        previous = click
    return [(purchase, truncate_path(path)) for purchase, path in paths]


def get_channel(touch, field):
    return touch.get(field) or (touch.get("channel", "") if touch.get("is_touch") else "")


def read_paths(aggregates):
    return {
        (tuple(group[key] for key in TOUCH_KEYS[: group["length"]]), group["currency"]): Counter(
            conversions=group["conversions"], nulls=group["nulls"], value=get_amount(group)
        )
        for group in aggregates.get_frame(PATHS).iter_rows(named=True)
    }


def configure_attribution(scenario, attribute_by):
    overrides = {
        "attribute_by": attribute_by,
        "landing_page": "device",
        "half_life": HOUR,
        "traits": ("device", "ad"),
    }
    return replace(scenario, rules=scenario.rules.model_copy(update=overrides))


def aggregate_events(*events):
    """Return the aggregates of `events`, sent by one user at intervals of one second."""
    driver = EngineDriver(Rules())
    driver.send_events(
        [
            {"user_id": "ana", "timestamp": (START + timedelta(seconds=second)).isoformat()} | event
            for second, event in enumerate(events)
        ]
    )
    return driver.catch_up(START + HOUR).read_published_aggregates()


def make_channel_click(channel, **fields):
    return {"type": "ad_click", "ad": "banner", "channel": str(channel), **fields}


@pytest.mark.slow
@settings(max_examples=120)
@given(scenarios(), st.sampled_from(["channel", "ad"]), seeds)
def test_attribution_tables_match_naive_paths_for_any_order_and_batching(scenario, field, seed):
    scenario = configure_attribution(scenario, field)
    aggregates = run_shuffled(scenario, seed).read_published_aggregates()
    assert collect_groups(aggregates) == collect_groups(run_in_order(scenario).shards[0].aggregates)

    expected_paths, expected_shares, expected_pages = defaultdict(Counter), Counter(), defaultdict(Counter)
    reference = Reference(scenario.events, scenario.rules, scenario.as_of, make_tie_breaker(scenario.rules))
    for history in reference.histories.values():
        paths = list_expected_paths(history, scenario.rules.lookback)
        for purchase, clicks in paths:
            channels, currency = (
                tuple(get_channel(click, field) for click in clicks),
                (purchase or {}).get("currency", ""),
            )
            if purchase is None:
                expected_paths[channels, currency].update(nulls=1)
                continue
            expected_paths[channels, currency].update(conversions=1)
            for line_currency, amount in (pair for line in purchase["lines"] for pair in list_amounts(line)):
                expected_paths[channels, line_currency].update(value=amount)
            weights = [0.5 ** ((get_event_time(purchase) - get_event_time(click)) / HOUR) for click in clicks]
            for channel, weight in zip(channels, weights, strict=True):
                expected_shares[channel, currency] += weight / sum(weights)
        last_touches = {id(clicks[-1]) for purchase, clicks in paths if purchase and clicks}
        for click in list_touches(history):
            expected_pages[
                click.get("device", ""), get_channel(click, field), click.get("currency", "")
            ].update(clicks=1, conversions=int(id(click) in last_touches), cost=Decimal(click.get("cost", 0)))
    for refund in reference.unmatched_refunds:
        expected_paths[(), refund.get("currency", "")].update(value=refund["value"])

    assert drop_zero_groups(read_paths(aggregates)) == drop_zero_groups(expected_paths)
    credit_groups = aggregates.get_frame(TIME_DECAY_CREDIT).rows(named=True)
    shares = Counter(
        {(group["channel"], group["currency"]): group["shares"] / 1e6 for group in credit_groups}
    )
    # Each of up to 30 purchases rounds its shares to a millionth.
    assert all(
        shares[key] == pytest.approx(expected_shares[key], abs=3e-5) for key in shares | expected_shares
    )
    attributed_value = sum(sums["value"] for (channels, _), sums in expected_paths.items() if channels)
    assert sum(map(get_amount, credit_groups)) == attributed_value
    assert expected_pages == {
        (group["landing_page"], group["channel"], group["currency"]): Counter(
            clicks=group["clicks"], conversions=group["conversions"], cost=get_amount(group)
        )
        for group in aggregates.get_frame(LANDING_PAGES).rows(named=True)
    }


@pytest.mark.parametrize(
    ("purchases", "expected_sums"), [([PURCHASE], {"conversions": 1, "value": 3}), ([], {"nulls": 1})]
)
def test_long_path_is_truncated_to_first_and_latest_clicks(purchases, expected_sums):
    paths = read_paths(aggregate_events(*map(make_channel_click, range(30)), *purchases))
    expected_channels = tuple(map(str, [0, *range(19, 30)]))
    assert paths == {(expected_channels, ""): Counter(expected_sums)}


def test_clicks_beyond_max_lookback_clicks_form_non_converting_path():
    bot_clicks = [make_channel_click("bot")] * MAX_LOOKBACK_CLICKS
    assert read_paths(aggregate_events(make_channel_click("early"), *bot_clicks, PURCHASE)) == {
        (("early",), ""): Counter(nulls=1),
        (("bot",) * MAX_TOUCHES, ""): Counter(conversions=1, value=3),
    }


def test_clicks_for_other_companies_do_not_count_toward_max_lookback_clicks():
    other_clicks = [make_channel_click("other", company="Bolt")] * (MAX_LOOKBACK_CLICKS + 1)
    clicks = [make_channel_click("search", company="Acme"), make_channel_click("email"), *other_clicks]
    assert read_paths(aggregate_events(*clicks, PURCHASE | {"company": "Acme"})) == {
        (("search", "email"), ""): Counter(conversions=1, value=3),
        (("other",) * MAX_TOUCHES, ""): Counter(nulls=1),
    }


def test_landing_page_excludes_query_and_fragment():
    urls = ["/plans?gclid=1", "/plans#top", "/plans", "/é?x", "?only"]
    aggregates = aggregate_events(*(make_channel_click("search", landing_page=url) for url in urls))
    click_counts = dict(aggregates.get_frame(LANDING_PAGES).select("landing_page", "clicks").rows())
    assert click_counts == {"/plans": 3, "/é": 1, "": 1}
