"""The records of the `dead-letters` topic."""

from datetime import datetime

import msgspec

from stream.common.time import to_datetime, to_microseconds
from stream.protocol.records import MAX_RECORD_BYTES, TopicPartition

TRUNCATED_RECORD_BYTES = 64 * 1024


class DeadLetter(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int = msgspec.field(name="format")
    reason: str = msgspec.field(name="reason")
    topic: str = msgspec.field(name="topic")
    partition: int = msgspec.field(name="partition")
    offset: int = msgspec.field(name="offset")
    received: str = msgspec.field(name="received")
    size: int = msgspec.field(name="size")
    # Whether only the first `TRUNCATED_RECORD_BYTES` of the record are included.
    truncated: bool = msgspec.field(name="truncated")
    # The record is in `record` if it is UTF-8, and otherwise in `record_base64`. Neither is set once it is erased.
    record: str | None = msgspec.field(name="record", default=None)
    record_base64: bytes | None = msgspec.field(name="record_base64", default=None)

    @property
    def original_record(self) -> bytes:
        return (self.record_base64 or b"") if self.record is None else self.record.encode()

    @property
    def is_erased(self) -> bool:
        return self.record is None and self.record_base64 is None

    @property
    def received_us(self) -> int:
        return to_microseconds(datetime.fromisoformat(self.received))


def encode_dead_letter(
    record: bytes, reason: str, partition: TopicPartition, offset: int, received_us: int
) -> bytes:
    """Return the JSON dead letter for `record`, truncating `record` if the result would be too large."""
    received = to_datetime(received_us).isoformat().replace("+00:00", "Z")

    def encode_with_content(content: bytes) -> bytes:
        metadata = (1, reason, *partition, offset, received, len(record), len(content) < len(record))
        try:
            return msgspec.json.encode(DeadLetter(*metadata, record=content.decode()))
        except UnicodeDecodeError:
            return msgspec.json.encode(DeadLetter(*metadata, record_base64=content))

    if len(record) <= MAX_RECORD_BYTES and len(encoded := encode_with_content(record)) <= MAX_RECORD_BYTES:
        return encoded
    return encode_with_content(record[:TRUNCATED_RECORD_BYTES])
