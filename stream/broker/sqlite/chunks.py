"""The SQLite broker's storage: each partition is a sequence of compressed chunks of records. All calls block.

SQLite provides the guarantee that Kafka's transactions do: one atomic, durable commit across several topics,
visible to other processes. Record keys are not stored, since consumers do not return them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from sqlite3 import Connection
from typing import NamedTuple

import cramjam
import numpy as np

from stream.broker.base import OffsetOutOfRangeError
from stream.columnar.jit import Array
from stream.columnar.string_array import StringArray, to_byte_array
from stream.errors import ServerError
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition

LOG_FORMAT = 1
# `chunks.place` references `partitions.id`, and `chunks.stop` is the offset after a chunk's last record.
SCHEMA = """
    CREATE TABLE partitions (
        id INTEGER PRIMARY KEY, topic TEXT, number INTEGER, retention_ms INTEGER,
        start INTEGER DEFAULT 0, stop INTEGER DEFAULT 0, UNIQUE (topic, number));
    CREATE TABLE chunks (place INTEGER, stop INTEGER, time_ms INTEGER, count INTEGER, data BLOB);
    CREATE UNIQUE INDEX chunks_in_order ON chunks (place, stop);
    CREATE TABLE writers (id TEXT PRIMARY KEY, token TEXT)
