"""The columnar form of accepted events, which shards exchange and histories store.

A row refers to its person and its *attribute set* by index. An attribute set is one string that encodes all of an
event's descriptive fields, so each of the many events that share it costs one lookup and four bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray, copy_bytes

# The first byte of a person's id, so that user 7 and anonymous visitor 7 are distinct.
USER_PREFIX = ord("u")
ANONYMOUS_PREFIX = ord("a")
NO_PERSON_ID = -1

# Sentinel attribute set id: the anonymous `person` was linked to the user `other` at `time_us`.
LINK = -1
# Sentinel attribute set id: the events forwarded from `other` to the user `person` are retracted.
UNLINK = -2
# Sentinel attribute set id: the user `person` is counted as the user `other`, or as themselves if the two are equal.
MERGE = -3
# Sentinel attribute set id: an `alias` event, with its previous id as the user `person`.
ALIAS = -4
# Sentinel attribute set id: the anonymous id with the same text as the aliased user `person` is linked to `other`.
# It replaces the earlier IMPLIED_ALIAS of `person`.
IMPLIED_ALIAS = -5

# The `amount` of a LINK that an alias caused, and of one that applies only if there is no other. Otherwise it is 0.
ALIAS_LINK, FALLBACK_LINK = 1, 2

# Sentinel amount: a refund of all that remains of its order. It is below every valid amount.
FULL_REFUND = -(1 << 62)
# The bits of a signup state's order key: `is_touch`, and a nonzero hash of `referrer_host` if it has one. A key with
# any other bit is the hash of an order_id, which older rows have.
TOUCH_BIT, REFERRER_BITS = 1, 0xFFFF_FFFE

MAX_FIELD_BYTES = 4096

# Rows are stored as raw bytes, so the order and types of these fields must not change.
EVENT_DTYPE = np.dtype(
    [
        ("time_us", "<i8"),
        ("amount", "<i8"),  # A purchase's value or a click's cost, in millionths, or FULL_REFUND.
        ("event_key", "<i8"),  # The stable hash of event_id, or 0.
        ("order_key", "<i8"),  # A purchase's key (see `order_keys.py`), a state's (see TOUCH_BIT), or 0.
        ("person", "<i4"),
        ("other", "<i4"),  # For an event, the id that forwarded it, or NO_PERSON_ID.
        ("attribute_set_id", "<i4"),
        ("previous", "<i4"),  # The index of the person's previous row. Only a history sets it.
    ],
    align=True,
)


@dataclass(frozen=True)
class EventBatch:
    """Event rows, with the `ids` and `attribute_sets` that they index. Both may have duplicate or unused entries."""

    rows: Array
    ids: StringArray
    attribute_sets: StringArray

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def empty(cls) -> EventBatch:
        return cls(np.zeros(0, EVENT_DTYPE), StringArray.from_strings([]), StringArray.from_strings([]))

    def take(self, indexes: Array) -> EventBatch:
        """Return the rows at `indexes`, with only the ids and attribute sets that they refer to."""
        rows = self.rows.take(indexes)
        used_ids, used_sets = np.empty(2 * len(rows), np.int64), np.empty(len(rows), np.int64)
        id_map, set_map = np.zeros(self.ids.size, np.int32), np.zeros(self.attribute_sets.size, np.int32)
        id_count, set_count = _compact_references(rows, id_map, used_ids, set_map, used_sets)
        return EventBatch(
            rows, self.ids.take(used_ids[:id_count]), self.attribute_sets.take(used_sets[:set_count])
        )

    def to_contiguous(self) -> EventBatch:
        """Return this batch with its own string buffers, so that `concat` does not copy those that it shared."""
        return EventBatch(self.rows, self.ids.to_contiguous(), self.attribute_sets.to_contiguous())

    @classmethod
    def concat(cls, batches: Sequence[EventBatch]) -> EventBatch:
        if len(batches) < 2:
            return batches[0] if batches else cls.empty()
        rows = np.empty(sum(map(len, batches)), EVENT_DTYPE)
        row_count = id_count = set_count = 0
        for batch in batches:
            id_map = np.arange(batch.ids.size) + id_count
            set_map = np.arange(batch.attribute_sets.size) + set_count
            remap_rows(batch.rows, id_map, set_map, rows[row_count:])
            row_count += len(batch)
            id_count += batch.ids.size
            set_count += batch.attribute_sets.size
        ids = StringArray.concat([batch.ids for batch in batches])
        return cls(rows, ids, StringArray.concat([batch.attribute_sets for batch in batches]))


def encode_attribute_sets(fields: Sequence[StringArray]) -> StringArray:
    """Return one string per row: its value in each of `fields`, prefixed by a two-byte length."""
    lengths = sum((field.lengths for field in fields), np.full(fields[0].size, 2 * len(fields)))
    attribute_sets = StringArray.from_lengths(np.empty(lengths.sum(), np.uint8), lengths)
    cursors = attribute_sets.starts.copy()
    for field in fields:
        _append_field(field, attribute_sets.data, cursors)
    return attribute_sets


def decode_attribute_sets(attribute_sets: StringArray, field_count: int) -> list[StringArray]:
    """Return the first `field_count` columns that `encode_attribute_sets` encoded in `attribute_sets`."""
    fields, data, offsets = [], attribute_sets.data, attribute_sets.starts
    for _ in range(field_count):
        ends = offsets + 2 + data[offsets] + 256 * data[offsets + 1].astype(np.int64)
        fields.append(StringArray(data, offsets + 2, ends))
        offsets = ends
    return fields


@kernel
def _append_field(field: StringArray, data: Bytes, cursors: Ints) -> None:
    for i in range(len(cursors)):
        offset, length = cursors[i], field.ends[i] - field.starts[i]
        data[offset], data[offset + 1] = length & 255, length >> 8
        cursors[i] = copy_bytes(field.data, field.starts[i], field.ends[i], data, offset + 2)


@kernel
def remap_rows(rows: Array, id_map: Ints, set_map: Ints, target: Array) -> None:
    """Copy `rows` to the start of `target`, translating ids by `id_map` and attribute sets by `set_map`."""
    for i in range(len(rows)):
        target[i] = rows[i]
        row = target[i]
        row.person = id_map[row.person]
        if row.other != NO_PERSON_ID:
            row.other = id_map[row.other]
        if row.attribute_set_id >= 0:
            row.attribute_set_id = set_map[row.attribute_set_id]


@kernel
def _compact_references(
    rows: Array, id_map: Array, used_ids: Ints, set_map: Array, used_sets: Ints
) -> tuple[int, int]:
    """Renumber the references in `rows` densely, and return the number of `used_ids` and `used_sets` written.

    `id_map` and `set_map` start zeroed, and receive each new index plus one.
    """
    id_count = set_count = 0
    for row in rows:
        for person in (row.person, row.other):
            if person != NO_PERSON_ID and id_map[person] == 0:
                used_ids[id_count] = person
                id_count += 1
                id_map[person] = id_count
        row.person = id_map[row.person] - 1
        if row.other != NO_PERSON_ID:
            row.other = id_map[row.other] - 1
        if row.attribute_set_id >= 0:
            if set_map[row.attribute_set_id] == 0:
                used_sets[set_count] = row.attribute_set_id
                set_count += 1
                set_map[row.attribute_set_id] = set_count
            row.attribute_set_id = set_map[row.attribute_set_id] - 1
    return id_count, set_count
