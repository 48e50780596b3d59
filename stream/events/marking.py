"""Mapping markers: a record names its mapping in a first member called `$mapping`.

Records with different schemas can then share a topic, and a replay can map them again.
"""

import numpy as np

from stream.columnar.jit import Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.events.json_writer import JsonFragment, join_json_fragments

# Native events; native events from a table, whose keys match by `normalize_header`; Segment messages.
NATIVE_MARKER, TABLE_MARKER, SEGMENT_MARKER = MARKERS = ("native", "table", "segment")
UNMARKED = -1
_OPEN_BRACE, _QUOTE, _SPACE = b'{" '


def format_marker_prefix(marker: str) -> str:
    """Return the text that a record with `marker` starts with."""
    return f'{{"$mapping":"{marker}"'


_MARKER_PREFIXES = StringArray.from_strings(map(format_marker_prefix, MARKERS))


def mark_segment(messages: StringArray) -> StringArray:
    """Return `messages` with the Segment marker inserted. An empty object or a non-object is unchanged."""
    member_starts = messages.starts.copy()
    _find_first_members(*messages, member_starts)
    has_members = (member_starts > messages.starts).view(np.uint8)
    prefixes = StringArray.from_strings(["", format_marker_prefix(SEGMENT_MARKER) + ","]).take(has_members)
    members = StringArray(messages.data, member_starts, messages.ends)
    return join_json_fragments([JsonFragment("", prefixes), JsonFragment("", members)], messages.size)


def detect_markers(records: StringArray) -> Ints:
    """Return an index into `MARKERS`, or `UNMARKED`, for each of `records`."""
    markers = np.full(records.size, UNMARKED)
    _match_prefixes(*records, _MARKER_PREFIXES, markers)
    return markers


@kernel
def _find_first_members(data: Bytes, starts: Ints, ends: Ints, member_starts: Ints) -> None:
    for record in range(len(starts)):
        is_in_object = False
        for offset in range(starts[record], ends[record]):
            if is_in_object and data[offset] == _QUOTE:
                member_starts[record] = offset
            if data[offset] > _SPACE:
                if is_in_object or data[offset] != _OPEN_BRACE:
                    break
                is_in_object = True


@kernel
def _match_prefixes(data: Bytes, starts: Ints, ends: Ints, prefixes: StringArray, markers: Ints) -> None:
    for record in range(len(starts)):
        for marker in range(len(prefixes.starts)):
            offset, prefix_offset = starts[record], prefixes.starts[marker]
            while (
                prefix_offset < prefixes.ends[marker]
                and offset < ends[record]
                and data[offset] == prefixes.data[prefix_offset]
            ):
                offset, prefix_offset = offset + 1, prefix_offset + 1
            if prefix_offset == prefixes.ends[marker]:
                markers[record] = marker
            # Every prefix starts with the same three bytes, so a mismatch there rules out all of them.
            if prefix_offset == prefixes.ends[marker] or offset < starts[record] + 3:
                break
