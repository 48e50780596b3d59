"""The state machine of the general matcher, which tracks the attempts at a funnel within one event group.

Among the attempts at one step, the one that started last and took the step last dominates the others. One start
time and one step time per step therefore represent any number of attempts, and a group takes linear time.
"""

from typing import NamedTuple

from stream.columnar.intrinsics import count_set_bits
from stream.columnar.jit import Ints, kernel, subkernel
from stream.columnar.swar import to_int64
from stream.common.time import MAX_TIME_US, MIN_TIME_US
from stream.engine.matching import layout
from stream.engine.matching.bipartite import ASSIGNMENT_ROWS, assign_step, can_assign_steps, clear_assignment
from stream.engine.state.attribute_sets import FIRST_EXIT_BIT

# The columns of an event. TIE_COUNT is the number of the person's events at TIME. STOP_TIME is the person's next
# instant that can end an attempt from outside the group, and STOP_OUTCOME is the resulting outcome.
TIME, ROW, TIE_COUNT, STOP_TIME, STOP_OUTCOME = range(5)
# The rows of `state`, which has a column per step. `_RETAINED_EVENTS` is used only with `ordering="any"`.
_START_TIME, _STEP_TIME, _SCRATCH, _RETAINED_EVENTS, _ASSIGNMENT = range(5)
STATE_ROWS = _ASSIGNMENT + ASSIGNMENT_ROWS
_NO_EVENT = -1


class MatchPlan(NamedTuple):
    """A funnel's options in a form that kernels accept."""

    window_us: int
    # For each step, the time limit since the previous step, and the largest limit of any step that can follow it.
    within_us: Ints
    next_within_us: Ints
    optional_mask: int
    entry_mask: int
    is_strict: bool
    is_any_order: bool
    interrupted_outcome: int


@subkernel
def get_step_deadline(plan: MatchPlan, state: Ints, step: int) -> int:
    """Return the last time at which an attempt can advance from `step`, or `MIN_TIME_US` if none is there."""
    if state[_START_TIME, step] == MIN_TIME_US:
        return MIN_TIME_US
    window_end_us = state[_START_TIME, step] + plan.window_us
    return int(min(window_end_us, state[_STEP_TIME, step] + plan.next_within_us[step]))


@subkernel
def get_latest_start(state: Ints, step: int) -> int:
    return int(state[_START_TIME, step])


@subkernel
def _clear_attempts(state: Ints) -> None:
    for step in range(state.shape[1]):
        state[_START_TIME, step], state[_RETAINED_EVENTS, step] = MIN_TIME_US, _NO_EVENT


@subkernel
def _find_latest_eligible_start(plan: MatchPlan, state: Ints, step: int, time_us: int) -> int:
    """Return the latest start among the attempts that may take `step` at `time_us`, or `MIN_TIME_US`."""
    started_us = MIN_TIME_US
    for previous_step in range(step - 1, -1, -1):
        window_end_us = state[_START_TIME, previous_step] + plan.window_us
        if time_us <= min(window_end_us, state[_STEP_TIME, previous_step] + plan.within_us[step]):
            started_us = max(started_us, state[_START_TIME, previous_step])
        if not plan.optional_mask >> previous_step & 1:
            break
    return started_us


@kernel
def _add_optional_steps(
    masks: Ints, start: int, end: int, step_mask: int, optional_mask: int, depth: int, assignment: Ints
) -> int:
    """Return `step_mask` plus the steps of `optional_mask` that the events `start:end` can also fill.

    Steps are tried in ascending order from `depth`, wrapping around to step 0.
    """
    for offset in range(assignment.shape[1]):
        bit = 1 << (depth + offset) % assignment.shape[1]
        if optional_mask & bit and can_assign_steps(masks, start, end, step_mask | bit, assignment):
            step_mask |= bit
    return step_mask


@subkernel
def _is_preferred(step_mask: int, other_mask: int, depth: int) -> bool:
    """Return whether `step_mask` ends at a later step than `other_mask`, or else has an earlier one from `depth`."""
    differing_bits = (step_mask ^ other_mask) >> depth << depth
    if differing_bits > step_mask & other_mask:
        return step_mask > other_mask
    return bool(step_mask & differing_bits & -differing_bits)


@kernel
def _advance_in_order(
    plan: MatchPlan,
    event: Ints,
    masks: Ints,
    start: int,
    end: int,
    instant_mask: int,
    may_start: bool,
    depth: int,
    state: Ints,
) -> int:
    """Apply the instant `start:end` to every feasible run of steps, and return the mask of the preferred run."""
    time_us, step_count, assignment, best_mask = event[TIME], state.shape[1], state[_ASSIGNMENT:], to_int64(0)
    for step in range(step_count):
        state[_SCRATCH, step] = MIN_TIME_US
    for step in range(step_count):
        started_us = (
            time_us if step == 0 and may_start else _find_latest_eligible_start(plan, state, step, time_us)
        )
        if started_us == MIN_TIME_US or not instant_mask >> step & 1:
            continue
        required_mask = 1 << step
        for last_step in range(step, step_count):
            step_mask = required_mask | 1 << last_step
            is_feasible = bool(instant_mask >> last_step & 1) and (
                last_step == step or can_assign_steps(masks, start, end, step_mask, assignment)
            )
            if is_feasible:
                inner_mask = plan.optional_mask & instant_mask & (1 << last_step) - 1 & -(2 << step)
                if inner_mask:
                    step_mask = _add_optional_steps(
                        masks, start, end, step_mask, inner_mask, depth, assignment
                    )
                if _is_preferred(step_mask, best_mask, depth):
                    best_mask = step_mask
                # In strict order, an event that fills no step is allowed only before the entry.
                if not plan.is_strict or step == 0 or count_set_bits(step_mask) == event[TIE_COUNT]:
                    state[_SCRATCH, last_step] = max(state[_SCRATCH, last_step], started_us)
            if not plan.optional_mask >> last_step & 1:
                if not is_feasible:
                    break
                required_mask |= 1 << last_step
    for step in range(step_count):
        if plan.is_strict or state[_SCRATCH, step] != MIN_TIME_US:
            state[_START_TIME, step], state[_STEP_TIME, step] = state[_SCRATCH, step], time_us
    return best_mask


