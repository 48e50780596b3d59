"""A fault-tolerant CSV scanner.

Polars' reader fails a whole file for one row with extra fields or bad quoting, pads a truncated row, and reports no
line numbers. This scanner rejects only the malformed row. If its quotes are broken, it resumes at the next line.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.intrinsics import SIMD_BLOCK_BYTES, count_set_bits, mask_bytes_equal
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import copy_bytes
from stream.columnar.swar import PADDING_BYTES, load_byte, pack_range, to_int64
from stream.events.error_codes import BAD_QUOTES, TOO_LARGE, WRONG_FIELD_COUNT
from stream.events.models import MAX_RECORD_BYTES

_QUOTE, _CR, _LF, _SPACE = b'"\r\n '


@subkernel
def _is_line_end(source: Bytes, offset: int) -> bool:
    return bool((load_byte(source, offset) == _LF) | (load_byte(source, offset) == _CR))


@subkernel
def _skip_line_end(source: Bytes, offset: int) -> int:
    return offset + 1 + int(load_byte(source, offset) == _CR and load_byte(source, offset + 1) == _LF)


@subkernel
def _mask_line_ends(source: Bytes, offset: int) -> int:
    return to_int64(mask_bytes_equal(source, offset, _LF) | mask_bytes_equal(source, offset, _CR))


@subkernel
def _mask_field_ends(source: Bytes, offset: int, separator: int) -> int:
    """Return a bitmask of the bytes that end an unquoted field, in the two SIMD blocks from `offset`."""
    low = _mask_line_ends(source, offset) | mask_bytes_equal(source, offset, separator)
    high_offset = offset + SIMD_BLOCK_BYTES
    high = _mask_line_ends(source, high_offset) | mask_bytes_equal(source, high_offset, separator)
    return to_int64(low | high << SIMD_BLOCK_BYTES)


@kernel
def count_line_ends(source: Bytes, start: int) -> int:
    """Return an upper bound on the number of terminated, non-empty lines in `source[start:]`."""
    count = 0
    for offset in range(start, len(source) - PADDING_BYTES, SIMD_BLOCK_BYTES):
        line_ends = _mask_line_ends(source, offset)
        count += count_set_bits(line_ends & ~(line_ends >> 1))
    return count


@kernel
def _unquote_field(source: Bytes, start: int, limit: int, data: Bytes) -> tuple[int, int, int]:
    """Unescape the quoted field at `start` into `data`.

    Return its end offset in `data`, the offset of its closing quote in `source`, and its number of line breaks.
    """
    offset, end, line_breaks = start, start, 0
    while offset < limit:
        byte = load_byte(source, offset)
        if byte == _QUOTE:
            if load_byte(source, offset + 1) != _QUOTE:
                break
            offset += 1
        line_breaks += byte == _LF or (byte == _CR and load_byte(source, offset + 1) != _LF)
        data[end] = byte
        offset, end = offset + 1, end + 1
    return end, offset, line_breaks


@kernel
def scan_csv_rows(
    source: Bytes,
    first_offset: int,
    first_line: int,
    is_last_block: bool,
    separator: int,
    quote: int,
    target_columns: Ints,
    data: Bytes,
    ranges: Array,
    error_codes: Bytes,
    error_details: Ints,
    locations: Ints,
) -> tuple[int, int, int]:
    """Parse up to `len(error_codes)` rows, and return the row count and the next row's offset and line number.

    Field `i` of a row goes to column `target_columns[i]` of `ranges`, or is skipped if that is -1. `data` is a copy
    of `source`, in which quoted fields are unescaped. `locations` receives each row's line number, start and end.
    """
    size, row, line, row_start = len(source) - PADDING_BYTES, 0, first_line, first_offset
    while row_start < size and row < len(error_codes):
        offset = row_start
        field_count = line_breaks = error_code = has_content = 0
        # `field_ends` masks the field ends at or after `offset`, in the two SIMD blocks from `mask_start`.
        mask_start, field_ends = offset, _mask_field_ends(source, offset, separator)
        while True:
            while load_byte(source, offset) == _SPACE:
                offset += 1
            start = offset
            if load_byte(source, offset) == quote:
                start += 1
                limit = min(size, row_start + MAX_RECORD_BYTES)
                end, offset, field_line_breaks = _unquote_field(source, start, limit, data)
                if offset >= size and not is_last_block:
                    return row, row_start, line
                is_closed, offset = offset < limit, offset + 1
                while is_closed and load_byte(source, offset) == _SPACE:
                    offset += 1
                if not is_closed or not (
                    load_byte(source, offset) == separator or _is_line_end(source, offset)
                ):
                    # A stray quote may have consumed valid rows, so undo the unescaping and end the row at this line.
                    copy_bytes(source, start, min(offset, size), data, start)
                    error_code, field_line_breaks = BAD_QUOTES, 0
                    end = offset = start
                    while not _is_line_end(source, offset):
                        offset += 1
                line_breaks += field_line_breaks
                mask_start, field_ends = offset + 1 - 2 * SIMD_BLOCK_BYTES, 0
            else:
                while not field_ends:
                    mask_start += 2 * SIMD_BLOCK_BYTES
                    field_ends = _mask_field_ends(source, mask_start, separator)
                end = offset = mask_start + trailing_zeros(field_ends)
                field_ends &= field_ends - 1
            column = target_columns[np.uint64(field_count)] if field_count < len(target_columns) else -1
            if column >= 0:
                ranges[np.uint64(row), np.uint64(column)] = pack_range(start, end)
            field_count, has_content = field_count + 1, has_content | (end - start)
            if error_code or load_byte(source, offset) != separator:
                break
            offset += 1

        if not error_code and has_content and field_count != len(target_columns):
            error_code = WRONG_FIELD_COUNT
        if offset - row_start > MAX_RECORD_BYTES:
            error_code = TOO_LARGE
        if error_code or has_content:
            error_codes[row], error_details[row] = error_code, field_count
            locations[0, row], locations[1, row], locations[2, row] = line, row_start, offset
            row += 1
        row_start, line = _skip_line_end(source, offset), line + 1 + line_breaks
    return row, row_start, line
