"""Reads the column types in a Parquet file's footer.

Polars does not expose them: it reads INT96 as a local time and a UUID as plain bytes. The footer is a `FileMetaData`
struct of parquet.thrift, in Thrift's compact protocol.
"""

import io
import os
from typing import IO, Any, NamedTuple

PARQUET_MAGIC = b"PAR1"
# The footer is followed by its length and the magic.
_TRAILER_BYTES = 8
# Thrift types.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# Field ids of `FileMetaData`, `SchemaElement` and `LogicalType`, and values of their enums.
_SCHEMA = 2
_TYPE, _TYPE_LENGTH, _CHILD_COUNT, _CONVERTED_TYPE, _SCALE, _LOGICAL_TYPE = 1, 2, 5, 6, 7, 10
_LOGICAL_UUID = 14
_INT96, _CONVERTED_DECIMAL, _CONVERTED_INTERVAL = 3, 5, 21
_MAX_DECIMAL_BYTES = 16


class _Field(NamedTuple):
    thrift_type: int
    value: Any
    start: int
    end: int


class LeafColumn(NamedTuple):
    """A column that has no children."""

    is_int96: bool
    is_uuid: bool
    is_interval: bool
    # The scale of a decimal of over 128 bits, such as BigQuery's BIGNUMERIC. None for any other type.
    wide_decimal_scale: int | None

    @property
    def is_unsupported(self) -> bool:
        """Whether Polars can read the column only as plain bytes."""
        return self.is_interval or self.wide_decimal_scale is not None


class ParquetFooter:
    """`leaves` has the file's leaf columns in depth-first order."""

    def __init__(self, file: IO[bytes]) -> None:
        """Raise `EOFError` if `file` has no valid footer."""
        try:
            trailer_offset = file.seek(-_TRAILER_BYTES, os.SEEK_END)
            length = int.from_bytes(file.read(4), "little")
            if file.read() != PARQUET_MAGIC:
                raise ValueError
            self._offset = file.seek(trailer_offset - length)
            self._content = file.read(length)
            elements = _read_struct(io.BytesIO(self._content), last_id=_SCHEMA)[_SCHEMA].value
            self._elements = [
                element
                for element in elements
                if _TYPE in element and not (_CHILD_COUNT in element and element[_CHILD_COUNT].value)
            ]
            self.leaves = list(map(_describe_leaf, self._elements))
        except OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError:
            raise EOFError("its Parquet footer is missing or invalid") from None

    def remove_unsupported_types(self, copy: IO[bytes]) -> None:
        """Rewrite the footer in `copy`, a copy of the file, so that each unsupported leaf is plain bytes."""
        content = self._content
        for element, leaf in reversed(list(zip(self._elements, self.leaves, strict=True))):
            if leaf.is_unsupported:
                fields = list(element.values())
                # The first field, the physical type, has a header of one byte. Ids are written in the long form.
                retained_fields = b"".join(
                    bytes([field.thrift_type, field_id << 1]) + content[field.start : field.end]
                    for field_id, field in element.items()
                    if field_id < _CONVERTED_TYPE
                )
                content = content[: fields[0].start - 1] + retained_fields + content[fields[-1].end :]
        # Polars would prefer the types in this metadata entry.
        content = content.replace(b"ARROW:schema", b"unused_entry")
        copy.seek(self._offset)
        copy.write(content + len(content).to_bytes(4, "little") + PARQUET_MAGIC)
        copy.truncate()


def _describe_leaf(element: dict[int, _Field]) -> LeafColumn:
    values = {field_id: field.value for field_id, field in element.items()}
    is_decimal = values.get(_CONVERTED_TYPE) == _CONVERTED_DECIMAL
    is_wide_decimal = is_decimal and values.get(_TYPE_LENGTH, 0) > _MAX_DECIMAL_BYTES
    return LeafColumn(
        is_int96=values[_TYPE] == _INT96,
        is_uuid=_LOGICAL_UUID in values.get(_LOGICAL_TYPE, ()),
        is_interval=values.get(_CONVERTED_TYPE) == _CONVERTED_INTERVAL,
        wide_decimal_scale=values.get(_SCALE, 0) if is_wide_decimal else None,
    )


def _read_struct(stream: IO[bytes], last_id: int | None = None) -> dict[int, _Field]:
    """Return the fields of the struct at the position of `stream` by id, up to the field `last_id`."""
    fields, field_id = {}, 0
    while field_id != last_id and (header := stream.read(1)[0]):
        id_delta, thrift_type = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_value(stream, _I16)
        start = stream.tell()
        value = thrift_type == _TRUE if thrift_type in (_TRUE, _FALSE) else _read_value(stream, thrift_type)
        fields[field_id] = _Field(thrift_type, value, start, stream.tell())
    return fields


def _read_value(stream: IO[bytes], thrift_type: int) -> Any:
    if thrift_type in (_TRUE, _FALSE, _BYTE):
        return stream.read(1)[0]
    if thrift_type in (_I16, _I32, _I64):
        zigzag = _read_varint(stream)
        return zigzag >> 1 ^ -(zigzag & 1)
    if thrift_type == _BINARY:
        return stream.read(_read_varint(stream))
    if thrift_type == _LIST:
        size, item_type = divmod(stream.read(1)[0], 16)
        return [_read_value(stream, item_type) for _ in range(_read_varint(stream) if size == 15 else size)]
    if thrift_type == _STRUCT:
        return _read_struct(stream)
    raise ValueError(f"a Parquet schema has no values of Thrift type {thrift_type}")


def _read_varint(stream: IO[bytes]) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte & 127 | _read_varint(stream) << 7
