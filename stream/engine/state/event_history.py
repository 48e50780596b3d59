"""The append-only log of a shard's rows, in arrival order, with a linked list per person.

Rows are immutable, so every earlier version of the history is a prefix of it.
"""

from pathlib import Path
from typing import Any

import numpy as np

from stream.columnar.growable_array import GrowableArray
from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.engine.state.attribute_sets import AttributeSets
from stream.errors import StateError
from stream.events.batch import (
    ALIAS_LINK,
    EVENT_DTYPE,
    FALLBACK_LINK,
    LINK,
    MERGE,
    NO_PERSON_ID,
    EventBatch,
    remap_rows,
)

# Row 0 is unused, so that 0 is the null row index and a zero-filled person has no rows.
FIRST_ROW = 1
MAX_ROWS = 2**31 - 1
# A person with this many rows is refolded periodically instead of in every batch.
LONG_HISTORY_ROWS = 1024

PERSON_DTYPE = np.dtype(
    [
        ("newest", np.int32),  # The head of the person's linked list.
        ("length", np.int32),
        ("link", np.int32),  # The LINK or MERGE row that names the user whom this id is counted as.
        ("long_since", np.int32),  # The row at which `length` reached LONG_HISTORY_ROWS.
    ]
)


class EventHistory:
    """A shard's rows. A person is identified by their string id in `ids`."""

    def __init__(self, attribute_sets: AttributeSets, scratch_directory: Path | None) -> None:
        self.attribute_sets = attribute_sets
        self.ids = StringDictionary(scratch_directory)
        self.end_row = FIRST_ROW
        self._rows = GrowableArray(EVENT_DTYPE, scratch_directory)
        self._people = GrowableArray(PERSON_DTYPE, scratch_directory)
        self._rows.reserve(FIRST_ROW)["other"][0] = NO_PERSON_ID

    @property
    def rows(self) -> Array:
        return self._rows.array[: self.end_row]

    @property
    def people(self) -> Array:
        return self._people.reserve(self.ids.size)[: self.ids.size]

    def reserve_growth(self, growth_factor: float) -> None:
        """Preallocate capacity for `growth_factor` times the current rows and people."""
        self._rows.preallocate(min(int(growth_factor * self.end_row), MAX_ROWS))
        self._people.preallocate(int(growth_factor * self.ids.size))
        self.ids.preallocate(growth_factor)

    def encode_events(self, events: EventBatch) -> Array:
        """Return the rows of `events`, remapped to this history's person ids and attribute set ids."""
        rows = np.empty(len(events), EVENT_DTYPE)
        person_ids = self.ids.intern_strings(events.ids)
        remap_rows(events.rows, person_ids, self.attribute_sets.add_sets(events.attribute_sets), rows)
        return rows

    def append_rows(self, rows: Array) -> None:
        """Append `rows` from `encode_events`. Raise `StateError` if the history would exceed `MAX_ROWS`."""
        if self.end_row + len(rows) > MAX_ROWS:
            raise StateError(f"a shard holds at most {MAX_ROWS:,} events; replay with a larger `shards`")
        buffer = self._rows.reserve(self.end_row + len(rows))
        self.end_row = _append_rows(
            rows, self.ids.strings, self.people, buffer, self.end_row, LONG_HISTORY_ROWS
        )

    def get_linked_users(self, people: Ints) -> Ints:
        """Return the user that each of `people` is linked to or merged into, or `NO_PERSON_ID`."""
        users: Ints = self.rows["other"][self.people["link"][people]].astype(np.int64)
        return users

    def find_rows(self, people: Ints, first_rows: Ints) -> Ints:
        """Return the sorted indexes of the rows of each `people[i]` that are at least `first_rows[i]`."""
        capacity = np.minimum(self.people["length"][people], self.end_row - first_rows).sum()
        row_indexes = np.empty(capacity, np.int64)
        row_count = _find_rows(self.rows, self.people, people, first_rows, row_indexes)
        return np.sort(row_indexes[:row_count])

    def to_events(self, rows: Array) -> EventBatch:
        """Return `rows` of this history as a self-contained batch that another history can append."""
        return EventBatch(rows, self.ids.strings, self.attribute_sets.strings).take(np.arange(len(rows)))


@subkernel
def _is_id_less(ids: StringArray, left: int, right: int) -> bool:
    left_offset, right_offset = ids.starts[left], ids.starts[right]
    while left_offset < ids.ends[left] and right_offset < ids.ends[right]:
        if ids.data[left_offset] != ids.data[right_offset]:
            return bool(ids.data[left_offset] < ids.data[right_offset])
        left_offset, right_offset = left_offset + 1, right_offset + 1
    return bool(right_offset < ids.ends[right])


@subkernel
def _is_link_preferred(ids: StringArray, link: Any, current_link: Any) -> bool:
    if (link.amount == FALLBACK_LINK) != (current_link.amount == FALLBACK_LINK):
        return bool(current_link.amount == FALLBACK_LINK)
    if link.time_us != current_link.time_us:
        return bool(link.time_us < current_link.time_us)
    return _is_id_less(ids, link.other, current_link.other)


@kernel
def _append_rows(
    new_rows: Array, ids: StringArray, people: Array, rows: Array, end_row: int, long_history_rows: int
) -> int:
    for row in new_rows:
        person = people[row.person]
        if row.attribute_set_id == LINK:
            if not person.link or _is_link_preferred(ids, row, rows[person.link]):
                person.link = end_row
            elif row.amount != ALIAS_LINK:
                # Trackers put both ids on every event. Only the earliest link ever applies, so later ones are dropped.
                continue
        elif row.attribute_set_id == MERGE:
            person.link = 0 if row.other == row.person else end_row
        rows[end_row] = row
        rows[end_row].previous = person.newest
        person.newest = end_row
        person.length += 1
        if person.length == long_history_rows:
            person.long_since = end_row
        end_row += 1
    return end_row


@kernel
def _find_rows(rows: Array, people: Array, person_ids: Ints, first_rows: Ints, row_indexes: Ints) -> int:
    row_count = 0
    for i in range(len(person_ids)):
        row_index = people[person_ids[i]].newest
        while row_index >= first_rows[i]:
            row_indexes[row_count] = row_index
            row_count += 1
            row_index = rows[row_index].previous
    return row_count
