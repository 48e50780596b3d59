"""Aliases make their ids one person, for any graph, arrival order, batching and sharding."""

import json
from dataclasses import replace
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stream
from stream.common.time import to_microseconds
from stream.config.rules import Rules
from stream.engine.erasure import find_inactive_people, plan_eviction
from stream.engine.queries.identity_links import LinkSearch, find_links
from stream.engine.state import alias_graph
from tests.engine.test_erasure import erase_ids
from tests.support.engine_driver import EngineDriver, run_in_order, run_shuffled, seeds
from tests.support.engine_scenarios import HOUR, EngineScenario
from tests.support.event_builders import (
    START,
    get_reached_counts,
    make_event,
    make_state,
    run_funnel_report,
    to_frame,
)
from tests.support.reference_assertions import assert_matches_reference
from tests.support.stage_driver import StageDriver

RULES = Rules(funnels=[{"name": "funnel", "steps": "a,b,c", "window": "6h"}])


def make_alias(previous_id, user_id, hour=1, **fields):
    return make_event("alias", user_id, hour, previous_id=previous_id, **fields)


def make_link(anonymous_id, user_id, hour):
    return make_event("identify", user_id, hour, anonymous_id=anonymous_id)


def make_visit(anonymous_id, state, hour):
    return make_state(None, state, hour, anonymous_id=anonymous_id)


def list_people(driver):
    return {transition["user_id"] for transition in driver.net_transitions.values()}


@st.composite
def alias_scenarios(draw):
    """Return a chain, cycle, star or random graph, with links and events. Both kinds of id use the same strings."""
    ids = draw(st.permutations("pqrstuvw"))
    size = draw(st.integers(2, 6))
    any_id, hours = st.sampled_from(ids), st.integers(0, 8)
    chain = [(ids[i], ids[i + 1]) for i in range(size - 1)]
    star = [(leaf, ids[0]) for leaf in ids[1:size]]
    shapes = st.sampled_from(
        [chain, [*chain, (ids[size - 1], ids[0])], star, [edge[::-1] for edge in star], []]
    )
    edges = draw(shapes) + draw(st.lists(st.tuples(any_id, any_id), max_size=3))
    devices = st.sampled_from([None] * 16 + ids)
    events = [make_alias(*edge, draw(hours), anonymous_id=draw(devices)) for edge in edges]
    events += [make_link(draw(any_id), draw(any_id), draw(hours)) for _ in range(draw(st.integers(0, 6)))]
    for _ in range(draw(st.sampled_from([20, 10]))):
        make = draw(st.sampled_from([make_state, make_visit]))
        event_id = draw(st.sampled_from([None] * 6 + ["e1", "e2"]))
        events.append(make(draw(any_id), draw(st.sampled_from("abc")), draw(hours)) | {"event_id": event_id})
    events += draw(st.lists(st.sampled_from(events), max_size=2))
    return EngineScenario(RULES, [dict(event) for event in events], START + 9 * HOUR)


@pytest.mark.slow
@settings(max_examples=70)
@given(alias_scenarios(), seeds)
def test_alias_graphs_match_reference_in_any_order(scenario, seed):
    ordered, shuffled = run_in_order(scenario), run_shuffled(scenario, seed)
    assert_matches_reference(shuffled, scenario)
    assert shuffled.net_transitions == ordered.net_transitions


@pytest.mark.parametrize(
    ("relations", "expected_user"),
    [
        pytest.param([make_alias("v", "u")], "u", id="anonymous previous id"),
        pytest.param([make_alias("u", "v")], "v", id="sent by the other side"),
        pytest.param([make_alias("v", "lead"), make_alias("lead", "u", 2)], "u", id="chain"),
        pytest.param([make_link("v", "lead", 1), make_alias("lead", "u", 2)], "u", id="link, then alias"),
        pytest.param([make_link("v", "u", 1), make_alias("v", "new", 2)], "new", id="alias of a linked id"),
        pytest.param([make_alias("v", "u"), make_alias("u", "v", 2)], "u", id="cycle"),
        pytest.param([make_alias("v", "v", 0), make_link("v", "u", 1)], "u", id="link beats self-alias"),
    ],
)
def test_aliased_ids_are_reported_as_one_user(relations, expected_user):
    events = [make_visit("v", "a", 0), *relations, make_state("u", "b", 3)]
    assert get_reached_counts(run_funnel_report(events)) == [1, 1, 0]
    for person, is_anonymous in (("v", True), ("u", False)):
        explanation = stream.explain(person, to_frame(events), anonymous=is_anonymous, steps="a,b")
        assert (explanation.user_id, explanation.event_count) == (expected_user, 2)


def test_later_link_on_an_aliased_device_does_not_join_two_users():
    events = [
        make_alias("v", "ann"),
        make_link("v", "bob", 2),
        make_state("ann", "a", 3),
        make_state("bob", "b", 4),
    ]
    assert get_reached_counts(run_funnel_report(events)) == [1, 0, 0]


