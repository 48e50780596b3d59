"""Exact parsing of decimal numbers inside kernels. Polars' decimal parser would need a copy of each column."""

import numpy as np

from stream.columnar.jit import Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import PADDING_BYTES, load_byte, skip_digits, to_int64
from stream.common.time import MAX_TIME_US

# Equal to the sentinel for an invalid timestamp, so that a failed epoch parse needs no translation.
NOT_A_NUMBER = MAX_TIME_US
_LIMIT = 10**18

_MINUS, _PLUS, _POINT, _ZERO, _LETTER_E = b"-+.0e"

# The kinds of text that `classify_numbers` distinguishes. `1.234` is ambiguous, since the point may group digits.
INTEGER, DECIMAL_POINT, AMBIGUOUS_POINT, FORMATTED = range(4)


def classify_numbers(texts: StringArray) -> Bytes:
    """Return the kind of each of `texts`, whose buffer must be padded. Any but a plain number is `FORMATTED`."""
    kinds = np.empty(texts.size, np.uint8)
    _classify_numbers(*texts, kinds)
    return kinds


def parse_millionths(texts: StringArray) -> Ints:
    """Return `parse_decimal` of each of `texts`, with a scale of 6."""
    millionths = np.empty(texts.size, np.int64)
    _parse_millionths(np.pad(texts.data, (0, PADDING_BYTES)), texts.starts, texts.ends, millionths)
    return millionths


@subkernel
def _skip_sign(data: Bytes, offset: int, end: int) -> int:
    if offset < end and (load_byte(data, offset) == _MINUS or load_byte(data, offset) == _PLUS):
        return offset + 1
    return offset


@kernel
def parse_decimal(data: Bytes, start: int, end: int, scale: int) -> int:
    """Return the number `data[start:end]` times `10**scale`, rounded half to even.

    Return `NOT_A_NUMBER` if the text is not a number or the result has more than 18 digits.
    """
    mantissa_start = _skip_sign(data, start, end)
    point = mantissa_end = skip_digits(data, mantissa_start, end)
    if point < end and load_byte(data, point) == _POINT:
        mantissa_end = skip_digits(data, point + 1, end)
    if mantissa_end - mantissa_start == (mantissa_end > point):
        return NOT_A_NUMBER
    remaining_digits = point - mantissa_start + scale
    if mantissa_end < end:
        exponent_start, exponent = _skip_sign(data, mantissa_end + 1, end), 0
        if (
            load_byte(data, mantissa_end) | 32 != _LETTER_E
            or exponent_start == end
            or skip_digits(data, exponent_start, end) < end
        ):
            return NOT_A_NUMBER
        for offset in range(exponent_start, end):
            exponent = min(10 * exponent + load_byte(data, offset) - _ZERO, 1 << 20)
        remaining_digits += -exponent if load_byte(data, mantissa_end + 1) == _MINUS else exponent

    # `remainder` is twice the first discarded digit, plus one if any later digit is nonzero.
    value = remainder = 0
    for offset in range(mantissa_start, mantissa_end):
        if offset != point:
            digit = load_byte(data, offset) - _ZERO
            if remaining_digits <= 0:
                remainder |= 2 * digit if remaining_digits == 0 else digit > 0
            elif value >= _LIMIT // 10:
                return NOT_A_NUMBER
            else:
                value = 10 * value + digit
            remaining_digits -= 1
    while remaining_digits > 0 and value > 0:
        if value >= _LIMIT // 10:
            return NOT_A_NUMBER
        value, remaining_digits = 10 * value, remaining_digits - 1
    value += remainder + (value & 1) > 10
    if value >= _LIMIT:
        return NOT_A_NUMBER
    return -value if load_byte(data, start) == _MINUS else value


@kernel
def _parse_millionths(data: Bytes, starts: Ints, ends: Ints, millionths: Ints) -> None:
    for i in range(len(starts)):
        millionths[i] = parse_decimal(data, starts[i], ends[i], to_int64(6))


@kernel
def _classify_numbers(data: Bytes, starts: Ints, ends: Ints, kinds: Bytes) -> None:
    for i in range(len(starts)):
        start, end = _skip_sign(data, starts[i], ends[i]), ends[i]
        point = skip_digits(data, start, end)
        if parse_decimal(data, starts[i], end, to_int64(0)) == NOT_A_NUMBER:
            kinds[i] = FORMATTED
        elif point == end or load_byte(data, point) != _POINT:
            kinds[i] = INTEGER
        elif 1 <= point - start <= 3 and end - point == 4 and load_byte(data, start) != _ZERO:
            kinds[i] = AMBIGUOUS_POINT if skip_digits(data, point + 1, end) == end else DECIMAL_POINT
        else:
            kinds[i] = DECIMAL_POINT
