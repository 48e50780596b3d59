"""Assertions that compare the outputs of an `EngineDriver` with the reference implementation."""

import json
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl

from stream.agents.leader.counter_reconciler import compute_counter_values
from stream.common.time import EPOCH, to_datetime, to_microseconds
from stream.engine.matching import layout
from stream.engine.measures.ad_credit import CLICKS, SALES
from stream.engine.measures.conversion_value import CONVERSION_VALUES
from stream.engine.measures.outcomes import DUPLICATES, DURATIONS, HOURS, MODES, NEXT_EVENTS, OUTCOMES
from stream.engine.measures.step_revenue import STEP_REVENUE
from stream.engine.segment_key import decode_segment_key
from tests.reference import Reference
from tests.reference_orders import list_amounts
from tests.support.engine_driver import make_tie_breaker


def assert_matches_reference(driver, scenario):
    reference = Reference(scenario.events, scenario.rules, scenario.as_of, make_tie_breaker(scenario.rules))
    aggregates = driver.read_published_aggregates()
    for funnel in scenario.rules.funnels:
        for mode in MODES:
            _assert_outcomes_and_durations(aggregates, reference, funnel, mode)
            _assert_next_events_and_revenue(aggregates, reference, funnel, mode)
            _assert_hourly_counts(aggregates, reference, funnel, mode)
        _assert_conversion_values(aggregates, reference, funnel)
    _assert_counters(aggregates, reference)
    assert aggregates.get_frame(DUPLICATES)["count"].sum() == reference.duplicate_count
    assert _read_ad_groups(aggregates, CLICKS) == reference.aggregate_clicks()
    assert _read_ad_groups(aggregates, SALES) == drop_zero_groups(reference.aggregate_sales())
    _assert_transitions(driver, reference)
    _assert_open_attempts(driver, reference)


def get_amount(group):
    return group["whole"] + Decimal(group["millionths"]) / 10**6


def drop_zero_groups(groups):
    return {key: sums for key, sums in groups.items() if any(sums.values())}


def _get_date(group):
    return EPOCH.date() + timedelta(days=group["day"])


def _get_group_cohort(group):
    return _get_date(group), tuple(decode_segment_key(group["segment"]).items())


def _get_entry_cohort(reference, entry):
    return reference.get_local_date(entry.entered), tuple(entry.segment.items())


def _read_groups(aggregates, table, funnel, mode):
    return aggregates.get_frame(table, funnel.name).filter(mode=MODES[mode]).to_dicts()


def _read_ad_groups(aggregates, table):
    groups = defaultdict(Counter)
    for group in aggregates.get_frame(table).to_dicts():
        counts = {name: group[name] for name in table.sums[:-2]}
        key = _get_date(group), *(group[name] for name in table.string_keys)
        groups[key].update(counts, amount=get_amount(group))
    return drop_zero_groups(groups)


def _assert_outcomes_and_durations(aggregates, reference, funnel, mode):
    expected_outcomes, expected_durations = Counter(), Counter()
    for entry in reference.get_entries(funnel, mode):
        cohort = _get_entry_cohort(reference, entry)
        expected_outcomes[cohort, entry.depth, sum(1 << step for step in entry.skipped), entry.outcome] += 1
        if entry.outcome == "converted":
            expected_durations.update({(cohort, "count"): 1, (cohort, "us"): to_microseconds(entry.duration)})

    outcome_names = ["pending", "converted", "(timed out)", *funnel.exit_outcomes]
    outcomes, durations = Counter(), Counter()
    for group in _read_groups(aggregates, OUTCOMES, funnel, mode):
        key = _get_group_cohort(group), group["depth"], group["skipped"], outcome_names[group["outcome"]]
        outcomes[key] = group["count"]
    for group in _read_groups(aggregates, DURATIONS, funnel, mode):
        cohort, duration_us = _get_group_cohort(group), group["whole"] * 10**6 + group["millionths"]
        durations.update({(cohort, "count"): group["count"], (cohort, "us"): duration_us})
    assert outcomes == expected_outcomes
    assert durations == expected_durations


