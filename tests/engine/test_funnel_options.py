"""The semantics of each funnel option, on small hand-written examples."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

import stream
from stream.config.loader import load_settings
from stream.config.rules import Rules
from stream.errors import SettingError
from stream.traffic import Traffic

START = datetime(2026, 1, 1, tzinfo=UTC)
END_DATE = "2027-01-01"
OPTIONAL_STEPS = ["a", {"name": "coupon", "optional": True}, "c"]
TIME_LIMITED_STEPS = ["a", "b", {"name": "c", "within": "1h"}]


def parse_events(*people):
    """Return a frame with one user per string in `people`.

    A string has space-separated events such as `cart@2,product=pen`: a name, an hour and any properties.
    """
    rows = []
    for user_id, person in enumerate(people):
        for event in person.split():
            name_and_hour, *properties = event.split(",")
            name, hour = name_and_hour.split("@")
            row = {"user_id": str(user_id), "timestamp": (START + timedelta(hours=float(hour))).isoformat()}
            if name == "purchase":
                row |= {"type": "purchase", "product": "pen"}
            else:
                row |= {"type": "signup_state", "state": name}
            rows.append(row | dict(assignment.split("=") for assignment in properties))
    return pl.DataFrame(rows, infer_schema_length=None)


def report_funnel(*people, as_of=END_DATE, **settings):
    return stream.report(parse_events(*people), as_of=as_of, **settings).funnels[0]


def count_reached(*people, **settings):
    return [step.reached for step in report_funnel(*people, **settings).steps]


def test_step_matches_any_listed_event_that_satisfies_filter():
    payment_step = {"event": ["card", "paypal"], "where": {"plan": ["pro", "team"], "seats": {"at_least": 5}}}
    people = [
        "card@1,plan=pro,seats=5",
        "paypal@1,plan=team,seats=12.0",
        "card@1,plan=pro,seats=4",
        "card@1,seats=9",
    ]
    funnel = report_funnel(*(f"a@0 {person}" for person in people), steps=["a", payment_step])
    assert (funnel.steps[1].name, funnel.converted) == (
        "card or paypal (plan is pro or team, seats at least 5)",
        2,
    )


def test_events_with_equal_timestamps_are_assigned_for_max_depth():
    steps = ["a", {"event": ["x", "y"]}, {"event": ["y", "z"]}, "x"]
    assert count_reached("a@0 x@1 y@1 z@1", "a@0 x@1 y@1", steps=steps) == [2, 2, 2, 1]


def test_optional_step_is_counted_when_taken_and_never_blocks():
    assert count_reached(
        "a@0 coupon@1 c@2", "a@0 c@1", "a@0 c@1 coupon@2", "a@0 coupon@1", steps=OPTIONAL_STEPS
    ) == [
        4,
        2,
        3,
    ]


def test_strict_order_interrupts_attempt_on_any_other_event():
    funnel = report_funnel(
        "a@0 b@1 c@2", "a@0 b@1 help@2 c@3", "a@0 b@1 b@2 c@3", steps="a,b,c", ordering="strict"
    )
    assert (funnel.converted, funnel.exits) == (1, {"(interrupted)": 2})


def test_entry_event_that_interrupts_journey_opens_next():
    assert count_reached("a@0 a@1 b@2", steps="a,b", ordering="strict", count="journeys") == [2, 1]


def test_any_order_enters_on_any_step_and_ignores_repeats():
    funnel = report_funnel(
        "c@0 a@1 b@2", "b@0 b@1", "a@0 c@5 b@11", steps="a,b,c", ordering="any", window="10h"
    )
    assert [(step.name, step.reached) for step in funnel.steps] == [
        ("1 of 3 steps", 3),
        ("2 of 3 steps", 2),
        ("3 of 3 steps", 1),
    ]


@pytest.mark.parametrize("mode", ["users", "journeys"])
def test_step_window_starts_at_any_repeat_of_previous_step(mode):
    people = ["a@0 b@1 c@2", "a@0 b@1 c@2.1", "a@0 b@1 b@5 c@5.5"]
    assert count_reached(*people, steps=TIME_LIMITED_STEPS, count=mode) == [3, 3, 2]


@pytest.mark.parametrize(("as_of", "pending"), [("2026-01-01T01:00:00Z", 1), ("2026-01-01T01:00:01Z", 0)])
def test_attempt_times_out_when_no_step_is_reachable(as_of, pending):
    funnel = report_funnel("a@0", "b@0", steps=["a", {"name": "b", "within": "1h"}], as_of=as_of)
    assert (funnel.pending, funnel.timed_out) == (pending, 1 - pending)


def test_held_property_gives_one_journey_per_value_and_one_user():
    people = ["a@0,product=pen a@1,product=ink b@2,product=ink", "a@0,product=pen b@1,product=ink", "a@0 b@1"]
    assert count_reached(*people, steps="a,b", hold="product") == [2, 1]
    assert count_reached(*people, steps="a,b", hold="product", count="journeys") == [3, 1]


@pytest.mark.parametrize(("exit_event", "converted"), [("x@1,product=pen", 1), ("x@1", 0)])
def test_exit_ends_attempts_with_same_held_value_or_all_without_one(exit_event, converted):
    person = f"a@0,product=pen a@0,product=ink {exit_event} b@2,product=pen b@2,product=ink"
    assert (
        report_funnel(person, steps="a,b", exits="x", hold="product", count="journeys").converted == converted
    )


def test_step_revenue_sums_purchases_that_filled_step_by_currency():
    upgrade = {"name": "upgrade", "event": "purchase", "where": {"value": {"above": 50}}}
    first, second = report_funnel(
        "a@0 purchase@1,value=0.1,currency=USD purchase@1,value=0.2,currency=USD purchase@2,value=7,currency=USD",
        "a@0 purchase@1,value=5,currency=EUR purchase@2,value=99,currency=EUR",
        "purchase@1,value=1000,currency=USD",
        steps=["a", "purchase", upgrade],
    ).revenue
    assert (first.position, first.purchases, first.revenue) == (2, 3, None)
    assert first.revenue_by_currency == {"EUR": 5, "USD": Decimal("0.3")}
    assert (second.step, second.revenue) == ("upgrade", 99)


def test_next_event_counts_sum_to_lost_count():
    people = [
        "a@0 help@1 blog@2",
        "a@0 Help@1",
        "a@0 help@1",
        "a@0 x@1",
        "a@0",
        "a@0 blog@11",
        "a@0 blog@1 b@2",
    ]
    (drop_off,) = report_funnel(*people, steps="a,b", exits="x", window="10h").drop_offs
    assert [(event.name, event.count) for event in drop_off.next] == [("help", 3), ("x", 1)]
    assert (drop_off.lost, drop_off.nothing) == (6, 2)


def test_rare_next_events_are_grouped_as_other():
    (drop_off,) = report_funnel("b@0", *(f"a@0 page{i}@1" for i in range(25)), steps="a,b").drop_offs
    assert (len(drop_off.next), drop_off.next[-1].name, drop_off.next[-1].count) == (21, "(other)", 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": ["a", {"name": "b", "optional": True}]}, "first and last steps cannot be optional"),
        ({"steps": [{"name": "a", "within": "1h"}, "b"]}, "the first step has none; use `window`"),
        ({"steps": TIME_LIMITED_STEPS, "window": "30m"}, "longer than the funnel's window of 30m"),
        ({"steps": TIME_LIMITED_STEPS, "ordering": "any"}, "'c' cannot be optional or have `within`"),
        ({"steps": OPTIONAL_STEPS, "ordering": "any"}, "'coupon' cannot be optional"),
        ({"steps": ["a", {"name": "pay", "event": ["b", "X"]}], "exits": "x"}, "both a step and an exit"),
        ({"steps": ["a", {"where": {"plan": "pro"}}]}, "needs a name or an event"),
        ({"steps": ["a", {"name": "b", "where": {"seats": {"above": "many"}}}]}, "steps.1.where.seats.above"),
        ({"steps": ["a", {"name": "b", "where": {"seats": {}}}]}, "give a value, or any of"),
        ({"steps": "a,(interrupted)"}, "reserved"),
    ],
)
def test_invalid_funnel_is_rejected(settings, message):
    with pytest.raises(SettingError, match=message):
        load_settings(**settings)


def test_options_are_preserved_by_override_and_json_round_trip(tmp_path):
    (tmp_path / "funnels.yaml").write_text("""
