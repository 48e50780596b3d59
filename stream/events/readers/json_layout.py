"""Finds the records of JSON files that appear to be JSON Lines, but do not have one record on each line."""

import json
import re
from collections.abc import Iterable, Iterator

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import load_byte
from stream.events.models import MAX_RECORD_BYTES
from stream.events.readers.json import NumberedRecords

_OPEN_BRACE, _CLOSE_BRACE = b"{}"
_DECODER = json.JSONDecoder(parse_int=str)


def has_adjacent_objects(prefix: bytes) -> bool:
    """Return whether `prefix` starts with a JSON object that a comma, or on the same line another object, follows."""
    text = prefix.decode("latin-1").lstrip()
    try:
        return text.startswith("{") and bool(re.match(r"[ \t]*[,{]", text[_DECODER.raw_decode(text)[1] :]))
    except ValueError, RecursionError:
        return False


def join_multiline_records(batches: Iterable[NumberedRecords]) -> Iterator[NumberedRecords]:
    """Yield the lines in `batches`, joining each run of lines that is one valid JSON object."""
    pending: NumberedRecords | None = None
    for lines, line_numbers in batches:
        if pending:
            # Without the line breaks between them, the lines could not be joined.
            texts = [line + b"\n" for line in pending[0].to_bytes() + lines.to_bytes()]
            data, starts, ends = StringArray.from_bytes(texts)
            lines, line_numbers = StringArray(data, starts, ends - 1), np.append(pending[1], line_numbers)
        records, pending = _join_lines(lines, line_numbers)
        if records[0].size:
            yield records
    if pending:
        yield pending


def _join_lines(lines: StringArray, line_numbers: Ints) -> tuple[NumberedRecords, NumberedRecords | None]:
    """Return the records in `lines`, and the last lines if they are the start of an object."""
    data, starts, ends = lines
    is_partial = np.empty(lines.size, np.bool_)
    if not lines.size or (
        not _mark_partial_lines(*lines, is_partial) and _find_last_line(lines, lines.size - 1) is not None
    ):
        return (lines, line_numbers), None
    # The first line of a record may end with the brace of a nested object. The next line is partial or unread then.
    is_candidate = (is_partial | np.append(is_partial[1:], True)) & np.isin(data[starts], list(b"{ \t"))
    record_ends, is_record_start, pending = ends.copy(), np.ones(lines.size, np.bool_), None
    for first in np.flatnonzero(is_candidate).tolist():
        if not is_record_start[first]:
            continue
        last = _find_last_line(lines, first)
        if last is None:
            is_record_start[first:] = False
            pending = lines.take(slice(first, None)), line_numbers[first:]
            break
        record_ends[first], is_record_start[first + 1 : last + 1] = ends[last], False
    records = StringArray(data, starts, record_ends).take(is_record_start)
    return (records, line_numbers[is_record_start]), pending


def _find_last_line(lines: StringArray, first: int) -> int | None:
    """Return the index of the line that ends the object on line `first`, or None if it continues after `lines`.

    Return `first` if no valid object starts there.
    """
    start, line_count = int(lines.starts[first]), 1
    while True:
        last = min(first + line_count, lines.size) - 1
        # In Latin-1, character offsets are byte offsets.
        text = lines.data[start : lines.ends[last]].tobytes().decode("latin-1")
        if not (opening := re.match(r"[ \t]*(?=\{)", text)):
            return first
        try:
            return int(lines.ends.searchsorted(start + _DECODER.raw_decode(text, opening.end())[1]))
        except json.JSONDecodeError as error:
            if error.pos < len(text) or len(text) > MAX_RECORD_BYTES:
                return first
        except RecursionError:
            return first
        if last == lines.size - 1:
            return None
        line_count *= 4


@kernel
def _mark_partial_lines(data: Bytes, starts: Ints, ends: Ints, is_partial: Array) -> int:
    """Set `is_partial` for each non-blank line that is not enclosed in braces, and return their number."""
    count = 0
    for line in range(len(starts)):
        end = ends[line]
        while end - 1 > starts[line] and load_byte(data, end - 1) <= 32:
            end -= 1
        is_partial[line] = (
            load_byte(data, starts[line]) != _OPEN_BRACE or load_byte(data, end - 1) != _CLOSE_BRACE
        )
        count += is_partial[line]
    return count
