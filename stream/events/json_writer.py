"""Row-wise concatenation of string columns into JSON. A missing value is omitted rather than written as null."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Bytes, Ints, kernel
from stream.columnar.string_array import StringArray, to_byte_array

_QUOTE, _BACKSLASH = b'"\\'
_ESCAPE_BYTES = 6
_CONTROL_ESCAPES = np.array([list(b"\\u%04x" % byte) for byte in range(32)], np.uint8)


class JsonFragment(NamedTuple):
    """`prefix` and then the value, in each row whose value is not empty. `is_string` quotes and escapes it."""

    prefix: str
    values: StringArray
    is_string: bool = False


def build_string_members(columns: Mapping[str, StringArray]) -> list[JsonFragment]:
    """Return a `,"name":"value"` fragment for each of `columns`."""
    return [JsonFragment(f",{json.dumps(name)}:", values, True) for name, values in columns.items()]


def join_json_fragments(fragments: Sequence[JsonFragment], row_count: int) -> StringArray:
    """Return `row_count` strings, each the concatenation of its row of `fragments`."""
    capacities = np.zeros(row_count, np.int64)
    for prefix, values, is_string in fragments:
        lengths = values.lengths
        capacities += (len(prefix.encode()) + 2) * (lengths > 0) + lengths * (
            _ESCAPE_BYTES if is_string else 1
        )
    data, starts, _ = StringArray.from_lengths(np.empty(capacities.sum(), np.uint8), capacities)
    ends = starts.copy()
    for prefix, values, is_string in fragments:
        _append_fragment(to_byte_array(prefix.encode()), *values, is_string, data, ends)
    return StringArray(data, starts, ends).to_contiguous()


@kernel
def _append_fragment(
    prefix: Bytes, source: Bytes, starts: Ints, ends: Ints, is_string: bool, data: Bytes, cursors: Ints
) -> None:
    for row in range(len(cursors)):
        if starts[row] == ends[row]:
            continue
        offset = cursors[row]
        for byte in prefix:
            data[offset], offset = byte, offset + 1
        if is_string:
            data[offset], offset = _QUOTE, offset + 1
        for i in range(starts[row], ends[row]):
            byte = source[i]
            if is_string and byte < 32:
                for j in range(_ESCAPE_BYTES):
                    data[offset], offset = _CONTROL_ESCAPES[byte, j], offset + 1
                continue
            if is_string and (byte == _QUOTE) | (byte == _BACKSLASH):
                data[offset], offset = _BACKSLASH, offset + 1
            data[offset], offset = byte, offset + 1
        if is_string:
            data[offset], offset = _QUOTE, offset + 1
        cursors[row] = offset
