"""Copies Polars string columns into a `FieldTable`, reading them in place through Arrow's C stream interface.

This uses ctypes because no library call is both fast and lightweight. Polars has no public access to a column's
buffers, and joining a column into one buffer with `str.join` costs several times as much as reading it from Parquet.
PyArrow is a very large dependency. nanoarrow would replace only the three struct declarations, not the kernels, at
the price of another compiled dependency and over 10 ms of import time.

The structs are a frozen ABI: https://arrow.apache.org/docs/format/CDataInterface.html
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_void_p

import numpy as np
import polars as pl

from stream.columnar.intrinsics import load_byte, load_word, store_word
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.swar import pack_range, to_int64
from stream.events.field_table import FieldTable

# A string view starts with a four-byte length. A string of up to `_INLINE_BYTES` follows inline; a longer one is
# represented by its first four bytes, the index of its data buffer, and its offset in that buffer.
_VIEW_BYTES, _INLINE_BYTES = 16, 12
_VIEW_FORMATS = (b"vu", b"vz")
# The layout of a column descriptor. The last three are addresses; `_BUFFERS` points to an array of pointers.
_TARGET_COLUMN, _ARRAY_OFFSET, _VALIDITY, _VIEWS, _BUFFERS = range(5)
_RELEASE_CALLBACK = CFUNCTYPE(None, c_void_p)


class _ArrowSchema(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("format", "name", "metadata")),
        *((name, c_int64) for name in ("flags", "n_children")),
        *((name, c_void_p) for name in ("children", "dictionary")),
        ("release", _RELEASE_CALLBACK),
        ("private_data", c_void_p),
    )


class _ArrowArray(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        ("buffers", POINTER(c_void_p)),
        *((name, c_void_p) for name in ("children", "dictionary")),
        ("release", _RELEASE_CALLBACK),
        ("private_data", c_void_p),
    )


class _ArrowArrayStream(ctypes.Structure):
    _fields_ = (
        *((name, CFUNCTYPE(c_int, c_void_p, c_void_p)) for name in ("get_schema", "get_next")),
        *((name, c_void_p) for name in ("get_last_error", "release", "private_data")),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(POINTER(_ArrowArrayStream), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def copy_string_columns(fields: FieldTable, columns: dict[int, pl.Series]) -> None:
    """Copy each series in `columns` to the column of `fields` that its key indexes.

    Raise `RuntimeError` unless each is a String or Binary series with `fields.row_count` values.
    """
    if not columns or not fields.row_count:
        return
    with ExitStack() as stack:
        descriptors = np.empty((len(columns), _BUFFERS + 1), np.int64)
        for descriptor, (target_column, series) in zip(descriptors, columns.items(), strict=True):
            array = stack.enter_context(_export_array(series, fields.row_count))
            validity = array.buffers[0] if array.null_count else None
            data_buffers = ctypes.addressof(array.buffers.contents) + 2 * ctypes.sizeof(c_void_p)
            descriptor[:] = target_column, array.offset, validity or 0, array.buffers[1], data_buffers
        offset = fields.reserve_bytes(_sum_lengths(descriptors, fields.row_count))
        _copy_strings(descriptors, fields.data, offset, fields.packed_ranges)


@contextmanager
def _export_array(series: pl.Series, expected_length: int) -> Iterator[_ArrowArray]:
    capsule = series.rechunk().__arrow_c_stream__()
    stream = _get_capsule_pointer(capsule, b"arrow_array_stream")
    schema, array = _ArrowSchema(), _ArrowArray()
    try:
        status = stream.contents.get_schema(stream, byref(schema))
        status = status or stream.contents.get_next(stream, byref(array))
        # The kernels do no bounds checking, so any other layout must be rejected here.
        if status or schema.format not in _VIEW_FORMATS or array.length != expected_length:
            raise RuntimeError(
                f"unsupported Arrow export from Polars {pl.__version__}: expected {expected_length} string views, "
                f"got format {schema.format!r}, length {array.length}, status {status}"
            )
        yield array
    finally:
        for struct in (array, schema):
            if struct.release:
                struct.release(byref(struct))


@subkernel
def _get_length(descriptor: Ints, row: int) -> int:
    """Return the byte length of the string at `row`, or 0 for a null, whose view is undefined."""
    index = descriptor[_ARRAY_OFFSET] + row
    is_valid = load_byte(descriptor[_VALIDITY], index >> 3) >> (index & 7) & 1 if descriptor[_VALIDITY] else 1
    return to_int64(load_word(descriptor[_VIEWS], _VIEW_BYTES * index)) & 0xFFFFFFFF & -is_valid


@kernel
def _sum_lengths(descriptors: Ints, row_count: int) -> int:
    byte_count = 0
    for descriptor in descriptors:
        for row in range(row_count):
            byte_count += _get_length(descriptor, row)
    return byte_count


@kernel
def _copy_strings(descriptors: Ints, data: Bytes, offset: int, ranges: Array) -> None:
    for row in range(len(ranges)):
        for descriptor in descriptors:
            view = descriptor[_VIEWS] + _VIEW_BYTES * (descriptor[_ARRAY_OFFSET] + row)
            length = _get_length(descriptor, row)
            second_word = load_word(view, 8)
            if length <= _INLINE_BYTES:
                store_word(data, offset, load_word(view, 4))
                store_word(data, offset + 4, second_word)
            else:
                buffer = load_word(descriptor[_BUFFERS], 8 * (to_int64(second_word) & 0xFFFFFFFF))
                address = to_int64(buffer + (second_word >> np.uint64(32)))
                for i in range(0, length - 8, 8):
                    store_word(data, offset + i, load_word(address, i))
                store_word(data, offset + length - 8, load_word(address, length - 8))
            ranges[np.uint64(row), np.uint64(descriptor[_TARGET_COLUMN])] = pack_range(
                offset, offset + length
            )
            offset += length
