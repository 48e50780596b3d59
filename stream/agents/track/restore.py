"""Restore a shard from the broker alone: its snapshot, and then its later `shards` records."""

import asyncio
from collections.abc import Iterable, Sequence

from stream.agents.track.shard_processor import ShardProcessor, ShardProcessorConfig
from stream.broker.base import Broker
from stream.engine.erasure import ErasureRequest, Tombstones
from stream.protocol.checkpoints import TrackState
from stream.protocol.shard_messages import SnapshotHeader, decode_messages


class ShardRestorer:
    """Rebuild the processor that committed `state`, from records that the caller reads."""

    def __init__(
        self,
        config: ShardProcessorConfig,
        shard_index: int,
        state: TrackState,
        erasure_requests: Sequence[ErasureRequest],
    ) -> None:
        tombstones = Tombstones(erasure_requests[: state.applied_erasure_count], config.context.token)
        self._processor = ShardProcessor(config, shard_index, state, tombstones)
        self._snapshot_header = SnapshotHeader(state.snapshot_id)
        self._remaining_snapshot_records = state.snapshot_record_count
        # The offsets of the `shards` records that were processed after the snapshot.
        self.tail_offsets = range(state.snapshot_offset, state.next_offset)

    def load_snapshot_records(self, records: Iterable[bytes]) -> None:
        """Load the next `records` of the `snapshots` partition, skipping those outside the checkpoint."""
        for record in records:
            header, *messages = decode_messages(record)
            # Records beyond the checkpoint's count belong to a later checkpoint.
            if header == self._snapshot_header and self._remaining_snapshot_records:
                self._processor.load_messages(messages, is_snapshot=True)
                self._remaining_snapshot_records -= 1

    def load_tail_records(self, records: Iterable[bytes]) -> None:
        """Load the next `records` in `tail_offsets`, after the whole snapshot."""
        for record in records:
            self._processor.load_messages(decode_messages(record), is_snapshot=False)

    def build_processor(self) -> ShardProcessor:
        """Return the restored processor. Raise `StateError` if records were missing."""
        self._processor.finish_restore()
        return self._processor


async def restore_shard(
    broker: Broker,
    config: ShardProcessorConfig,
    shard_index: int,
    state: TrackState,
    erasure_requests: Sequence[ErasureRequest],
) -> ShardProcessor:
    """Return the processor of `shard_index` as of the checkpoint `state`, reading its records from `broker`."""
    restorer = ShardRestorer(config, shard_index, state, erasure_requests)
    if state.snapshot_record_count:
        partition = config.context.get_internal_partition("snapshots", shard_index)
        # Just after a commit, Kafka's last stable offset may not yet cover the committed records.
        offset_range = (await broker.get_offset_ranges([partition], read_committed=False))[partition]
        async for batch in broker.read_batches(partition, offset_range):
            await asyncio.to_thread(restorer.load_snapshot_records, batch.values.to_bytes())
    partition = config.context.get_internal_partition("shards", shard_index)
    async for batch in broker.read_batches(partition, restorer.tail_offsets):
        await asyncio.to_thread(restorer.load_tail_records, batch.values.to_bytes())
    return await asyncio.to_thread(restorer.build_processor)
