"""The row layout that both funnel matchers produce.

A matcher returns two matrices in timeline order: one with a row per journey, and one with a row per user who
entered the funnel. Times are in microseconds.
"""

import numpy as np

from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.config.funnel import Funnel
from stream.engine.state.attribute_sets import FIRST_EXIT_BIT
from stream.engine.state.timelines import find_first_after

PERSON = 0  # The person's index in the timelines.
ENTERED = 1
SEGMENT = 2  # A string id. A matcher writes the entry event's timeline row here, and the fold replaces it.
DEPTH = 3  # The number of steps reached, including skipped optional steps.
OUTCOME = 4
# The next three describe the converted or open attempt. A journey is one attempt, so it always has them.
# A lost user has only LAST_STEP_TIME, which is when they first reached DEPTH.
STARTED = 5
STEPS_TAKEN = 6
LAST_STEP_TIME = 7
NEXT_EVENT = 8  # If lost, the string id of the name of the first event after LAST_STEP_TIME.
LOST = 9  # For a lost journey, the time of its exit or timeout.
SKIPPED = 10  # A bit for each skipped optional step.
HELD_VALUE = 11  # The string id of the value of `Funnel.hold`.
DEADLINE = 12  # If pending, the last as-of time at which the row is valid.
# One column per step. A journey has the time of every step that it reached. A user is only guaranteed to have
# those of `Funnel.purchase_steps`, since no measure reads the others.
STEP_TIMES = 13

# The values of OUTCOME. `Funnel.exit_outcomes[i]` is `FIRST_EXIT + i`, and all from TIMED_OUT on mean lost.
PENDING, CONVERTED, TIMED_OUT, FIRST_EXIT = 0, 1, 2, 3


def get_row_width(funnel: Funnel) -> int:
    return STEP_TIMES + len(funnel.steps)


def mark_first_rows(matches: Ints) -> Array:
    """Return whether each row of `matches` is the first of its person."""
    is_first = np.ones(len(matches), np.bool_)
    np.not_equal(matches[1:, PERSON], matches[:-1, PERSON], out=is_first[1:])
    return is_first


@subkernel
def get_exit_outcome(step_mask: int) -> int:
    """Return the outcome of the first exit that is set in `step_mask`, which must have one."""
    exit_index = 0
    while not step_mask >> (FIRST_EXIT_BIT + exit_index) & 1:
        exit_index += 1
    return FIRST_EXIT + exit_index


@kernel
def fill_next_events(rows: Array, bounds: Ints, event_names: Ints, window_us: int, matches: Ints) -> None:
    """Set NEXT_EVENT in each lost row of `matches` that has an event within `window_us` after its last step."""
    for i in range(len(matches)):
        if matches[i, OUTCOME] >= TIMED_OUT:
            end, last_step_us = bounds[matches[i, PERSON] + 1], matches[i, LAST_STEP_TIME]
            index = find_first_after(rows, bounds[matches[i, PERSON]], end, last_step_us)
            if index < end and rows[index].time_us <= last_step_us + window_us:
                matches[i, NEXT_EVENT] = event_names[rows[index].attribute_set_id]
