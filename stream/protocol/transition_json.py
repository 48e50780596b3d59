"""Serialize columns of transitions to the JSON records that `protocol.transitions.Transition` describes.

Records are written by a compiled kernel, since encoding them one by one would dominate a worker's CPU time.
"""

import json
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream.columnar.hashing import compute_stable_hash, mix_hash
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, copy_bytes
from stream.common.time import DAY_US, SECOND_US
from stream.config.funnel import Funnel
from stream.config.rules import Rules
from stream.engine.transitions import TransitionBatch, get_transition_sources, get_transition_targets
from stream.events.batch import USER_PREFIX
from stream.protocol.transitions import Transition

# The quoted JSON key and colon of each field of the schema, by attribute name.
_KEYS = {field.name: f'"{field.encode_name}":' for field in msgspec.structs.fields(Transition)}

# The constant fragments of a record, in the order of the indexes below.
_LITERALS = StringArray.from_strings(
    template.format_map(_KEYS)
    for template in (
        '{{{id}"',
        ',{user_id}"',
        '",{anonymous_id}null,{timestamp}"',
        ',{user_id}null,{anonymous_id}"',
        '",{timestamp}"',
        'Z",{wait_s}',
        "null",
        ",{segment}",
        ",{retracted}false}}",
        ",{retracted}true}}",
        "\\u00",
    )
)
(
    _BEFORE_ID,
    _BEFORE_USER_ID,
    _AFTER_USER_ID,
    _BEFORE_ANONYMOUS_ID,
    _AFTER_ANONYMOUS_ID,
    _BEFORE_WAIT,
    _NULL,
    _BEFORE_SEGMENT,
    _NOT_RETRACTED,
    _RETRACTED,
    _ESCAPE_PREFIX,
) = range(_LITERALS.size)
# An upper bound on the size of a record without its edge, its person id and its segment.
_MAX_FIXED_BYTES = 220
_MAX_ESCAPED_BYTES = len("\\u0000")


class TransitionRecords(NamedTuple):
    """Kafka keys, which are person ids without their prefix, and JSON values."""

    keys: StringArray
    values: StringArray


class TransitionSerializer:
    """Serialize the transitions of the funnels in `rules` as records of `generation`."""

    def __init__(self, rules: Rules, generation: int) -> None:
        self._edges_by_funnel = {funnel.name: _encode_edges(funnel) for funnel in rules.funnels}
        self._generation_member = StringArray.from_strings([f",{_KEYS['generation']}{generation}"])

    def serialize(self, batch: TransitionBatch) -> TransitionRecords:
        """Return a record for each transition in `batch`."""
        person_ids, edges, segments = batch.person_ids, self._get_edges(batch), _encode_segments(batch)
        variable_bytes = (_MAX_ESCAPED_BYTES * person_ids.lengths + edges.lengths + segments.lengths).sum()
        data = np.empty(_MAX_FIXED_BYTES * len(batch) + variable_bytes, np.uint8)
        offsets = np.zeros(len(batch) + 1, np.int64)
        _write_records(
            _hash_transitions(batch, edges, segments),
            edges,
            person_ids,
            batch.time_us,
            batch.sources,
            batch.wait_us,
            segments,
            self._generation_member,
            batch.is_retracted,
            _LITERALS,
            data,
            offsets,
        )
        return TransitionRecords(
            keys=StringArray(person_ids.data, person_ids.starts + 1, person_ids.ends),
            values=StringArray(data[: offsets[-1]], offsets[:-1], offsets[1:]),
        )

    def compute_ids(self, batch: TransitionBatch) -> list[str]:
        """Return the `id` that `serialize` writes for each transition in `batch`."""
        hashes = _hash_transitions(batch, self._get_edges(batch), _encode_segments(batch))
        return hashes.astype(">i8").tobytes().hex(" ", 2 * hashes.itemsize).split()

    def _get_edges(self, batch: TransitionBatch) -> StringArray:
        edges = self._edges_by_funnel[batch.funnel.name]
        return edges.take(batch.targets * len(batch.funnel.steps) + batch.sources)


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _encode_edges(funnel: Funnel) -> StringArray:
    """Return the JSON fragment from the end of `id` to the end of `to`, for each target and source of `funnel`."""
    return StringArray.from_strings(
        f'",{_KEYS["funnel"]}{_encode_json(funnel.name)}'
        f",{_KEYS['source']}{_encode_json(source)},{_KEYS['target']}{_encode_json(target)}"
        for target in get_transition_targets(funnel)
        for source in get_transition_sources(funnel)
    )


def _encode_segments(batch: TransitionBatch) -> StringArray:
    """Return the JSON value of each `segment`, followed by the `held` member if the funnel holds a property."""
    if not batch.funnel.hold:
        return batch.strings.take(batch.segment_ids)
    pairs, pair_indexes = np.unique(batch.segment_ids << 32 | batch.held_value_ids, return_inverse=True)
    segment_keys, held_values = (batch.strings.take(ids).to_list() for ids in np.divmod(pairs, 1 << 32))
    fragments = StringArray.from_strings(
        f"{segment_key},{_KEYS['held']}{_encode_json({batch.funnel.hold: held_value})}"
        for segment_key, held_value in zip(segment_keys, held_values, strict=True)
    )
    return fragments.take(pair_indexes)


def _hash_transitions(batch: TransitionBatch, edges: StringArray, segments: StringArray) -> Ints:
    """Return the 128-bit id of each transition as two integers. Consumers store ids, so this must not change."""
    ids = np.empty((len(batch), 2), np.int64)
    _fill_ids(
        batch.person_ids, edges, segments, batch.entered_us, batch.sources, batch.time_us, batch.wait_us, ids
    )
    return ids


