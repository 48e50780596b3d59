"""The records of the `shards` and `snapshots` topics. Each record is a list of messages."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray, to_byte_array
from stream.config.rules import SHADOW_PROPERTIES
from stream.errors import StateError
from stream.events.batch import EVENT_DTYPE, EventBatch, decode_attribute_sets, encode_attribute_sets
from stream.events.validation.field_errors import FieldError
from stream.protocol import codec
from stream.protocol.aggregate_rows import RowFragment
from stream.protocol.records import MAX_RECORD_BYTES

MESSAGE_FORMAT = 1
# Reserves space in the record for the control messages that follow the rows.
_MAX_EVENT_ROWS_BYTES = MAX_RECORD_BYTES - 100_000


class EventRows(msgspec.Struct, tag="rows"):
    """Events, links and unlinks, in the layout of `EventBatch`."""

    fields: tuple[str, ...] = msgspec.field(name="fields")
    rows: memoryview = msgspec.field(name="rows")
    id_lengths: memoryview = msgspec.field(name="id_lengths")
    ids: memoryview = msgspec.field(name="ids")
    attribute_set_lengths: memoryview = msgspec.field(name="label_lengths")
    attribute_sets: memoryview = msgspec.field(name="labels")

    def to_events(self, fields: tuple[str, ...]) -> EventBatch:
        """Return a view of the rows. Raise `StateError` if they were stored with other attribute `fields`."""
        attribute_sets = StringArray.from_lengths(
            to_byte_array(self.attribute_sets), np.frombuffer(self.attribute_set_lengths, "<u4")
        )
        if self.fields != fields:
            attribute_sets = self._add_shadow_fields(attribute_sets, fields)
        return EventBatch(
            to_byte_array(self.rows).view(EVENT_DTYPE),
            StringArray.from_lengths(to_byte_array(self.ids), np.frombuffer(self.id_lengths, "<u4")),
            attribute_sets,
        )

    def _add_shadow_fields(self, attribute_sets: StringArray, fields: tuple[str, ...]) -> StringArray:
        """Return `attribute_sets` with `fields`. Older rows lack the `SHADOW_PROPERTIES`, which become empty."""
        if self.fields != tuple(name for name in fields if name not in SHADOW_PROPERTIES.values()):
            raise StateError(
                f"the stored events have the fields {self.fields}, but this release requires {fields}; "
                "rebuild them with `funnelstream replay --switch`"
            )
        columns = dict(zip(self.fields, decode_attribute_sets(attribute_sets, len(self.fields)), strict=True))
        empty_column = attribute_sets._replace(ends=attribute_sets.starts)
        return encode_attribute_sets([columns.get(name, empty_column) for name in fields])


class Watermark(msgspec.Struct, tag="progress"):
    """The event-time progress of `input_groups`. The owner of shard N routes input group N."""

    input_groups: tuple[int, ...] = msgspec.field(name="lanes")
    max_event_time_us: int = msgspec.field(name="high_us")
    # Events this old may remain in the backlog of these groups. `MAX_TIME_US` if there is no backlog.
    low_watermark_us: int = msgspec.field(name="hold_us")


class InputCounts(msgspec.Struct, tag="intake"):
    """The numbers of input records in one routed batch."""

    read_count: int = msgspec.field(name="read")
    rejected_count: int = msgspec.field(name="rejected")
    filtered_count: int = msgspec.field(name="filtered", default=0)
    # The examples are masked, since an erasure does not reach them.
    field_errors: tuple[FieldError, ...] = msgspec.field(name="field_errors", default=())


class ShardQuery(msgspec.Struct, tag="query"):
    """A request to the owner of a shard. `kind` is one of the constants in `stream.protocol.queries`."""

    id: str = msgspec.field(name="id")
    kind: str = msgspec.field(name="kind")
    arguments: bytes = msgspec.field(name="arguments")


class SnapshotHeader(msgspec.Struct, tag="series"):
    """The first message of each snapshot record. No checkpoint has the id of an unfinished snapshot."""

    snapshot_id: str = msgspec.field(name="name")


class RetainedAggregates(msgspec.Struct, tag="retired"):
    """A fragment of the aggregates of people whose histories were evicted."""

    fragment: RowFragment = msgspec.field(name="part")


ShardMessage = EventRows | Watermark | InputCounts | ShardQuery | SnapshotHeader | RetainedAggregates


def encode_messages(messages: Iterable[ShardMessage]) -> bytes:
    return codec.encode_record(list(messages), MESSAGE_FORMAT)


def decode_messages(record: bytes) -> list[ShardMessage]:
    return codec.decode_record(record, list[ShardMessage], MESSAGE_FORMAT)


def pack_rows(events: EventBatch, row_indexes: Ints, fields: tuple[str, ...]) -> Iterator[EventRows]:
    """Yield the rows of `events` at `row_indexes`, in order, as messages that each fit in a record."""
    row_count = _MAX_EVENT_ROWS_BYTES // (EVENT_DTYPE.itemsize + 32)
    while len(row_indexes):
        chunk = events.take(row_indexes[:row_count])
        id_lengths = chunk.ids.lengths.astype("<u4")
        attribute_set_lengths = chunk.attribute_sets.lengths.astype("<u4")
        chunk_bytes = chunk.rows.nbytes + int((id_lengths + 4).sum() + (attribute_set_lengths + 4).sum())
        if chunk_bytes <= _MAX_EVENT_ROWS_BYTES:
            yield EventRows(
                fields,
                chunk.rows.view(np.uint8).data,
                id_lengths.data,
                chunk.ids.to_contiguous().data.data,
                attribute_set_lengths.data,
                chunk.attribute_sets.to_contiguous().data.data,
            )
            row_indexes = row_indexes[row_count:]
        row_count = max(1, int(0.9 * len(chunk) * _MAX_EVENT_ROWS_BYTES / chunk_bytes))
