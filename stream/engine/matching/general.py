"""The general matcher, which supports every funnel option. `sequential.py` is the fast path.

An *event group* is the events of one person that match the funnel and have one held value. Each group is matched
independently, and a user's row is then selected from the candidate rows of their groups.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Ints, kernel, subkernel
from stream.columnar.swar import to_int64
from stream.common.time import MAX_TIME_US, to_microseconds
from stream.config.funnel import Funnel
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.matching import layout
from stream.engine.matching.attempts import (
    STATE_ROWS,
    TIME,
    MatchPlan,
    get_latest_start,
    get_step_deadline,
    match_attempts,
)
from stream.engine.state.attribute_sets import FIRST_EXIT_BIT, STEP_BITS, AttributeSets
from stream.engine.state.orders import Orders, find_run_starts
from stream.engine.state.timelines import Timelines

# Each group has three candidate attempts for its user's row:
_DEEPEST = 0  # The first to reach the maximum depth, from the earliest possible start.
_OPEN = 1  # The deepest open attempt, and among those the latest.
_LATEST = 2  # The attempt that started last.


class _EventGroups(NamedTuple):
    """Group `i` has `events[bounds[i]:bounds[i + 1]]`, and belongs to `people[i]` and `held_values[i]`."""

    events: Ints
    masks: Ints
    bounds: Ints
    people: Ints
    held_values: Ints


def match_funnel(
    timelines: Timelines,
    orders: Orders,
    masks: Ints,
    attribute_sets: AttributeSets,
    funnel: Funnel,
    as_of_us: int,
) -> tuple[Ints, Ints]:
    """Return the user rows and the journey rows at `as_of_us`. `masks` has the step mask of each timeline row."""
    plan, width = _build_plan(funnel), layout.get_row_width(funnel)
    held_values = attribute_sets.get_held_values(funnel, timelines.rows["attribute_set_id"])
    groups = _group_events(timelines, orders, masks, held_values, plan, has_hold=bool(funnel.hold))
    state = np.zeros((STATE_ROWS, len(funnel.steps)), np.int64)
    journeys = np.empty((np.count_nonzero(masks & plan.entry_mask), width), np.int64)
    candidates = np.zeros((_LATEST + 1, len(groups.people), width), np.int64)
    journeys = journeys[: _match_groups(plan, groups, as_of_us, state, journeys, candidates)]
    journeys = journeys[np.argsort(journeys[:, layout.SEGMENT])]
    users = _select_user_rows(candidates[:, candidates[_DEEPEST, :, layout.DEPTH] > 0])
    users[:, layout.ENTERED] = journeys[layout.mark_first_rows(journeys), layout.ENTERED]
    return users, journeys


def _build_plan(funnel: Funnel) -> MatchPlan:
    steps, is_any_order = funnel.definitions, funnel.ordering == "any"
    within_us = [to_microseconds(step.within or funnel.window) for step in steps]
    # An attempt may advance to any step up to the next required one.
    reversed_limits_us = accumulate(
        reversed(range(1, len(steps))),
        lambda later_limit_us, i: max(within_us[i], later_limit_us * steps[i].optional),
        initial=0,
    )
    return MatchPlan(
        window_us=funnel.window_us,
        within_us=np.array(within_us),
        next_within_us=np.array(list(reversed_limits_us)[::-1]),
        optional_mask=sum(step.optional << i for i, step in enumerate(steps)),
        entry_mask=STEP_BITS if is_any_order else 1,
        is_strict=funnel.ordering == "strict",
        is_any_order=is_any_order,
        interrupted_outcome=layout.FIRST_EXIT + len(funnel.exits),
    )


def _group_events(
    timelines: Timelines, orders: Orders, masks: Ints, held_values: Ints, plan: MatchPlan, *, has_hold: bool
) -> _EventGroups:
    times_us = timelines.rows["time_us"]
    people = timelines.compute_person_indexes()
    instant_starts = find_run_starts(people, times_us)
    row_counts = np.diff(instant_starts, append=len(masks))
    # An order is one event, whatever its number of lines.
    tie_counts = row_counts
    if orders.is_continuation.any():
        tie_counts = row_counts - np.add.reduceat(orders.is_continuation, instant_starts, dtype=np.int64)
    # An exit with no held value applies to all of the person's groups.
    shared_exits = np.bitwise_or.reduceat(
        masks * (held_values == EMPTY_STRING_ID) & ~STEP_BITS, instant_starts
    )
    stop_instants = np.flatnonzero((shared_exits != 0) | plan.is_strict)
    exit_bits = shared_exits[stop_instants] >> FIRST_EXIT_BIT
    stop_outcomes = layout.FIRST_EXIT + np.bitwise_count((exit_bits & -exit_bits) - 1).astype(np.int64)
    stop_outcomes[exit_bits == 0] = plan.interrupted_outcome

    rows = np.flatnonzero((masks != 0) & ((held_values != EMPTY_STRING_ID) == has_hold))
    if has_hold:
        rows = rows[np.lexsort((held_values[rows], people[rows]))]
    instants = np.repeat(np.arange(len(instant_starts)), row_counts)[rows]
    next_stops = np.searchsorted(stop_instants, instants, side="right")
    stop_rows = instant_starts[stop_instants]
    is_same_person = np.append(people[stop_rows], -1)[next_stops] == people[rows]
    stop_times_us = np.where(is_same_person, np.append(times_us[stop_rows], 0)[next_stops], MAX_TIME_US)
    events = np.column_stack(
        [times_us[rows], rows, tie_counts[instants], stop_times_us, np.append(stop_outcomes, 0)[next_stops]]
    )
    group_starts = find_run_starts(people[rows], held_values[rows])
    return _EventGroups(
        events=events,
        masks=masks[rows] | shared_exits[instants],
        bounds=np.append(group_starts, len(rows)),
        people=people[rows[group_starts]],
        held_values=held_values[rows[group_starts]],
    )


def _select_user_rows(candidates: Ints) -> Ints:
    """Return one row per user. In `candidates`, SEGMENT is the timeline row that started the attempt."""
    deepest, open_attempts, latest = candidates

    def select_minimum(rows: Ints, *keys: Ints) -> Ints:
        sorted_rows = rows[np.lexsort((*keys[::-1], deepest[:, layout.PERSON]))]
        minimum_rows: Ints = sorted_rows[layout.mark_first_rows(deepest)]
        return minimum_rows

    users = select_minimum(
        deepest, -deepest[:, layout.DEPTH], deepest[:, layout.LAST_STEP_TIME], deepest[:, layout.SEGMENT]
    )
    open_attempts = select_minimum(
        open_attempts, -open_attempts[:, layout.DEPTH], -open_attempts[:, layout.SEGMENT]
    )
    latest_outcomes = select_minimum(latest, -latest[:, layout.SEGMENT])[:, layout.OUTCOME]
    has_converted = users[:, layout.OUTCOME] == layout.CONVERTED
    is_pending = ~has_converted & (open_attempts[:, layout.DEPTH] > 0)
    is_lost = ~has_converted & ~is_pending
    for column in (
        layout.OUTCOME,
        layout.STARTED,
        layout.STEPS_TAKEN,
        layout.LAST_STEP_TIME,
        layout.DEADLINE,
    ):
        users[is_pending, column] = open_attempts[is_pending, column]
    users[is_lost, layout.OUTCOME] = np.maximum(latest_outcomes[is_lost], layout.TIMED_OUT)
    users[is_lost, layout.STARTED] = users[is_lost, layout.STEPS_TAKEN] = 0
    return users


@subkernel
def _find_lower_bound(events: Ints, start: int, end: int, time_us: int) -> int:
    while start < end:
        middle = (start + end) // 2
        start, end = (middle + 1, end) if events[middle, TIME] < time_us else (start, middle)
    return start


@kernel
def _match_single_attempt(
    plan: MatchPlan, groups: _EventGroups, group: int, start_us: int, state: Ints, row: Ints
) -> int:
    """Fill `row` with the attempt that starts at `start_us`. Return the first event that may open a new journey."""
    end, step_count = groups.bounds[group + 1], state.shape[1]
    start = _find_lower_bound(groups.events, groups.bounds[group], end, start_us)
    next_event = match_attempts(
        plan, groups.events, groups.masks, start, end, start_us, step_count, state, row
    )
    row[layout.PERSON], row[layout.HELD_VALUE] = groups.people[group], groups.held_values[group]
    return next_event


@kernel
def _find_earliest_start(plan: MatchPlan, groups: _EventGroups, group: int, state: Ints, row: Ints) -> int:
    """Return the earliest start that reaches the DEPTH of `row` by its LAST_STEP_TIME. This overwrites `row`."""
    events, depth, last_step_us = groups.events, row[layout.DEPTH], row[layout.LAST_STEP_TIME]
    end = _find_lower_bound(events, groups.bounds[group], groups.bounds[group + 1], last_step_us + 1)
    start = _find_lower_bound(events, groups.bounds[group], end, last_step_us - plan.window_us)
    low, high = start, end - 1
    while low < high:
        middle = (low + high) // 2
        match_attempts(plan, events, groups.masks, start, end, events[middle, TIME], depth, state, row)
        low, high = (low, middle) if row[layout.DEPTH] == depth else (middle + 1, high)
    return int(events[low, TIME])


@kernel
def _match_groups(
    plan: MatchPlan, groups: _EventGroups, as_of_us: int, state: Ints, journeys: Ints, candidates: Ints
) -> int:
    events, masks, step_count, journey_count = groups.events, groups.masks, state.shape[1], 0
    for group in range(len(groups.people)):
        start, end, last_start_us = groups.bounds[group], groups.bounds[group + 1], to_int64(MAX_TIME_US)
        next_event = start
        for index in range(start, end):
            if masks[index] & plan.entry_mask:
                last_start_us = events[index, TIME]
                if index >= next_event:
                    journey, journey_count = journeys[journey_count], journey_count + 1
                    next_event = _match_single_attempt(plan, groups, group, last_start_us, state, journey)
                    if journey[layout.OUTCOME] == layout.PENDING and journey[layout.DEADLINE] < as_of_us:
                        journey[layout.OUTCOME] = layout.TIMED_OUT
                        journey[layout.LOST] = journey[layout.DEADLINE]
        if last_start_us == MAX_TIME_US:
            continue

        deepest, open_attempt = candidates[_DEEPEST, group], candidates[_OPEN, group]
        match_attempts(plan, events, masks, start, end, events[end - 1, TIME], step_count, state, deepest)
        for step in range(step_count - 2, -1, -1):
            deadline_us = get_step_deadline(plan, state, step)
            if as_of_us <= deadline_us:
                _match_single_attempt(plan, groups, group, get_latest_start(state, step), state, open_attempt)
                # This attempt remains the candidate only while it can advance from `step`.
                open_attempt[layout.DEPTH], open_attempt[layout.DEADLINE] = step + 1, deadline_us
                open_attempt[layout.OUTCOME] = layout.PENDING
                break
        earliest_start_us = _find_earliest_start(plan, groups, group, state, deepest)
        _match_single_attempt(plan, groups, group, earliest_start_us, state, deepest)
        _match_single_attempt(plan, groups, group, last_start_us, state, candidates[_LATEST, group])
    return journey_count
