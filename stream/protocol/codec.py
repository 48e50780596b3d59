"""The encoding of internal records: one byte for the format version, then MessagePack."""

import msgspec

from stream.errors import StateError


def encode_record(value: object, version: int) -> bytes:
    """Return `value` as a record of format `version`."""
    return bytes([version]) + msgspec.msgpack.encode(value)


def decode_record[Value](record: bytes, value_type: type[Value], version: int) -> Value:
    """Return the `value_type` in `record`. Raise `StateError` if the record's format is not `version`."""
    if record[:1] != bytes([version]):
        raise StateError(
            f"a stored record has format {int.from_bytes(record[:1])}, but this release reads format "
            f"{version}; it was written by a newer funnelstream, or by another program"
        )
    return msgspec.msgpack.decode(memoryview(record)[1:], type=value_type)
