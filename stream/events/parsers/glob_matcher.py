"""ASCII-case-insensitive matching of strings against exact keys and glob patterns with `*`."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from stream.columnar.jit import Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, to_byte_array
from stream.columnar.swar import (
    HASH_MULTIPLIER,
    HIGH_BITS,
    PADDING_BYTES,
    load_byte,
    load_prefix,
    to_int64,
    unpack_range,
)

NO_MATCH = -1
_STAR = ord("*")
# Adding one of these to a word sets the high bit of each byte that is at least "A", or greater than "Z".
_BIAS_FROM_A, _BIAS_AFTER_Z = (np.uint64(0x0101010101010101 * (0x80 - bound)) for bound in b"A[")
_LOWERCASE_TABLE = to_byte_array(bytes(range(256)).lower())
_MAX_LENGTH_BIT = 62


class GlobMatcher:
    """If several `keys` match, an exact key has priority, then the longest pattern, regardless of their order."""

    def __init__(self, keys: Sequence[str], *, has_wildcards: bool) -> None:
        """If `has_wildcards` is false, `*` is a literal character. A key also matches in NFC and in NFD."""
        key_indexes = {key: index for index, key in reversed(list(enumerate(keys)))}
        for form in ("NFC", "NFD"):
            key_indexes = {
                unicodedata.normalize(form, key): index for key, index in key_indexes.items()
            } | key_indexes
        # The last entry is selected by `NO_MATCH`.
        self._key_indexes = np.array([*key_indexes.values(), NO_MATCH], np.int64)
        keys = list(key_indexes)
        lower_keys = [key.encode().lower() for key in keys]
        glob_indexes = [index for index, key in enumerate(lower_keys) if has_wildcards and b"*" in key]
        glob_indexes.sort(key=lambda index: (-len(lower_keys[index].replace(b"*", b"")), lower_keys[index]))
        self._glob_indexes = np.array(glob_indexes, np.int64)
        data, starts, ends = StringArray.from_bytes(lower_keys)
        self._keys = StringArray(np.append(data, np.zeros(PADDING_BYTES, np.uint8)), starts, ends)
        self._slots = np.full(1 << (4 * len(keys)).bit_length(), NO_MATCH, np.int64)
        exact_indexes = sorted(set(range(len(keys))) - set(glob_indexes), key=keys.__getitem__)
        # The lengths of the exact keys, as a bitmask. It rules out most non-matching strings without hashing.
        self._length_mask = sum(
            {1 << min(len(lower_keys[index]), _MAX_LENGTH_BIT) for index in exact_indexes}
        )
        for index in exact_indexes:
            slot = _hash_key(lower_keys[index]) % len(self._slots)
            while self._slots[slot] != NO_MATCH:
                slot = (slot + 1) % len(self._slots)
            self._slots[slot] = index

    def match_ranges(self, data: Bytes, packed_ranges: Ints) -> Ints:
        """Return the index of the matching key, or `NO_MATCH`, for each of `packed_ranges` in `data`."""
        matches = np.empty(len(packed_ranges), np.int64)
        _match_ranges(
            data, packed_ranges, self._keys, self._slots, self._length_mask, self._glob_indexes, matches
        )
        return self._key_indexes[matches]


def _hash_key(key: bytes) -> int:
    """Return the hash that `_find_exact_key` computes for the lower-case `key`."""
    value = 0
    for offset in range(0, len(key), 8):
        value = (value ^ int.from_bytes(key[offset : offset + 8], "little")) * int(HASH_MULTIPLIER) % 2**64
        value ^= value >> 32
    return value >> 40


@subkernel
def _load_lowercase(data: Bytes, start: int, end: int) -> Any:
    """Return `load_prefix(data, start, end)` with its ASCII letters in lower case."""
    word = load_prefix(data, start, end)
    low_bits = word & ~HIGH_BITS
    return word | ((low_bits + _BIAS_FROM_A) & ~(low_bits + _BIAS_AFTER_Z) & ~word & HIGH_BITS) >> np.uint64(
        2
    )


@subkernel
def _find_exact_key(data: Bytes, start: int, end: int, keys: StringArray, slots: Ints) -> int:
    value = np.uint64(0)
    for offset in range(start, end, 8):
        value = (value ^ _load_lowercase(data, offset, end)) * HASH_MULTIPLIER
        value ^= value >> np.uint64(32)
    slot, length = to_int64(value >> np.uint64(40)), end - start
    while True:
        index, i = to_int64(slots[slot & (len(slots) - 1)]), 0
        if index == NO_MATCH:
            return index
        key_start, key_end = keys.starts[index], keys.ends[index]
        if key_end - key_start == length:
            while i < length and _load_lowercase(data, start + i, end) == load_prefix(
                keys.data, key_start + i, key_end
            ):
                i += 8
            if i >= length:
                return index
        slot += 1


@subkernel
def _matches_glob(data: Bytes, offset: int, end: int, keys: StringArray, index: int) -> bool:
    """Return whether `data[offset:end]` matches pattern `index`, backtracking to the last `*` on a mismatch."""
    key_offset, key_end = keys.starts[index], keys.ends[index]
    retry_key_offset = retry_offset = -1
    while offset < end:
        if key_offset < key_end and load_byte(keys.data, key_offset) == _STAR:
            key_offset += 1
            if key_offset == key_end:
                return True
            retry_key_offset, retry_offset = key_offset, offset
        elif (
            key_offset < key_end
            and load_byte(keys.data, key_offset) == _LOWERCASE_TABLE[load_byte(data, offset)]
        ):
            key_offset, offset = key_offset + 1, offset + 1
        elif retry_key_offset < 0:
            return False
        else:
            retry_offset += 1
            key_offset, offset = retry_key_offset, retry_offset
    while key_offset < key_end and load_byte(keys.data, key_offset) == _STAR:
        key_offset += 1
    return bool(key_offset == key_end)


@kernel
def _match_ranges(
    data: Bytes,
    ranges: Ints,
    keys: StringArray,
    slots: Ints,
    length_mask: int,
    glob_indexes: Ints,
    matches: Ints,
) -> None:
    for i in range(len(ranges)):
        start, end = unpack_range(ranges[i])
        has_key_length = length_mask >> min(end - start, _MAX_LENGTH_BIT) & 1
        match = _find_exact_key(data, start, end, keys, slots) if has_key_length else NO_MATCH
        if match == NO_MATCH and start < end:
            for candidate in glob_indexes:
                if _matches_glob(data, start, end, keys, candidate):
                    match = candidate
                    break
        matches[i] = match
