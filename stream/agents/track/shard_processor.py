"""Apply the records of one shard to its state, and produce the resulting outputs. It does no I/O."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stream.agents.track.aggregate_publisher import AggregatePublisher
from stream.agents.track.query_handlers import execute_query
from stream.columnar.jit import Ints
from stream.common.clock import SYSTEM_CLOCK, Clock
from stream.common.throttle import Throttle
from stream.common.time import MIN_TIME_US
from stream.engine.erasure import TOMBSTONE_FORMAT, Tombstones
from stream.engine.fold import HistoryVersion
from stream.engine.late_links import derive_erasure_requests
from stream.engine.shard import Shard
from stream.engine.state.event_history import FIRST_ROW
from stream.engine.state.uuid_migration import iter_uuid_merges
from stream.engine.transitions import TransitionBatch, TransitionCollector
from stream.errors import StateError
from stream.events.batch import EventBatch
from stream.events.validation.field_errors import merge_field_errors
from stream.protocol.aggregate_rows import RowFragment, join_fragments
from stream.protocol.checkpoints import TrackState
from stream.protocol.codec import encode_record
from stream.protocol.generation_context import GenerationContext
from stream.protocol.partitioning import pack_by_shard
from stream.protocol.queries import REPUBLISH_QUERY
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.shard_messages import (
    EventRows,
    InputCounts,
    RetainedAggregates,
    ShardMessage,
    ShardQuery,
    SnapshotHeader,
    Watermark,
    decode_messages,
    encode_messages,
    pack_rows,
)
from stream.protocol.transition_json import TransitionSerializer

# Watermarks accumulate in `shards` even without events, so the number of offsets also triggers a snapshot.
_SNAPSHOT_INTERVAL_OFFSETS = 5_000
# A jump of the event-time clock is applied in steps, which bounds memory and the size of a transaction.
_MAX_TIMEOUTS_PER_BATCH = 16_384
# Aggregating a smaller batch is mostly fixed cost, so it is deferred until the next publication.
_SMALL_BATCH_EVENTS = 1_000
# A batch this large implies a backlog. The aggregates are stale anyway, and publishing often would prolong it.
_LARGE_BATCH_EVENTS = 8_000
_BACKLOG_PUBLISH_INTERVAL_S = 3


@dataclass(frozen=True)
class ShardProcessorConfig:
    """The configuration that all shards of a worker share."""

    context: GenerationContext
    scratch_directory: Path
    snapshot_interval_rows: int
    transition_partition_count: int
    clock: Clock = SYSTEM_CLOCK


class ShardProcessor:
    """One shard in memory. It starts empty: `load_messages` and `finish_restore` bring it up to `state`."""

    def __init__(
        self, config: ShardProcessorConfig, shard_index: int, state: TrackState, tombstones: Tombstones
    ) -> None:
        context = config.context
        self.config = config
        self.shard_index = shard_index
        self.state = state
        self.tombstones = tombstones
        self.shard = Shard(context.rules, config.scratch_directory)
        self.retained_fragments: list[RowFragment] = []
        self.transition_serializer = TransitionSerializer(context.rules, context.generation.number)
        self._transition_collector = TransitionCollector(self.shard)
        self._publisher = AggregatePublisher(config.clock)
        self._long_history_throttle = Throttle(0, cooldown_factor=50, clock=config.clock)
        self._backlog_throttle = Throttle(_BACKLOG_PUBLISH_INTERVAL_S, cooldown_factor=0, clock=config.clock)
        self._is_snapshot_required = False
        self._uuid_merges = iter_uuid_merges(self.shard.history)

    @property
    def transitions_partition(self) -> TopicPartition:
        return TopicPartition(
            self.config.context.names.qualify_name("transitions"),
            self.shard_index % self.config.transition_partition_count,
        )

    def load_messages(self, messages: Iterable[ShardMessage], *, is_snapshot: bool) -> None:
        """Load `messages` without producing outputs, because their outputs are already committed."""
        for message in messages:
            if isinstance(message, EventRows):
                events = message.to_events(self.shard.rules.attribute_fields)
                self.shard.load_events(events if is_snapshot else self.tombstones.filter_erased(events))
            elif isinstance(message, RetainedAggregates):
                self.retained_fragments.append(message.fragment)

    def finish_restore(self) -> None:
        """Fold the loaded events up to the checkpoint. Raise `StateError` if any are missing."""
        state, shard = self.state, self.shard
        if shard.history.end_row != state.end_row:
            raise StateError(
                f"shard {self.shard_index} has {shard.history.end_row - FIRST_ROW:,} of its "
                f"{state.end_row - FIRST_ROW:,} events in Kafka; the internal topics require unlimited "
                "retention. Rebuild with `funnelstream replay --switch`"
            )
        shard.advance_to(HistoryVersion(state.long_history_end_row, state.long_history_as_of_us))
        shard.advance_to(HistoryVersion(state.end_row, state.as_of_us))
        shard.aggregates.add_rows(
            (key, row.data) for key, row in join_fragments(self.retained_fragments).items()
        )

    def process_records(
        self, records: Iterable[bytes], next_offset: int, *, must_flush: bool
    ) -> list[OutputBatch]:
        """Apply `records`, which end before `next_offset`, and return the outputs to commit with `state`.

        `must_flush` refolds the deferred long histories even if that is not due.
        """
        state, shard, context = self.state, self.shard, self.config.context
        is_idle = next_offset == state.next_offset
        state.next_offset = next_offset
        received_events, queries = self._decode_records(records)
        events = self.tombstones.filter_erased(received_events)
        has_erased_rows = len(events) < len(received_events)
        # These records may contain the ids of erased people, and they can be trimmed only after a snapshot.
        self._is_snapshot_required = bool(queries) or has_erased_rows
        outputs = self.forward_events(shard.add_events(events)) if len(events) else []
        if uuid_merges := next(self._uuid_merges, None):
            outputs += self.forward_events(uuid_merges)
        if has_erased_rows:
            outputs += self.extend_erasures(received_events, self.tombstones)

        event_time_us = self._compute_event_time_us()
        version = shard.get_next_version(event_time_us, _MAX_TIMEOUTS_PER_BATCH)
        collector = self._transition_collector if context.is_live else None
        if version != shard.current_version:
            shard.advance_to(version, collector, defer_aggregation=len(events) < _SMALL_BATCH_EVENTS)
        if not shard.are_long_histories_flushed and (
            must_flush or queries or self._long_history_throttle.is_due(is_idle=is_idle)
        ):
            with self._long_history_throttle.measure_run():
                shard.flush_long_histories(collector)
        state.end_row, state.as_of_us = shard.current_version
        state.long_history_end_row, state.long_history_as_of_us = shard.long_history_version

        if collector:
            outputs += self.build_transition_outputs(collector.take_batches())
        for query in queries:
            outputs.append(execute_query(context, self.shard_index, shard, query))
            if query.kind == REPUBLISH_QUERY:
                # A new publisher starts with a full publication.
                self._publisher = AggregatePublisher(self.config.clock)
                state.version = max(state.version, int(query.arguments))
        state.is_published = False
        if len(events) < _LARGE_BATCH_EVENTS or self._backlog_throttle.is_due():
            with self._backlog_throttle.measure_run():
                publication = self._publisher.publish_changes(shard, state, is_idle=is_idle)
            state.is_published &= shard.are_long_histories_flushed and version.as_of_us >= event_time_us
            outputs.append(
                OutputBatch(context.get_internal_partition("tallies", self.shard_index), publication)
            )
        outputs.append(self._extend_snapshot_if_due())
        return [output for output in outputs if output.record_count]

    def create_checkpoint(self) -> bytes:
        """Give `state` a new checkpoint id, and return it encoded."""
        self.state.checkpoint_id = uuid.uuid4().hex
        return self.state.encode()

    def forward_events(self, events: EventBatch) -> list[OutputBatch]:
        """Return the outputs that send `events`, which links and aliases caused, to their shards."""
        if not len(events):
            return []
        context = self.config.context
        rows_by_shard = pack_by_shard(events, context.rules.shards, context.rules.attribute_fields)
        return [
            OutputBatch(
                context.get_internal_partition("shards", shard),
                [encode_messages([rows]) for rows in event_rows],
            )
            for shard, event_rows in rows_by_shard.items()
        ]

    def extend_erasures(self, events: EventBatch, tombstones: Tombstones) -> list[OutputBatch]:
        """Return the outputs that request the erasure of the ids that `events` link to people in `tombstones`."""
        context = self.config.context
        # A replay reads links in another order, so it could erase an id that belongs to another user.
        requests = derive_erasure_requests(self.shard.history, events, tombstones) if context.is_live else []
        records = [encode_record(request, TOMBSTONE_FORMAT) for request in requests]
        return [OutputBatch(context.get_shared_partition("forgotten"), records)] if records else []

    def build_transition_outputs(self, batches: Iterable[TransitionBatch]) -> list[OutputBatch]:
        return [
            OutputBatch(self.transitions_partition, records.values, records.keys)
            for records in map(self.transition_serializer.serialize, batches)
        ]

    def encode_snapshot_records(self, row_indexes: Ints, snapshot_id: str) -> Iterator[bytes]:
        """Yield the history rows at `row_indexes` as records of the snapshot `snapshot_id`."""
        history = self.shard.history
        events = EventBatch(history.rows, history.ids.strings, history.attribute_sets.strings)
        for rows in pack_rows(events, row_indexes, self.shard.rules.attribute_fields):
            yield encode_messages([SnapshotHeader(snapshot_id), rows])

    def get_trim_offsets(self, first_offsets: Mapping[TopicPartition, int]) -> dict[TopicPartition, int]:
        """Return the offsets before which records are superseded, given `first_offsets` of the last commit."""
        context, state = self.config.context, self.state
        trim_offsets = {context.get_internal_partition("shards", self.shard_index): state.snapshot_offset}
        aggregate_partition = context.get_internal_partition("tallies", self.shard_index)
        if aggregate_partition in first_offsets and state.full_version == state.version:
            trim_offsets[aggregate_partition] = first_offsets[aggregate_partition]
        return trim_offsets

    def _decode_records(self, records: Iterable[bytes]) -> tuple[EventBatch, list[ShardQuery]]:
        """Return the events and queries in `records`, and apply their control messages to `state`."""
        state, event_batches, queries = self.state, [], []
        for record in records:
            for message in decode_messages(record):
                match message:
                    case EventRows():
                        event_batches.append(message.to_events(self.shard.rules.attribute_fields))
                    case Watermark():
                        state.max_event_time_us = max(state.max_event_time_us, message.max_event_time_us)
                        state.low_watermarks_us |= dict.fromkeys(
                            message.input_groups, message.low_watermark_us
                        )
                    case InputCounts():
                        state.read_count += message.read_count
                        state.rejected_count += message.rejected_count
                        state.filtered_count += message.filtered_count
                        state.field_errors = merge_field_errors(state.field_errors + message.field_errors)
                    case ShardQuery():
                        queries.append(message)
        return EventBatch.concat(event_batches), queries

    def _compute_event_time_us(self) -> int:
        """Return the greatest event time seen, limited by the low watermark of every input group."""
        low_watermarks_us = (
            self.state.low_watermarks_us.get(input_group, MIN_TIME_US)
            for input_group in range(self.shard.rules.shards)
        )
        return min(self.state.max_event_time_us, *low_watermarks_us)

    def _extend_snapshot_if_due(self) -> OutputBatch:
        """Return the history rows that the snapshot lacks, or an empty output if no snapshot is due."""
        state, records = self.state, []
        if (
            self._is_snapshot_required
            or state.end_row - state.snapshot_end_row >= self.config.snapshot_interval_rows
            or state.next_offset - state.snapshot_offset >= _SNAPSHOT_INTERVAL_OFFSETS
        ):
            new_row_indexes = np.arange(state.snapshot_end_row, state.end_row)
            records = list(self.encode_snapshot_records(new_row_indexes, state.snapshot_id))
            state.snapshot_record_count += len(records)
            state.snapshot_end_row, state.snapshot_offset = state.end_row, state.next_offset
        return OutputBatch(self.config.context.get_internal_partition("snapshots", self.shard_index), records)
