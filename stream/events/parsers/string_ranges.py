"""Conversions between strings and packed byte ranges into the buffer of a `FieldTable`."""

from collections.abc import Callable

import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.events.field_table import FieldTable, pack_ranges


def get_strings(fields: FieldTable, ranges: Ints) -> StringArray:
    """Return the strings at the packed `ranges`, sharing `fields.data`."""
    return StringArray(fields.data, ranges & 0xFFFFFFFF, ranges >> 32)


def append_strings(fields: FieldTable, strings: StringArray) -> Ints:
    """Append `strings` to `fields.data` and return their packed ranges. That of an empty string is 0."""
    ranges: Ints = pack_ranges(strings, fields.append_bytes(strings.data)) * (strings.lengths > 0)
    return ranges


def find_distinct(fields: FieldTable, ranges: Ints) -> tuple[list[bytes], Ints]:
    """Return the distinct strings at the packed `ranges`, and the index among them of each range."""
    dictionary = StringDictionary()
    indexes = dictionary.intern_strings(get_strings(fields, ranges))
    return dictionary.strings.to_bytes(), indexes


def convert_distinct(fields: FieldTable, ranges: Ints, convert: Callable[[bytes], bytes]) -> Ints:
    """Return the packed range of `convert(text)` for each non-empty text, with one call per distinct text."""
    result, rows = np.zeros_like(ranges), np.flatnonzero(ranges)
    texts, indexes = find_distinct(fields, ranges[rows])
    result[rows] = append_strings(fields, StringArray.from_bytes(list(map(convert, texts))))[indexes]
    return result