funnels:
  - name: checkout
    hold: sku
    steps:
      - view
      - {name: coupon, optional: true, where: {code: {not: "a,b"}, value: {above: 0}}}
      - {event: [card, paypal], within: 1h}
  - {name: setup, steps: [invite, connect], ordering: any}
""")
    rules = load_settings(tmp_path / "funnels.yaml", window="2d").rules
    assert rules.funnels[0].option_descriptions == (
        "with the same sku",
        "coupon is optional",
        "card or paypal within 1h of the step before",
    )
    assert {"sku", "code", "value"} < set(rules.properties)
    assert Rules.model_validate_json(rules.model_dump_json()) == rules
    assert json.loads(Rules().model_dump_json())["funnels"][0]["steps"][0] == "session"


@pytest.mark.parametrize(
    ("settings", "requirement"),
    [
        ({"steps": ["a", {"name": "b", "where": {"plna": "pro"}}]}, "plna is pro"),
        ({"hold": "sku"}, "having a sku"),
    ],
)
def test_report_warns_when_no_event_satisfies_step(settings, requirement):
    with pytest.warns(UserWarning, match=f"all fail on {requirement}"):
        report_funnel("a@0 b@1,plan=pro", **{"steps": "a,b"} | settings)


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({"hold": "device"}, "a held property"),
        ({"steps": ["session", {"name": "lead", "optional": True}, "complete"]}, "optional steps"),
        ({"steps": ["session", {"name": "lead", "within": "1h"}]}, "a window per step"),
    ],
)
def test_models_report_unsupported_option(settings, option):
    traffic = Traffic(people=1_000).events()
    funnel = stream.report(traffic, **settings).funnels[0]
    assert (funnel.forecast, funnel.unmodelled) == (None, option)
    with pytest.raises(SettingError, match=option):
        stream.chances(traffic, **settings)


@pytest.mark.parametrize("ordering", ["strict", "any"])
def test_forecast_is_accurate_for_strict_and_any_order(ordering):
    traffic, forecast_origin = Traffic(people=20_000, days=40).events(), "2026-02-05"
    settings = {"ordering": ordering, "count": "journeys", "window": "10d"}
    at_origin = stream.report(traffic, as_of=forecast_origin, **settings).funnels[0]
    final = stream.report(traffic, as_of=END_DATE, to_day="2026-02-04", **settings).funnels[0]
    # The full width of the 90% interval is over three standard deviations.
    forecast = at_origin.forecast
    assert abs(final.converted - at_origin.converted - forecast.expected) < forecast.high - forecast.low


@pytest.mark.parametrize(
    ("person", "settings", "expected_text"),
    [
        (
            "a@0 coupon@-1 c@1",
            {"steps": OPTIONAL_STEPS},
            "c at 2026-01-01 01:00:00. Converted. They passed over coupon.",
        ),
        (
            "a@0 help@1 b@2",
            {"ordering": "strict"},
            "not the next step ended it at 2026-01-01 01:00:00. What they",
        ),
        ("b@0 b@1", {"steps": "b,b,b", "ordering": "any"}, "with no further step"),
        (
            "a@0 b@2",
            {"steps": ["a", {"name": "b", "within": "1h"}]},
            "between steps ran out at 2026-01-01 01:00",
        ),
        ("a@0,sku=1 b@1,sku=1", {"hold": "sku"}, "Journey 1, for the sku 1: a at"),
        (
            "a@0 purchase@1,value=9.5,currency=EUR",
            {"steps": "a,purchase"},
            "adds 9.5 EUR to the revenue of purchase",
        ),
    ],
)
def test_explain_describes_option(person, settings, expected_text):
    explanation = stream.explain(0, parse_events(person), as_of=END_DATE, **{"steps": "a,b"} | settings)
    assert expected_text in explanation.funnels[0].why["journeys"][0]
