"""Visits: signup states that are touches for attribution, but no clicks.

A single-page application repeats its first referrer on every page view, also after a paid click. So a state with
`is_touch` is no visit if an earlier state of its session has the same `referrer_host`.
"""

import numpy as np

from stream.columnar.jit import Array
from stream.engine.state.attribute_sets import SIGNUP_STATE, AttributeSets
from stream.engine.state.timelines import Timelines
from stream.events.batch import REFERRER_BITS, TOUCH_BIT

# A longer gap between a person's signup states starts a new session.
SESSION_TIMEOUT_US = 30 * 60 * 1_000_000


def mark_touch_flags(rows: Array) -> Array:
    """Return whether each of `rows` was sent with `is_touch`."""
    has_flag: Array = rows["order_key"] & ~REFERRER_BITS == TOUCH_BIT
    return has_flag


def mark_visits(timelines: Timelines, attribute_sets: AttributeSets) -> Array:
    """Return whether each timeline row is a visit."""
    rows = timelines.rows
    is_visit = mark_touch_flags(rows)
    if not is_visit.any():
        return is_visit
    states = np.flatnonzero(attribute_sets.event_types[rows["attribute_set_id"]] == SIGNUP_STATE)
    times_us, keys = rows["time_us"][states], rows["order_key"][states]
    people = timelines.find_people(states)
    sessions = np.append(0, np.cumsum((np.diff(times_us) > SESSION_TIMEOUT_US) | (np.diff(people) != 0)))
    referred = np.flatnonzero((keys > TOUCH_BIT) & (keys <= REFERRER_BITS | TOUCH_BIT))
    groups = sessions[referred] << 32 | keys[referred] & REFERRER_BITS
    # At one timestamp, the page view of a click is first: it has the referrer, but not `is_touch`.
    order = np.lexsort((keys[referred], times_us[referred], groups))
    is_repeat = np.diff(groups[order], prepend=0) == 0
    is_visit[states[referred[order[is_repeat]]]] = False
    return is_visit
