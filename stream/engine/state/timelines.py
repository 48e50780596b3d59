"""Timelines: each person's events, deduplicated and sorted by event time regardless of arrival order."""

from typing import Any, NamedTuple

import numpy as np

from stream.columnar.hashing import mix_hash
from stream.columnar.intrinsics import prefetch
from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.engine.state.attribute_sets import PURCHASE
from stream.engine.state.event_history import EventHistory
from stream.events.batch import EVENT_DTYPE, LINK, MERGE, NO_PERSON_ID, UNLINK

_PREFETCH_DEPTH = 5


class Timelines(NamedTuple):
    """Person `i` has `rows[bounds[i]:bounds[i + 1]]`. Here a row's `previous` is its index in the history."""

    rows: Array
    bounds: Ints
    duplicate_count: int

    def compute_person_indexes(self) -> Ints:
        """Return, for each row, the index of its person in `bounds`."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def find_people(self, row_indexes: Ints) -> Ints:
        """Return the index in `bounds` of the person of each of `row_indexes`, which must be ascending."""
        people = np.empty(len(row_indexes), np.int64)
        _fill_people(self.bounds, row_indexes, people)
        return people


@kernel
def _fill_people(bounds: Ints, row_indexes: Ints, people: Ints) -> None:
    person = 0
    for i in range(len(row_indexes)):
        while bounds[person + 1] <= row_indexes[i]:
            person += 1
        people[i] = person


def build_timelines(history: EventHistory, people: Ints, end_row: int) -> Timelines:
    """Return the timelines of `people`, using only the rows of `history` before `end_row`."""
    lengths = history.people["length"][people]
    max_length = int(lengths.max(initial=0))
    rows, bounds = np.empty(lengths.sum(), EVENT_DTYPE), np.zeros(len(people) + 1, np.int64)
    duplicate_count = _fill_timelines(
        history.rows,
        history.people,
        history.attribute_sets.sort_keys,
        history.attribute_sets.event_types,
        people,
        end_row,
        np.empty((2, max_length), np.int64),
        allocate_key_set(max_length),
        rows,
        bounds,
    )
    return Timelines(rows[: bounds[-1]], bounds, duplicate_count)


def allocate_key_set(max_length: int) -> Ints:
    """Return a scratch hash set for `check_and_add_key`, sized for timelines of up to `max_length` events."""
    return np.zeros((8 * max_length + 8, 2), np.int64)


@subkernel
def get_key_set_mask(length: int) -> int:
    """Return the slot mask for a timeline of `length` events. A short one uses few slots, which stay in CPU cache."""
    slot_count = 8
    while slot_count < 4 * length:
        slot_count *= 2
    return slot_count - 1


@subkernel
def _find_slot(key_set: Ints, mask: int, epoch: int, key: Any) -> Any:
    slot = (key * 0x2545F4914F6CDD1D >> 32) & mask
    while key_set[slot, 0] == epoch and key_set[slot, 1] != key:
        slot = (slot + 1) & mask
    return slot


@subkernel
def check_and_add_key(key_set: Ints, mask: int, epoch: int, key: Any) -> bool:
    """Add `key` and return whether it was already present. A new, positive `epoch` clears the set in O(1)."""
    slot = _find_slot(key_set, mask, epoch, key)
    was_present = key_set[slot, 0] == epoch
    key_set[slot, 0], key_set[slot, 1] = epoch, key
    return bool(was_present)


@subkernel
def find_instant_end(rows: Array, start: int, end: int) -> int:
    """Return the end index, at most `end`, of the run of rows that have the timestamp of `rows[start]`."""
    index = start + 1
    while index < end and rows[index].time_us == rows[start].time_us:
        index += 1
    return index


@subkernel
def find_first_after(rows: Array, start: int, end: int, time_us: int) -> int:
    """Return the index of the first row of `rows[start:end]` that is later than `time_us`, or `end`."""
    while start < end:
        middle = (start + end) >> 1
        if rows[middle].time_us <= time_us:
            start = middle + 1
        else:
            end = middle
    return start


@subkernel
def _is_ordered_before(left: Any, right: Any, sort_keys: Array) -> Any:
    if left.time_us != right.time_us:
        return left.time_us < right.time_us
    if sort_keys[left.attribute_set_id].core_hash != sort_keys[right.attribute_set_id].core_hash:
        return sort_keys[left.attribute_set_id].core_hash < sort_keys[right.attribute_set_id].core_hash
    if left.amount != right.amount:
        return left.amount < right.amount
    if left.attribute_set_id != right.attribute_set_id:
        return sort_keys[left.attribute_set_id].full_hash < sort_keys[right.attribute_set_id].full_hash
    if left.event_key != right.event_key:
        return left.event_key < right.event_key
    return left.order_key < right.order_key


@subkernel
def _sort_newest_first(rows: Array, sort_keys: Array, order: Ints, row_count: int) -> int:
    """Merge sort the row indexes in `order[0]`, using `order[1]` as scratch. Return which one has the result."""
    is_sorted = True
    for i in range(1, row_count):
        if _is_ordered_before(rows[order[0, i - 1]], rows[order[0, i]], sort_keys):
            is_sorted = False
            break
    source, run_length = 0, 1
    while not is_sorted and run_length < row_count:
        for start in range(0, row_count, 2 * run_length):
            middle, end = min(start + run_length, row_count), min(start + 2 * run_length, row_count)
            left, right = start, middle
            for index in range(start, end):
                if left == middle or (
                    right < end
                    and _is_ordered_before(rows[order[source, left]], rows[order[source, right]], sort_keys)
                ):
                    order[1 - source, index] = order[source, right]
                    right += 1
                else:
                    order[1 - source, index] = order[source, left]
                    left += 1
        source, run_length = 1 - source, 2 * run_length
    return source


@subkernel
def _list_counted_rows(
    rows: Array, row_index: int, end_row: int, key_set: Ints, mask: int, epoch: int, order: Ints
) -> int:
    """Traverse a person's list from `row_index`, write the counted events to `order[0]`, and return their number.

    A linked anonymous id and a merged user have none. Events forwarded before an UNLINK of their source are skipped.
    """
    row_count, has_unlinks, is_root = 0, False, False
    while row_index:
        row = rows[row_index]
        if row_index < end_row:
            if row.attribute_set_id < 0:
                if row.attribute_set_id == LINK:
                    return 0
                if row.attribute_set_id == UNLINK:
                    has_unlinks = True
                    check_and_add_key(key_set, mask, epoch, np.int64(row.other))
                elif row.attribute_set_id == MERGE and not is_root:
                    # Only the newest MERGE applies.
                    if row.other != row.person:
                        return 0
                    is_root = True
            elif not (
                has_unlinks
                and row.other != NO_PERSON_ID
                and key_set[_find_slot(key_set, mask, epoch, np.int64(row.other)), 0] == epoch
            ):
                order[0, row_count] = row_index
                row_count += 1
        row_index = row.previous
    return row_count


@subkernel
def _prefetch_rows(rows: Array, people: Array, person_ids: Ints, i: int) -> None:
    """Prefetch one more list node for several people after `person_ids[i]`, since rows are scattered in memory."""
    for depth in range(_PREFETCH_DEPTH):
        row_index = people[person_ids[min(i + 4 * (_PREFETCH_DEPTH - depth), len(person_ids) - 1)]].newest
        for _ in range(depth):
            row_index = rows[np.uint32(row_index)].previous
        # A row may span two cache lines.
        prefetch(rows, row_index)
        prefetch(rows, row_index + 1)


@kernel
def _fill_timelines(
    rows: Array,
    people: Array,
    sort_keys: Array,
    event_types: Ints,
    person_ids: Ints,
    end_row: int,
    order: Ints,
    key_set: Ints,
    timeline_rows: Array,
    bounds: Ints,
) -> int:
    size = duplicate_count = 0
    for i in range(len(person_ids)):
        _prefetch_rows(rows, people, person_ids, i)
        person = people[person_ids[i]]
        mask, unlink_epoch, dedup_epoch = get_key_set_mask(person.length), 2 * i + 1, 2 * i + 2
        row_count = _list_counted_rows(rows, person.newest, end_row, key_set, mask, unlink_epoch, order)
        sorted_half = _sort_newest_first(rows, sort_keys, order, row_count)
        for j in range(row_count - 1, -1, -1):
            row = rows[order[sorted_half, j]]
            repeats_id = row.event_key != 0 and check_and_add_key(key_set, mask, dedup_epoch, row.event_key)
            # The order key covers the order, product and line. A refund is a duplicate only by its event_id.
            repeats_order = (
                row.order_key != 0
                and row.amount >= 0
                and event_types[row.attribute_set_id] == PURCHASE
                and check_and_add_key(key_set, mask, dedup_epoch, mix_hash(row.order_key, row.amount))
            )
            if repeats_id or repeats_order:
                duplicate_count += 1
            else:
                timeline_rows[size] = row
                timeline_rows[size].previous = order[sorted_half, j]
                size += 1
        bounds[i + 1] = size
    return duplicate_count
