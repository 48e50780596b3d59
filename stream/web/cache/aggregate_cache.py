"""Cache a store's aggregates, and refresh them at a cost proportional to what changed.

Each poll returns an immutable snapshot, which any number of threads may read. A table is decoded on first use, and
then only the buckets that differ from its last decoded version.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import polars as pl

from stream.engine.aggregates.aggregate_set import AggregateSet, AggregateSnapshot, RowKey
from stream.engine.aggregates.table_schema import TableSchema
from stream.protocol.aggregate_rows import STATUS_KEY, ShardRows, sum_shards
from stream.protocol.catalog import Generation
from stream.store.aggregate_reader import read_complete_rows, read_generation
from stream.store.base import Store

# The encoded rows of one table, from all shards.
_RowsByBucket = dict[int, list[bytes]]
# A table and a funnel name.
_FrameKey = tuple[TableSchema, str]


class LazyAggregates:
    """An `AggregateSource` that calls `load_frame` for a table on first use, and memoizes the result.

    If `model_snapshot` is set, models are fitted from it instead of from these aggregates.
    """

    def __init__(
        self,
        load_frame: Callable[[TableSchema, str], pl.DataFrame],
        model_snapshot: AggregateSnapshot | None = None,
    ) -> None:
        self._load_frame = load_frame
        self.model_snapshot = model_snapshot
        self.loaded_frames: dict[_FrameKey, pl.DataFrame] = {}

    def get_frame(self, table: TableSchema, funnel: str = "") -> pl.DataFrame:
        if (table, funnel) not in self.loaded_frames:
            self.loaded_frames[table, funnel] = self._load_frame(table, funnel)
        return self.loaded_frames[table, funnel]


class VersionedSnapshot(NamedTuple):
    generation: Generation
    shard_versions: list[int]
    # Changes whenever a response could change.
    version: str
    snapshot: AggregateSnapshot[LazyAggregates]


class AggregateCache:
    """The aggregates of the live generation in `store`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: VersionedSnapshot | None = None
        self._rows_by_shard: list[ShardRows] = []
        self._decoded_tables: dict[_FrameKey, tuple[_RowsByBucket, pl.DataFrame]] = {}
        self._decode_locks: dict[_FrameKey, threading.Lock] = {}

    def poll(self) -> VersionedSnapshot:
        """Return the latest snapshot: the same object if nothing changed. It blocks, and is not thread-safe."""
        generation = read_generation(self._store)
        is_same_generation = self._latest and self._latest.generation.number == generation.number
        previous = self._latest if is_same_generation else None
        rules = previous.snapshot.rules if previous else generation.rules
        shard_versions = self._store.read_versions(generation.number, rules.shards)
        if previous and previous.shard_versions == shard_versions:
            return previous

        def refresh_shard(shard: int) -> ShardRows:
            if previous and previous.shard_versions[shard] == shard_versions[shard]:
                return self._rows_by_shard[shard]
            cached_rows = self._rows_by_shard[shard] if previous else None
            return read_complete_rows(self._store, generation.number, shard, cached_rows)

        self._rows_by_shard = [refresh_shard(shard) for shard in range(len(shard_versions))]
        status_rows = [{STATUS_KEY: rows[STATUS_KEY]} for rows in self._rows_by_shard]
        # A read that waited for missing rows returns a later version than the one that was polled.
        shard_versions = [rows[STATUS_KEY].version for rows in status_rows]
        snapshot = replace_aggregates(sum_shards(rules, status_rows), self._build_lazy_aggregates())
        version = f"{generation.number}.{sum(shard_versions)}"
        self._latest = VersionedSnapshot(generation, shard_versions, version, snapshot)
        return self._latest

    def _build_lazy_aggregates(self) -> LazyAggregates:
        rows_by_table: dict[tuple[str, str], _RowsByBucket] = defaultdict(lambda: defaultdict(list))
        for shard_rows in self._rows_by_shard:
            for key, row in shard_rows.items():
                rows_by_table[key.table, key.funnel][key.bucket].append(row.data)
        return LazyAggregates(
            lambda table, funnel: self._decode_table(table, funnel, rows_by_table[table.name, funnel])
        )

    def _decode_table(self, table: TableSchema, funnel: str, rows: _RowsByBucket) -> pl.DataFrame:
        """Return `rows` as a frame, reusing the unchanged buckets of the frame that was decoded last."""
        key = (table, funnel)
        with self._decode_locks.setdefault(key, threading.Lock()):
            cached_rows, frame = self._decoded_tables.get(key) or ({}, AggregateSet().get_frame(table))
            changed_buckets = [
                bucket
                for bucket in cached_rows.keys() | rows.keys()
                if cached_rows.get(bucket) != rows.get(bucket)
            ]
            if changed_buckets:
                changed_aggregates = AggregateSet()
                changed_aggregates.add_rows(
                    (RowKey(table.name, funnel, bucket), data)
                    for bucket in changed_buckets
                    for data in rows.get(bucket, ())
                )
                is_changed = (pl.col(table.keys[0]) // table.bucket_width).is_in(changed_buckets)
                changed_frame = changed_aggregates.get_frame(table, funnel)
                frame = pl.concat([frame.filter(~is_changed), changed_frame], rechunk=True)
            self._decoded_tables[key] = rows, frame
            return frame


def replace_aggregates(
    snapshot: AggregateSnapshot, aggregates: LazyAggregates
) -> AggregateSnapshot[LazyAggregates]:
    """Return a copy of `snapshot` that reads its tables from `aggregates`."""
    return cast(AggregateSnapshot[LazyAggregates], replace(snapshot, aggregates=aggregates))
