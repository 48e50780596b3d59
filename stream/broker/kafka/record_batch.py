"""Decode Kafka record batches (format version 2) into columns, and encode them from columns.

aiokafka creates Python objects for every record, which costs more than all of the engine's work on it.
Differential tests compare this module with aiokafka's implementation.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import cramjam
import numpy as np
from aiokafka.errors import CorruptRecordException

from stream.broker.kafka.aiokafka_compat import compute_crc32c, decompress_gzip, decompress_snappy
from stream.columnar.jit import Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, copy_bytes, to_byte_array
from stream.errors import StateError
from stream.protocol.records import MAX_RECORD_BYTES, RecordBatch, TopicPartition

_FORMAT_VERSION = 2
# First offset, remaining length, leader epoch, format version, and the CRC of all that follows.
_FRAME = struct.Struct(">qiibI")
# Attributes, last offset delta, first and maximum timestamp, producer id and epoch, first sequence, record count.
_HEADER = struct.Struct(">hiqqqhii")
# The first offset and the length field, which the length does not include.
_LENGTH_PREFIX_BYTES = 12
# Bits of the attributes.
_CODEC_MASK, _LOG_APPEND_TIME, _TRANSACTIONAL, _CONTROL = 7, 8, 16, 32
_LZ4_CODEC = 3
_DECOMPRESSORS: dict[int, Any] = {
    0: lambda data: data,
    1: decompress_gzip,
    2: decompress_snappy,
    _LZ4_CODEC: cramjam.lz4.decompress,
    4: cramjam.zstd.decompress,
}
# A fetch limits only the compressed size. Batches beyond this limit are left for the next fetch.
_MAX_DECOMPRESSED_BYTES = 2**23
# The maximum size of a record without its key and value.
_MAX_RECORD_OVERHEAD_BYTES = 24
# A record has an attributes byte and six varints.
_MIN_RECORD_BYTES = 7
# Lets the kernel read the varints of a corrupt last record before it checks their bounds.
_PADDING_BYTES = 64


def unpack_batches(
    partition: TopicPartition, response: bytes, position: int, aborted_transactions: Iterable[tuple[int, int]]
) -> tuple[RecordBatch, int]:
    """Return the committed records in the fetch `response` from offset `position` on, and the next position.

    `aborted_transactions` has the producer id and first offset of each aborted transaction in `response`.
    Raise `CorruptRecordException` for a CRC mismatch, or a malformed header, payload or record.
    """
    view, batch_start, next_position = memoryview(response), 0, position
    upcoming_aborts = sorted(aborted_transactions, key=lambda transaction: -transaction[1])
    aborted_producer_ids = set()
    payloads, headers, payload_bytes = [], [], 0
    while batch_start + _FRAME.size <= len(view) and payload_bytes < _MAX_DECOMPRESSED_BYTES:
        first_offset, length, _, version, checksum = _FRAME.unpack_from(view, batch_start)
        if version != _FORMAT_VERSION:
            raise StateError(
                f"{partition.topic} has records of format {version}, from before Kafka 0.11; "
                "copy them to a new topic"
            )
        batch_end = batch_start + _LENGTH_PREFIX_BYTES + length
        if batch_end < batch_start + _FRAME.size + _HEADER.size:
            raise CorruptRecordException(
                f"{partition.topic} has batch length {length} at offset {first_offset}"
            )
        if batch_end > len(view):
            break
        body, batch_start = view[batch_start + _FRAME.size : batch_end], batch_end
        if compute_crc32c(body) != checksum:
            raise CorruptRecordException(f"{partition.topic} has a CRC mismatch at offset {first_offset}")
        attributes, last_delta, first_ms, max_ms, producer_id, _, _, record_count = _HEADER.unpack_from(body)
        next_position = max(next_position, first_offset + last_delta + 1)
        while upcoming_aborts and upcoming_aborts[-1][1] <= first_offset + last_delta:
            aborted_producer_ids.add(upcoming_aborts.pop()[0])
        if attributes & _CONTROL:
            aborted_producer_ids.discard(producer_id)
        elif record_count and not (attributes & _TRANSACTIONAL and producer_id in aborted_producer_ids):
            location = f"{partition.topic} at offset {first_offset}"
            payloads.append(_decompress_payload(body[_HEADER.size :], attributes & _CODEC_MASK, location))
            if not 0 < record_count <= len(payloads[-1]) // _MIN_RECORD_BYTES:
                raise CorruptRecordException(
                    f"{location} has record count {record_count} for {len(payloads[-1])} bytes"
                )
            payload_bytes += len(payloads[-1])
            has_create_times = not attributes & _LOG_APPEND_TIME
            base_ms = first_ms if has_create_times else max_ms
            headers.append((payload_bytes, record_count, first_offset, base_ms, has_create_times))
    data = to_byte_array(bytearray().join([*payloads, bytes(_PADDING_BYTES)]))
    header_table = np.array(headers, np.int64).reshape(-1, 5)
    offsets, times_ms, starts, ends = columns = np.empty((4, header_table[:, 1].sum()), np.int64)
    if not _read_records(data, header_table, columns):
        raise CorruptRecordException(f"{partition.topic} has a malformed record after offset {position}")
    unread = slice(int(offsets.searchsorted(position)), None)
    values = StringArray(data, starts[unread], ends[unread])
    return RecordBatch(partition, offsets[unread], times_ms[unread], values), next_position


def _decompress_payload(payload: memoryview, codec: int, location: str) -> Any:
    """Return the buffer that `payload` decompresses to, or raise a `CorruptRecordException` that names `location`."""
    if codec not in _DECOMPRESSORS:
        raise CorruptRecordException(f"{location} has the unknown compression codec {codec}")
    try:
        return _DECOMPRESSORS[codec](payload)
    except (cramjam.DecompressionError, zlib.error, struct.error, OSError, EOFError) as error:
        raise CorruptRecordException(
            f"{location} cannot be decompressed with codec {codec}: {error}"
        ) from None


class PackedBatch:
    """An LZ4-compressed record batch, complete except for the producer's id, epoch and sequence number."""

    def __init__(self, records: Bytes, record_count: int, time_ms: int, is_transactional: bool) -> None:
        compressor = cramjam.lz4.Compressor(level=0, content_checksum=False, block_linked=False)
        compressor.compress(records.tobytes())
        self._payload, self._time_ms = compressor.finish(), time_ms
        self._attributes = _LZ4_CODEC | _TRANSACTIONAL * is_transactional
        self.record_count = record_count
        self.size_bytes = _FRAME.size + _HEADER.size + len(self._payload)

    def serialize(self, producer_id: int, producer_epoch: int, first_sequence: int) -> bytes:
        """Return the batch in Kafka's wire format."""
        header = _HEADER.pack(
            self._attributes,
            self.record_count - 1,
            self._time_ms,
            self._time_ms,
            producer_id,
            producer_epoch,
            first_sequence,
            self.record_count,
        )
        body = b"".join([header, self._payload])
        length = self.size_bytes - _LENGTH_PREFIX_BYTES
        return _FRAME.pack(0, length, -1, _FORMAT_VERSION, compute_crc32c(body)) + body


