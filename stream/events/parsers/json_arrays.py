"""Splits JSON arrays into items by brackets and quotes alone. `JsonScanner` validates each item afterwards."""

import numpy as np

from stream.columnar.jit import Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import load_byte

# Setting bit 5 (`| 32`) turns a square bracket into the corresponding brace.
_QUOTE, _BACKSLASH, _COMMA, _OPEN_BRACE, _CLOSE_BRACE = b'"\\,{}'


def split_json_arrays(arrays: StringArray) -> tuple[StringArray, Ints]:
    """Return the items of `arrays`, and for each item the index of its array.

    Nested arrays are flattened, objects need no enclosing array, and a truncated item runs to the end of its string.

    >>> split_json_arrays(StringArray.from_strings(['[{"a": "}"}, 1]', '{"b": [2]} {"c"']))[0].to_list()
    ['{"a": "}"}', '1', '{"b": [2]}', '{"c"']
    """
    locations = np.empty((3, int(arrays.lengths.sum()) // 2 + arrays.size), np.int64)
    item_count = _find_items(*arrays, locations)
    starts, ends, array_indexes = locations[:, :item_count]
    return StringArray(arrays.data, starts, ends), array_indexes


@kernel
def _find_items(data: Bytes, starts: Ints, ends: Ints, locations: Ints) -> int:
    """Write each item's start, end and array index to `locations`, and return the item count."""
    count = 0
    for array_index in range(len(starts)):
        offset, end = starts[array_index], ends[array_index]
        while offset < end:
            item_start, depth = offset, 0
            while offset < end:
                byte = load_byte(data, offset)
                if (
                    not depth
                    and byte != _OPEN_BRACE
                    and (byte <= 32 or byte == _COMMA or byte | 32 in (_OPEN_BRACE, _CLOSE_BRACE))
                ):
                    break
                offset += 1
                if byte == _QUOTE:
                    while offset < end and load_byte(data, offset) != _QUOTE:
                        offset += 1 + (load_byte(data, offset) == _BACKSLASH)
                    offset += 1
                depth += int(byte | 32 == _OPEN_BRACE) - int(byte | 32 == _CLOSE_BRACE)
                if not depth and byte | 32 == _CLOSE_BRACE:
                    break
            if offset == item_start:
                offset += 1
            else:
                locations[0, count], locations[1, count] = item_start, min(offset, end)
                locations[2, count] = array_index
                count += 1
    return count
