"""Complete the stored erasure requests, whichever process stored them. It is safe to repeat after any failure."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import msgspec

from stream.admin.erasure.kafka_topics import (
    RemainingTopic,
    erase_dead_letters,
    list_remaining_topics,
    trim_archived_inputs,
)
from stream.admin.erasure.raw_records import erase_from_archive, erase_from_topics, list_input_topics
from stream.admin.temporary_worker import ensure_worker
from stream.broker.base import Broker
from stream.broker.kafka.broker import KafkaBroker
from stream.broker.sqlite.broker import try_lock_file
from stream.broker.topic_epochs import refresh_topic_ids
from stream.client.erasure_filter import ErasureFilter
from stream.client.progress import GenerationProgress, read_progress
from stream.client.shard_queries import query_shards, read_erasure_requests
from stream.common.async_tasks import run_concurrently
from stream.config.settings import Settings
from stream.engine.erasure import ErasureRequest
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.queries import IDENTITY_LINKS_QUERY
from stream.protocol.records import TopicPartition
from stream.store.archive import Archive
from stream.store.base import Store
from stream.store.sqlite import SqliteStore

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.3


@dataclass(frozen=True)
class PurgedRequests:
    """The `requests` that every generation has purged, and the live generation's `progress` after that."""

    requests: list[ErasureRequest]
    progress: GenerationProgress


@dataclass
class RawErasureResult:
    # None if no archive is configured.
    archived_count: int | None = None
    # The remaining fields apply only to Kafka.
    dead_letter_count: int | None = None
    trimmed_topics: list[str] = field(default_factory=list)
    remaining_topics: list[RemainingTopic] = field(default_factory=list)


@asynccontextmanager
async def ensure_workers(
    settings: Settings, broker: Broker, store: Store, catalog: Catalog
) -> AsyncIterator[None]:
    """Run a temporary worker for each generation of `catalog` that has none, until the block exits."""
    async with AsyncExitStack() as stack:
        for number in catalog.generations:
            await stack.enter_async_context(ensure_worker(settings, broker, store, number))
        yield


async def wait_until_purged(broker: Broker, store: Store, catalog: Catalog) -> PurgedRequests:
    """Return the requests once every generation has purged them all, including those that late links add."""
    # Query responses contain person ids, and the reports of live checks can quote records.
    message_topics = [broker.names.qualify_name(name) for name in ("answers", "live-checks")]
    message_ranges = await broker.get_offset_ranges(await broker.list_partitions(message_topics))
    requests = await read_erasure_requests(broker)
    while True:
        await run_concurrently(
            *(
                _wait_for_purge(broker, store, generation, len(requests))
                for generation in catalog.generations.values()
            )
        )
        progress = await wait_for_backlog(broker, catalog.get_generation())
        await run_concurrently(
            *(_flush_shards(broker, generation) for generation in catalog.generations.values())
        )
        purged_count, requests = len(requests), await read_erasure_requests(broker)
        if len(requests) == purged_count:
            break
    await broker.trim_partitions(
        {partition: offsets.stop for partition, offsets in message_ranges.items() if offsets}
    )
    return PurgedRequests(requests, progress)


