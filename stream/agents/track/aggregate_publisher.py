"""Decide which of a shard's aggregate rows to publish to the `tallies` topic, and when.

Aggregates are derived from the history, and a worker that acquires a shard publishes all of them. They therefore
need not be committed with every batch, and a throttle bounds the fraction of time spent publishing them.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stream.common.clock import SYSTEM_CLOCK, Clock
from stream.common.throttle import Throttle
from stream.common.time import MIN_TIME_US
from stream.engine.aggregates.aggregate_set import RowKey
from stream.engine.shard import Shard
from stream.protocol import codec
from stream.protocol.aggregate_rows import (
    AGGREGATE_FORMAT,
    STATUS_KEY,
    PublicationStatus,
    RowFragment,
    VersionedRow,
    encode_status,
    split_row,
)
from stream.protocol.checkpoints import TrackState
from stream.protocol.records import MAX_RECORD_BYTES

_MIN_PUBLISH_INTERVAL_S = 0.3
# Once the incremental publications reach this multiple of a full one's size, the next publication is full, so
# that the topic can be trimmed.
_MAX_GROWTH_FACTOR = 8
_MIN_BUDGET_BYTES = 2**20


class AggregatePublisher:
    """Publish every row at first, and then the changed rows, with high-priority tables more often."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._high_priority_throttle = Throttle(_MIN_PUBLISH_INTERVAL_S, cooldown_factor=20, clock=clock)
        self._low_priority_throttle = Throttle(_MIN_PUBLISH_INTERVAL_S, cooldown_factor=200, clock=clock)
        # The bytes that may still be published before the next full publication.
        self._budget_bytes = 0
        self._published_status: PublicationStatus | None = None
        self._complete_as_of_us = MIN_TIME_US
        # For each published row, the amount by which its version exceeds that of the last full publication.
        self._relative_versions: dict[RowKey, int] = {}

    def publish_changes(self, shard: Shard, state: TrackState, *, is_idle: bool) -> list[bytes]:
        """Return the records of the next publication, or none if it is not due, and update `state`."""
        rows, records = self._take_due_rows(shard, state, is_idle=is_idle), []
        if shard.are_aggregates_flushed and not shard.aggregates.has_changes(high_priority=False):
            self._complete_as_of_us = state.as_of_us
        if rows or (rows is not None and self._published_status != self._build_status(state)):
            state.version += 1
            self._published_status = self._build_status(state)
            versions = self._relative_versions
            versions |= dict.fromkeys(rows, state.version - state.full_version)
            # The status row comes last, and so marks the publication as complete.
            rows[STATUS_KEY] = encode_status(
                replace(self._published_status, row_count=len(versions), version_sum=sum(versions.values()))
            )
            fragments = (
                fragment
                for key, data in rows.items()
                for fragment in split_row(key, VersionedRow(state.version, data))
            )
            records = list(_encode_fragments(fragments))
            self._budget_bytes -= sum(map(len, records))
        state.is_published = not self._has_unpublished_changes(shard, state)
        return records

    def _take_due_rows(self, shard: Shard, state: TrackState, *, is_idle: bool) -> dict[RowKey, bytes] | None:
        """Return the rows to publish, which may be none, or None if no publication is due."""
        is_full_publication = self._budget_bytes <= 0
        if not is_full_publication and not (
            self._has_unpublished_changes(shard, state)
            and self._high_priority_throttle.is_due(is_idle=is_idle)
        ):
            return None
        shard.flush_aggregates()
        aggregates = shard.aggregates
        if is_full_publication:
            with self._low_priority_throttle.measure_run():
                rows = aggregates.take_all_rows()
            self._budget_bytes = max(
                _MIN_BUDGET_BYTES, (_MAX_GROWTH_FACTOR + 1) * sum(map(len, rows.values()))
            )
            state.full_version = state.version + 1
            self._relative_versions.clear()
            return rows
        with self._high_priority_throttle.measure_run():
            rows = aggregates.take_changed_rows(high_priority=True)
        if aggregates.has_changes(high_priority=False) and self._low_priority_throttle.is_due(
            is_idle=is_idle
        ):
            with self._low_priority_throttle.measure_run():
                rows |= aggregates.take_changed_rows(high_priority=False)
        return rows

    def _has_unpublished_changes(self, shard: Shard, state: TrackState) -> bool:
        return (
            not shard.are_aggregates_flushed
            or shard.aggregates.has_changes(high_priority=True)
            or shard.aggregates.has_changes(high_priority=False)
            or self._published_status != self._build_status(state)
        )

    def _build_status(self, state: TrackState) -> PublicationStatus:
        return PublicationStatus(
            state.full_version,
            state.as_of_us,
            state.read_count,
            state.rejected_count,
            state.filtered_count,
            self._complete_as_of_us,
            field_errors=state.field_errors,
        )


def _encode_fragments(fragments: Iterable[RowFragment]) -> Iterator[bytes]:
    """Yield `fragments`, in order, in records of at most `MAX_RECORD_BYTES`."""
    record_fragments: list[RowFragment] = []
    record_bytes = 0
    for fragment in fragments:
        max_fragment_bytes = len(fragment.data) + 4 * len(fragment.key.funnel) + 100
        if record_bytes + max_fragment_bytes > MAX_RECORD_BYTES:
            yield codec.encode_record(record_fragments, AGGREGATE_FORMAT)
            record_fragments, record_bytes = [], 0
        record_fragments.append(fragment)
        record_bytes += max_fragment_bytes
    yield codec.encode_record(record_fragments, AGGREGATE_FORMAT)
