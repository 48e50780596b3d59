"""The deep audit: recompute the aggregates from each shard's history, and from the input topics."""

import asyncio
import logging
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from stream.agents.leader.shard_row_cache import ShardRowCache
from stream.agents.leader.store_audit import format_row_key
from stream.agents.route.receipt_times import OriginalReceiptTimes
from stream.agents.route.router import Router
from stream.agents.track.restore import restore_shard
from stream.agents.track.shard_processor import ShardProcessorConfig
from stream.broker.base import Broker, OffsetOutOfRangeError
from stream.broker.fencing import read_track_state
from stream.client.progress import GenerationProgress, read_progress
from stream.client.shard_queries import query_shards, read_erasure_requests
from stream.config.settings import Settings
from stream.engine.aggregates.aggregate_set import AggregateSet, RowKey
from stream.engine.erasure import Tombstones
from stream.engine.measures.outcomes import DUPLICATES
from stream.engine.shard import Shard
from stream.errors import ServerError
from stream.protocol.aggregate_rows import STATUS_KEY, ShardRows
from stream.protocol.audit import Discrepancy
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.checkpoints import CHECKPOINT_FORMAT, Checkpoint, TrackState, decode_track_state
from stream.protocol.codec import decode_record
from stream.protocol.generation_context import GenerationContext
from stream.protocol.queries import REPUBLISH_QUERY
from stream.protocol.records import RecordBatch, TopicPartition, flatten_offsets
from stream.protocol.shard_messages import EventRows, decode_messages

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5
_RETRY_DELAY_S = 0.5


class _RecountSkippedError(Exception):
    """The inputs cannot be compared with the aggregates. The message is the reason."""


async def run_deep_audit(
    settings: Settings, broker: Broker, catalog: Catalog
) -> tuple[list[Discrepancy], str | None]:
    """Return the discrepancies in the live generation's published aggregates.

    The second value is the reason why the inputs were not recounted, or None if they were.
    """
    context = GenerationContext(broker.names, catalog.get_generation(), is_live=False, token=catalog.token)
    discrepancies: list[Discrepancy] = []
    has_retained_aggregates = False
    settings.cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.cache_directory) as scratch_directory:
        config = ShardProcessorConfig(context, Path(scratch_directory), settings.snapshot_every, 1)
        for shard in range(context.rules.shards):
            logger.info("recomputing shard %d", shard)
            keys, shard_has_retained = await _recompute_shard(broker, config, shard)
            discrepancies += [
                Discrepancy(
                    "tallies",
                    f"shard {shard}: {format_row_key(key)} does not match the shard's history",
                    shard,
                )
                for key in keys
            ]
            has_retained_aggregates |= shard_has_retained
        if has_retained_aggregates:
            return discrepancies, "the counts of some people were retained when their events were deleted"
        if topics := catalog.find_recreated_topics(
            context.generation.inputs, context.generation.topic_epochs
        ):
            return discrepancies, f"{topics[0]} was deleted and created again"
        try:
            keys = await _recount_inputs(settings, broker, config)
        except _RecountSkippedError as error:
            return discrepancies, str(error)
    discrepancies += [
        Discrepancy("inputs", f"{format_row_key(key)} does not match the inputs") for key in keys
    ]
    return discrepancies, None


async def request_full_publication(
    broker: Broker, generation: Generation, shards: Collection[int], above_version: int = 0
) -> None:
    """Make `shards` publish all of their rows at a version greater than `above_version`, and wait for that."""
    await query_shards(broker, generation, REPUBLISH_QUERY, dict.fromkeys(shards, b"%d" % above_version))


async def read_published_rows(
    broker: Broker, generation_number: int, shard: int, version: int | None = None
) -> ShardRows:
    """Return the rows of `shard` in the `tallies` topic as of `version`, by default the latest.

    Raise `OffsetOutOfRangeError` if `version` has been trimmed.
    """
    partition = TopicPartition(broker.names.get_generation_topic("tallies", generation_number), shard)
    offset_range = await broker.get_offset_range(partition, read_committed=version is None)
    cache, rows_at_version = ShardRowCache(), None
    async for batch in broker.read_batches(partition, offset_range):
        for index in range(len(batch.offsets)):
            cache.add_batches([batch.take(slice(index, index + 1))])
            if cache.version == version:
                rows_at_version = cache.rows_by_shard[shard]
    if version is None:
        return cache.rows_by_shard.get(shard, {})
    if rows_at_version is None:
        raise OffsetOutOfRangeError(f"version {version} of the aggregates was trimmed from {partition}")
    return rows_at_version