"""
_TARGET_CHUNK_BYTES = 2**20
# Limits on one fetch, in addition to the caller's limit on its compressed size.
_MAX_DECOMPRESSED_BYTES = 2**23
_MAX_CHUNKS_PER_FETCH = 2000
# A chunk's data is the length of each record, then the records.
_LENGTH_DTYPE = np.dtype("<i4")
# An erased record has this length, so that later records keep their offsets.
_ERASED_LENGTH = -1


class PartitionRow(NamedTuple):
    id: int
    offset_range: range


class CompressedChunk(NamedTuple):
    topic_partition: TopicPartition
    record_count: int
    data: bytes


class _DecompressedChunk(NamedTuple):
    end_offset: int
    time_ms: int
    record_count: int
    data: memoryview


def get_partition_rows(
    connection: Connection, partitions: Iterable[TopicPartition]
) -> dict[TopicPartition, PartitionRow]:
    """Return the row of each of `partitions`. Raise `ServerError` if one does not exist."""
    query = "SELECT id, start, stop FROM partitions WHERE topic = ? AND number = ?"
    rows = {}
    for partition in partitions:
        if not (row := connection.execute(query, partition).fetchone()):
            raise ServerError(
                f"topic {partition.topic!r} does not exist, or has no partition {partition.partition}"
            )
        partition_id, start_offset, end_offset = row
        rows[partition] = PartitionRow(partition_id, range(start_offset, end_offset))
    return rows


def pack_chunks(outputs: Iterable[OutputBatch]) -> Iterator[CompressedChunk]:
    """Yield the values of `outputs` in compressed chunks of about `_TARGET_CHUNK_BYTES`."""
    for output in outputs:
        if output.record_count:
            values, _ = output.to_string_arrays()
            split_indexes = np.flatnonzero(np.diff(np.cumsum(values.lengths) // _TARGET_CHUNK_BYTES)) + 1
            for start, end in pairwise([0, *split_indexes.tolist(), values.size]):
                chunk_values = values.take(slice(start, end))
                data = _compress_chunk(chunk_values.lengths, chunk_values)
                yield CompressedChunk(output.topic_partition, chunk_values.size, data)


def append_chunks(
    connection: Connection, chunks: Sequence[CompressedChunk], time_ms: int
) -> dict[TopicPartition, int]:
    """Append `chunks` with the timestamp `time_ms`, and return the first offset written to each partition."""
    rows = get_partition_rows(connection, dict.fromkeys(chunk.topic_partition for chunk in chunks))
    first_offsets = {partition: row.offset_range.stop for partition, row in rows.items()}
    end_offsets = dict(first_offsets)
    for partition, record_count, data in chunks:
        end_offsets[partition] += record_count
        connection.execute(
            "INSERT INTO chunks VALUES (?, ?, ?, ?, ?)",
            (rows[partition].id, end_offsets[partition], time_ms, record_count, data),
        )
    for partition, end_offset in end_offsets.items():
        connection.execute("UPDATE partitions SET stop = ? WHERE id = ?", (end_offset, rows[partition].id))
    return first_offsets


def fetch_batches(
    connection: Connection, positions: Mapping[TopicPartition, int], fetch_bytes: int
) -> Iterator[tuple[RecordBatch, int, int]]:
    """Yield a batch, the next position and the end offset for each partition with records from `positions` on.

    Raise `OffsetOutOfRangeError` if a position is outside its partition.
    """
    query = "SELECT stop, time_ms, count, data FROM chunks WHERE place = ? AND stop > ? ORDER BY stop LIMIT ?"
    for partition, (partition_id, offset_range) in get_partition_rows(connection, positions).items():
        position = positions[partition]
        if not offset_range.start <= position <= offset_range.stop:
            raise OffsetOutOfRangeError(
                f"the data directory no longer has offset {position} of {partition}, which had not been read"
            )
        chunks, compressed_bytes, decompressed_bytes = [], 0, 0
        for row in connection.execute(query, (partition_id, position, _MAX_CHUNKS_PER_FETCH)):
            chunks.append(_decompress_chunk(*row))
            compressed_bytes += len(row[-1])
            decompressed_bytes += len(chunks[-1].data)
            if compressed_bytes >= fetch_bytes or decompressed_bytes >= _MAX_DECOMPRESSED_BYTES:
                break
        if chunks:
            batch = _decode_chunks(partition, chunks)
            unread = slice(int(batch.offsets.searchsorted(position)), None)
            yield batch.take(unread), chunks[-1].end_offset, offset_range.stop


def trim_partitions(connection: Connection, start_offsets: Mapping[TopicPartition, int]) -> None:
    """Delete the records before `start_offsets`, including those in a chunk that is partly retained."""

    def match_trimmed(batch: RecordBatch) -> Array:
        return batch.offsets < start_offsets[batch.topic_partition]

    for partition, (partition_id, offset_range) in get_partition_rows(connection, start_offsets).items():
        start_offset = min(start_offsets[partition], offset_range.stop)
        if start_offset > offset_range.start:
            connection.execute("UPDATE partitions SET start = ? WHERE id = ?", (start_offset, partition_id))
            connection.execute(
                "DELETE FROM chunks WHERE place = ? AND stop <= ?", (partition_id, start_offset)
            )
            erase_from_chunk(connection, partition, start_offset, match_trimmed)


def find_retention_offsets(connection: Connection, now_ms: int) -> dict[TopicPartition, int]:
    """Return the new start offset of each partition that has records older than its retention at `now_ms`."""
    query = """
        SELECT topic, number, MAX(chunks.stop) FROM partitions CROSS JOIN chunks ON place = id
        WHERE retention_ms IS NOT NULL AND time_ms < ? - retention_ms GROUP BY id
    """
    return {
        TopicPartition(topic, number): offset
        for topic, number, offset in connection.execute(query, (now_ms,))
    }


def erase_from_chunk(
    connection: Connection,
    partition: TopicPartition,
    offset: int,
    match_records: Callable[[RecordBatch], Array],
) -> int:
    """Rewrite the chunk at `offset` without the records that `match_records` marks, and return its end offset."""
    partition_id, offset_range = get_partition_rows(connection, [partition])[partition]
    query = "SELECT rowid, stop, time_ms, count, data FROM chunks WHERE place = ? AND stop > ? ORDER BY stop LIMIT 1"
    if not (row := connection.execute(query, (partition_id, offset)).fetchone()):
        return offset_range.stop
    row_id, chunk = row[0], _decompress_chunk(*row[1:])
    batch = _decode_chunks(partition, [chunk])
    if (erased_mask := match_records(batch)).any():
        retained = batch.take(np.flatnonzero(~erased_mask))
        lengths = np.full(chunk.record_count, _ERASED_LENGTH)
        lengths[retained.offsets - (chunk.end_offset - chunk.record_count)] = retained.values.lengths
        data = _compress_chunk(lengths, retained.values)
        connection.execute("UPDATE chunks SET data = ? WHERE rowid = ?", (data, row_id))
    return chunk.end_offset


def _compress_chunk(lengths: Array, values: StringArray) -> bytes:
    data = b"".join([lengths.astype(_LENGTH_DTYPE).data, values.to_contiguous().data.data])
    return bytes(cramjam.zstd.compress(data, 1))


def _decompress_chunk(end_offset: int, time_ms: int, record_count: int, data: bytes) -> _DecompressedChunk:
    return _DecompressedChunk(end_offset, time_ms, record_count, memoryview(cramjam.zstd.decompress(data)))


def _decode_chunks(partition: TopicPartition, chunks: Collection[_DecompressedChunk]) -> RecordBatch:
    """Return the records of the consecutive `chunks`, without the erased ones."""
    end_offsets, times_ms, record_counts, _ = zip(*chunks, strict=True)
    length_bytes = b"".join(data[: _LENGTH_DTYPE.itemsize * count] for *_, count, data in chunks)
    value_bytes = bytearray().join(data[_LENGTH_DTYPE.itemsize * count :] for *_, count, data in chunks)
    lengths = np.frombuffer(length_bytes, _LENGTH_DTYPE)
    offsets = np.arange(end_offsets[-1] - len(lengths), end_offsets[-1])
    is_present = lengths != _ERASED_LENGTH
    values = StringArray.from_lengths(to_byte_array(value_bytes), lengths[is_present])
    return RecordBatch(partition, offsets[is_present], np.repeat(times_ms, record_counts)[is_present], values)
