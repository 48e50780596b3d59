"""The state of the `track` stage: which shards a batch involves, and what it checkpoints. It does no I/O."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from stream.agents.session import HEARTBEAT_INTERVAL_S
from stream.agents.track.shard_processor import ShardProcessor
from stream.common.clock import SYSTEM_CLOCK, Clock
from stream.protocol.checkpoints import TrackState
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition

# The shards that a worker has in memory, by index. They outlive a session, in case the next one owns them too.
LoadedShards = dict[int, ShardProcessor]


@dataclass(frozen=True)
class ShardInput:
    processor: ShardProcessor
    records: list[bytes]
    next_offset: int
    committed_state: TrackState


@dataclass(frozen=True)
class TrackBatch:
    """The input of one `track` transaction."""

    shard_inputs: list[ShardInput]
    must_checkpoint: bool
    must_flush: bool


class TrackStage:
    """Process batches of `shards` records with `loaded_shards`."""

    def __init__(self, loaded_shards: LoadedShards, clock: Clock = SYSTEM_CLOCK) -> None:
        self._loaded_shards = loaded_shards
        self._clock = clock
        self._last_heartbeat_s = -math.inf

    def prepare_batch(
        self,
        record_batches: Iterable[RecordBatch],
        positions: Mapping[TopicPartition, int],
        *,
        must_flush: bool = False,
    ) -> TrackBatch | None:
        """Return the result of a fetch as a batch, or None if no shard has work.

        A shard has work if it has new records or unpublished changes. At a heartbeat every shard has, and also
        with `must_flush`, which refolds the deferred long histories.
        """
        now_s = self._clock.get_monotonic_s()
        if is_heartbeat := now_s - self._last_heartbeat_s > HEARTBEAT_INTERVAL_S:
            self._last_heartbeat_s = now_s
        must_checkpoint = is_heartbeat or must_flush
        records_by_shard = {
            batch.topic_partition.partition: batch.values.to_bytes() for batch in record_batches
        }
        shard_inputs = []
        for (_, shard_index), next_offset in positions.items():
            processor = self._loaded_shards[shard_index]
            state = processor.state
            if state.next_offset != next_offset or must_checkpoint or not state.is_published:
                shard_inputs.append(
                    ShardInput(processor, records_by_shard.get(shard_index, []), next_offset, state)
                )
                # Without its id, the shard cannot be mistaken for a checkpoint if the session ends uncommitted.
                processor.state = replace(
                    state, checkpoint_id="", low_watermarks_us=dict(state.low_watermarks_us)
                )
        return TrackBatch(shard_inputs, must_checkpoint, must_flush) if shard_inputs else None

    def process_batch(self, batch: TrackBatch) -> dict[int, list[OutputBatch]]:
        """Return the outputs of each shard, which must be committed with the result of `create_checkpoints`."""
        return {
            shard_input.processor.shard_index: shard_input.processor.process_records(
                shard_input.records, shard_input.next_offset, must_flush=batch.must_flush
            )
            for shard_input in batch.shard_inputs
        }

    def create_checkpoints(
        self, batch: TrackBatch, outputs_by_shard: Mapping[int, list[OutputBatch]]
    ) -> dict[int, bytes]:
        """Return the encoded state of each shard that needs a commit. The others keep their last checkpoint."""
        checkpoints = {}
        for shard_input in batch.shard_inputs:
            processor = shard_input.processor
            if (
                outputs_by_shard[processor.shard_index]
                or batch.must_checkpoint
                or processor.state != replace(shard_input.committed_state, checkpoint_id="")
            ):
                checkpoints[processor.shard_index] = processor.create_checkpoint()
            else:
                processor.state = shard_input.committed_state
        return checkpoints

    def get_trim_offsets(
        self, shard_indexes: Iterable[int], first_offsets: Mapping[TopicPartition, int]
    ) -> dict[TopicPartition, int]:
        """Return the offsets to trim to, after a commit of `shard_indexes` that wrote at `first_offsets`."""
        trim_offsets: dict[TopicPartition, int] = {}
        for shard_index in shard_indexes:
            trim_offsets |= self._loaded_shards[shard_index].get_trim_offsets(first_offsets)
        return trim_offsets
