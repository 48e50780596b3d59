"""A scanner that validates JSON records and locates the values of requested keys, without building objects.

On 200-byte events, Polars takes 700 ns each and fails a whole batch for one malformed record; msgspec takes 460 ns,
or 700 ns including conversion to columns. A property test compares this scanner with Python's `json`.
"""

from collections.abc import Collection, Sequence

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, copy_bytes, to_byte_array
from stream.columnar.swar import (
    HASH_MULTIPLIER,
    HEX_DIGITS,
    PADDING_BYTES,
    find_delimiter,
    load_byte,
    load_prefix,
    load_word,
    skip_digits,
    to_int64,
)
from stream.events.error_codes import NESTED, NOT_AN_OBJECT, NOT_JSON, TOO_DEEP, TOO_LARGE
from stream.events.field_table import FieldTable, normalize_header
from stream.events.models import MAX_RECORD_BYTES

MAX_DEPTH = 500

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO = b'"\\,:-+.0'
_OPEN_OBJECT, _OPEN_ARRAY, _LETTER_E, _LETTER_U = b"{[eu"
# Adding this to an opening brace or bracket gives the closing one.
_CLOSER_DELTA = ord("}") - ord("{")
_NULL, _TRUE, _FALSE, _NAN, _INFINITY, _BYTE_ORDER_MARK = (
    np.uint64(int.from_bytes(literal, "little"))
    for literal in (b"null", b"true", b"false", b"NaN", b"Infinity", b"\xef\xbb\xbf")
)
_UNESCAPE_TABLE = np.zeros(256, np.uint8)
_UNESCAPE_TABLE[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
# The parent column of top-level keys.
_ROOT = 1 << 15
# Confluent's serializers prefix the JSON with a zero byte and a four-byte schema id.
_REGISTRY_PREFIX_BYTES = 5
# Maps ASCII letters to lower case and separators to zero.
_KEY_NORMALIZATION_TABLE = to_byte_array(
    bytes(range(256)).lower().translate(bytes.maketrans(b" _-.", bytes(4)))
)
# The layout of a slot in the hash table of keys.
_KEY_START, _KEY_LENGTH, _PARENT, _COLUMN = range(4)


class JsonScanner:
    """Parses records into one field for each of `names`. If a key is repeated, the last occurrence is used.

    The name `a.b` matches that literal key, or key `b` of object `a` if `a` is also in `names`. The field of an array
    holds its JSON text.
    """

    def __init__(self, names: Sequence[str], *, normalize_keys: bool = False) -> None:
        """If `normalize_keys` is set, top-level keys also match by `normalize_header`."""
        self.names, self._normalize_keys = names, normalize_keys
        columns = {
            (_ROOT, normalize_header(name)): column for column, name in enumerate(names) if normalize_keys
        }
        for column, name in enumerate(names):
            columns[_ROOT, name] = column
            for parent, parent_name in enumerate(names):
                if name.startswith(parent_name + "."):
                    columns[parent, name[len(parent_name) + 1 :]] = column
        keys = StringArray.from_strings(key for _, key in columns)
        self._keys = to_byte_array(keys.data.tobytes() + bytes(PADDING_BYTES))
        self._slots = np.full((max(256, 1 << (4 * len(columns)).bit_length()), 4), -1, np.int32)
        for ((parent, key), column), start, length in zip(
            columns.items(), keys.starts, keys.lengths, strict=True
        ):
            # The hash must equal that of `_find_column`.
            prefix = int.from_bytes(key.encode()[:8], "little")
            slot = ((prefix + int(length) + parent) * int(HASH_MULTIPLIER) >> 44) % len(self._slots)
            while self._slots[slot, _KEY_START] >= 0:
                slot = (slot + 1) % len(self._slots)
            self._slots[slot] = start, length, parent, column
        parents = {parent for parent, _ in columns} - {_ROOT}
        self._top_level_parents = sorted(parent for parent in parents if "." not in names[parent])
        self._empty_copy_mask = np.zeros(len(names) + 1, np.bool_)

    def scan_records(self, records: StringArray) -> FieldTable:
        """Return a table with one row for each of `records`, including the malformed ones."""
        return self._scan(records, self._empty_copy_mask)[0]

    def extract_members(self, records: StringArray, excluded_names: Collection[str]) -> StringArray:
        """Return each valid record's top-level members but `excluded_names`, verbatim, each after a comma."""
        return self._scan(records, np.array([*(name not in excluded_names for name in self.names), True]))[1]

    def expand_embedded_json(self, fields: FieldTable) -> None:
        """Fill the nested columns of `fields` whose parent is an object stored as a string, as in a CSV file."""
        for parent in self._top_level_parents:
            is_present = (fields.packed_ranges[:, parent] != 0) & (fields.error_codes == 0)
            is_parsed = fields.has_nested_fields & (fields.flags[:, parent] == NESTED)
            parent_rows = np.flatnonzero(is_present & ~is_parsed)
            if len(parent_rows):
                nested, _ = self._scan(fields.get_column(parent, parent_rows), self._empty_copy_mask, parent)
                offset = fields.append_bytes(nested.data)
                rows, columns = np.nonzero(nested.packed_ranges * (nested.error_codes == 0)[:, None])
                shifted_ranges = nested.packed_ranges[rows, columns] + (offset | offset << 32)
                fields.packed_ranges[parent_rows[rows], columns] = shifted_ranges
                fields.flags[parent_rows[rows], columns] = nested.flags[rows, columns]

    def _scan(
        self, records: StringArray, copy_mask: Array, root: int = _ROOT
    ) -> tuple[FieldTable, StringArray]:
        """Return the fields and the copied members. The last entry of `copy_mask` is for keys not in `names`."""
        capacity = int(np.minimum(records.lengths, MAX_RECORD_BYTES).sum()) + records.size + PADDING_BYTES
        buffer = np.empty(capacity + capacity // 2, np.uint8)
        fields = FieldTable.allocate(buffer[:capacity], records.size, len(self.names))
        fields.buffer, fields.has_nested_fields = buffer, True
        members = np.empty(capacity * copy_mask[-1], np.uint8)
        member_offsets = np.zeros(records.size + 1, np.int64)
        _scan_records(
            *records,
            self._keys,
            self._slots,
            root,
            self._normalize_keys,
            np.empty(MAX_DEPTH, np.uint8),
            np.empty((2, MAX_DEPTH), np.int64),
            fields.data,
            fields.ranges,
            fields.flags,
            fields.error_codes,
            fields.error_details,
            copy_mask,
            members,
            member_offsets,
        )
        return fields, StringArray(members, member_offsets[:-1], member_offsets[1:])


@subkernel
def _skip_whitespace(data: Bytes, offset: int) -> int:
    # The mask has the bits of space, tab, CR and LF.
    while load_byte(data, offset) <= 32 and (0x100002600 >> load_byte(data, offset)) & 1:
        offset += 1
    return offset


@subkernel
def _parse_code_unit(data: Bytes, offset: int) -> int:
    """Return the value of the `\\uXXXX` escape at `offset`, or a negative number if there is none."""
    value = 0 if load_byte(data, offset) == _BACKSLASH and load_byte(data, offset + 1) == _LETTER_U else -1
    for i in range(2, 6):
        value = 16 * value + HEX_DIGITS[load_byte(data, offset + i)]
    return value


@kernel
def _unescape_string(data: Bytes, offset: int) -> tuple[int, int]:
    """Continue `_parse_string` from the first escape, at `offset`. A lone surrogate becomes invalid UTF-8."""
    end = offset
    while load_byte(data, offset) != _QUOTE:
        code_point, length = load_byte(data, offset), 1
        if code_point < 32:
            return -1, offset
        if code_point != _BACKSLASH:
            offset += 1
        elif _UNESCAPE_TABLE[load_byte(data, offset + 1)]:
            code_point, offset = _UNESCAPE_TABLE[load_byte(data, offset + 1)], offset + 2
        else:
            code_point = _parse_code_unit(data, offset)
            if code_point < 0:
                return -1, offset
            offset += 6
            low_surrogate = _parse_code_unit(data, offset) - 0xDC00
            if code_point >> 10 == 0xD800 >> 10 and low_surrogate >> 10 == 0:
                code_point, offset = 0x10000 + ((code_point & 0x3FF) << 10) + low_surrogate, offset + 6
            length += (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
        for i in range(length - 1, 0, -1):
            data[end + i], code_point = 0x80 | code_point & 0x3F, code_point >> 6
        data[end] = code_point if length == 1 else code_point | 0xF00 >> length
        end += length
    return end, offset + 1


@subkernel
def _parse_string(data: Bytes, start: int) -> tuple[int, int]:
    """Unescape the string at `start` in place. Return its end (-1 if invalid) and the offset after its quote."""
    offset = find_delimiter(data, start, to_int64(_QUOTE), to_int64(_BACKSLASH))
    return (offset, offset + 1) if load_byte(data, offset) == _QUOTE else _unescape_string(data, offset)


@subkernel
def _find_literal_end(data: Bytes, offset: int, limit: int) -> int:
    """Return the end of the number or keyword at `offset`, or -1 if it is invalid.

    NaN and Infinity are accepted because Python producers write them.
    """
    start = offset + (load_byte(data, offset) == _MINUS)
    end = skip_digits(data, start, limit)
    if end == start:
        if load_prefix(data, offset, offset + 4) == _NULL or load_prefix(data, offset, offset + 4) == _TRUE:
            return offset + 4
        if load_prefix(data, offset, offset + 5) == _FALSE:
            return offset + 5
        if load_prefix(data, offset, offset + 3) == _NAN:
            return offset + 3
        return start + 8 if load_word(data, start) == _INFINITY else -1
    if end > start + 1 and load_byte(data, start) == _ZERO:
        return -1
    if load_byte(data, end) == _POINT:
        start = end + 1
        end = skip_digits(data, start, limit)
    if end > start and load_byte(data, end) | 32 == _LETTER_E:
        start = end + 1 + (load_byte(data, end + 1) == _MINUS) + (load_byte(data, end + 1) == _PLUS)
        end = skip_digits(data, start, limit)
    return end if end > start else -1


@subkernel
def _find_column(data: Bytes, start: int, end: int, parent: int, keys: Bytes, slots: Array) -> int:
    """Return the column of the key `data[start:end]` in the object at column `parent`, or -1."""
    length, mask = end - start, np.uint64(len(slots) - 1)
    slot = (load_prefix(data, start, end) + np.uint64(length + parent)) * HASH_MULTIPLIER >> np.uint64(
        44
    ) & mask
    while slots[slot, _KEY_START] >= 0:
        if slots[slot, _KEY_LENGTH] == length and slots[slot, _PARENT] == parent:
            key_start, i = to_int64(slots[slot, _KEY_START]), 0
            key_end = key_start + length
            while i < length and load_prefix(data, start + i, end) == load_prefix(
                keys, key_start + i, key_end
            ):
                i += 8
            if i >= length:
                return to_int64(slots[slot, _COLUMN])
        slot = (slot + np.uint64(1)) & mask
    return -1


@subkernel
def _normalize_key(data: Bytes, start: int, end: int) -> int:
    """Apply `normalize_header` in place to the ASCII characters of `data[start:end]`, and return the new end."""
    new_end = start
    for offset in range(start, end):
        data[new_end] = _KEY_NORMALIZATION_TABLE[load_byte(data, offset)]
        new_end += load_byte(data, new_end) != 0
    return new_end


@kernel
def _scan_records(
    source: Bytes,
    starts: Ints,
    ends: Ints,
    keys: Bytes,
    slots: Array,
    root: int,
    normalize_keys: bool,
    closer_stack: Bytes,
    container_stack: Ints,
    data: Bytes,
    ranges: Array,
    flags: Bytes,
    error_codes: Bytes,
    error_details: Ints,
    copy_mask: Array,
    members: Bytes,
    member_offsets: Ints,
) -> None:
    """Copy each record from `source` to `data` and parse it there, filling the arrays that follow `data`.

    For each open object or array, `closer_stack` has its closing byte and `container_stack` its column and start.
    """
    limit, members_end = -1, 0
    for record in range(len(starts)):
        member_offsets[record + 1] = members_end
        if ends[record] - starts[record] > MAX_RECORD_BYTES:
            error_codes[record] = TOO_LARGE
            continue
        # Strings are unescaped in the copy. Its zero terminator is invalid anywhere in JSON, so it ends every loop.
        base = limit + 1
        limit = copy_bytes(source, starts[record], ends[record], data, base)
        data[limit] = 0
        offset = base + 3 * (load_prefix(data, base, base + 3) == _BYTE_ORDER_MARK)
        if load_byte(data, base) == 0 and limit - base > _REGISTRY_PREFIX_BYTES:
            offset += _REGISTRY_PREFIX_BYTES
        offset, source_shift = _skip_whitespace(data, offset), starts[record] - base
        error_code = NOT_JSON if load_byte(data, offset) == _OPEN_OBJECT else NOT_AN_OBJECT
        depth = member_start = 0
        column, parent = root, -1
        while error_code == NOT_JSON:
            if depth and load_byte(closer_stack, depth - 1) == _OPEN_OBJECT + _CLOSER_DELTA:
                if load_byte(data, offset) != _QUOTE:
                    break
                start = offset + 1
                end, offset = _parse_string(data, start)
                offset = _skip_whitespace(data, offset)
                if end < 0 or load_byte(data, offset) != _COLON:
                    break
                offset = _skip_whitespace(data, offset + 1)
                member_start = start - 1 if depth == 1 else member_start
                column = _find_column(data, start, end, parent, keys, slots) if parent >= 0 else -1
                if normalize_keys and column < 0 and depth == 1:
                    column = _find_column(data, start, _normalize_key(data, start, end), parent, keys, slots)
                    if column >= 0 and ranges[record, column, 1]:
                        column = -1

            first_byte, start, flag = load_byte(data, offset), offset, 0
            if first_byte == _QUOTE:
                start += 1
                end, offset = _parse_string(data, start)
            elif first_byte | 32 == _OPEN_OBJECT:  # An object or an array.
                end = offset = _skip_whitespace(data, offset + 1)
                if depth == MAX_DEPTH:
                    error_code = TOO_DEEP
                    break
                closer_stack[depth] = first_byte + _CLOSER_DELTA
                container_stack[0, depth], container_stack[1, depth] = column, start
                depth, parent, column = depth + 1, column, -1
                if load_byte(data, offset) != first_byte + _CLOSER_DELTA:
                    continue
            else:
                end = _find_literal_end(data, offset, limit)
                offset = max(offset, end)
                if load_prefix(data, start, start + 4) == _NULL:
                    start = end
            if end < 0:
                break

            # Store the completed value, and then each enclosing object or array that closes after it.
            has_value = first_byte | 32 != _OPEN_OBJECT
            while depth:
                if has_value:
                    if column >= 0:
                        ranges[record, column, 0], ranges[record, column, 1] = start, end
                        flags[record, column] = flag
                    if depth == 1 and copy_mask[column]:
                        members[members_end] = _COMMA
                        members_end = copy_bytes(
                            source,
                            member_start + source_shift,
                            offset + source_shift,
                            members,
                            members_end + 1,
                        )
                offset = _skip_whitespace(data, offset)
                if load_byte(data, offset) != load_byte(closer_stack, depth - 1):
                    break
                depth, offset = depth - 1, offset + 1
                if depth:
                    parent = container_stack[0, depth - 1]
                    column, start = container_stack[0, depth], container_stack[1, depth]
                    end, flag, has_value = offset, NESTED, True
                    if column >= 0 and load_byte(data, start) == _OPEN_ARRAY:
                        # A mapping may parse the array later, so restore its escapes.
                        copy_bytes(source, start + source_shift, end + source_shift, data, start)
            if depth == 0:
                offset = _skip_whitespace(data, offset)
                error_code = NOT_JSON * (offset != limit)
                break
            if load_byte(data, offset) != _COMMA:
                break
            offset, column = _skip_whitespace(data, offset + 1), -1
        error_codes[record], error_details[record] = error_code, offset - base
        member_offsets[record + 1] = members_end
