"""Every funnel option, alone and in combination, matches the reference implementation for any arrival order."""

from datetime import timedelta
from random import Random

import pytest

from stream.common.time import MICROSECOND
from stream.config.funnel import Funnel
from stream.config.rules import Rules
from tests.support.engine_driver import collect_groups, run_in_order, run_shuffled
from tests.support.engine_scenarios import AMOUNTS, HOUR, ZONES_AND_START_TIMES, EngineScenario
from tests.support.reference_assertions import assert_matches_reference

pytestmark = pytest.mark.slow

SCENARIO_COUNT = 25
OPTIONS = ["filters", "alternatives", "optional", "within", "hold", "strict", "any"]
OPTION_COMBINATIONS = [
    *OPTIONS,
    "filters alternatives",
    "optional within alternatives",
    "strict optional alternatives",
    "orders",
    "orders filters hold",
    "orders strict filters alternatives",
    "orders strict hold",
    "orders any filters hold",
    "any filters alternatives hold",
    "filters alternatives optional within hold",
    "strict filters alternatives optional within hold",
]
EVENT_NAMES = ["a", "a", "b", "b", "c", "purchase"]
FILTERS = [
    {"plan": "pro"},
    {"plan": ["free", "(none)"]},
    {"plan": {"not": "pro"}},
    {"plan": "*"},
    {"plan": "*R*", "value": {"not": "0.1"}},
    {"value": {"at_least": 0.1, "below": 19.999999}},
    {"value": {"above": 0.1}},
    {"value": {"at_most": 0.1}},
]


def generate_funnel(rng, name, options):
    step_count, steps = rng.choice([2, 3, 3, 4, 5]), []
    for i in range(step_count):
        step = {"event": [rng.choice(EVENT_NAMES + ["purchase"] * 4 * ("orders" in options))]}
        if "alternatives" in options and rng.random() < 0.6:
            step["event"].append(rng.choice(EVENT_NAMES))
        if "filters" in options and rng.random() < 0.4:
            step["where"] = rng.choice(FILTERS)
        if "optional" in options and 0 < i < step_count - 1:
            step["optional"] = rng.random() < 0.7
        if "within" in options and i and rng.random() < 0.6:
            step["within"] = rng.choice([1, 1, 2, 3]) * HOUR
        steps.append(step)
    return Funnel(
        name=name,
        steps=steps,
        exits=rng.choice(["x,y", "y,x", ""]),
        window=rng.choice([3, 4, 8]) * HOUR,
        ordering=next((ordering for ordering in ("strict", "any") if ordering in options), "loose"),
        hold=rng.choice(["product", "plan"]) if "hold" in options else None,
    )


def generate_event(rng, time, options):
    name = rng.choice(EVENT_NAMES * 3 + ["x", "y", "other"] + ["purchase"] * 20 * ("orders" in options))
    event = {
        **rng.choice([{"user_id": "1"}] * 3 + [{"user_id": "2"}] * 2 + [{"anonymous_id": "v"}]),
        **({"type": "purchase"} if name == "purchase" else {"type": "signup_state", "state": name}),
        "timestamp": time.isoformat(),
        "product": rng.choice(
            ["pen", "pen", 'i"nk'] + [None] * (name != "purchase") * (1 + 2 * (name in "xy"))
        ),
        "plan": rng.choice(["pro", "pro", "free", None]),
        "value": rng.choice([*AMOUNTS, None] + ["not a number"] * (name != "purchase")),
        "currency": rng.choice(["USD", "EUR", None]),
    }
    if "orders" in options and name == "purchase":
        event["order_id"] = rng.choice(["o1", "o2", "o3", None])
        event["line"] = rng.choice(["1", "2", None])
        if rng.random() < 0.2:
            event |= {"is_refund": True, "product": rng.choice([event["product"], "(none)"])}
    return {field: value for field, value in event.items() if value is not None}


def generate_scenario(rng, options):
    zone, start = rng.choice(ZONES_AND_START_TIMES)
    rules = Rules(funnels=[generate_funnel(rng, name, options) for name in "fgh"], by="plan", zone=zone)
    # These range from nearly all timestamps being tied to nearly none.
    interval, interval_count = rng.choice([(HOUR, 4), (HOUR, 12), (HOUR / 2, 24), (HOUR / 4, 60)])
    event_count = rng.choice([12, 25, 40])
    events = [
        generate_event(rng, start + interval * rng.randrange(interval_count), options)
        for _ in range(event_count)
    ]
    link = {"type": "identify", "user_id": "2", "anonymous_id": "v", "timestamp": start.isoformat()}
    as_of = start + interval * rng.randrange(interval_count // 2, 2 * interval_count)
    as_of += rng.choice([timedelta(), MICROSECOND])
    return EngineScenario(rules, events + [link] * rng.randrange(2), as_of)


@pytest.mark.parametrize("options", OPTION_COMBINATIONS)
def test_options_match_reference_for_any_order_and_batching(options):
    for seed in range(SCENARIO_COUNT):
        scenario = generate_scenario(Random(f"{options} {seed}"), options.split())
        ordered = run_in_order(scenario)
        assert_matches_reference(ordered, scenario)
        if seed % 3 == 0:
            shuffled = run_shuffled(scenario, seed)
            assert shuffled.net_transitions == ordered.net_transitions
            expected_groups = collect_groups(ordered.read_published_aggregates())
            assert collect_groups(shuffled.read_published_aggregates()) == expected_groups