async def _recompute_shard(
    broker: Broker, config: ShardProcessorConfig, shard: int
) -> tuple[list[RowKey], bool]:
    """Return the keys of the rows that do not match the history, and whether `shard` has retained aggregates."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            state = await _read_published_state(broker, config.context, shard)
            published_rows = await read_published_rows(
                broker, config.context.generation.number, shard, state.version
            )
            processor = await restore_shard(broker, config, shard, state, await read_erasure_requests(broker))
        except OffsetOutOfRangeError:
            # The shard's owner trimmed the records that were being read.
            continue
        keys = _find_mismatched_rows(processor.shard.aggregates, [published_rows])
        return keys, bool(processor.retained_fragments)
    raise ServerError(
        f"shard {shard} was trimmed during each of {_MAX_ATTEMPTS} reads; retry when it is less busy"
    )


async def _read_published_state(broker: Broker, context: GenerationContext, shard: int) -> TrackState:
    """Return a checkpoint of `shard` with no unpublished aggregates. A busy shard is asked to commit one."""
    partition = context.get_internal_partition("checkpoints", shard)
    start_offset = (await broker.get_offset_range(partition)).stop
    initial_state = await read_track_state(broker, context.generation.number, shard)
    if initial_state.is_published:
        return initial_state
    await request_full_publication(broker, context.generation, [shard])
    end_offset = (await broker.get_offset_range(partition, read_committed=False)).stop
    for record in await broker.read_records(partition, range(start_offset, end_offset)):
        checkpoint = decode_record(record, Checkpoint, CHECKPOINT_FORMAT)
        if checkpoint.stage == "track":
            state = decode_track_state(checkpoint.state)
            if state.full_version > initial_state.version:
                return state
    raise OffsetOutOfRangeError(f"the requested checkpoint was trimmed from {partition}")


async def _recount_inputs(settings: Settings, broker: Broker, config: ShardProcessorConfig) -> list[RowKey]:
    """Count the inputs in one local shard, and return the keys of the published rows that differ.

    Raise `_RecountSkippedError` if the inputs behind the published rows are unknown or have expired.
    """
    context, rules = config.context, config.context.rules
    progress = await _wait_until_idle(broker, context.generation)
    available_ranges = await broker.get_offset_ranges(progress.positions)
    start_offsets = flatten_offsets(context.generation.start_offsets)
    counted_ranges = {
        partition: range(start_offsets.get(partition, 0), position)
        for partition, position in progress.positions.items()
    }
    for partition, offset_range in counted_ranges.items():
        if offset_range and offset_range.start < available_ranges[partition].start:
            raise _RecountSkippedError(f"the first records of {partition.topic} have expired")
    published_rows = [
        await read_published_rows(broker, context.generation.number, index, shard.track.version)
        for index, shard in enumerate(progress.shards)
    ]
    logger.info("recounting the inputs")
    shard = Shard(rules, config.scratch_directory)
    router = Router(context, (0,), uses_wall_clock=False, transform=settings.get_live_transform(rules))
    tombstones = Tombstones(await read_erasure_requests(broker), context.token)
    receipt_times = await OriginalReceiptTimes.read_from_dead_letters(broker)

    def count_batch(batch: RecordBatch) -> None:
        for output in router.route_batches([receipt_times.restore_times(batch)], ()):
            records, _ = output.to_string_arrays()
            for message in (message for record in records.to_bytes() for message in decode_messages(record)):
                if isinstance(message, EventRows):
                    events = tombstones.filter_erased(message.to_events(rules.attribute_fields))
                    shard.add_local_events(events)

    for partition, offset_range in counted_ranges.items():
        async for batch in broker.read_batches(partition, offset_range):
            await asyncio.to_thread(count_batch, batch)
    await asyncio.to_thread(shard.advance_to, shard.get_latest_version(progress.shards[0].track.as_of_us))
    return [
        key for key in _find_mismatched_rows(shard.aggregates, published_rows) if key.table != DUPLICATES.name
    ]


async def _wait_until_idle(broker: Broker, generation: Generation) -> GenerationProgress:
    """Return the progress once `generation` is drained and all of its shards have the same as-of time."""
    for _ in range(_MAX_ATTEMPTS):
        progress = await read_progress(broker, generation)
        if progress.is_drained and len({shard.track.as_of_us for shard in progress.shards}) == 1:
            return progress
        await asyncio.sleep(_RETRY_DELAY_S)
    raise _RecountSkippedError("events are still arriving, so no offsets are known to match the aggregates")


def _find_mismatched_rows(aggregates: AggregateSet, published_rows: Iterable[ShardRows]) -> list[RowKey]:
    """Subtract `published_rows` from `aggregates` in place, and return the keys of the rows that remain."""
    aggregates.add_rows(
        ((key, row.data) for rows in published_rows for key, row in rows.items() if key != STATUS_KEY), -1
    )
    return sorted(aggregates.take_all_rows())
