"""The status of a pipeline, read from the broker without using the store."""

from dataclasses import dataclass
from datetime import datetime

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.progress import read_progress
from stream.common.time import MIN_TIME_US, SECOND_US, get_current_time_us, to_datetime
from stream.engine.state.event_history import FIRST_ROW
from stream.events.validation.field_errors import FieldError, merge_field_errors
from stream.protocol.records import TopicPartition


@dataclass(frozen=True)
class ShardStatus:
    shard: int
    # The host and process id of the latest owner.
    owner: str | None
    # Whether the shard is assigned to a member of the workers' group.
    alive: bool
    rows: int
    # The number of untracked records in the `shards` topic. Each has many events.
    lag: int


@dataclass(frozen=True)
class GenerationStatus:
    number: int
    live: bool
    created: datetime
    workers: int


@dataclass(frozen=True)
class Status:
    """The pipeline's status. All fields except `generations` describe the live generation."""

    workers: int
    as_of: datetime | None
    read: int
    rejected: int
    # By input topic, the number of unread offsets.
    lag: dict[str, int]
    # The time since a model was last published. None if the topic has none.
    model_age_s: float | None
    # The number of erasure requests that at least one shard has not completed.
    forgetting: int
    shards: list[ShardStatus]
    generations: list[GenerationStatus]
    # The invalid optional fields of accepted events. The examples are masked.
    field_errors: tuple[FieldError, ...] = ()


async def read_status(broker: Broker) -> Status:
    """Return the current status. Raise `StateError` if no worker has ever run on `broker`."""
    catalog = await read_catalog(broker)
    progress = await read_progress(broker, catalog.get_generation())
    assignments = {
        number: await broker.get_group_assignments(broker.names.get_client_id(number, "workers"))
        for number in catalog.generations
    }
    assigned_shards = {shard for shards in assignments[catalog.live_number] for shard in shards}
    lag_by_topic = dict.fromkeys(progress.generation.inputs, 0)
    for partition, end_offset in progress.end_offsets.items():
        lag_by_topic[partition.topic] += max(0, end_offset - progress.positions[partition])
    model_partition = TopicPartition(broker.names.qualify_name("models"), 0)
    erasure_partition = TopicPartition(broker.names.qualify_name("forgotten"), 0)
    offset_ranges = await broker.get_offset_ranges([model_partition, erasure_partition])
    model_age_s = await _read_last_record_age_s(broker, model_partition, offset_ranges[model_partition])
    erasure_count = len(await broker.read_records(erasure_partition, offset_ranges[erasure_partition]))
    states = [shard.track for shard in progress.shards]
    as_of_us = min(state.as_of_us for state in states)
    return Status(
        workers=len(assignments[catalog.live_number]),
        as_of=None if as_of_us == MIN_TIME_US else to_datetime(as_of_us),
        read=sum(state.read_count for state in states),
        rejected=sum(state.rejected_count for state in states),
        field_errors=merge_field_errors(error for state in states for error in state.field_errors),
        lag=lag_by_topic,
        model_age_s=model_age_s,
        forgetting=erasure_count - min(state.purged_erasure_count for state in states),
        shards=[
            ShardStatus(
                index, shard.owner, index in assigned_shards, shard.track.end_row - FIRST_ROW, shard.lag
            )
            for index, shard in enumerate(progress.shards)
        ],
        generations=[
            GenerationStatus(
                number,
                number == catalog.live_number,
                to_datetime(generation.created_us),
                len(assignments[number]),
            )
            for number, generation in catalog.generations.items()
        ],
    )


async def _read_last_record_age_s(
    broker: Broker, partition: TopicPartition, offset_range: range
) -> float | None:
    batches = broker.read_batches(partition, offset_range[-1:])
    times_ms = [time_ms async for batch in batches for time_ms in batch.times_ms.tolist()]
    return max(0, get_current_time_us() - 1000 * times_ms[-1]) / SECOND_US if times_ms else None
