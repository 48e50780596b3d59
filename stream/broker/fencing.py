"""Acquire shards, and fence their previous owners so that those can never commit for them again.

A worker commits for all of its shards in one transaction per stage, under transactional ids that belong to
one *session* and are never reused. Kafka cannot know which shards those ids cover, so each shard's
checkpoints name the session that owns it. To acquire a shard:

1. Start the shard's `claim.N` producer, which fences any concurrent acquisition.
2. Read the checkpoints to find the previous session, and fence it.
3. Read the checkpoints again, since they are final only after fencing, and commit them with the new session id.

Checkpoints are records in a topic, committed with each stage's outputs. Consumer group offsets would
expire after a week of downtime, and the inputs would then be counted again.
"""

import asyncio
import os
import socket
import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from stream.broker.base import Broker, OffsetOutOfRangeError, Producer
from stream.common.async_tasks import run_concurrently
from stream.errors import StateError
from stream.protocol.checkpoints import CHECKPOINT_FORMAT, STAGES, Checkpoint, TrackState, decode_track_state
from stream.protocol.codec import decode_record, encode_record
from stream.protocol.records import OutputBatch, TopicPartition

_MAX_CONCURRENT_ACQUISITIONS = 16


@dataclass(frozen=True)
class ShardOwnership:
    """One session's fenced ownership of a set of shards."""

    session_id: str
    checkpoint_topic: str
    # By stage.
    producers: dict[str, Producer]
    # By shard and stage: the checkpointed states at acquisition.
    initial_states: dict[tuple[int, str], bytes]

    def build_checkpoint(self, shard: int, stage: str, state: bytes) -> OutputBatch:
        """Return the record that checkpoints `state` for `stage` of `shard` under this session."""
        checkpoint = Checkpoint(stage, self.session_id, f"{socket.gethostname()}:{os.getpid()}", state)
        record = encode_record(checkpoint, CHECKPOINT_FORMAT)
        return OutputBatch(TopicPartition(self.checkpoint_topic, shard), [record])


@asynccontextmanager
async def acquire_shards(
    broker: Broker, generation: int, shards: Collection[int]
) -> AsyncIterator[ShardOwnership]:
    """Fence the previous owners of `shards` in `generation`, and yield the ownership of a new session."""
    async with AsyncExitStack() as stack:
        session_id = uuid.uuid4().hex
        # These must start before a checkpoint names the session. Starting later could undo their fencing.
        producers = {
            stage: await stack.enter_async_context(
                _open_stage_producer(broker, generation, session_id, stage)
            )
            for stage in STAGES
        }
        checkpoint_topic = broker.names.get_generation_topic("checkpoints", generation)
        ownership = ShardOwnership(session_id, checkpoint_topic, producers, {})
        fenced_ids: set[str] = set()
        fencing_lock, semaphore = asyncio.Lock(), asyncio.Semaphore(_MAX_CONCURRENT_ACQUISITIONS)

        async def acquire_shard(shard: int) -> None:
            transactional_id = broker.names.get_client_id(generation, f"claim.{shard}")
            async with semaphore, broker.open_producer(transactional_id) as producer:
                checkpoints = await read_checkpoints(broker, generation, shard)
                previous_ids = {checkpoint.session_id for checkpoint in checkpoints.values()}
                async with fencing_lock:
                    await run_concurrently(
                        *(
                            fence_session(broker, generation, previous_id)
                            for previous_id in previous_ids - fenced_ids
                        )
                    )
                    fenced_ids.update(previous_ids)
                checkpoints = await read_checkpoints(broker, generation, shard, read_committed=False)
                states = ownership.initial_states
                for stage in STAGES:
                    states[shard, stage] = checkpoints[stage].state if checkpoints else b""
                await producer.commit_batches(
                    ownership.build_checkpoint(shard, stage, states[shard, stage]) for stage in STAGES
                )

        await run_concurrently(*map(acquire_shard, shards))
        yield ownership


async def fence_session(broker: Broker, generation: int, session_id: str) -> None:
    """Fence the producers of `session_id` by briefly opening others with their transactional ids."""
    for stage in STAGES:
        async with _open_stage_producer(broker, generation, session_id, stage):
            pass


async def read_checkpoints(
    broker: Broker, generation: int, shard: int, *, read_committed: bool = True
) -> dict[str, Checkpoint]:
    """Return the last committed checkpoint of `shard` by stage, or nothing if it has never had an owner.

    Without `read_committed`, wait for open transactions to end instead of stopping at the last stable offset.
    """
    partition = TopicPartition(broker.names.get_generation_topic("checkpoints", generation), shard)
    while True:
        # The owner may trim between the offset lookup and the read, in which case newer checkpoints exist.
        with suppress(OffsetOutOfRangeError):
            offset_range = await broker.get_offset_range(partition, read_committed=read_committed)
            return await _read_latest_checkpoints(broker, partition, offset_range)


async def read_track_state(broker: Broker, generation: int, shard: int) -> TrackState:
    """Return the state in the latest `track` checkpoint of `shard`, or the initial state if it has none."""
    checkpoints = await read_checkpoints(broker, generation, shard)
    return decode_track_state(checkpoints["track"].state if checkpoints else b"")


async def _read_latest_checkpoints(
    broker: Broker, partition: TopicPartition, offset_range: range
) -> dict[str, Checkpoint]:
    """Return the latest checkpoint of each stage, reading a growing tail of `offset_range` until all are found."""
    tail_length = 64
    while True:
        records = await broker.read_records(partition, offset_range[-tail_length:])
        checkpoints = (decode_record(record, Checkpoint, CHECKPOINT_FORMAT) for record in records)
        latest_by_stage = {checkpoint.stage: checkpoint for checkpoint in checkpoints}
        has_read_all = tail_length >= len(offset_range)
        if len(latest_by_stage) == len(STAGES) or (has_read_all and offset_range.start == 0):
            return latest_by_stage
        if has_read_all:
            raise StateError(
                f"the checkpoints in {partition} were deleted; rebuild with `funnelstream replay`"
            )
        tail_length *= 16


def _open_stage_producer(
    broker: Broker, generation: int, session_id: str, stage: str
) -> AbstractAsyncContextManager[Producer]:
    return broker.open_producer(broker.names.get_client_id(generation, f"{stage}.{session_id}"))