def _assert_next_events_and_revenue(aggregates, reference, funnel, mode):
    expected_next_events, expected_revenue = Counter(), defaultdict(Counter)
    for entry in reference.get_entries(funnel, mode):
        cohort = _get_entry_cohort(reference, entry)
        if name := reference.find_next_event(entry, funnel):
            expected_next_events[cohort, entry.depth, name] += 1
        for step, lines in reference.find_step_purchases(entry, funnel) if funnel.purchase_steps else ():
            expected_revenue[cohort, step, lines[0].get("currency", "")].update(count=1)
            for currency, amount in (pair for line in lines for pair in list_amounts(line)):
                expected_revenue[cohort, step, currency].update(amount=amount)

    next_events = {
        (_get_group_cohort(group), group["depth"], group["event"]): group["count"]
        for group in _read_groups(aggregates, NEXT_EVENTS, funnel, mode)
    }
    revenue = {
        (_get_group_cohort(group), group["step"], group["currency"]): Counter(
            count=group["count"], amount=get_amount(group)
        )
        for group in _read_groups(aggregates, STEP_REVENUE, funnel, mode)
    }
    assert next_events == expected_next_events
    assert drop_zero_groups(revenue) == drop_zero_groups(expected_revenue)


def _assert_conversion_values(aggregates, reference, funnel):
    values = Counter()
    for group in aggregates.get_frame(CONVERSION_VALUES, funnel.name).to_dicts():
        values[group["currency"]] += get_amount(group)
    assert values == reference.sum_conversion_values(funnel)


def _assert_hourly_counts(aggregates, reference, funnel, mode):
    def get_local_hour(time):
        local_time = time.astimezone(reference.zone)
        return local_time.date(), local_time.hour, local_time.utcoffset()

    expected, actual = defaultdict(Counter), defaultdict(Counter)
    for entry in reference.get_entries(funnel, mode):
        expected[get_local_hour(entry.entered), entry.depth].update(
            all=1, pending=int(entry.outcome == "pending")
        )
    for group in aggregates.get_frame(HOURS, funnel.name).filter(pl.col(mode) != 0).to_dicts():
        key = get_local_hour(to_datetime(group["start_s"] * 10**6)), group["depth"]
        actual[key].update(all=group[mode], pending=group[f"pending_{mode}"])
    assert actual == expected


def _assert_counters(aggregates, reference):
    expected = Counter()
    for funnel in reference.rules.funnels:
        for transition in reference.list_transitions(funnel):
            expected["transition_counts", funnel.name, transition["from"] or "(entry)", transition["to"]] += 1
        for journey in reference.get_entries(funnel, "journeys"):
            for step in set(range(journey.depth)) - set(journey.skipped):
                expected["step_counts", funnel.name, step + 1, funnel.steps[step]] += 1
    counters = compute_counter_values(reference.rules, aggregates)
    assert {key: count for key, count in counters.items() if key[0] != "conversion_rate"} == expected


def _assert_transitions(driver, reference):
    def canonicalize(transitions):
        return sorted(json.dumps(transition, sort_keys=True, default=str) for transition in transitions)

    actual = [
        transition
        | {
            "timestamp": datetime.fromisoformat(transition["timestamp"]),
            "wait_s": None if transition["wait_s"] is None else float(transition["wait_s"]),
        }
        for transition in driver.net_transitions.values()
    ]
    expected = [
        transition for funnel in reference.rules.funnels for transition in reference.list_transitions(funnel)
    ]
    assert canonicalize(actual) == canonicalize(expected)


def _assert_open_attempts(driver, reference):
    """Compare the open attempts of pending users, which forecasts start from."""
    for i, funnel in enumerate(reference.rules.funnels):
        actual = Counter()
        for shard in driver.shards:
            users = shard.fold.match_funnels(np.arange(shard.history.ids.size), shard.current_version).users[
                i
            ]
            for user in users[users[:, layout.OUTCOME] == layout.PENDING]:
                started, last_step_time = (
                    to_datetime(user[layout.STARTED]),
                    to_datetime(user[layout.LAST_STEP_TIME]),
                )
                actual[started, user[layout.STEPS_TAKEN], last_step_time] += 1
        attempts = [
            user.attempt for user in reference.get_entries(funnel, "users") if user.outcome == "pending"
        ]
        expected = Counter(
            (attempt.start, len(attempt.step_times), attempt.step_times[-1]) for attempt in attempts
        )
        assert actual == expected
