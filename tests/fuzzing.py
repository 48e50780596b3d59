"""Seeded fuzzing of the CSV, JSON and Kafka batch parsers with damaged input, under bounds checks.

python -m tests.fuzzing --seed 7 --iterations 20000
"""

import argparse
import gzip
import json
import os
import random
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    # Numba reads this when it is imported.
    os.environ["NUMBA_BOUNDSCHECK"] = "1"

import numpy as np
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from stream.broker.kafka.record_batch import unpack_batches
from stream.columnar.jit import kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import load_word
from stream.config.rules import Rules
from stream.errors import InputError, StateError
from stream.events.decode import Decoder
from stream.events.readers import json as json_reader
from stream.events.readers import text_blocks
from stream.events.readers.event_reader import read_events, read_records
from stream.protocol.records import TopicPartition

NOW_US = 1_800_000_000_000_000
RULES = Rules(by=["device"])
CRC_INDEX, ATTRIBUTES_INDEX, LENGTH_INDEX = 17, 21, 8
TOKENS = [
    *(bytes([byte]) for byte in b'"\\,;\t\r\n{}[]: -.0e\x00\x7f\x80\xff'),
    *(b'""', b"\r\n", b"\\u", b"\\ud83d", b"null", b"\xc2\xa0", b"\xef\xbb\xbf", b"\xff" * 10, b"9" * 40),
    *(b"[" * 600, b" " * 70, b"x" * 5000),
]
RECORDS = [
    {"user_id": 7, "timestamp": "2026-01-05T09:30:00.5+01:00", "type": "signup_state", "state": "lead"},
    {"user_id": "zoë", "timestamp": 1767605400, "type": "ad_click", "ad": 'a "b",\nc', "cost": "0.25"},
    {"user_id": "u😀", "timestamp": "2026-01-05 10:00", "type": "purchase", "product": "p", "value": -1.5e2},
]
CSV_TEXT = (
    "user_id,timestamp,type,state,ad,product,value,device\r\n"
    "7,2026-01-05T09:30:00.5+01:00,signup_state,lead,,,,téléphone\r\n"
    'zoë,1767605400,ad_click,,"a ""b"",\nc",,,pc\n'
    '"u", 31 Jan 2026 10:00,purchase,,,p,"$1,299.00", "pc" \n'
).encode()


def damage_bytes(data, rng):
    """Return `data` after one to four random mutations."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([1, 1, 2, 8, 40])
        match rng.randrange(6):
            case 0:
                data[start:end] = rng.randbytes(len(data[start:end]))
            case 1:
                data[start:end] = rng.choice(TOKENS)
            case 2:
                data[start:start] = rng.choice(TOKENS)
            case 3:
                data[start:start] = data[start:end] * rng.randint(1, 9)
            case 4:
                del data[start:end]
            case 5:
                del data[start:]
    return bytes(data)


def encode_record(rng, indent=None):
    record = rng.choice(RECORDS) | {"device": "téléphone", "items": [{"a": [None, True]}, {}]}
    return json.dumps(record, ensure_ascii=rng.random() < 0.5, indent=indent).encode()


def check_file(content, rng):
    """Assert that `content` raises `InputError`, or that `send` publishes the events that `report` counts."""
    text_blocks.BLOCK_BYTES = json_reader.BLOCK_BYTES = rng.choice([500, 1 << 16])
    with tempfile.TemporaryDirectory() as directory, suppress(InputError):
        path = Path(directory, "events")
        path.write_bytes(gzip.compress(content) if rng.random() < 0.1 else content)
        event_chunks = list(read_events(path, RULES, now_us=NOW_US))
        origins = [record.origin for chunk in event_chunks for record in chunk.iter_rejected_records()]
        record_chunks = list(read_records(path, RULES, now_us=NOW_US))
        assert origins == [
            record.origin for chunk in record_chunks for record in chunk.iter_rejected_records()
        ]


def fuzz_csv(rng):
    header, _, rows = CSV_TEXT.partition(b"\n")
    content = header + b"\n" + rows * rng.choice([0, 1, 30])
    content = content + damage_bytes(rows, rng) if rng.random() < 0.8 else damage_bytes(content, rng)
    # Invalid UTF-8 stops the reader before the scanner.
    check_file(content.decode(errors="replace").encode() if rng.random() < 0.9 else content, rng)


def fuzz_json_file(rng):
    records = [encode_record(rng, rng.choice([None, None, 1])) for _ in range(rng.choice([1, 3, 30]))]
    content = b"\n".join(records) if rng.random() < 0.6 else b"[" + b",".join(records) + b"]"
    check_file(damage_bytes(content, rng), rng)


def fuzz_json_records(rng):
    """Assert that damaged records do not affect the valid record that follows them."""
    records = [damage_bytes(encode_record(rng), rng) for _ in range(20)] + [encode_record(rng)]
    # The last bytes of the buffer are the most likely to be over-read.
    records.append(damage_bytes(encode_record(rng), rng))
    decoded = Decoder(RULES).decode_json(StringArray.from_bytes(records), np.full(len(records), NOW_US))
    assert 20 not in dict(decoded.rejected)


def fuzz_kafka_batch(rng):
    for _ in range(20):
        builder = DefaultRecordBatchBuilder(2, rng.choice([0, 0, 0, 1, 2, 3, 4]), False, -1, 0, 0, 1 << 20)
        for index in range(rng.randint(1, 4)):
            builder.append(index, 1000 + index, rng.choice([None, b"key"]), encode_record(rng), [("h", b"1")])
        batch = bytearray(damage_bytes(builder.build(), rng))
        if len(batch) > ATTRIBUTES_INDEX and rng.random() < 0.9:
            # Otherwise the CRC check would hide the code behind it.
            struct.pack_into(">i", batch, LENGTH_INDEX, len(batch) - LENGTH_INDEX - 4)
            struct.pack_into(">I", batch, CRC_INDEX, calc_crc32c(bytes(batch[ATTRIBUTES_INDEX:])))
        with suppress(CorruptRecordException, StateError):
            values = unpack_batches(TopicPartition("events", 0), bytes(batch), 0, [])[0].values
            assert ((values.starts >= 0) & (values.lengths >= 0) & (values.ends <= len(values.data))).all()


TARGETS = {
    "csv": fuzz_csv,
    "json-file": fuzz_json_file,
    "json-records": fuzz_json_records,
    "kafka-batch": fuzz_kafka_batch,
}


@kernel
def _load_word_at(data, offset):
    return load_word(data, offset)


def assert_bounds_are_checked():
    data = np.zeros(8, np.uint8)
    assert _load_word_at(data, 0) == 0
    for offset in (-1, 1):
        with suppress(IndexError):
            _load_word_at(data, offset)
            raise AssertionError(f"load_word read 8 bytes at offset {offset} of an array of 8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=100, help="the number of inputs for each target")
    parser.add_argument("--start", type=int, default=0, help="the first iteration, to reproduce a failure")
    parser.add_argument("--target", choices=TARGETS, action="append")
    arguments = parser.parse_args()
    assert_bounds_are_checked()
    for name in arguments.target or TARGETS:
        for iteration in range(arguments.start, arguments.start + arguments.iterations):
            try:
                TARGETS[name](random.Random(f"{arguments.seed}/{name}/{iteration}"))
            except BaseException:
                print(f"failed: --seed {arguments.seed} --target {name} --start {iteration}", file=sys.stderr)
                raise


if __name__ == "__main__":
    main()