def pack_batches(
    values: StringArray, keys: StringArray | None, time_ms: int, *, is_transactional: bool
) -> Iterator[PackedBatch]:
    """Yield `values` and `keys` in batches of up to about `MAX_RECORD_BYTES`, or of one larger record.

    Every record has the timestamp `time_ms`. An empty key is written as null.
    """
    keys = keys or StringArray(values.data, values.starts, values.starts)
    record_bytes = values.lengths + keys.lengths + _MAX_RECORD_OVERHEAD_BYTES
    cumulative_bytes = np.concatenate([[0], np.cumsum(record_bytes)])
    boundaries = [0]
    while (start := boundaries[-1]) < values.size:
        end = int(cumulative_bytes.searchsorted(cumulative_bytes[start] + MAX_RECORD_BYTES, side="right")) - 1
        boundaries.append(max(end, start + 1))
    for start, end in pairwise(boundaries):
        buffer = np.empty(cumulative_bytes[end] - cumulative_bytes[start], np.uint8)
        size = _write_records(values.take(slice(start, end)), keys.take(slice(start, end)), buffer)
        yield PackedBatch(buffer[:size], end - start, time_ms, is_transactional)


@subkernel
def _read_varint(data: Bytes, index: int) -> tuple[int, int]:
    """Return the zigzag varint at `index` of `data`, and the index after it."""
    zigzag = 0
    for shift in range(0, 64, 7):
        byte = np.int64(data[np.uint64(index)])
        zigzag |= int(byte & 127) << shift
        index += 1
        if byte < 128:
            break
    return (zigzag >> 1) ^ -(zigzag & 1), index


@kernel
def _read_records(data: Bytes, headers: Ints, columns: Ints) -> bool:
    """Fill `columns` with each record's offset, timestamp, value start and value end.

    Return False if a record is malformed.
    """
    index = row = 0
    for header in headers:
        batch_end, first_offset, base_ms, has_create_times = header[0], header[2], header[3], header[4]
        for _ in range(header[1]):
            length, index = _read_varint(data, index)
            record_end = index + length
            time_delta, index = _read_varint(data, index + 1)
            offset_delta, index = _read_varint(data, index)
            key_length, index = _read_varint(data, index)
            if not (index <= record_end <= batch_end and key_length < record_end - index):
                return False
            value_length, index = _read_varint(data, index + max(key_length, 0))
            if max(value_length, 0) > record_end - index:
                return False
            columns[0, row] = first_offset + offset_delta
            columns[1, row] = base_ms + has_create_times * time_delta
            columns[2, row], columns[3, row] = index, index + max(value_length, 0)
            index, row = record_end, row + 1
        index = batch_end
    return True


@subkernel
def _compute_varint_size(value: int) -> int:
    size = 1
    while value >= 64:
        value, size = value >> 7, size + 1
    return size


@subkernel
def _write_varint(value: int, buffer: Bytes, index: int) -> int:
    """Write `value` as a zigzag varint at `index` of `buffer`, and return the index after it."""
    zigzag = (value << 1) ^ (value >> 63)
    while zigzag >= 128:
        buffer[index] = zigzag & 127 | 128
        zigzag, index = zigzag >> 7, index + 1
    buffer[index] = zigzag
    return index + 1


@kernel
def _write_records(values: StringArray, keys: StringArray, buffer: Bytes) -> int:
    """Encode `values` and `keys` as records in `buffer`, and return the number of bytes written."""
    index = 0
    for row in range(len(values.starts)):
        key_length, value_length = keys.ends[row] - keys.starts[row], values.ends[row] - values.starts[row]
        varint_bytes = (
            _compute_varint_size(row) + _compute_varint_size(key_length) + _compute_varint_size(value_length)
        )
        # The attributes, the timestamp delta and the header count are one zero byte each.
        index = _write_varint(3 + varint_bytes + key_length + value_length, buffer, index)
        buffer[index] = buffer[index + 1] = 0
        index = _write_varint(row, buffer, index + 2)
        index = _write_varint(key_length if key_length else -1, buffer, index)
        index = copy_bytes(keys.data, keys.starts[row], keys.ends[row], buffer, index)
        index = _write_varint(value_length, buffer, index)
        index = copy_bytes(values.data, values.starts[row], values.ends[row], buffer, index)
        buffer[index] = 0
        index += 1
    return index
