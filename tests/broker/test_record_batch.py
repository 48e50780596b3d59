"""Differential tests of the record batch codec against aiokafka's, and its handling of corrupt input."""

import struct

import pytest
from aiokafka import TopicPartition as KafkaPartition
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import calc_crc32c
from hypothesis import given
from hypothesis import strategies as st

from stream.broker.kafka.record_batch import pack_batches, unpack_batches
from stream.columnar.string_array import StringArray
from stream.protocol.records import MAX_RECORD_BYTES, TopicPartition

PARTITION = TopicPartition("events", 0)
CONTROL, LOG_APPEND_TIME = 32, 8
# Byte indexes in a batch.
CRC_INDEX, ATTRIBUTES_INDEX, LAST_OFFSET_DELTA_INDEX, RECORD_COUNT_INDEX, RECORDS_INDEX = 17, 21, 23, 57, 61
FIRST_OFFSET = 100
TIME_MS = 1234

# Includes the lengths on both sides of each varint size boundary.
byte_strings = st.binary(max_size=8) | st.sampled_from([63, 64, 8_191, 8_192]).map(bytes)
record_lists = st.lists(
    st.tuples(st.none() | byte_strings, st.none() | byte_strings, st.integers(1, 2**42)),
    min_size=1,
    max_size=4,
)


def build_batch(records, first_offset, codec=0, producer_id=-1, attributes=0):
    """Return `records`, which are (key, value, time_ms), as a batch that aiokafka encoded."""
    builder = DefaultRecordBatchBuilder(2, codec, producer_id >= 0, producer_id, 0, 0, 2**24)
    for index, (key, value, time_ms) in enumerate(records):
        builder.append(index, time_ms, key, value, [("trace", b"1")] * (index % 2))
    batch = builder.build()
    batch[ATTRIBUTES_INDEX + 1] |= attributes
    struct.pack_into(">q", batch, 0, first_offset)
    return update_crc(batch)


def update_crc(batch):
    struct.pack_into(">I", batch, CRC_INDEX, calc_crc32c(bytes(batch[ATTRIBUTES_INDEX:])))
    return bytes(batch)


def pack_and_read_back(values, keys):
    """Return the (key, value, time_ms) records of each batch that `pack_batches` writes, as aiokafka reads them."""
    batches = []
    key_array = keys and StringArray.from_bytes(keys)
    for packed in pack_batches(StringArray.from_bytes(values), key_array, TIME_MS, is_transactional=True):
        data = packed.serialize(producer_id=7, producer_epoch=1, first_sequence=0)
        batch = MemoryRecords(data).next_batch()
        assert len(data) == packed.size_bytes
        assert batch.validate_crc()
        assert (batch.is_transactional, batch.producer_id, batch.next_offset) == (
            True,
            7,
            packed.record_count,
        )
        batches.append([(record.key, record.value, record.timestamp) for record in batch])
    return batches


@st.composite
def fetch_responses(draw):
    """Generate interleaved plain and transactional batches in every codec, followed by a truncated batch."""
    data, offset, aborted_transactions, open_transactions = b"", FIRST_OFFSET, [], {}
    for producer_id in draw(st.lists(st.sampled_from([-1, 1, 2]), min_size=1, max_size=8)):
        if producer_id in open_transactions and draw(st.booleans()):
            is_commit, first_offset = draw(st.booleans()), open_transactions.pop(producer_id)
            if not is_commit:
                aborted_transactions.append((producer_id, first_offset))
            marker = [(struct.pack(">hh", 0, is_commit), bytes(6), 1)]
            data += build_batch(marker, offset, 0, producer_id, CONTROL)
            offset += 1
        else:
            records, attributes = draw(record_lists), draw(st.sampled_from([0, LOG_APPEND_TIME]))
            if producer_id >= 0:
                open_transactions.setdefault(producer_id, offset)
            data += build_batch(records, offset, draw(st.integers(0, 4)), producer_id, attributes)
            offset += len(records)
    truncated_batch = build_batch(draw(record_lists), offset)[: draw(st.integers(0, RECORDS_INDEX))]
    return data + truncated_batch, aborted_transactions


