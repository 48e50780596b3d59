"""A worker session: one period of fenced ownership of a fixed set of shards."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from stream.agents.metadata_consumer import MetadataConsumer
from stream.agents.supervision import SupervisedService
from stream.broker.base import Broker
from stream.broker.fencing import ShardOwnership
from stream.config.settings import Settings
from stream.errors import ServerError
from stream.protocol.checkpoints import STAGES
from stream.protocol.generation_context import GenerationContext
from stream.protocol.records import OutputBatch, TopicPartition

logger = logging.getLogger(__name__)

# Bounds how long an idle stage takes to notice that its session has finished.
FETCH_TIMEOUT_S = 0.2
# An idle stage still commits at this interval, to detect fencing and to let old checkpoints be trimmed.
HEARTBEAT_INTERVAL_S = 30
_BATCH_INTERVAL_S = 0.05
_TRIM_INTERVAL_S = 10
_PARTITION_POLL_INTERVAL_S = 10

# By checkpoint partition and stage.
_CheckpointOffsets = dict[tuple[TopicPartition, str], int]


@dataclass
class WorkerSession:
    """The state that a session's services share, and the transactions through which its stages commit."""

    settings: Settings
    broker: Broker
    metadata: MetadataConsumer
    context: GenerationContext
    shards: tuple[int, ...]
    ownership: ShardOwnership
    # Every partition of the input topics at the start of the session.
    input_partitions: list[TopicPartition]
    is_cancelled: Callable[[], bool]
    _is_end_requested: bool = False
    _scheduled_trim_offsets: dict[TopicPartition, int] = field(default_factory=dict)
    _applied_trim_offsets: dict[TopicPartition, int] = field(default_factory=dict)
    _latest_checkpoint_offsets: _CheckpointOffsets = field(default_factory=dict)
    _safe_trim_offsets: _CheckpointOffsets = field(default_factory=dict)
    _batch_start_times_s: dict[str, float] = field(default_factory=dict)

    @property
    def is_leader(self) -> bool:
        return 0 in self.shards

    @property
    def is_finished(self) -> bool:
        return self._is_end_requested or self.is_cancelled()

    def request_end(self) -> None:
        """Make the stages return after their current batches, so that the worker starts a new session."""
        self._is_end_requested = True

    async def wait_for_next_batch(self, stage: str, interval_s: float = _BATCH_INTERVAL_S) -> bool:
        """Wait until `interval_s` after the last batch of `stage` began, so that light traffic forms batches.

        Return False if the session has finished.
        """
        await asyncio.sleep(self._batch_start_times_s.get(stage, 0) + interval_s - time.monotonic())
        self._batch_start_times_s[stage] = time.monotonic()
        return not self.is_finished

    async def commit(
        self,
        stage: str,
        outputs: Iterable[OutputBatch],
        states: Mapping[int, bytes],
        group_offsets: Mapping[TopicPartition, int] | None = None,
    ) -> dict[TopicPartition, int]:
        """Commit `outputs` and a checkpoint for each shard in `states` in one transaction of `stage`.

        Return the first offset written to each partition. `group_offsets` are only for lag monitoring tools.
        """
        producer = self.ownership.producers[stage]
        checkpoints = [
            self.ownership.build_checkpoint(shard, stage, state) for shard, state in states.items()
        ]
        group = self.broker.names.get_client_id(self.context.generation.number, stage)
        # An open transaction hides every later record, including the other stage's newer checkpoints. Trimming
        # must therefore retain the checkpoints that were current before each stage's last commit began.
        previous_offsets = {
            partition: _get_min_stage_offset(self._latest_checkpoint_offsets, partition)
            for partition, *_ in checkpoints
        }
        first_offsets = await producer.commit_batches([*outputs, *checkpoints], group_offsets, group)
        for partition, previous_offset in previous_offsets.items():
            self._latest_checkpoint_offsets[partition, stage] = first_offsets[partition]
            self._safe_trim_offsets[partition, stage] = previous_offset
            self._scheduled_trim_offsets[partition] = _get_min_stage_offset(
                self._safe_trim_offsets, partition
            )
        if producer.needs_rotation:
            self.request_end()
        return first_offsets

    def schedule_trim(self, start_offsets: Mapping[TopicPartition, int]) -> None:
        """Let the next `trim_topics` delete the records before `start_offsets`."""
        self._scheduled_trim_offsets |= start_offsets

    async def trim_topics(self) -> None:
        """Apply the scheduled trims. After a failure, log a warning and leave them scheduled."""
        start_offsets = {
            partition: offset
            for partition, offset in self._scheduled_trim_offsets.items()
            if offset > self._applied_trim_offsets.get(partition, 0)
        }
        try:
            await self.broker.trim_partitions(start_offsets)
            self._applied_trim_offsets |= start_offsets
        except ServerError as error:
            logger.warning("cannot trim the internal topics, which will grow: %s", error)


class SessionMaintenanceService(SupervisedService):
    """The periodic tasks of a session."""

    def __init__(self, session: WorkerSession) -> None:
        super().__init__()
        self._session = session

    @SupervisedService.task
    async def _trim_topics(self) -> None:
        async for _ in self.itertimer(_TRIM_INTERVAL_S, name="trim"):
            await self._session.trim_topics()

    @SupervisedService.timer(_PARTITION_POLL_INTERVAL_S)
    async def _detect_new_partitions(self) -> None:
        """End the session if an input topic has gained partitions, so that the next session reads them."""
        session = self._session
        if (
            await session.broker.list_partitions(session.context.generation.inputs)
            != session.input_partitions
        ):
            session.request_end()


def _get_min_stage_offset(offsets: _CheckpointOffsets, partition: TopicPartition) -> int:
    return min(offsets.get((partition, stage), 0) for stage in STAGES)