def test_alias_after_the_as_of_time_is_ignored():
    events = [make_state("old", "a", 0), make_state("new", "b", 1), make_alias("old", "new", 3)]
    assert get_reached_counts(run_funnel_report(events, as_of=START + 2 * HOUR)) == [1, 0, 0]
    assert get_reached_counts(run_funnel_report(events, as_of=START + 3 * HOUR)) == [1, 1, 0]


def test_event_named_alias_is_a_state():
    frame = to_frame([{"who": 1, "what": name, "at": "2026-01-05"} for name in ("alias", "b")])
    funnel = run_funnel_report(frame, user="who", event="what", time="at", steps="alias,b")
    assert get_reached_counts(funnel) == [1, 1]


@pytest.mark.slow
def test_long_chain_takes_linear_space_and_has_one_root_in_any_order():
    id_count, roots = 400, set()
    aliases = [make_alias(f"id{i}", f"id{i + 1}", i / 100) for i in range(id_count)]
    for ordered_aliases in (aliases, aliases[::-1], Random(1).sample(aliases, id_count)):
        driver = EngineDriver(RULES, 3)
        driver.send_events([make_state(f"id{i}", "a", 0) for i in range(id_count)])
        with patch.object(alias_graph, "MAX_CHAIN_IDS", 8):
            for start in range(0, id_count, 4):
                driver.send_events(ordered_aliases[start : start + 4])
                while routes := driver.get_routes_in_flight():
                    driver.deliver_batch(routes[0])
        roots |= list_people(driver.catch_up(START + HOUR))
        assert sum(shard.history.end_row for shard in driver.shards) < 50 * id_count
    assert len(roots) == 1


def test_chain_is_extended_after_a_restart(tmp_path):
    driver = StageDriver(tmp_path, shards=3, snapshot_every=1)
    events = [make_visit("v", "cart", 0), make_alias("v", "lead", 0), make_alias("lead", "u", 0)]
    for event in [*events, make_state("u", "paid", 0.1)]:
        driver.clock.advance(10 * 86_400)
        driver.send_record(json.dumps(event).encode())
        driver.drain()
        driver.restart()
    assert driver.read_step_counts() == {"cart": 1, "paid": 1}
    assert ("u", "paid") in driver.read_transitions()


def find_person_ids(driver, person_id):
    search = LinkSearch([person_id])
    while search.pending_ids:
        search.add_links([link for shard in driver.shards for link in find_links(shard, search.pending_ids)])
    return sorted({person_id, *(end for link in search.links for end in link[:2])})


@pytest.mark.slow
@settings(max_examples=25)
@given(alias_scenarios(), seeds, st.booleans())
def test_erasure_covers_every_id_of_a_person_and_no_other(scenario, seed, keeps_counts):
    scenario = replace(scenario, as_of=scenario.as_of + 48 * HOUR)
    driver = run_shuffled(scenario, seed)
    ids, transitions = find_person_ids(driver, "up"), dict(driver.net_transitions)
    erase_ids(driver, ids, scenario.as_of, scenario.as_of, keeps_counts=keeps_counts)
    assert driver.net_transitions == {
        transition_id: transition
        for transition_id, transition in transitions.items()
        if keeps_counts or f"u{transition['user_id']}" not in ids
    }
    assert all(set(ids).isdisjoint(shard.history.ids.strings.to_list()) for shard in driver.shards)


def test_alias_dated_after_an_erasure_joins_only_its_own_ids():
    driver, as_of = EngineDriver(RULES, 3), START + 9 * HOUR
    driver.send_events([make_alias("x", "y", 0), make_alias("y", "z", 1), make_alias("x", "new", 5)])
    driver.send_events([make_state("x", "a", 6), make_state("new", "b", 7), make_state("z", "a", 8)])
    erase_ids(driver.catch_up(as_of), ["ux", "uy", "uz", "ax", "ay", "az"], START + 2 * HOUR, as_of)
    steps = {(transition["user_id"], transition["to"]) for transition in driver.net_transitions.values()}
    assert steps == {("new", "a"), ("new", "b"), ("z", "a")}


def test_eviction_of_an_aliased_id_keeps_its_events_and_its_alias():
    driver, as_of = EngineDriver(RULES, 3), START + 102 * HOUR
    events = [make_state("old", "a", 0), make_alias("old", "mid"), make_state("mid", "a", 100)]
    driver.send_events(events)
    for index, shard in enumerate(driver.catch_up(as_of).shards):
        is_inactive = find_inactive_people(
            shard.history, to_microseconds(START + 50 * HOUR), shard.history.end_row
        )
        driver.apply_erasure(index, plan_eviction(shard, is_inactive))
    later_events = [make_alias("mid", "new", 101), make_state("old", "b", 102)]
    for event in later_events:
        driver.send_events([event])
        driver.catch_up(as_of)
    assert_matches_reference(driver, EngineScenario(RULES, events + later_events, as_of))
