"""One example for each rule in docs/counting.md."""

import pytest

from tests.support.event_builders import (
    get_reached_counts,
    make_click,
    make_event,
    make_purchase,
    make_state,
    make_states,
    make_timestamp,
    run_funnel_report,
    run_report,
)


def count_reached(events, **settings):
    return get_reached_counts(run_funnel_report(events, **settings))


@pytest.mark.parametrize("mode", ["users", "journeys"])
@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        pytest.param("a@0 other@1 b@2 c@3", [1, 1, 1], id="unrelated events are ignored"),
        pytest.param("b@0 a@1 c@2", [1, 0, 0], id="steps must be in order"),
        pytest.param("b@0 c@1", [0, 0, 0], id="only the first step enters"),
        pytest.param("c@1 b@1 a@1", [1, 1, 1], id="equal timestamps use the best order"),
        pytest.param("a@0 b@10 c@10.001", [1, 1, 0], id="the window end is inclusive"),
        pytest.param("A@0 B@1", [1, 1, 0], id="names are case-insensitive"),
        pytest.param("a@0 b@1 x@2 c@3", [1, 1, 0], id="an exit ends the attempt"),
        pytest.param("a@0 b@1 x@2 c@2", [1, 1, 1], id="steps precede an exit at the same timestamp"),
    ],
)
def test_steps_reached(sequence, expected, mode):
    assert count_reached(make_states("ana", sequence), exits="x", count=mode) == expected


def test_one_event_fills_one_step():
    assert count_reached(make_states("ana", "a@0") + make_states("bo", "a@0 a@0"), steps="a,a") == [2, 1]


def test_user_counts_once_at_max_depth_and_every_journey_counts():
    events = make_states("ana", "a@0 a@9 b@11 c@12 a@30 b@31")
    assert count_reached(events) == [1, 1, 1]
    assert count_reached(events, count="journeys") == [2, 1, 0]


def test_user_converts_from_earliest_start_within_window():
    assert run_funnel_report(make_states("ana", "a@0 a@4 a@8 b@11 c@12")).time_to_convert_s.mean == 8 * 3600


def test_timestamp_that_ends_journey_does_not_open_another():
    assert count_reached(make_states("ana", "a@0 b@1 c@2 a@2"), count="journeys") == [1, 1, 1]


@pytest.mark.parametrize(("hour", "pending", "timed_out"), [(10, 1, 0), (10.001, 0, 1)])
def test_entry_is_pending_until_window_end_inclusive(hour, pending, timed_out):
    funnel = run_funnel_report(make_states("ana", "a@0"), as_of=make_timestamp(hour))
    assert (funnel.pending, funnel.timed_out, funnel.lost) == (pending, timed_out, timed_out)


def test_lost_user_has_outcome_of_latest_attempt():
    events = [
        *make_states("exits", "a@0 a@20 x@21"),
        *make_states("returns", "a@0 x@1 a@2"),
        *make_states("late", "a@0 x@11"),
    ]
    funnel = run_funnel_report(events, exits="x", as_of=make_timestamp(99))
    assert (funnel.exited, funnel.timed_out, funnel.lost) == (1, 2, 3)


def test_first_listed_exit_wins_tie():
    assert run_funnel_report(make_states("ana", "a@0 x@1 y@1"), exits="y,x").exits == {"y": 1, "x": 0}


def test_only_signup_state_matches_by_state_field():
    events = [make_click("ana", "video", 0, state="a"), make_purchase("ana", "pen", 1)]
    assert count_reached(events, steps="a,purchase") == [0, 0]
    assert count_reached(events, steps="ad_click,purchase") == [1, 1]


def test_anonymous_id_belongs_to_earliest_linked_user():
    events = [
        make_state(None, "a", 0, anonymous_id="v"),
        make_event("identify", "ana", 3, anonymous_id="v"),
        make_event("identify", "bo", 2, anonymous_id="v"),
        *make_states("ana", "b@4 c@5"),
        *make_states("bo", "b@4"),
    ]
    assert count_reached(events) == [1, 1, 0]


