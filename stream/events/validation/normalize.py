"""Normalizes each field in place, and flags the fields that are malformed or are keywords.

These kernels implement the text and id rules of `stream.events.models`.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.intrinsics import SIMD_BLOCK_BYTES, mask_bytes_below, mask_bytes_equal
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.swar import (
    HIGH_BITS,
    load_byte,
    load_prefix,
    pack_range,
    skip_digits,
    to_int64,
    trim_whitespace,
    unpack_range,
)
from stream.events.batch import MAX_FIELD_BYTES
from stream.events.error_codes import NESTED, NOT_AN_ID, NOT_UTF8, ROUNDED_ID, TOO_LONG
from stream.events.field_table import (
    ANONYMOUS_ID_COLUMN,
    COST_COLUMN,
    CURRENCY_COLUMN,
    EVENT_ID_COLUMN,
    MASK_COLUMN_COUNT,
    NATIVE_COLUMNS,
    ORDER_ID_COLUMN,
    PREVIOUS_ID_COLUMN,
    USER_ID_COLUMN,
    VALUE_COLUMN,
    FieldTable,
)
from stream.events.models import MODELS, PLACEHOLDER_IDS
from stream.events.person_ids import IS_UUID_BYTE, UUID_LENGTH

# A field that equals keyword `i`, ignoring case, gets the flag `FIRST_KEYWORD + i`. Lower flags are error codes.
FIRST_KEYWORD = 32
_KEYWORDS = [keyword.encode() for keyword in (*MODELS, "true", "false", "nan", *PLACEHOLDER_IDS)]
_TRUE_FLAG, _NAN_FLAG = (FIRST_KEYWORD + _KEYWORDS.index(keyword) for keyword in (b"true", b"nan"))
_KEYWORD_BYTES = np.array([list(keyword.ljust(16, b"\0")) for keyword in _KEYWORDS], np.uint8)
_LOWERCASE_BITS = np.uint8(32) * ((ord("a") <= _KEYWORD_BYTES) & (ord("z") >= _KEYWORD_BYTES))
# Per keyword: its text as two 64-bit words, then two words with the lower-case bit of each of its letters.
_KEYWORD_WORDS = np.hstack([_KEYWORD_BYTES, _LOWERCASE_BITS]).view(np.uint64)
# A bitmask of the keywords that have each length and initial.
_KEYWORD_MASKS = np.zeros((16, 32), np.uint32)
for _index, _keyword in enumerate(_KEYWORDS):
    _KEYWORD_MASKS[len(_keyword), _keyword[0] & 31] |= 1 << _index

_NAN_WORD = np.uint64(int.from_bytes(b"NaN", "little"))
_ZEROS_WORD, _CASE_BITS = (np.uint64(int.from_bytes(8 * byte)) for byte in (b"0", b" "))
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _LETTER_E = b"-+.09e"
_ID_COLUMNS = (EVENT_ID_COLUMN, USER_ID_COLUMN, ANONYMOUS_ID_COLUMN, PREVIOUS_ID_COLUMN, ORDER_ID_COLUMN)
_ID_MASK = sum(1 << column for column in _ID_COLUMNS)
_AMOUNT_MASK = 1 << COST_COLUMN | 1 << VALUE_COLUMN


def normalize_fields(fields: FieldTable, column_count: int) -> tuple[Ints, Ints]:
    """Normalize the first `column_count` columns. Return per-row bitmasks of the present and the invalid ones."""
    # The columns that have no bit are normalized as the properties of a table whose native fields are empty.
    padding = len(NATIVE_COLUMNS)
    for start in range(MASK_COLUMN_COUNT, column_count, MASK_COLUMN_COUNT - padding):
        block = np.s_[:, start : min(start + MASK_COLUMN_COUNT - padding, column_count)]
        ranges, flags = (
            np.pad(matrix[block], ((0, 0), (padding, 0))) for matrix in (fields.packed_ranges, fields.flags)
        )
        _normalize_block(fields, ranges, flags, ranges.shape[1])
        fields.packed_ranges[block], fields.flags[block] = ranges[:, padding:], flags[:, padding:]
    return _normalize_block(fields, fields.packed_ranges, fields.flags, min(column_count, MASK_COLUMN_COUNT))


def _normalize_block(fields: FieldTable, ranges: Array, flags: Array, column_count: int) -> tuple[Ints, Ints]:
    present_masks, invalid_masks = np.zeros(fields.row_count, np.int64), np.zeros(fields.row_count, np.int64)
    _normalize_rows(
        fields.data, ranges, flags, fields.error_codes, column_count, present_masks, invalid_masks
    )
    return present_masks, invalid_masks


@subkernel
def _is_utf8(data: Bytes, offset: int, end: int) -> bool:
    while offset < end and not load_prefix(data, offset, end) & HIGH_BITS:
        offset += 8
    while offset < end:
        lead_byte = load_byte(data, offset)
        offset += 1
        if lead_byte >= 0x80:
            continuation_count = 1 + (lead_byte >= 0xE0) + (lead_byte >= 0xF0)
            if not 0xC2 <= lead_byte <= 0xF4 or offset + continuation_count > end:
                return False
            # The second byte's range excludes overlong encodings, surrogates and code points above U+10FFFF.
            low = 0x80 + 0x20 * (lead_byte == 0xE0) + 0x10 * (lead_byte == 0xF0)
            high = 0xBF - 0x20 * (lead_byte == 0xED) - 0x30 * (lead_byte == 0xF4)
            for _ in range(continuation_count):
                if not low <= load_byte(data, offset) <= high:
                    return False
                offset, low, high = offset + 1, 0x80, 0xBF
    return True


@subkernel
def _match_keyword(data: Bytes, start: int, end: int) -> int:
    """Return the keyword flag of `data[start:end]`, or 0."""
    if end - start >= 16:
        return 0
    candidates = to_int64(_KEYWORD_MASKS[np.uint64(end - start), np.uint64(load_byte(data, start) & 31)])
    while candidates:
        keyword, candidates = trailing_zeros(candidates), candidates & (candidates - 1)
        words, middle = _KEYWORD_WORDS[np.uint64(keyword)], min(start + 8, end)
        first, second = load_prefix(data, start, end) | words[2], load_prefix(data, middle, end) | words[3]
        if (first == words[0]) & (second == words[1]):
            return FIRST_KEYWORD + to_int64(keyword)
    return 0


@subkernel
def _normalize_uuid(data: Bytes, start: int, end: int) -> int:
    """Put the `UUID_LENGTH` bytes at `start` in lower case if they are a UUID. Return `start` if it is all zeros."""
    # Digits, hyphens and lower-case letters all have the case bit set.
    common_bits = load_prefix(data, end - 8, end)
    for offset in range(start, end - 8, 8):
        common_bits &= load_prefix(data, offset, end)
    if common_bits & _CASE_BITS == _CASE_BITS and load_prefix(data, start, end) != _ZEROS_WORD:
        return end
    is_nil = True
    for i in range(UUID_LENGTH):
        byte = load_byte(data, start + i)
        if not IS_UUID_BYTE[i, byte]:
            return end
        is_nil &= byte <= _ZERO
    for offset in range(start, end):
        data[offset] |= 32
    return start if is_nil else end


@subkernel
def _is_simple_ascii(data: Bytes, start: int, end: int) -> bool:
    """Return whether the fast path applies: short ASCII with no whitespace, zero fraction or `+` exponent."""
    special_bytes = mask_bytes_below(data, start, 33) | mask_bytes_equal(data, start, _PLUS)
    special_bytes |= mask_bytes_equal(data, start, _POINT) * (load_byte(data, end - 1) == _ZERO)
    return bool(trailing_zeros(special_bytes | 1 << SIMD_BLOCK_BYTES) >= end - start)


@subkernel
def _strip_zero_fraction(data: Bytes, start: int, end: int) -> int:
    """Return the end of `data[start:end]` after shortening a number like `7.0` to `7`."""
    point = end - 1
    while point > start and load_byte(data, point) == _ZERO:
        point -= 1
    if point == end - 1 or load_byte(data, point) != _POINT:
        return end
    start += load_byte(data, start) == _MINUS
    return point if start < point == skip_digits(data, start, point) else end


@subkernel
def _is_rounded_number(data: Bytes, start: int, end: int) -> bool:
    """Return whether the text is like `1.23457E+15`, the form of a long id after conversion to a float."""
    offset = start + 1
    if load_byte(data, offset) == _POINT:
        offset = skip_digits(data, offset + 1, end)
    if (
        load_byte(data, offset + 1) != _PLUS
        or load_byte(data, offset) | 32 != _LETTER_E
        or offset == start + 2
    ):
        return False
    return _ZERO <= load_byte(data, start) <= _NINE and offset + 2 < end == skip_digits(data, offset + 2, end)


@kernel
def _normalize_rows(
    data: Bytes,
    ranges: Array,
    flags: Bytes,
    error_codes: Bytes,
    column_count: int,
    present_masks: Ints,
    invalid_masks: Ints,
) -> None:
    for row in range(len(error_codes)):
        present_mask = invalid_mask = pending_mask = to_int64(0)
        # Which fields are non-empty is unpredictable, so collect them in a bitmask without branching.
        for column in range(0 if error_codes[row] else column_count):
            packed_range = ranges[np.uint64(row), np.uint64(column)]
            pending_mask |= to_int64(packed_range >> 32 != packed_range & 0xFFFFFFFF) << column
        while pending_mask:
            column, pending_mask = trailing_zeros(pending_mask), pending_mask & (pending_mask - 1)
            index = np.uint64(row), np.uint64(column)
            start, end = unpack_range(ranges[index])
            is_simple = _is_simple_ascii(data, start, end)
            if not is_simple:
                start, end = trim_whitespace(data, start, end)
            flag, is_id = to_int64(flags[index]), _ID_MASK >> column & 1
            if start == end or flag == NESTED:
                pass
            elif end - start > MAX_FIELD_BYTES:
                flag = TOO_LONG
            elif not is_simple and not _is_utf8(data, start, end):
                flag = NOT_UTF8
            elif not is_simple and is_id and _is_rounded_number(data, start, end):
                flag = ROUNDED_ID
            else:
                end = end if is_simple else _strip_zero_fraction(data, start, end)
                flag = _match_keyword(data, start, end)
                if is_id and end - start == UUID_LENGTH:
                    end = _normalize_uuid(data, start, end)
                elif flag >= _NAN_FLAG:  # A placeholder, such as "null".
                    is_nan = load_prefix(data, start, end) == _NAN_WORD and not _AMOUNT_MASK >> column & 1
                    end = start if is_id or is_nan or column == CURRENCY_COLUMN else end
                elif flag >= _TRUE_FLAG:  # A boolean.
                    flag = NOT_AN_ID if is_id else flag
                    for offset in range(start, end):
                        data[offset] |= 32
                if column == CURRENCY_COLUMN:
                    for offset in range(start, end):
                        data[offset] -= 32 * (97 <= load_byte(data, offset) <= 122)
            ranges[index], flags[index] = pack_range(start, end), flag
            present_mask |= int(start < end) << column
            invalid_mask |= (0 < flag < FIRST_KEYWORD) << column
        present_masks[row], invalid_masks[row] = present_mask, invalid_mask
