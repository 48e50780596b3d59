"""After an erasure, the results equal those of the remaining events, for any identity links."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.columnar.string_array import StringArray
from stream.common.time import to_microseconds
from stream.config.loader import load_settings
from stream.config.rules import Rules
from stream.engine.erasure import (
    ErasureRequest,
    Tombstones,
    find_inactive_people,
    hash_ids,
    plan_erasure,
    plan_eviction,
)
from stream.engine.queries.identity_links import find_links
from stream.engine.state.event_history import FIRST_ROW
from stream.errors import SettingError
from stream.events.decode import Decoder
from tests.reference import get_event_time
from tests.support.engine_driver import EngineDriver, collect_groups, decode_events, run_shuffled, seeds
from tests.support.engine_scenarios import HOUR, USERS, scenarios
from tests.support.event_builders import START, make_state

TOKEN = "0123456789abcdef" * 2


def make_tombstones(ids, until):
    hashes = hash_ids(StringArray.from_strings(ids), TOKEN).tobytes()
    return Tombstones([ErasureRequest(hashes, to_microseconds(until), keeps_counts=False)], TOKEN)


def find_person_ids(driver, user):
    """Return the prefixed id of `user` and those of the anonymous ids linked to it."""
    links = (link for shard in driver.shards for link in find_links(shard, [f"u{user}"]))
    return [f"u{user}", *(link.source for link in links)]


def erase_ids(driver, ids, until, as_of, *, keeps_counts=False):
    for shard_index, shard in enumerate(driver.shards):
        driver.apply_erasure(
            shard_index, plan_erasure(shard, make_tombstones(ids, until), keeps_counts=keeps_counts)
        )
    driver.catch_up(as_of)


def remove_erased_events(events, ids, until):
    """Return the events that survive erasing `ids`. Another user's event on an erased device loses only the link."""
    remaining = []
    for event in events:
        user_id, anonymous_id = f"u{event.get('user_id', '')}", f"a{event.get('anonymous_id', '')}"
        if get_event_time(event) > until or not {user_id, anonymous_id} & set(ids):
            remaining.append(event)
        elif user_id not in (*ids, "u") and event["type"] != "identify":
            remaining.append({name: value for name, value in event.items() if name != "anonymous_id"})
    return remaining


def assert_results_equal_fresh_run(driver, scenario, events):
    expected = EngineDriver(scenario.rules)
    if events:
        expected.send_events(events)
    expected.catch_up(scenario.as_of)
    assert collect_groups(driver.read_published_aggregates()) == collect_groups(expected.shards[0].aggregates)
    assert driver.net_transitions == expected.net_transitions


@pytest.mark.slow
@settings(max_examples=120)
@given(scenarios(), seeds, st.sampled_from(USERS))
def test_erasure_leaves_aggregates_and_transitions_of_other_people(scenario, seed, user):
    driver, until = run_shuffled(scenario, seed), max(map(get_event_time, scenario.events))
    ids = find_person_ids(driver, user)
    erase_ids(driver, ids, until, scenario.as_of)
    assert_results_equal_fresh_run(driver, scenario, remove_erased_events(scenario.events, ids, until))
    assert all(set(ids).isdisjoint(shard.history.ids.strings.to_list()) for shard in driver.shards)


@pytest.mark.slow
@settings(max_examples=120)
@given(scenarios(), seeds, st.sampled_from(USERS))
def test_events_after_erasure_time_still_count(scenario, seed, user):
    until = get_event_time(Random(seed).choice(scenario.events))
    # Links after `until` are excluded, because a history drops every link that is later than an existing one.
    events = [
        event
        for event in scenario.events
        if get_event_time(event) <= until or not {"user_id", "anonymous_id"} <= set(event)
    ]
    driver = run_shuffled(replace(scenario, events=events), seed)
    ids = find_person_ids(driver, user)
    erase_ids(driver, ids, until, scenario.as_of)
    assert_results_equal_fresh_run(driver, scenario, remove_erased_events(events, ids, until))


@pytest.mark.slow
@settings(max_examples=60)
@given(scenarios(), seeds, st.sampled_from(USERS))
def test_erasure_that_keeps_counts_changes_no_result_after_windows_close(scenario, seed, user):
    scenario = replace(scenario, as_of=scenario.as_of + 48 * HOUR)
    driver = run_shuffled(scenario, seed)
    erase_ids(driver, find_person_ids(driver, user), scenario.as_of, scenario.as_of, keeps_counts=True)
    assert_results_equal_fresh_run(driver, scenario, scenario.events)


@pytest.mark.slow
@settings(max_examples=60)
@given(scenarios(), seeds)
def test_eviction_removes_inactive_people_and_changes_no_result(scenario, seed):
    since_us = to_microseconds(get_event_time(Random(seed).choice(scenario.events)))
    scenario = replace(scenario, as_of=scenario.as_of + 48 * HOUR)
    driver = run_shuffled(scenario, seed)
    for shard_index, shard in enumerate(driver.shards):
        is_inactive = find_inactive_people(shard.history, since_us, shard.history.end_row)
        driver.apply_erasure(shard_index, plan_eviction(shard, is_inactive))
    assert_results_equal_fresh_run(driver.catch_up(scenario.as_of), scenario, scenario.events)
    for shard in driver.shards:
        rows = shard.history.rows[FIRST_ROW:]
        assert set(rows["person"]) == set(rows["person"][rows["time_us"] >= since_us])


def test_erasure_that_keeps_counts_times_out_pending_journey():
    driver, now = EngineDriver(Rules()), START + timedelta(hours=5)
    driver.send_events([make_state("ana", "session", 1), make_state("bo", "session", 1)])
    erase_ids(driver.catch_up(now), ["uana"], now, now, keeps_counts=True)
    targets = Counter(
        (transition["user_id"], transition["to"]) for transition in driver.net_transitions.values()
    )
    assert targets == {("ana", "session"): 1, ("ana", "(timed out)"): 1, ("bo", "session"): 1}


def test_tombstones_filter_only_their_ids_up_to_their_time():
    events = [
        make_state("ana", "lead", 2),
        make_state("ana", "lead", 3),
        make_state(None, "lead", 2, anonymous_id="ana"),
    ]
    tombstones = make_tombstones(["uana"], get_event_time(events[0]))
    remaining = tombstones.filter_erased(decode_events(Decoder(Rules()), events))
    assert remaining.ids.take(remaining.rows["person"]).to_list() == ["uana", "aana"]
    assert remaining.rows["time_us"].tolist() == [
        to_microseconds(get_event_time(event)) for event in events[1:]
    ]


def test_person_with_newly_appended_row_is_not_inactive():
    driver = EngineDriver(Rules())
    driver.send_events([make_state("ana", "session", 1), make_state("bo", "session", 1)])
    history, since_us = driver.shards[0].history, to_microseconds(START + timedelta(hours=9))
    is_inactive = find_inactive_people(history, since_us, first_new_row=history.end_row - 1)
    assert history.ids.strings.take(np.flatnonzero(is_inactive)).to_list() == ["uana"]


@pytest.mark.parametrize("setting", ["window", "lookback"])
def test_retention_must_exceed_windows_and_lookback(setting):
    with pytest.raises(SettingError, match=r"retention is 60d.*\(60d\)"):
        load_settings(retention="60d", **{setting: "60d"})
