"""Parsing of ISO 8601 and epoch timestamps inside kernels.

Polars' parsers need a Polars column in a single format, whereas records in one batch can mix both formats.
"""

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.swar import get_byte_range, load_byte, load_prefix, skip_digits, to_int64
from stream.common.time import MAX_TIME_US, SECOND_US
from stream.events.field_table import TIMESTAMP_COLUMN
from stream.events.models import MIN_EPOCH_MS, MIN_EPOCH_US
from stream.events.parsers.decimals import parse_decimal

_MINUS, _PLUS, _POINT, _COMMA, _COLON, _SPACE, _ZERO, _LETTER_T, _LETTER_Z = b"-+.,: 0tz"
_UTC, _LOWERCASE_BITS = (np.uint64(int.from_bytes(text, "little")) for text in (b"utc", b"   "))
_DAYS_IN_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE_MONTH = np.cumsum(_DAYS_IN_MONTH) - _DAYS_IN_MONTH
_DAYS_BEFORE_1970 = 719_162
# Out of range for every component of a timestamp.
_INVALID_DIGITS = 10_000


@subkernel
def _parse_two_digits(data: Bytes, offset: int) -> int:
    tens, units = load_byte(data, offset) ^ _ZERO, load_byte(data, offset + 1) ^ _ZERO
    return 10 * tens + units if max(tens, units) < 10 else _INVALID_DIGITS


@subkernel
def _parse_iso_timestamp(data: Bytes, offset: int, end: int) -> tuple[int, bool]:
    """Return `data[offset:end]` in microseconds (`MAX_TIME_US` if invalid), and whether it lacks a UTC offset.

    Reads may pass `end`, but `offset` then cannot finish equal to `end`, so the result is invalid.
    """
    dash_width = int(load_byte(data, offset + 4) == _MINUS)
    year = 100 * _parse_two_digits(data, offset) + _parse_two_digits(data, offset + 2)
    month = _parse_two_digits(data, offset + 4 + dash_width)
    day = _parse_two_digits(data, offset + 6 + 2 * dash_width)
    is_leap = (year & 3 == 0) & ((year % 100 != 0) | (year & 15 == 0))
    if year > 9999 or not 1 <= month <= 12 or (dash_width and load_byte(data, offset + 7) != _MINUS):
        return MAX_TIME_US, False
    is_valid = 1 <= day <= _DAYS_IN_MONTH[month] + (is_leap & (month == 2))
    past_years = year - 1
    days = 365 * past_years + (past_years >> 2) - past_years // 100 + past_years // 400 - _DAYS_BEFORE_1970
    seconds = 86_400 * (days + _DAYS_BEFORE_MONTH[month] + (is_leap & (month > 2)) + day - 1)
    offset += 8 + 2 * dash_width
    microseconds, is_local = 0, True
    if offset < end:
        is_valid &= (load_byte(data, offset) | 32 == _LETTER_T) | (load_byte(data, offset) == _SPACE)
        hour = _parse_two_digits(data, offset + 1)
        offset += 3 + (load_byte(data, offset + 3) == _COLON)
        minute, second = _parse_two_digits(data, offset), 0
        offset += 2
        if offset < end and _ZERO <= load_byte(data, offset) <= _COLON:
            offset += load_byte(data, offset) == _COLON
            second = _parse_two_digits(data, offset)
            offset += 2
            if offset < end and (load_byte(data, offset) == _POINT or load_byte(data, offset) == _COMMA):
                fraction_end = skip_digits(data, offset + 1, end)
                is_valid &= fraction_end > offset + 1
                for i in range(offset + 1, offset + 7):
                    microseconds = 10 * microseconds + (load_byte(data, i) - _ZERO if i < fraction_end else 0)
                offset = fraction_end
        is_valid &= (hour < 24) & (minute < 60) & (second < 60)
        seconds += 3600 * hour + 60 * minute + second
    if offset < end:
        is_local = False
        offset += load_byte(data, offset) == _SPACE
        sign = load_byte(data, offset)
        if sign | 32 == _LETTER_Z:
            offset += 1
        elif load_prefix(data, offset, offset + 3) | _LOWERCASE_BITS == _UTC:
            offset += 3
        else:
            hour, minute = _parse_two_digits(data, offset + 1), 0
            offset += 3
            if offset < end:
                offset += 2 + (load_byte(data, offset) == _COLON)
                minute = _parse_two_digits(data, offset - 2)
            is_valid &= ((sign == _PLUS) | (sign == _MINUS)) & (hour < 24) & (minute < 60)
            seconds += (3600 * hour + 60 * minute) * (1 if sign == _MINUS else -1)
    return (seconds * SECOND_US + microseconds if is_valid and offset == end else MAX_TIME_US), is_local


@kernel
def parse_timestamp_column(data: Bytes, ranges: Array, times_us: Ints, is_local: Array) -> None:
    """Parse each row's timestamp field into `times_us`, with `MAX_TIME_US` if it is missing or invalid.

    `is_local` is set for an ISO 8601 timestamp without a UTC offset.
    """
    for row in range(len(times_us)):
        start, end = get_byte_range(ranges, row, to_int64(TIMESTAMP_COLUMN))
        time_us, lacks_offset = MAX_TIME_US, False
        if end - start >= 10 and (
            load_byte(data, start + 7) == _MINUS or load_byte(data, start + 8) | 32 == _LETTER_T
        ):
            time_us, lacks_offset = _parse_iso_timestamp(data, start, end)
        if time_us == MAX_TIME_US:
            magnitude = abs(parse_decimal(data, start, end, to_int64(0)))
            scale = 3 * (magnitude < MIN_EPOCH_MS) + 3 * (magnitude < MIN_EPOCH_US)
            time_us, lacks_offset = parse_decimal(data, start, end, scale), False
        times_us[row], is_local[row] = time_us, lacks_offset
