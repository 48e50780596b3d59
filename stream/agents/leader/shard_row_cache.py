"""Reassemble the publications in the `tallies` topic into the latest aggregate rows of each shard."""

from collections import defaultdict
from collections.abc import Iterable

from stream.protocol.aggregate_rows import (
    STATUS_KEY,
    RowFragment,
    ShardRows,
    decode_row_fragments,
    decode_status,
    join_fragments,
)
from stream.protocol.records import RecordBatch


class ShardRowCache:
    """The rows of each shard, as of its last completely received publication."""

    def __init__(self) -> None:
        # A shard's dictionary is replaced, never mutated, so that other threads can read it.
        self.rows_by_shard: dict[int, ShardRows] = {}
        self._pending_fragments: dict[int, list[RowFragment]] = defaultdict(list)

    @property
    def version(self) -> int:
        """The sum of the shards' publication versions."""
        return sum(rows[STATUS_KEY].version for rows in list(self.rows_by_shard.values()))

    def add_batches(self, batches: Iterable[RecordBatch]) -> None:
        for batch in batches:
            shard = batch.topic_partition.partition
            for record in batch.values.to_bytes():
                self._pending_fragments[shard] += decode_row_fragments(record)
                if self._pending_fragments[shard][-1].key == STATUS_KEY:
                    rows = join_fragments(self._pending_fragments.pop(shard))
                    is_full = decode_status(rows).full_version == rows[STATUS_KEY].version
                    self.rows_by_shard[shard] = rows if is_full else self.rows_by_shard.get(shard, {}) | rows

    def discard_incomplete_publications(self) -> None:
        self._pending_fragments.clear()
