"""Assign events to steps one to one, where an event may match several steps.

This is bipartite matching by augmenting paths (Kuhn, 1955). An assigned event may move to another step but is
never unassigned, so events that are offered earlier have priority.
"""

from stream.columnar.intrinsics import count_set_bits
from stream.columnar.jit import Ints, kernel, subkernel

# The rows of `assignment`, which has a column per step: its event, and its predecessor on the augmenting path.
_EVENT, _PREDECESSOR = 0, 1
ASSIGNMENT_ROWS = 2
_UNSET = -1


@subkernel
def clear_assignment(assignment: Ints) -> None:
    for step in range(assignment.shape[1]):
        assignment[_EVENT, step] = _UNSET


@kernel
def assign_step(masks: Ints, event: int, step_mask: int, assignment: Ints) -> bool:
    """Assign `event` to a step in `step_mask`, reassigning other events if necessary. Return whether it succeeded."""
    visited = frontier = masks[event] & step_mask
    for step in range(assignment.shape[1]):
        assignment[_PREDECESSOR, step] = _UNSET
    while frontier:
        step, frontier = count_set_bits((frontier & -frontier) - 1), frontier & frontier - 1
        if assignment[_EVENT, step] == _UNSET:
            while assignment[_PREDECESSOR, step] != _UNSET:
                assignment[_EVENT, step] = assignment[_EVENT, assignment[_PREDECESSOR, step]]
                step = assignment[_PREDECESSOR, step]
            assignment[_EVENT, step] = event
            return True
        reachable = masks[assignment[_EVENT, step]] & step_mask & ~visited
        for other_step in range(assignment.shape[1]):
            if reachable >> other_step & 1:
                assignment[_PREDECESSOR, other_step] = step
        visited, frontier = visited | reachable, frontier | reachable
    return False


@kernel
def can_assign_steps(masks: Ints, start: int, end: int, step_mask: int, assignment: Ints) -> bool:
    """Return whether the events `start:end` can fill every step in `step_mask`."""
    unassigned_count = count_set_bits(step_mask)
    clear_assignment(assignment)
    for event in range(start, end):
        if end - event < unassigned_count or not unassigned_count:
            break
        unassigned_count -= assign_step(masks, event, step_mask, assignment)
    return not unassigned_count