@pytest.mark.parametrize("users", [("9", "10"), ("10", "9")])
def test_lexicographically_smallest_user_id_wins_link_tie(users):
    links = [make_event("identify", user, 1, anonymous_id="v") for user in users]
    events = [make_state(None, "a", 0, anonymous_id="v"), *links, *make_states("10", "b@2")]
    assert count_reached(events) == [1, 1, 0]


def test_link_after_as_of_is_ignored():
    events = [
        make_state(None, "a", 0, anonymous_id="v"),
        *make_states("ana", "b@1"),
        make_state("ana", "c", 5, anonymous_id="v"),
    ]
    assert count_reached(events) == [1, 1, 1]
    assert count_reached(events, as_of=make_timestamp(4)) == [1, 0, 0]


def test_earliest_event_with_same_id_and_person_counts():
    events = [make_state("ana", "b", 1, event_id="e"), make_state("ana", "a", 0, event_id="e")]
    report = run_report([*events, make_state("bo", "a", 0, event_id="e")])
    assert (get_reached_counts(report.funnels[0]), report.events.duplicate) == ([2, 0, 0], 1)


def test_duplicate_of_duplicate_is_duplicate():
    ids = [("e1", "o1"), ("e1", "o2"), ("e2", "o2")]
    events = [
        make_purchase("ana", "pen", hour, event_id=event_id, order_id=order_id)
        for hour, (event_id, order_id) in enumerate(ids)
    ]
    assert run_report(events).events.duplicate == 2


def test_order_counts_once_per_product_and_line():
    lines = [("pen", "1"), ("pen", "1"), ("pen", "2"), ("ink", "1")]
    events = [
        make_purchase("ana", product, hour, order_id="o", line=line)
        for hour, (product, line) in enumerate(lines)
    ]
    assert [(ad.product, ad.purchases) for ad in run_report(events).ads] == [("ink", 1), ("pen", 2)]


def test_user_has_segment_of_first_entry():
    events = [
        make_state("ana", "a", 0, device="phone"),
        make_state("ana", "a", 50, device="desk"),
        *make_states("ana", "b@51"),
    ]
    (segment,) = run_funnel_report(events, by="device").segments
    assert (segment.values, get_reached_counts(segment)) == ({"device": "phone"}, [1, 1, 0])


def test_entry_inherits_campaign_of_click_within_lookback():
    clicks = [make_click(user, "video", 0, campaign="spring") for user in ("recent", "stale", "explicit")]
    entries = [
        make_state("recent", "a", 2),
        make_state("stale", "a", 3),
        make_state("explicit", "a", 1, campaign="fall"),
    ]
    segments = run_funnel_report(clicks + entries, by="campaign", lookback="2h").segments
    assert [segment.values["campaign"] for segment in segments] == ["(none)", "fall", "spring"]


def test_weekday_and_hour_use_local_time():
    funnel = run_funnel_report(make_states("ana", "a@2"), by="weekday,hour", zone="America/New_York")
    assert [segment.values for segment in funnel.segments] == [{"weekday": "Sunday", "hour": "21"}]


def test_purchase_is_credited_to_last_click_of_compatible_company():
    events = [
        make_click("ana", "first", 0, company="Acme"),
        make_click("ana", "second", 1, company="Acme"),
        make_click("ana", "rival", 2, company="Bolt"),
        make_purchase("ana", "pen", 3, company="Acme"),
        make_purchase("ana", "pen", 4, company="Acme"),
        make_purchase("ana", "ink", 5),
    ]
    sales = [
        (ad.ad, ad.product, ad.conversions, ad.purchases) for ad in run_report(events).ads if ad.purchases
    ]
    assert sales == [("second", "pen", 1, 2), ("rival", "ink", 1, 1)]
