"""Read input records that have expired from Kafka from the archive."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from stream.broker.base import OffsetOutOfRangeError
from stream.protocol.records import RecordBatch, TopicPartition
from stream.store.archive import Archive

logger = logging.getLogger(__name__)

_BATCH_BYTES = 8 * 2**20


class ArchiveReader:
    """A stand-in for a `Consumer` that reads the partitions in `broker_start_offsets`, a file of each in turn.

    It is finished when the broker can serve every position. Offsets that neither has raise
    `OffsetOutOfRangeError`, unless `skip_gaps` is set.
    """

    def __init__(
        self,
        archive: Archive | None,
        positions: Mapping[TopicPartition, int],
        broker_start_offsets: Mapping[TopicPartition, int],
        *,
        skip_gaps: bool,
    ) -> None:
        self._archive = archive
        self._broker_start_offsets = broker_start_offsets
        self._skip_gaps = skip_gaps
        self.positions = dict(positions)
        self._partition_queue = deque(broker_start_offsets)
        self._file_ranges: dict[TopicPartition, list[range]] = {}
        # The remaining batches of the current file, which belongs to the head of the queue.
        self._file_batches: Iterator[RecordBatch] = iter(())

    @property
    def is_finished(self) -> bool:
        return not self._partition_queue

    def has_lag(self, partition: TopicPartition) -> bool:
        return True

    def pause_partition(self, partition: TopicPartition) -> None:
        if partition in self._partition_queue:
            if partition == self._partition_queue[0]:
                self._file_batches = iter(())
            self._partition_queue.remove(partition)

    async def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        return await asyncio.to_thread(self._read_next_batch)

    def _read_next_batch(self) -> list[RecordBatch]:
        while (batch := next(self._file_batches, None)) is None:
            if not self._partition_queue:
                return []
            self._file_batches = self._read_next_file(self._partition_queue[0])
        return [batch]

    def _read_next_file(self, partition: TopicPartition) -> Iterator[RecordBatch]:
        if partition not in self._file_ranges:
            self._file_ranges[partition] = (
                self._archive.list_offset_ranges(partition) if self._archive else []
            )
        position, broker_start = self.positions[partition], self._broker_start_offsets[partition]
        # Reading the archive to its end leaves the most time before Kafka's retention overtakes the position.
        file_range = next(
            (offsets for offsets in self._file_ranges[partition] if offsets.stop > position), None
        )
        next_available_offset = min(file_range.start, broker_start) if file_range else broker_start
        if next_available_offset > position:
            gap_description = (
                f"offsets {position:,} to {next_available_offset - 1:,} of {partition} "
                "are neither in Kafka nor in an archive"
            )
            if not self._skip_gaps:
                raise OffsetOutOfRangeError(gap_description)
            logger.warning("%s; skipping them", gap_description)
            position = self.positions[partition] = next_available_offset
        if self._archive is None or file_range is None or file_range.start > position:
            self._partition_queue.remove(partition)
            return
        records = self._archive.read_file(partition, file_range)
        records = records.take(slice(int(records.offsets.searchsorted(position)), None))
        batch_numbers = np.cumsum(records.values.lengths) // _BATCH_BYTES
        for indexes in np.split(np.arange(len(batch_numbers)), np.flatnonzero(np.diff(batch_numbers)) + 1):
            batch = records.take(indexes)
            self.positions[partition] = int(batch.offsets[-1]) + 1 if len(indexes) else file_range.stop
            yield batch._replace(values=batch.values.to_contiguous())
        self.positions[partition] = file_range.stop
        self._partition_queue.rotate(-1)