async def erase_raw_records(
    settings: Settings, broker: Broker, store: Store, catalog: Catalog, purged: PurgedRequests
) -> RawErasureResult:
    """Erase the records that `purged` covers from the archive, and from the public topics as far as possible.

    Return what was erased and what remains.
    """
    erasure_filter, result = ErasureFilter(catalog, purged.requests), RawErasureResult()
    archive = Archive(settings.archive, catalog.token) if settings.archive else None
    async with AsyncExitStack() as stack:
        if settings.is_embedded:
            await stack.enter_async_context(_lock_erasure(settings))
            await erase_from_topics(broker, catalog, erasure_filter, purged.progress.positions)
        if isinstance(store, SqliteStore):
            await asyncio.to_thread(store.database.truncate_wal)
        if archive:
            result.archived_count = await _erase_archive(broker, catalog, archive)
    if isinstance(broker, KafkaBroker):
        topics = [*list_input_topics(catalog), broker.names.qualify_name("transitions")]
        offset_ranges = await broker.get_offset_ranges(await broker.list_partitions(topics))
        end_offsets = {
            partition: purged.progress.end_offsets.get(partition, offsets.stop)
            for partition, offsets in offset_ranges.items()
        }
        result.dead_letter_count = await erase_dead_letters(broker)
        if settings.archive:
            # The files of a recreated topic's predecessor have the same offsets, but other records.
            topic_epochs = (await refresh_topic_ids(broker, catalog, list_input_topics(catalog))).topic_epochs
            current_archive = Archive(settings.archive, catalog.token, topic_epochs)
            result.trimmed_topics = await trim_archived_inputs(broker, catalog, current_archive)
        result.remaining_topics = await list_remaining_topics(broker, end_offsets)
    return result


async def _erase_archive(broker: Broker, catalog: Catalog, archive: Archive) -> int:
    """Erase all requests from `archive`, and return the number of erased records."""
    erased_count = applied_count = 0
    # A rewritten file can have replaced a concurrent rewrite for a newer request.
    while len(requests := await read_erasure_requests(broker)) > applied_count:
        erased_count += await asyncio.to_thread(erase_from_archive, archive, ErasureFilter(catalog, requests))
        applied_count = len(requests)
    return erased_count


@asynccontextmanager
async def _lock_erasure(settings: Settings) -> AsyncIterator[None]:
    """Exclude the other erasures of the data directory. SQLite fails one of two concurrent WAL truncations."""
    with (settings.embedded_directory / "forget.lock").open("ab") as lock_file:
        while not try_lock_file(lock_file):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
        yield


async def wait_for_backlog(broker: Broker, generation: Generation) -> GenerationProgress:
    """Return the progress of `generation` once its input backlog, which may hold an identity link, is routed."""
    initial = await read_progress(broker, generation)
    if not initial.input_lag:
        return initial
    logger.info("waiting for the %s records that were sent before this request", f"{initial.input_lag:,}")

    def is_routed(progress: GenerationProgress) -> bool:
        return all(progress.positions[partition] >= end for partition, end in initial.end_offsets.items())

    return await _wait_for_progress(broker, generation, is_routed)


async def _flush_shards(broker: Broker, generation: Generation) -> None:
    """Wait until the rows that shards forwarded before their purge have been dropped, and trim them."""
    shards = range(generation.rules.shards)
    # A query makes a shard extend its snapshot, which supersedes its earlier records.
    await query_shards(
        broker, generation, IDENTITY_LINKS_QUERY, dict.fromkeys(shards, msgspec.msgpack.encode([]))
    )
    progress = await read_progress(broker, generation)
    topic = broker.names.get_generation_topic("shards", generation.number)
    await broker.trim_partitions(
        {TopicPartition(topic, shard): progress.shards[shard].track.snapshot_offset for shard in shards}
    )


async def _wait_for_purge(broker: Broker, store: Store, generation: Generation, request_count: int) -> None:
    """Wait until every shard has purged `request_count` requests, and `store` has the resulting aggregates."""
    purged = await _wait_for_progress(broker, generation, lambda progress: progress.has_purged(request_count))

    # The first publication after an erasure includes every row that the erasure changed.
    def is_published(progress: GenerationProgress) -> bool:
        return all(
            current.track.is_published or current.track.version > at_purge.track.version
            for at_purge, current in zip(purged.shards, progress.shards, strict=True)
        )

    published = await _wait_for_progress(broker, generation, is_published)
    while not await asyncio.to_thread(published.is_stored, store):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL_S)


async def _wait_for_progress(
    broker: Broker, generation: Generation, condition: Callable[[GenerationProgress], bool]
) -> GenerationProgress:
    while not condition(progress := await read_progress(broker, generation)):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL_S)
    return progress
