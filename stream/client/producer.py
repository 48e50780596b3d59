"""Send the events of files to the input topics, at full speed or paced by their timestamps."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stream.broker import open_broker
from stream.broker.base import Broker
from stream.broker.catalog_repository import find_catalog
from stream.client.bootstrap import get_input_topics
from stream.client.erasure_filter import read_erasure_filter
from stream.columnar.jit import Bytes, Ints
from stream.columnar.string_array import StringArray
from stream.common.time import SECOND_US
from stream.config.settings import Settings
from stream.errors import InputError
from stream.events.readers.event_reader import DEFAULT_TOPICS, NativeRecordChunk, RejectedRecord
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec

logger = logging.getLogger(__name__)

# Playback sorts the events, so it holds all of them in memory, and briefly two copies.
MAX_PLAYBACK_BYTES = 4 * 2**30
_MAX_PLAYBACK_BATCH_RECORDS = 50_000
_PLAYBACK_TICK_S = 0.02


@dataclass
class SendResult:
    sent: int = 0
    rejected: int = 0
    filtered: int = 0


class _InputBatch(NamedTuple):
    values: StringArray
    keys: StringArray
    # Indexes into `DEFAULT_TOPICS`.
    types: Bytes
    times_us: Ints

    def take(self, indexes: Ints) -> _InputBatch:
        return _InputBatch(
            self.values.take(indexes), self.keys.take(indexes), self.types[indexes], self.times_us[indexes]
        )


async def send_chunks(
    settings: Settings,
    chunks: Iterator[NativeRecordChunk],
    on_reject: Callable[[RejectedRecord], object],
    speed: float | None = None,
    post_records: Callable[[StringArray], Awaitable[list[str]]] | None = None,
) -> SendResult:
    """Send the valid records of `chunks`, call `on_reject` for each of the others, and return the counts.

    With `speed`, events are sent in timestamp order, `speed` times faster than they occurred.
    With `post_records`, which returns the reason for each record that it rejects, the broker is not used.
    """
    result = SendResult()

    def iter_valid_batches() -> Iterator[_InputBatch]:
        for chunk in chunks:
            for rejected_record in chunk.iter_rejected_records():
                on_reject(rejected_record)
            result.sent += chunk.records.size
            result.rejected += len(chunk.rejected)
            result.filtered += chunk.filtered
            yield _InputBatch(chunk.records, chunk.keys, chunk.types, chunk.times_us)

    valid_batches = iter_valid_batches()
    batches = _prefetch_batches(valid_batches) if speed is None else _play_back_batches(valid_batches, speed)
    if post_records:
        reasons = [reason async for batch in batches for reason in await post_records(batch.values)]
        for reason in reasons:
            on_reject(RejectedRecord("by the server", reason, b""))
        result.sent -= len(reasons)
        result.rejected += len(reasons)
        return result
    broker = open_broker(settings)
    # Read first, so that an unreadable file fails before any topic is created.
    batch = await anext(batches, None)
    partitions, partition_ranges = await _prepare_input_topics(broker, settings)
    # On Kafka, a producer may not be allowed to read the tombstones.
    erasure_filter = None
    if settings.is_embedded and await find_catalog(broker):
        erasure_filter = await read_erasure_filter(broker)
    async with broker.open_producer() as producer:
        while batch is not None:
            outputs = _partition_batch(batch, partitions, partition_ranges)
            await producer.send_batches(
                map(erasure_filter.filter_output, outputs) if erasure_filter else outputs
            )
            batch = await anext(batches, None)
    return result


async def _prefetch_batches(batches: Iterator[_InputBatch]) -> AsyncIterator[_InputBatch]:
    loop = asyncio.get_running_loop()
    next_batch = loop.run_in_executor(None, next, batches, None)
    while (batch := await next_batch) is not None:
        next_batch = loop.run_in_executor(None, next, batches, None)
        yield batch


async def _play_back_batches(batches: Iterator[_InputBatch], speed: float) -> AsyncIterator[_InputBatch]:
    """Yield the records of `batches` in timestamp order, each when it is due at `speed` times real time."""
    records = await asyncio.to_thread(_concat_batches, batches)
    if records is None:
        return
    order = np.argsort(records.times_us, kind="stable")
    due_s = (records.times_us[order] - records.times_us[order[0]]) / SECOND_US / speed
    logger.info("playing back %s events over %s s", f"{len(order):,}", f"{due_s[-1]:,.0f}")
    yield records.take(order[:1])
    sent_count, start_s = 1, time.monotonic()
    while sent_count < len(order):
        await asyncio.sleep(max(0, start_s + due_s[sent_count] - time.monotonic()) + _PLAYBACK_TICK_S)
        due_count = int(due_s.searchsorted(time.monotonic() - start_s, side="right"))
        for start in range(sent_count, due_count, _MAX_PLAYBACK_BATCH_RECORDS):
            yield records.take(order[start : min(start + _MAX_PLAYBACK_BATCH_RECORDS, due_count)])
        sent_count = due_count


def _concat_batches(batches: Iterator[_InputBatch]) -> _InputBatch | None:
    """Return `batches` as one, or None if they are empty. Raise `InputError` above `MAX_PLAYBACK_BYTES`."""
    loaded_batches, total_bytes = [], 0
    for batch in batches:
        total_bytes += len(batch.values.data)
        if total_bytes > MAX_PLAYBACK_BYTES:
            raise InputError(
                f"--speed supports up to {MAX_PLAYBACK_BYTES >> 30} GB of JSON; split the events by date"
            )
        loaded_batches.append(batch)
    if not total_bytes:
        return None
    values, keys, types, times_us = zip(*loaded_batches, strict=True)
    return _InputBatch(
        StringArray.concat(values), StringArray.concat(keys), np.concatenate(types), np.concatenate(times_us)
    )


async def _prepare_input_topics(broker: Broker, settings: Settings) -> tuple[list[TopicPartition], Ints]:
    """Create missing input topics. Return their partitions, and each event type's first index and count in those.

    A type whose default topic is not an input goes to the first input, since any input accepts any type.
    """
    catalog = await find_catalog(broker)
    inputs = (
        catalog.get_generation().inputs if catalog and not settings.inputs else get_input_topics(settings)
    )
    await broker.create_topics([TopicSpec(name, settings.shards) for name in inputs])
    partitions = await broker.list_partitions(inputs)
    partition_topics = [partition.topic for partition in partitions]
    type_topics = (
        name if name in inputs else inputs[0] for name in map(broker.names.qualify_name, DEFAULT_TOPICS)
    )
    partition_ranges = [
        (partition_topics.index(topic), partition_topics.count(topic)) for topic in type_topics
    ]
    return partitions, np.array(partition_ranges)


def _partition_batch(
    batch: _InputBatch, partitions: list[TopicPartition], partition_ranges: Ints
) -> Iterator[OutputBatch]:
    """Yield the records of `batch` by partition: the type selects the topic, and the key's hash the partition."""
    first_indexes, partition_counts = partition_ranges[batch.types].T
    partition_indexes = first_indexes + batch.keys.compute_hashes() % partition_counts
    for index in np.flatnonzero(np.bincount(partition_indexes)).tolist():
        rows = np.flatnonzero(partition_indexes == index)
        yield OutputBatch(partitions[index], batch.values.take(rows), batch.keys.take(rows))
