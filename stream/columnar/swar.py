"""SWAR (SIMD within a register) primitives, which process text eight bytes at a time.

A buffer passed to these functions must have `PADDING_BYTES` readable bytes after its last string.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.intrinsics import load_byte as load_byte
from stream.columnar.intrinsics import load_word as load_word
from stream.columnar.intrinsics import store_word as store_word
from stream.columnar.jit import Array, Bytes, subkernel

PADDING_BYTES = 64
HIGH_BITS = np.uint64(0x8080808080808080)
# The value of each hexadecimal digit. Any other byte is so negative that a number containing it is negative.
HEX_DIGITS = np.full(256, -1 << 20, np.int32)
HEX_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
# 2**64 divided by the golden ratio, for Fibonacci hashing.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOW_BITS = np.uint64(0x0101010101010101)
_SPACES = np.uint64(0x2020202020202020)

# Numba specializes a function for each literal argument, unless the literal goes through this cast.
to_int64 = cast(Callable[[Any], int], np.int64)


@subkernel
def get_byte_range(ranges: Array, row: int, column: int) -> tuple[int, int]:
    """Return `ranges[row, column]` as (start, end). Unsigned indexes avoid the negative-index check."""
    unsigned_row, unsigned_column = np.uint64(row), np.uint64(column)
    return (
        to_int64(ranges[unsigned_row, unsigned_column, 0]),
        to_int64(ranges[unsigned_row, unsigned_column, 1]),
    )


@subkernel
def pack_range(start: int, end: int) -> int:
    """Return one int64 with `start` in its low 32 bits and `end` in its high 32 bits."""
    return start | end << 32


@subkernel
def unpack_range(packed_range: int) -> tuple[int, int]:
    return packed_range & 0xFFFFFFFF, packed_range >> 32


@subkernel
def find_delimiter(data: Bytes, start: int, delimiter_a: int, delimiter_b: int) -> int:
    """Return the offset of the first delimiter or control character from `start`. One must exist."""
    offset, matches = start - 8, np.uint64(0)
    while not matches:
        offset += 8
        word = load_word(data, offset)
        xor_a, xor_b = word ^ _LOW_BITS * np.uint64(delimiter_a), word ^ _LOW_BITS * np.uint64(delimiter_b)
        # The first byte that underflows in a subtraction gets its high bit set.
        matches = ((xor_a - _LOW_BITS) | (xor_b - _LOW_BITS) | (word - _SPACES)) & ~word & HIGH_BITS
    return offset + (to_int64(trailing_zeros(matches)) >> 3)


@subkernel
def load_prefix(data: Bytes, start: int, end: int) -> Any:
    """Return the first eight bytes of `data[start:end]` as a zero-padded little-endian word."""
    word = load_word(data, start)
    return word if end - start >= 8 else word & ~(~np.uint64(0) << np.uint64(8 * (end - start)))


@subkernel
def copy_words(source: Bytes, start: int, end: int, target: Bytes, target_offset: int) -> int:
    """Copy `source[start:end]` to `target[target_offset:]` and return the end offset of the copy.

    This is faster than `copy_bytes` for short strings, but overwrites up to seven bytes after the copy.
    """
    while start < end:
        store_word(target, target_offset, load_word(source, start))
        start, target_offset = start + 8, target_offset + 8
    return target_offset - (start - end)


@subkernel
def skip_digits(data: Bytes, offset: int, end: int) -> int:
    """Return the offset of the first non-digit in `data[offset:end]`, or `end`."""
    while offset < end and 48 <= load_byte(data, offset) <= 57:
        offset += 1
    return offset


@subkernel
def trim_whitespace(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return (start, end) without leading and trailing spaces, control characters and no-break spaces."""
    while start < end:
        if load_byte(data, start) <= 32:
            start += 1
        elif load_byte(data, end - 1) <= 32:
            end -= 1
        elif load_byte(data, start) == 0xC2 and end - start > 1 and load_byte(data, start + 1) == 0xA0:
            start += 2
        elif load_byte(data, end - 1) == 0xA0 and end - start > 1 and load_byte(data, end - 2) == 0xC2:
            end -= 2
        else:
            break
    return start, end
