"""JSON serialization of models, forecasts and simulations. Unlike a pickle, decoding it executes no code."""

from dataclasses import dataclass
from typing import Annotated, Any

import cramjam
import msgspec
import numpy as np

from stream.errors import StateError


@dataclass
class PackedArray:
    """Little-endian numbers in row-major order, compressed with Zstandard."""

    dtype: Annotated[str, msgspec.Meta(pattern="^<(f2|f4|f8|i8)$")]
    shape: tuple[int, ...]
    zstd: bytes


def encode_json(record: object) -> bytes:
    """Return `record` as JSON, with each NumPy array as a `PackedArray`."""
    return msgspec.json.encode(record, enc_hook=_pack_array)


def decode_json[Record](text: bytes | str, record_type: type[Record]) -> Record:
    """Return the `record_type` encoded in `text`. Raise `StateError` if it is malformed or in another format."""
    try:
        return msgspec.json.decode(text, type=record_type, dec_hook=_unpack_array)
    except (msgspec.DecodeError, cramjam.DecompressionError) as error:
        raise StateError(
            f"the record is not a valid {record_type.__name__} for this release of funnelstream ({error}); "
            "run this release's worker to publish a new one"
        ) from None


def build_json_schema(record_type: type) -> dict[str, Any]:
    """Return the JSON Schema of `record_type` as `encode_json` writes it."""
    array_schema = msgspec.json.schema(PackedArray)["$defs"]["PackedArray"]
    return msgspec.json.schema(record_type, schema_hook=lambda _: array_schema)


def _pack_array(array: Any) -> Any:
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    compressed = bytes(cramjam.zstd.compress(little_endian.tobytes(), level=1))
    return PackedArray(little_endian.dtype.str, little_endian.shape, compressed)


def _unpack_array(_: type, value: Any) -> Any:
    packed = msgspec.convert(value, PackedArray)
    buffer = bytes(cramjam.zstd.decompress(packed.zstd))
    return np.frombuffer(buffer, packed.dtype).reshape(packed.shape).copy()