@kernel
def _advance_in_any_order(
    plan: MatchPlan, events: Ints, masks: Ints, start: int, end: int, last_start_us: int, state: Ints
) -> int:
    """Retain the newest events that fill distinct steps, and return a mask with one low bit per filled step.

    The oldest of the `k` newest retained events is the latest start that fills `k` steps.
    """
    time_us, step_count, assignment = events[start, TIME], state.shape[1], state[_ASSIGNMENT:]
    retained_count = 0
    clear_assignment(assignment)
    for index in range(start, end + step_count):
        event = index if index < end else state[_RETAINED_EVENTS, index - end]
        if event == _NO_EVENT or retained_count == step_count:
            break
        is_in_window = time_us <= events[event, TIME] + plan.window_us
        if is_in_window and assign_step(masks, event, plan.entry_mask, assignment):
            state[_SCRATCH, retained_count] = event
            retained_count += 1
    for step in range(step_count):
        state[_RETAINED_EVENTS, step] = state[_SCRATCH, step] if step < retained_count else _NO_EVENT
        if step < retained_count:
            state[_START_TIME, step] = min(events[state[_SCRATCH, step], TIME], last_start_us)
            state[_STEP_TIME, step] = time_us
    step_mask = 0
    for step in range(retained_count):
        step_mask |= (time_us <= state[_START_TIME, step] + plan.window_us) << step
    return step_mask


@subkernel
def _record_steps(step_mask: int, time_us: int, row: Ints) -> None:
    while step_mask >> row[layout.DEPTH]:
        step = row[layout.DEPTH]
        row[layout.STEP_TIMES + step] = row[layout.LAST_STEP_TIME] = time_us
        row[layout.SKIPPED] |= ~step_mask & 1 << step
        row[layout.DEPTH] = row[layout.STEPS_TAKEN] = step + 1


@kernel
def match_attempts(
    plan: MatchPlan,
    events: Ints,
    masks: Ints,
    index: int,
    end: int,
    last_start_us: int,
    target_depth: int,
    state: Ints,
    row: Ints,
) -> int:
    """Match the attempts that start in `events[index:end]` no later than `last_start_us`, and fill `row`.

    Stop when one reaches `target_depth` or all have ended. If there is only one start, `row` is a journey row.
    Return the index of the first event that may open the next journey.
    """
    for column in range(len(row)):
        row[column] = 0
    _clear_attempts(state)
    deadline_us = started_us = to_int64(MIN_TIME_US)
    while index < end and events[index, TIME] <= max(last_start_us, deadline_us):
        start, time_us, instant_mask = index, events[index, TIME], to_int64(0)
        while index < end and events[index, TIME] == time_us:
            if (
                masks[index] & plan.entry_mask
                and not instant_mask & plan.entry_mask
                and started_us == MIN_TIME_US
            ):
                row[layout.ENTERED] = row[layout.STARTED] = time_us
                row[layout.SEGMENT] = events[index, ROW]
            instant_mask, index = instant_mask | masks[index], index + 1
        may_start = time_us <= last_start_us
        if may_start and instant_mask & plan.entry_mask:
            started_us = time_us
        if plan.is_any_order:
            step_mask = _advance_in_any_order(plan, events, masks, start, index, started_us, state)
        else:
            step_mask = _advance_in_order(
                plan, events[start], masks, start, index, instant_mask, may_start, row[layout.DEPTH], state
            )
        _record_steps(step_mask, time_us, row)
        if row[layout.DEPTH] >= target_depth:
            row[layout.OUTCOME], row[layout.DEADLINE] = layout.CONVERTED, 0
            break
        deadline_us = MIN_TIME_US
        for step in range(state.shape[1]):
            deadline_us = max(deadline_us, get_step_deadline(plan, state, step))
        row[layout.DEADLINE], stop_us = deadline_us, events[start, STOP_TIME]
        if instant_mask >> FIRST_EXIT_BIT:
            row[layout.OUTCOME], row[layout.LOST] = layout.get_exit_outcome(instant_mask), time_us
        elif plan.is_strict and deadline_us == MIN_TIME_US:
            row[layout.OUTCOME], row[layout.LOST] = plan.interrupted_outcome, time_us
            if not may_start and row[layout.LAST_STEP_TIME] != time_us:
                return start
        elif stop_us >= (events[index, TIME] if index < end else MAX_TIME_US):
            continue
        elif stop_us <= deadline_us:
            row[layout.OUTCOME], row[layout.LOST] = events[start, STOP_OUTCOME], stop_us
        _clear_attempts(state)
        deadline_us = MIN_TIME_US
    return index