@given(fetch_responses())
def test_unpack_matches_aiokafka(response):
    data, aborted_transactions = response
    position = FIRST_OFFSET + struct.unpack_from(">i", data, LAST_OFFSET_DELTA_INDEX)[0] // 2
    reference = PartitionRecords(
        KafkaPartition(*PARTITION),
        MemoryRecords(data),
        aborted_transactions,
        position,
        None,
        None,
        True,
        READ_COMMITTED,
    )
    expected = [(record.offset, record.timestamp, record.value or b"") for record in reference]
    batch, next_position = unpack_batches(PARTITION, data, position, aborted_transactions)
    assert list(zip(batch.offsets, batch.times_ms, batch.values.to_bytes(), strict=True)) == expected
    assert next_position == reference.next_fetch_offset


@given(st.lists(st.tuples(byte_strings, byte_strings), min_size=1, max_size=100))
def test_aiokafka_reads_packed_batches(pairs):
    keys, values = map(list, zip(*pairs, strict=True))
    records = [record for batch in pack_and_read_back(values, keys) for record in batch]
    assert records == [(key or None, value, TIME_MS) for key, value in pairs]


def test_pack_splits_at_size_limit_and_isolates_oversized_record():
    values = [bytes(size) for size in (500_000, 300_000, 300_000, 2 * MAX_RECORD_BYTES, 1)]
    batches = [[value for _, value, _ in batch] for batch in pack_and_read_back(values, None)]
    assert batches == [values[:2], [values[2]], [values[3]], [values[4]]]


def test_unpack_rejects_crc_mismatch():
    data = bytearray(build_batch([(None, b"value", 1)], 0))
    data[-3] ^= 1
    with pytest.raises(CorruptRecordException, match="CRC mismatch"):
        unpack_batches(PARTITION, bytes(data), 0, [])


# The record is: length, attributes, time delta, offset delta, key length, "key", value length, "value", headers.
# Varints are zigzag-encoded, so the byte 0x7e is 63 and 0x03 is -2.
@pytest.mark.parametrize(
    ("index", "replacement"),
    [
        pytest.param(RECORDS_INDEX, b"\x7e", id="record longer than batch"),
        pytest.param(RECORDS_INDEX, b"\x02", id="record shorter than its fields"),
        pytest.param(RECORDS_INDEX, b"\x03", id="negative record length"),
        pytest.param(RECORDS_INDEX + 4, b"\x7e", id="key longer than record"),
        pytest.param(RECORDS_INDEX + 8, b"\x7e", id="value longer than record"),
        pytest.param(RECORDS_INDEX, b"\xff" * 15, id="unterminated varints"),
        pytest.param(RECORD_COUNT_INDEX, struct.pack(">i", 2), id="record count too high"),
    ],
)
def test_unpack_rejects_malformed_record_with_valid_crc(index, replacement):
    data = bytearray(build_batch([(b"key", b"value", 1)], 0))
    data[index : index + len(replacement)] = replacement
    with pytest.raises(CorruptRecordException, match="malformed record"):
        unpack_batches(PARTITION, update_crc(data), 0, [])


@given(record_lists, st.lists(st.tuples(st.integers(0, 63), st.integers(0, 255)), min_size=1, max_size=8))
def test_unpack_never_returns_values_outside_a_corrupt_batch(records, mutations):
    data = bytearray(build_batch(records, 0))
    payload_bytes = len(data) - RECORDS_INDEX
    for index, byte in mutations:
        data[RECORDS_INDEX + index % payload_bytes] = byte
    try:
        batch, _ = unpack_batches(PARTITION, update_crc(data), 0, [])
    except CorruptRecordException:
        return
    for start, end in zip(batch.values.starts, batch.values.ends, strict=True):
        assert 0 <= start <= end <= payload_bytes
