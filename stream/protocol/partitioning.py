"""Assign people to shards, and input partitions to input groups. Stored state depends on both assignments."""

import zlib

import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.events.batch import ALIAS, EventBatch
from stream.protocol.records import TopicPartition
from stream.protocol.shard_messages import EventRows, pack_rows

# The shard that has the graph of all aliases.
_ALIAS_SHARD = 0


def compute_input_group(partition: TopicPartition, shard_count: int) -> int:
    """Return the input group of `partition`. The owner of shard N routes input group N."""
    return (zlib.crc32(partition.topic.encode()) + partition.partition) % shard_count


def compute_shards(ids: StringArray, shard_count: int) -> Ints:
    """Return the shard of each person in `ids`."""
    return ids.compute_hashes() % shard_count


def pack_by_shard(
    events: EventBatch, shard_count: int, fields: tuple[str, ...]
) -> dict[int, list[EventRows]]:
    """Return `events` as messages for each shard that has any, preserving their order."""
    row_shards = compute_shards(events.ids, shard_count).astype(np.int16)[events.rows["person"]]
    row_shards[events.rows["attribute_set_id"] <= ALIAS] = _ALIAS_SHARD
    row_indexes_by_shard = np.split(
        np.argsort(row_shards, kind="stable"), np.cumsum(np.bincount(row_shards))[:-1]
    )
    return {
        shard: list(pack_rows(events, row_indexes, fields))
        for shard, row_indexes in enumerate(row_indexes_by_shard)
        if len(row_indexes)
    }
