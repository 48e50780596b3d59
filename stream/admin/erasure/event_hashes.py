"""Hash the received events that a request's time does not cover, so that they stay erased if they are read again."""

import asyncio
from collections.abc import Iterator, Sequence

import numpy as np

from stream.admin.erasure.raw_records import list_input_topics
from stream.broker.base import Broker
from stream.client.erasure_filter import ErasureFilter, decode_dead_letter
from stream.client.record_ids import RecordIds
from stream.client.shard_queries import query_later_events
from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.common.time import HOUR_US, MAX_TIME_US, get_current_time_us
from stream.engine.erasure import ErasureRequest, Tombstones, hash_events, hash_ids, hash_records
from stream.protocol.catalog import Catalog
from stream.protocol.receipt_times import compute_receipt_times
from stream.protocol.records import RecordBatch, TopicPartition


async def collect_event_hashes(broker: Broker, catalog: Catalog, ids: Sequence[str], until_us: int) -> Ints:
    """Return the distinct hashes of the events of `ids` dated after `until_us`, and of their rejected records."""
    id_hashes = hash_ids(StringArray.from_strings(ids), catalog.token).astype("<i8").tobytes()
    erasure_filter = ErasureFilter(catalog, [ErasureRequest(id_hashes, MAX_TIME_US, keeps_counts=False)])

    def hash_inputs(batch: RecordBatch) -> list[Ints]:
        received_us = compute_receipt_times(batch.times_ms, get_current_time_us())
        return [
            hashes
            for record_ids in erasure_filter.read_ids(batch.values, received_us, batch.topic_partition.topic)
            for hashes in _hash_later_events(record_ids, erasure_filter.tombstones, until_us)
        ]

    def hash_dead_letters(batch: RecordBatch) -> list[Ints]:
        dead_letters = list(map(decode_dead_letter, batch.values.to_bytes()))
        matches = [dead_letters[i] for i in np.flatnonzero(erasure_filter.match_dead_letters(dead_letters))]
        records = StringArray.from_bytes([dead_letter.original_record for dead_letter in matches])
        return [hash_records(records, catalog.token)] + [
            hashes
            for record_ids, _ in erasure_filter.read_dead_letter_ids(matches)
            for hashes in _hash_later_events(record_ids, erasure_filter.tombstones, until_us)
        ]

    # The shards have the events that were trimmed from the inputs, or that a live step changed.
    events = [
        event
        for generation in catalog.generations.values()
        for event in await query_later_events(broker, generation, ids, until_us)
    ]
    event_ids = StringArray.from_strings(person_id for person_id, _ in events)
    all_hashes = [
        hash_events(event_ids, np.array([time_us for _, time_us in events], np.int64), catalog.token)
    ]
    async for batch in broker.read_batches(TopicPartition(broker.names.qualify_name("dead-letters"), 0)):
        all_hashes += await asyncio.to_thread(hash_dead_letters, batch)
    # The inputs also have filtered events and superseded links. An event is at most an hour ahead of its receipt.
    partitions = await broker.list_partitions(list_input_topics(catalog))
    start_offsets = await broker.find_offsets_by_time(partitions, (until_us - HOUR_US) // 1000)
    for partition, available in (await broker.get_offset_ranges(start_offsets)).items():
        async for batch in broker.read_batches(partition, range(start_offsets[partition], available.stop)):
            all_hashes += await asyncio.to_thread(hash_inputs, batch)
    return np.unique(np.concatenate(all_hashes))


def _hash_later_events(record_ids: RecordIds, tombstones: Tombstones, until_us: int) -> Iterator[Ints]:
    """Yield the hashes of the events and links in `record_ids` after `until_us` that have an id in `tombstones`."""
    for rows in (record_ids.rows, record_ids.links):
        later_rows = rows[(rows["time_us"] > until_us) & (rows["time_us"] != MAX_TIME_US)]
        for column in ("person", "other"):
            rows_with_id = later_rows[later_rows[column] >= 0]
            ids = record_ids.ids.take(rows_with_id[column])
            yield hash_events(ids, rows_with_id["time_us"], tombstones.token)[
                tombstones.find_requests(ids) >= 0
            ]
