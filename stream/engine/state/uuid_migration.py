"""Merge the people who are stored under a UUID with upper-case letters into its lower-case form.

Their new events arrive in lower case, and would otherwise start a second person.
"""

from collections.abc import Iterator

import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.common.time import MIN_TIME_US
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.events.batch import EVENT_DTYPE, LINK, MERGE, UNLINK, EventBatch
from stream.events.person_ids import to_lowercase_uuids

# Bounds the events that one transaction forwards.
_IDS_PER_BATCH = 16_384


def iter_uuid_merges(history: EventHistory) -> Iterator[EventBatch]:
    """Yield the rows to send for the people of `history` who are not merged yet. Sending them twice is harmless."""
    for start in range(0, history.ids.size, _IDS_PER_BATCH):
        people = np.arange(start, min(start + _IDS_PER_BATCH, history.ids.size))
        is_merged = history.rows["attribute_set_id"][history.people["link"][people]] == MERGE
        people = people[(history.people["length"][people] > 0) & ~is_merged]
        ids = history.ids.strings.take(people).to_contiguous()
        people = people[to_lowercase_uuids(ids).starts != ids.starts]
        if len(people):
            yield _build_merges(history, people)


def _build_merges(history: EventHistory, people: Ints) -> EventBatch:
    """Return a merge for each of the sorted `people`, and their links with both ids in lower case."""
    rows = history.rows.take(history.find_rows(people, np.full(len(people), FIRST_ROW)))
    rows = rows.compress(rows["attribute_set_id"] != UNLINK)
    merges = np.zeros(len(people), EVENT_DTYPE)
    merges["attribute_set_id"], merges["person"], merges["other"] = MERGE, people, people
    # A merge has its person's last event time, so a tombstone covers it only together with all of their events.
    merges["time_us"] = MIN_TIME_US
    np.maximum.at(merges["time_us"], np.searchsorted(people, rows["person"]), rows["time_us"])
    links = rows.compress(rows["attribute_set_id"] == LINK)
    events = history.to_events(np.concatenate([links, merges], dtype=EVENT_DTYPE)).to_contiguous()
    # The original ids follow the lower-case ones.
    events.rows["person"][len(links) :] += events.ids.size
    return EventBatch(
        events.rows, StringArray.concat([to_lowercase_uuids(events.ids), events.ids]), events.attribute_sets
    )
