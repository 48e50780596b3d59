"""The fast matcher, for funnels where `Funnel.is_sequential` is true. `general.py` matches all others.

The events of one instant are applied together: first to as many steps as they can fill, and then to any exit.
Sequential funnels have no optional steps and no held property, so SKIPPED and HELD_VALUE remain zero.
"""

import numpy as np

from stream.columnar.intrinsics import count_set_bits
from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.common.time import MIN_TIME_US
from stream.config.funnel import Funnel
from stream.engine.matching.layout import (
    CONVERTED,
    DEADLINE,
    DEPTH,
    ENTERED,
    LAST_STEP_TIME,
    LOST,
    OUTCOME,
    PENDING,
    PERSON,
    SEGMENT,
    STARTED,
    STEP_TIMES,
    STEPS_TAKEN,
    TIMED_OUT,
    get_exit_outcome,
    get_row_width,
)
from stream.engine.state.attribute_sets import FIRST_EXIT_BIT
from stream.engine.state.timelines import Timelines, find_instant_end


def match_funnel(timelines: Timelines, masks: Ints, funnel: Funnel, as_of_us: int) -> tuple[Ints, Ints]:
    """Return the user rows and the journey rows at `as_of_us`. `masks` has the step mask of each timeline row."""
    rows, bounds, _ = timelines
    step_count, width = len(funnel.steps), get_row_width(funnel)
    users = np.zeros((len(bounds), width), np.int64)
    attempts = np.empty((2, step_count + 1), np.int64)
    user_count = _match_users(rows, bounds, masks, funnel.window_us, as_of_us, attempts, users)
    journeys = np.zeros((np.count_nonzero(masks & 1), width), np.int64)
    journey_count = _match_journeys(rows, bounds, masks, step_count, funnel.window_us, as_of_us, journeys)
    return users[:user_count], journeys[:journey_count]


@subkernel
def _advance_depth(masks: Ints, start: int, end: int, depth: int, step_count: int) -> int:
    """Return an attempt's depth after the instant `start:end`, in which each event fills at most one step."""
    initial_depth = depth
    while depth < step_count:
        # Two events match identical or disjoint sets of steps, so counting the consumed events is sufficient.
        matching_count, consumed_steps = 0, 0
        for index in range(start, end):
            if masks[index] >> depth & 1:
                matching_count += 1
                consumed_steps = masks[index] & ((1 << depth) - (1 << initial_depth))
        if matching_count <= count_set_bits(consumed_steps):
            break
        depth += 1
    return depth


@subkernel
def _combine_masks(masks: Ints, start: int, end: int) -> int:
    combined_mask = 0
    for index in range(start, end):
        combined_mask |= masks[index]
    return combined_mask


@subkernel
def _find_entry_event(masks: Ints, index: int) -> int:
    while not masks[index] & 1:
        index += 1
    return index


@kernel
def _match_journeys(
    rows: Array, bounds: Ints, masks: Ints, step_count: int, window_us: int, as_of_us: int, journeys: Ints
) -> int:
    current = -1
    for person in range(len(bounds) - 1):
        is_open, end = False, bounds[person]
        while end < bounds[person + 1]:
            start, end = end, find_instant_end(rows, end, bounds[person + 1])
            time_us, instant_mask = rows[start].time_us, _combine_masks(masks, start, end)
            if not is_open or time_us > journeys[current, DEADLINE]:
                is_open = bool(instant_mask & 1)
                if not is_open:
                    continue
                current += 1
                journeys[current, PERSON] = person
                journeys[current, SEGMENT] = _find_entry_event(masks, start)
                journeys[current, ENTERED] = journeys[current, STARTED] = time_us
                journeys[current, DEADLINE] = time_us + window_us
                # A later conversion or exit overwrites this outcome.
                if time_us + window_us < as_of_us:
                    journeys[current, OUTCOME], journeys[current, LOST] = TIMED_OUT, time_us + window_us
            depth = _advance_depth(masks, start, end, journeys[current, DEPTH], step_count)
            for step in range(journeys[current, DEPTH], depth):
                journeys[current, STEP_TIMES + step] = journeys[current, LAST_STEP_TIME] = time_us
            journeys[current, DEPTH] = journeys[current, STEPS_TAKEN] = depth
            if depth == step_count:
                journeys[current, OUTCOME], journeys[current, LOST] = CONVERTED, 0
                is_open = False
            elif instant_mask >> FIRST_EXIT_BIT:
                journeys[current, OUTCOME], journeys[current, LOST] = get_exit_outcome(instant_mask), time_us
                is_open = False
    return current + 1


@kernel
def _match_users(
    rows: Array, bounds: Ints, masks: Ints, window_us: int, as_of_us: int, attempts: Ints, users: Ints
) -> int:
    # Among the attempts at one depth, the one with the latest start dominates, so one per depth is sufficient.
    started_us, last_step_us, step_count = attempts[0], attempts[1], attempts.shape[1] - 1
    user_count = 0
    for person in range(len(bounds) - 1):
        user, end = users[user_count], bounds[person]
        earliest_entry = end
        for depth in range(step_count + 1):
            started_us[depth] = MIN_TIME_US
        while end < bounds[person + 1] and user[DEPTH] < step_count:
            start, end = end, find_instant_end(rows, end, bounds[person + 1])
            time_us, instant_mask = rows[start].time_us, _combine_masks(masks, start, end)
            if instant_mask & 1:
                if user[DEPTH] == 0:
                    user[PERSON], user[ENTERED] = person, time_us
                started_us[0], user[OUTCOME] = time_us, TIMED_OUT
            for step in range(step_count - 1, -1, -1):
                if instant_mask >> step & 1 and time_us <= started_us[step] + window_us:
                    for depth in range(step + 1, _advance_depth(masks, start, end, step, step_count) + 1):
                        if depth > user[DEPTH]:
                            user[DEPTH], user[LAST_STEP_TIME] = depth, time_us
                        if started_us[step] > started_us[depth]:
                            started_us[depth], last_step_us[depth] = started_us[step], time_us
            if user[DEPTH] == step_count:
                # Every entry since the last exit whose window includes `time_us` also converts. The earliest counts.
                while not masks[earliest_entry] & 1 or rows[earliest_entry].time_us + window_us < time_us:
                    earliest_entry += 1
                user[OUTCOME], user[STARTED] = CONVERTED, rows[earliest_entry].time_us
                user[STEPS_TAKEN] = step_count
                # Only the last step of a sequential funnel can be a purchase step.
                user[STEP_TIMES + step_count - 1] = time_us
            elif instant_mask >> FIRST_EXIT_BIT:
                if time_us <= started_us[0] + window_us:
                    user[OUTCOME] = get_exit_outcome(instant_mask)
                for depth in range(step_count):
                    started_us[depth] = MIN_TIME_US
                earliest_entry = end
        if 0 < user[DEPTH] < step_count:
            for depth in range(1, step_count):
                if started_us[depth] != MIN_TIME_US and as_of_us <= started_us[depth] + window_us:
                    user[OUTCOME], user[STARTED] = PENDING, started_us[depth]
                    user[STEPS_TAKEN], user[LAST_STEP_TIME] = depth, last_step_us[depth]
                    user[DEADLINE] = started_us[depth] + window_us
        user_count += user[DEPTH] > 0
    return user_count
