"""Derives ids for a file's events that have no event_id, so that overlapping exports are deduplicated.

An id is a hash of the event's core fields and of the number of identical events before it in the file. Histories
store these ids, so the algorithm must not change. Counting occurrences takes 11 to 32 bytes per such event.
"""

import numpy as np

from stream.columnar.hashing import compute_stable_hash, mix_hash
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import get_byte_range
from stream.events.field_table import EVENT_ID_COLUMN, NATIVE_COLUMNS, FieldTable
from stream.events.validation.validator import EVENT_TYPES, ValidationResult

_HASHED_FIELDS = (
    *("user_id", "anonymous_id", "state", "ad", "company", "campaign", "channel", "product", "currency"),
    *("order_id", "line", "is_refund"),
)
_HASHED_COLUMNS = np.array([NATIVE_COLUMNS.index(name) for name in _HASHED_FIELDS])
_MAX_LOAD_FACTOR = 0.75


class EventIdDeriver:
    """Counts the identical events of one file in an open-addressing hash table."""

    def __init__(self) -> None:
        self._entry_count = 0
        # A slot holds a content hash, or 0. Only duplicates touch `_repeat_counts`, so most of it is never paged in.
        self._slots, self._repeat_counts = np.zeros(1, np.int64), np.zeros(1, np.uint32)

    def assign_missing_ids(self, fields: FieldTable, validation: ValidationResult) -> None:
        """Set the event_id of each accepted row that lacks one, updating `fields` and `validation`."""
        rows = np.flatnonzero(
            (validation.error_codes == 0) & (validation.used_columns & 1 << EVENT_ID_COLUMN == 0)
        )
        if not len(rows):
            return
        self._ensure_capacity(self._entry_count + len(rows))
        hashes = np.empty(len(rows), np.int64)
        type_hashes = StringArray.from_strings(EVENT_TYPES).compute_hashes()
        _hash_contents(
            *(fields.data, fields.ranges, rows, _HASHED_COLUMNS, type_hashes),
            *(validation.types, validation.used_columns, validation.times_us, validation.amounts, hashes),
        )
        self._entry_count += _mix_repeat_counts(hashes, self._slots, self._repeat_counts)
        fields.replace_fields(rows, {EVENT_ID_COLUMN: StringArray.from_hashes(hashes)})
        validation.used_columns[rows] |= 1 << EVENT_ID_COLUMN

    def _ensure_capacity(self, entry_count: int) -> None:
        if entry_count > _MAX_LOAD_FACTOR * len(self._slots):
            capacity = 1 << int(entry_count / _MAX_LOAD_FACTOR).bit_length()
            slots, repeat_counts = np.zeros(capacity, np.int64), np.zeros(capacity, np.uint32)
            _rehash_entries(self._slots, self._repeat_counts, slots, repeat_counts)
            self._slots, self._repeat_counts = slots, repeat_counts


@kernel
def _hash_contents(
    data: Bytes,
    ranges: Array,
    rows: Ints,
    columns: Ints,
    type_hashes: Ints,
    types: Bytes,
    used_columns: Ints,
    times_us: Ints,
    amounts: Ints,
    hashes: Ints,
) -> None:
    for i, row in enumerate(rows):
        content_hash = mix_hash(mix_hash(type_hashes[types[row]], times_us[row]), amounts[row])
        for key, column in enumerate(columns):
            if used_columns[row] >> column & 1:
                start, end = get_byte_range(ranges, row, column)
                content_hash = mix_hash(content_hash, compute_stable_hash(data, start, end, key))
        hashes[i] = content_hash or 1


@subkernel
def _find_slot(content_hash: int, slots: Ints) -> int:
    slot = content_hash & (len(slots) - 1)
    while slots[slot] != 0 and slots[slot] != content_hash:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _mix_repeat_counts(hashes: Ints, slots: Ints, repeat_counts: Array) -> int:
    """Mix the occurrence number into each of `hashes` that was seen before. Return the number of new hashes."""
    new_count = 0
    for i, content_hash in enumerate(hashes):
        slot = _find_slot(content_hash, slots)
        if slots[slot]:
            repeat_counts[slot] += 1
            hashes[i] = mix_hash(content_hash, np.int64(repeat_counts[slot]))
        else:
            slots[slot], new_count = content_hash, new_count + 1
    return new_count


@kernel
def _rehash_entries(old_slots: Ints, old_repeat_counts: Array, slots: Ints, repeat_counts: Array) -> None:
    for old_slot, content_hash in enumerate(old_slots):
        if content_hash:
            slot = _find_slot(content_hash, slots)
            slots[slot] = content_hash
            if old_repeat_counts[old_slot]:
                repeat_counts[slot] = old_repeat_counts[old_slot]
