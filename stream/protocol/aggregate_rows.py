"""Aggregate rows, as they are published to the `tallies` topic and written to a store.

A shard publishes complete rows of absolute values under an increasing version. Writes are therefore
idempotent, and an older version never replaces a newer one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from stream.common.time import MIN_TIME_US
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet, AggregateSnapshot, RowKey
from stream.events.validation.field_errors import FieldError, merge_field_errors
from stream.protocol.codec import decode_record, encode_record

AGGREGATE_FORMAT = 1
_MAX_FRAGMENT_BYTES = 400_000
_HEADER_BYTES = 4

# The key of the last row of every publication, which holds its `PublicationStatus`.
STATUS_KEY = RowKey("(status)", "", 0)


class PublicationStatus(msgspec.Struct, frozen=True):
    # The version of the last publication that included every row. Rows with an older version are obsolete.
    full_version: int = msgspec.field(name="base")
    as_of_us: int = msgspec.field(name="as_of_us")
    read_count: int = msgspec.field(name="read")
    rejected_count: int = msgspec.field(name="rejected")
    filtered_count: int = msgspec.field(name="filtered", default=0)
    # The as-of time of the low-priority tables, which are published less often.
    complete_as_of_us: int = msgspec.field(name="whole_as_of_us", default=MIN_TIME_US)
    # The number of the shard's other rows, and the sum of the amounts by which their versions exceed
    # `full_version`. A store that has less of either has lost a write.
    row_count: int = msgspec.field(name="row_count", default=0)
    version_sum: int = msgspec.field(name="version_sum", default=0)
    # The examples are masked, since an erasure does not reach them.
    field_errors: tuple[FieldError, ...] = msgspec.field(name="field_errors", default=())


class VersionedRow(NamedTuple):
    version: int
    data: bytes


class RowFragment(NamedTuple):
    """A slice of a row that fits in one record. `data` starts with the row's fragment count."""

    key: RowKey
    number: int
    version: int
    data: bytes


ShardRows = dict[RowKey, VersionedRow]


class IncompleteRowError(Exception):
    """A row was read while its fragments were being replaced."""


def split_row(key: RowKey, row: VersionedRow) -> Iterator[RowFragment]:
    """Yield the fragments of `row` in order."""
    starts = range(0, len(row.data), _MAX_FRAGMENT_BYTES)
    header = len(starts).to_bytes(_HEADER_BYTES)
    for number, start in enumerate(starts):
        yield RowFragment(key, number, row.version, header + row.data[start : start + _MAX_FRAGMENT_BYTES])


def join_fragments(fragments: Iterable[RowFragment]) -> ShardRows:
    """Return the rows that `fragments` form. The fragments of one row must be in order.

    Raise `IncompleteRowError` if a row lacks a fragment of its current version.
    """
    fragments_by_key: dict[RowKey, list[RowFragment]] = defaultdict(list)
    for fragment in fragments:
        fragments_by_key[fragment.key].append(fragment)
    rows = {}
    for key, row_fragments in fragments_by_key.items():
        first = row_fragments[0]
        # A row that has shrunk is followed by fragments of an older version.
        payloads = [
            fragment.data[_HEADER_BYTES:] for fragment in row_fragments if fragment.version == first.version
        ]
        if len(payloads) != int.from_bytes(first.data[:_HEADER_BYTES]):
            raise IncompleteRowError
        rows[key] = VersionedRow(first.version, b"".join(payloads))
    return rows


def decode_row_fragments(record: bytes) -> list[RowFragment]:
    """Return the fragments in one `record` of the `tallies` topic."""
    return decode_record(record, list[RowFragment], AGGREGATE_FORMAT)


def encode_status(status: PublicationStatus) -> bytes:
    """Return the data of the `STATUS_KEY` row for `status`."""
    return encode_record(status, AGGREGATE_FORMAT)


def decode_status(rows: ShardRows) -> PublicationStatus:
    """Return the status in `rows`, which must include `STATUS_KEY`."""
    return decode_record(rows[STATUS_KEY].data, PublicationStatus, AGGREGATE_FORMAT)


def has_all_rows(rows: ShardRows) -> bool:
    """Return whether `rows` include a status, and every row that it describes at that version or a later one."""
    if STATUS_KEY not in rows:
        return False
    status = decode_status(rows)
    relative_versions = [row.version - status.full_version for key, row in rows.items() if key != STATUS_KEY]
    return len(relative_versions) >= status.row_count and sum(relative_versions) >= status.version_sum


def get_complete_as_of_us(shards: Collection[ShardRows]) -> int:
    """Return the time up to which every table of `shards` is complete.

    Evaluated at a later time, the tables would appear to lack recent transitions.
    """
    return min((decode_status(rows).complete_as_of_us for rows in shards), default=MIN_TIME_US)


def sum_shards(rules: Rules, shards: Collection[ShardRows]) -> AggregateSnapshot[AggregateSet]:
    """Return the sum of the aggregates and input counts of `shards`, as of the earliest shard's time."""
    aggregates = AggregateSet()
    aggregates.add_rows((key, row.data) for rows in shards for key, row in rows.items() if key != STATUS_KEY)
    statuses = [decode_status(rows) for rows in shards if STATUS_KEY in rows]
    as_of_us = min((status.as_of_us for status in statuses), default=MIN_TIME_US)
    return AggregateSnapshot(
        rules,
        aggregates,
        None if as_of_us == MIN_TIME_US else as_of_us,
        sum(status.read_count for status in statuses),
        sum(status.rejected_count for status in statuses),
        sum(status.filtered_count for status in statuses),
        field_errors=merge_field_errors(error for status in statuses for error in status.field_errors),
    )
