"""Poll the pipeline's progress, which ingestion, backpressure, readiness and the metrics depend on."""

import asyncio
import logging
import math
from typing import NamedTuple

from stream.broker.catalog_repository import find_catalog
from stream.client.bootstrap import build_generation
from stream.client.progress import GenerationProgress, read_progress
from stream.errors import FunnelstreamError
from stream.protocol.catalog import Generation
from stream.protocol.records import TopicPartition
from stream.protocol.topics import TopicSpec
from stream.web.context import ServerContext

logger = logging.getLogger(__name__)

_EMBEDDED_POLL_INTERVAL_S = 0.5
# Longer, because polling Kafka opens connections for every shard.
_CLUSTER_POLL_INTERVAL_S = 5
# Kafka is meant to hold a backlog, so a cluster has no default limit.
_EMBEDDED_MAX_LAG = 1_000_000

_STARTING_REASON = "the agents are starting"
_UNREADABLE_REASON = "the log or the store cannot be read"


class PipelineSnapshot(NamedTuple):
    progress: GenerationProgress
    # For each shard, the version of the latest aggregates in the store.
    stored_versions: list[int]
    model_count: int
    forecast_count: int


class PipelineMonitor:
    """The state of the pipeline as of the last call of `poll`."""

    def __init__(self, context: ServerContext) -> None:
        self.settings = settings = context.settings
        self._broker = context.broker
        self._store = context.store
        self._max_lag = settings.max_lag or (_EMBEDDED_MAX_LAG if settings.is_embedded else None)
        # Until a worker has written the catalog, events are validated against this server's settings.
        self.live_generation: Generation = build_generation(settings, 0)
        # The partitions of the first input topic. Every input topic accepts every event type.
        self.input_partitions: list[TopicPartition] = []
        self.snapshot: PipelineSnapshot | None = None
        self.unready_reason: str | None = _STARTING_REASON
        # The number of input records that `track` has not yet processed.
        self.lag = 0
        self._empty_offset_count = math.inf

    @property
    def is_overloaded(self) -> bool:
        return self._max_lag is not None and self.lag > self._max_lag

    async def run(self) -> None:
        """Poll periodically until cancelled."""
        interval_s = _EMBEDDED_POLL_INTERVAL_S if self.settings.is_embedded else _CLUSTER_POLL_INTERVAL_S
        while True:
            await asyncio.sleep(interval_s)
            try:
                await self.poll()
            except FunnelstreamError as error:
                if self.unready_reason != _UNREADABLE_REASON:
                    logger.warning("%s", error)
                self.unready_reason = _UNREADABLE_REASON

    async def poll(self) -> None:
        """Update the public attributes. With no catalog yet, create the input topics so that ingestion can start."""
        catalog = await find_catalog(self._broker)
        if catalog is None:
            await self._create_input_topics()
            self.unready_reason = None
            return
        generation = catalog.get_generation()
        progress = await read_progress(self._broker, generation)
        if generation.number != self.live_generation.number:
            self._empty_offset_count = math.inf
        self.live_generation = generation
        self.input_partitions = [
            partition for partition in progress.positions if partition.topic == generation.inputs[0]
        ]
        self.lag = progress.input_lag + self._estimate_track_lag(progress)
        self.snapshot = await self._read_snapshot(progress)
        # On a cluster the workers are separate processes, and this server's readiness does not depend on them.
        is_starting = self.settings.is_embedded and not all(self.snapshot.stored_versions)
        self.unready_reason = _STARTING_REASON if is_starting else None

    async def _create_input_topics(self) -> None:
        topics, shard_count = self.live_generation.inputs, self.live_generation.rules.shards
        await self._broker.create_topics([TopicSpec(topic, shard_count) for topic in topics])
        self.input_partitions = await self._broker.list_partitions(topics[:1])

    async def _read_snapshot(self, progress: GenerationProgress) -> PipelineSnapshot:
        stored_versions = await asyncio.to_thread(
            self._store.read_versions, progress.generation.number, len(progress.shards)
        )
        models = TopicPartition(self._broker.names.qualify_name("models"), 0)
        forecasts = TopicPartition(self._broker.names.qualify_name("forecasts"), 0)
        offset_ranges = await self._broker.get_offset_ranges([models, forecasts])
        return PipelineSnapshot(
            progress, stored_versions, offset_ranges[models].stop, offset_ranges[forecasts].stop
        )

    def _estimate_track_lag(self, progress: GenerationProgress) -> int:
        """Return the number of records that are routed but not yet tracked.

        Routed offsets also include those with no record, such as transaction markers. Their number is measured
        whenever no shard has lag, and subtracted.
        """
        tracked_count = sum(shard.track.read_count for shard in progress.shards)
        offset_gap = sum(progress.positions.values()) - tracked_count
        if offset_gap < self._empty_offset_count or not any(shard.lag for shard in progress.shards):
            self._empty_offset_count = offset_gap
        return int(offset_gap - self._empty_offset_count)
