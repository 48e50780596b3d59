"""Restore a session's shards, feed the `track` agent from the `shards` topic, and apply erasures."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stream.agents.session import FETCH_TIMEOUT_S, WorkerSession
from stream.agents.supervision import SupervisedService
from stream.agents.track.erasure import apply_next_erasure_requests, purge_replaced_records
from stream.agents.track.restore import restore_shard
from stream.agents.track.retention import RetentionEnforcer
from stream.agents.track.shard_processor import ShardProcessor, ShardProcessorConfig
from stream.agents.track.stage import LoadedShards, TrackBatch, TrackStage
from stream.agents.track.transition_migration import migrate_transitions
from stream.client.faust_channel import AgentChannel
from stream.engine.erasure import ErasureRequest
from stream.engine.fold import get_fold_version
from stream.engine.state.event_history import FIRST_ROW
from stream.protocol.checkpoints import decode_track_state
from stream.protocol.records import RecordBatch, TopicPartition

logger = logging.getLogger(__name__)


class TrackJob(NamedTuple):
    session: WorkerSession
    stage: TrackStage
    batch: TrackBatch


class TrackService(SupervisedService):
    """Consume the shards of `session` until it finishes, keeping their state in `loaded_shards`."""

    def __init__(
        self, session: WorkerSession, channel: AgentChannel[TrackJob], loaded_shards: LoadedShards
    ) -> None:
        super().__init__()
        self._session = session
        self._channel = channel
        self._loaded_shards = loaded_shards

    @SupervisedService.task
    async def _consume_shards(self) -> None:
        if not await self._load_shards():
            return
        session, loaded_shards = self._session, self._loaded_shards
        positions = {
            session.context.get_internal_partition("shards", index): loaded_shards[index].state.next_offset
            for index in session.shards
        }
        stage, retention = TrackStage(loaded_shards), RetentionEnforcer(session)
        async with session.broker.open_consumer(positions) as consumer:
            while await session.wait_for_next_batch("track"):
                previous_positions = dict(consumer.positions)
                record_batches = await consumer.fetch_batches(FETCH_TIMEOUT_S)
                erasure_requests = list(session.metadata.erasure_requests)
                # The erasure precedes the fetched records: a new link among them would lose to an erased one.
                if any(
                    processor.state.purged_erasure_count < len(erasure_requests)
                    for processor in loaded_shards.values()
                ):
                    await self._submit_batch(stage, [], previous_positions, must_flush=True)
                    await self._apply_erasure_requests(erasure_requests)
                must_evict = retention.is_due()
                await self._submit_batch(stage, record_batches, consumer.positions, must_flush=must_evict)
                if must_evict:
                    await retention.evict_inactive_people(loaded_shards, erasure_requests)

    async def _submit_batch(
        self,
        stage: TrackStage,
        record_batches: Sequence[RecordBatch],
        positions: Mapping[TopicPartition, int],
        *,
        must_flush: bool,
    ) -> None:
        if batch := stage.prepare_batch(record_batches, positions, must_flush=must_flush):
            await self._channel.submit(TrackJob(self._session, stage, batch))

    async def _apply_erasure_requests(self, erasure_requests: Sequence[ErasureRequest]) -> None:
        session, loaded_shards = self._session, self._loaded_shards
        for index in session.shards:
            while loaded_shards[index].state.applied_erasure_count < len(erasure_requests):
                loaded_shards[index] = await apply_next_erasure_requests(
                    session, loaded_shards[index], erasure_requests
                )
            if loaded_shards[index].state.purged_erasure_count < len(erasure_requests):
                await purge_replaced_records(session, loaded_shards[index])

    async def _load_shards(self) -> bool:
        """Make the loaded shards match the session's checkpoints. Return False if the session finished first."""
        session, context, loaded_shards = self._session, self._session.context, self._loaded_shards
        start_s = time.monotonic()
        transition_partitions = await session.broker.list_partitions(
            [context.names.qualify_name("transitions")]
        )
        config = ShardProcessorConfig(
            context,
            session.settings.cache_directory,
            session.settings.snapshot_every,
            len(transition_partitions),
        )
        states = {
            index: decode_track_state(session.ownership.initial_states[index, "track"])
            for index in session.shards
        }
        for index in list(loaded_shards):
            checkpoint_id = loaded_shards[index].state.checkpoint_id
            if index not in states or not checkpoint_id or checkpoint_id != states[index].checkpoint_id:
                del loaded_shards[index]
        missing_shards = [index for index in session.shards if index not in loaded_shards]
        fold_version = get_fold_version(context.rules)
        erasure_requests = list(session.metadata.erasure_requests)
        for index, state in states.items():
            if session.is_finished:
                return False
            if index in missing_shards:
                if state.end_row == FIRST_ROW and not state.snapshot_record_count and not state.next_offset:
                    # A new shard has nothing to migrate or erase.
                    state.fold_version = fold_version
                    state.applied_erasure_count = state.purged_erasure_count = len(erasure_requests)
                loaded_shards[index] = await restore_shard(
                    session.broker, config, index, state, erasure_requests
                )
            loaded_shards[index].config = config
            if loaded_shards[index].state.fold_version != fold_version:
                await self._migrate_shard(loaded_shards[index], fold_version)
        logger.info(
            "working on shards %s of generation %d; restored %d of them, with %s events, in %.1f s",
            ",".join(map(str, session.shards)),
            context.generation.number,
            len(missing_shards),
            f"{sum(loaded_shards[index].state.end_row - FIRST_ROW for index in missing_shards):,}",
            time.monotonic() - start_s,
        )
        return True

    async def _migrate_shard(self, processor: ShardProcessor, fold_version: str) -> None:
        session, index = self._session, processor.shard_index
        logger.info("shard %d was folded by another release; migrating its transitions", index)
        # An interrupted migration leaves transitions that match no release, so the version is cleared first.
        processor.state.fold_version, processor.state.is_published = "", False
        await session.commit("track", [], {index: processor.create_checkpoint()})
        if session.context.is_live:
            await migrate_transitions(session.broker, session.ownership.producers["track"], processor)
        processor.state.fold_version = fold_version
        await session.commit("track", [], {index: processor.create_checkpoint()})