@kernel
def _fill_ids(
    person_ids: StringArray,
    edges: StringArray,
    segments: StringArray,
    entered_us: Ints,
    sources: Ints,
    time_us: Ints,
    wait_us: Ints,
    ids: Ints,
) -> None:
    for i in range(len(ids)):
        # The id covers every field except `generation` and `retracted`, so a modified transition has a new id.
        key = compute_stable_hash(edges.data, edges.starts[i], edges.ends[i], entered_us[i])
        key = compute_stable_hash(segments.data, segments.starts[i], segments.ends[i], key)
        key = mix_hash(mix_hash(mix_hash(key, sources[i]), time_us[i]), wait_us[i])
        for half in range(2):
            ids[i, half] = compute_stable_hash(
                person_ids.data, person_ids.starts[i], person_ids.ends[i], key + half
            )


# Each `_write_*` subkernel writes to `data` at `offset`, and returns the end offset.


@subkernel
def _write_string(strings: StringArray, index: int, data: Bytes, offset: int) -> int:
    return copy_bytes(strings.data, strings.starts[index], strings.ends[index], data, offset)


@subkernel
def _write_hex(value: Any, digit_count: int, data: Bytes, offset: int) -> int:
    for i in range(digit_count):
        digit = value >> 4 * (digit_count - 1 - i) & 15
        data[np.uint64(offset + i)] = digit + (48 if digit < 10 else 87)
    return offset + digit_count


@subkernel
def _write_digits(value: int, digit_count: int, separator: int, data: Bytes, offset: int) -> int:
    """Write `value` zero-padded to `digit_count` digits, followed by the byte `separator`."""
    remainder = np.uint64(value)
    for i in range(digit_count - 1, -1, -1):
        data[offset + i] = 48 + np.int64(remainder % np.uint64(10))
        remainder //= np.uint64(10)
    data[offset + digit_count] = separator
    return offset + digit_count + 1


@subkernel
def _write_seconds(duration_us: int, min_digit_count: int, data: Bytes, offset: int) -> int:
    """Write `duration_us` in seconds, with 0, 3 or 6 fractional digits."""
    seconds, fraction_us = divmod(duration_us, SECOND_US)
    digit_count, limit = 1, 10
    while seconds >= limit:
        digit_count, limit = digit_count + 1, 10 * limit
    offset = _write_digits(seconds, max(digit_count, min_digit_count), ord("."), data, offset)
    if fraction_us % 1000:
        offset = _write_digits(fraction_us, 6, 0, data, offset)
    elif fraction_us:
        offset = _write_digits(fraction_us // 1000, 3, 0, data, offset)
    # The next write overwrites the last separator.
    return offset - 1


@subkernel
def _write_timestamp(time_us: int, data: Bytes, offset: int) -> int:
    days, remainder_us = divmod(time_us, DAY_US)
    # Days are counted from 1 March of year 0, so that a leap day is the last day of its year.
    century, quarter_days = divmod(4 * (days + 719_468) + 3, 146_097)
    year, quarter_days = divmod(quarter_days | 3, 1_461)
    month, fifth_days = divmod(5 * (quarter_days // 4) + 2, 153)
    offset = _write_digits(100 * century + year + (month >= 10), 4, ord("-"), data, offset)
    offset = _write_digits((month + 2) % 12 + 1, 2, ord("-"), data, offset)
    offset = _write_digits(fifth_days // 5 + 1, 2, ord("T"), data, offset)
    minutes, remainder_us = divmod(remainder_us, 60 * SECOND_US)
    offset = _write_digits(minutes // 60, 2, ord(":"), data, offset)
    offset = _write_digits(minutes % 60, 2, ord(":"), data, offset)
    return _write_seconds(remainder_us, 2, data, offset)


@kernel
def _write_records(
    ids: Ints,
    edges: StringArray,
    person_ids: StringArray,
    time_us: Ints,
    sources: Ints,
    wait_us: Ints,
    segments: StringArray,
    generation_member: StringArray,
    is_retracted: Array,
    literals: StringArray,
    data: Bytes,
    offsets: Ints,
) -> None:
    offset = 0
    for i in range(len(ids)):
        offset = _write_string(literals, _BEFORE_ID, data, offset)
        for half in range(2):
            offset = _write_hex(ids[i, half], 16, data, offset)
        offset = _write_string(edges, i, data, offset)
        is_user = person_ids.data[person_ids.starts[i]] == USER_PREFIX
        offset = _write_string(literals, _BEFORE_USER_ID if is_user else _BEFORE_ANONYMOUS_ID, data, offset)
        for byte in person_ids.data[person_ids.starts[i] + 1 : person_ids.ends[i]]:
            if byte < 32 or byte == ord('"') or byte == ord("\\"):
                offset = _write_string(literals, _ESCAPE_PREFIX, data, offset)
                offset = _write_hex(np.int64(byte), 2, data, offset)
            else:
                data[offset] = byte
                offset += 1
        offset = _write_string(literals, _AFTER_USER_ID if is_user else _AFTER_ANONYMOUS_ID, data, offset)
        offset = _write_timestamp(time_us[i], data, offset)
        offset = _write_string(literals, _BEFORE_WAIT, data, offset)
        if sources[i]:
            offset = _write_seconds(wait_us[i], 1, data, offset)
        else:
            offset = _write_string(literals, _NULL, data, offset)
        offset = _write_string(literals, _BEFORE_SEGMENT, data, offset)
        offset = _write_string(segments, i, data, offset)
        offset = _write_string(generation_member, 0, data, offset)
        offset = _write_string(literals, _RETRACTED if is_retracted[i] else _NOT_RETRACTED, data, offset)
        offsets[i + 1] = offset
