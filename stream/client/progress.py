"""Read a generation's progress from its checkpoints, and wait for it to finish its backlog."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.broker.fencing import read_checkpoints
from stream.common.async_tasks import run_concurrently
from stream.protocol.catalog import Generation
from stream.protocol.checkpoints import RouteState, TrackState, decode_route_state, decode_track_state
from stream.protocol.records import TopicPartition, flatten_offsets
from stream.store.base import Store

_STORE_POLL_INTERVAL_S = 0.2
# A poll opens connections for every shard, which takes CPU from the workers, so poll less during a backlog.
_BACKLOG_POLL_INTERVAL_S = 1
_DRAIN_POLL_INTERVAL_S = 0.25


@dataclass(frozen=True)
class ShardProgress:
    # The host and process id of the latest owner. None if the shard has never had one.
    owner: str | None
    route: RouteState
    track: TrackState
    # The number of offsets in the `shards` topic that have not been tracked.
    lag: int


@dataclass(frozen=True)
class GenerationProgress:
    generation: Generation
    shards: list[ShardProgress]
    # By input partition, the next offset to read.
    positions: dict[TopicPartition, int]
    # By input partition, the generation's stop offset if it has them, and otherwise the partition's end.
    end_offsets: dict[TopicPartition, int]

    @property
    def input_lag(self) -> int:
        """The number of input offsets that have not been routed."""
        return sum(
            max(0, end - self.positions.get(partition, end)) for partition, end in self.end_offsets.items()
        )

    @property
    def is_drained(self) -> bool:
        """Whether all input has been counted, and its transitions and aggregates are in the broker."""
        stop_offsets = self.generation.stop_offsets
        stop_time_us = stop_offsets.created_us if stop_offsets else None
        return not self.input_lag and all(
            shard.route.stop_time_us == stop_time_us
            and shard.route.is_caught_up
            and not shard.lag
            and shard.track.is_published
            for shard in self.shards
        )

    def has_purged(self, request_count: int) -> bool:
        """Return whether every shard has purged the first `request_count` erasure requests."""
        return all(shard.track.purged_erasure_count >= request_count for shard in self.shards)

    def is_stored(self, store: Store) -> bool:
        """Return whether `store` has the aggregates that had been published when this progress was read."""
        versions = store.read_versions(self.generation.number, len(self.shards))
        return all(
            version >= shard.track.version for version, shard in zip(versions, self.shards, strict=True)
        )


DrainProgressCallback = Callable[[GenerationProgress], object]


async def read_progress(broker: Broker, generation: Generation) -> GenerationProgress:
    """Return the progress of `generation` according to its latest committed checkpoints."""
    input_ranges = await broker.get_offset_ranges(await broker.list_partitions(generation.inputs))
    shard_indexes = range(generation.rules.shards)
    shard_checkpoints = await run_concurrently(
        *(read_checkpoints(broker, generation.number, shard) for shard in shard_indexes)
    )
    # Read these after the checkpoints, so that every record committed with a checkpoint counts as lag.
    shard_topic = broker.names.get_generation_topic("shards", generation.number)
    shard_partitions = [TopicPartition(shard_topic, shard) for shard in shard_indexes]
    shard_ranges = await broker.get_offset_ranges(shard_partitions, read_committed=False)

    shards = []
    positions = {partition: offsets.start for partition, offsets in input_ranges.items()}
    positions |= flatten_offsets(generation.start_offsets)
    for partition, checkpoints in zip(shard_partitions, shard_checkpoints, strict=True):
        route = decode_route_state(checkpoints["route"].state if checkpoints else b"")
        track = decode_track_state(checkpoints["track"].state if checkpoints else b"")
        owner = checkpoints["track"].owner if checkpoints else None
        shards.append(ShardProgress(owner, route, track, shard_ranges[partition].stop - track.next_offset))
        positions |= flatten_offsets(route.positions)
    # A recreated topic may have fewer partitions.
    positions = {partition: positions[partition] for partition in input_ranges}
    if generation.stop_offsets:
        end_offsets = flatten_offsets(generation.stop_offsets.offsets)
    else:
        end_offsets = {partition: offsets.stop for partition, offsets in input_ranges.items()}
    return GenerationProgress(generation, shards, positions, end_offsets)


async def has_workers(broker: Broker, generation_number: int) -> bool:
    """Return whether the generation's group has members. A killed worker counts until its session times out."""
    return bool(await broker.get_group_assignments(broker.names.get_client_id(generation_number, "workers")))


async def wait_until_stored(broker: Broker, store: Store, generation: Generation) -> GenerationProgress:
    """Wait until `generation` is drained and `store` has its aggregates. Without a worker, this never returns."""
    while True:
        progress = await read_progress(broker, generation)
        if progress.is_drained and await asyncio.to_thread(progress.is_stored, store):
            return progress
        await asyncio.sleep(_STORE_POLL_INTERVAL_S)


async def wait_until_drained(
    broker: Broker, store: Store, generation_number: int, on_progress: DrainProgressCallback | None = None
) -> GenerationProgress:
    """Wait until the generation is at its stop offsets, has completed all erasures, and has stored its aggregates.

    Return its final progress. `on_progress` is called after each poll.
    """
    erasure_partition = TopicPartition(broker.names.qualify_name("forgotten"), 0)
    while True:
        progress = await read_progress(broker, (await read_catalog(broker)).get_generation(generation_number))
        if on_progress:
            on_progress(progress)
        if progress.is_drained and await asyncio.to_thread(progress.is_stored, store):
            request_count = len(await broker.read_records(erasure_partition))
            if progress.has_purged(request_count):
                return progress
        await asyncio.sleep(_BACKLOG_POLL_INTERVAL_S if progress.input_lag else _DRAIN_POLL_INTERVAL_S)
