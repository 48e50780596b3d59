"""Dictionary encoding of strings, using an open-addressing hash table with linear probing."""

import os
from pathlib import Path

import numpy as np

from stream.columnar.growable_array import GrowableArray
from stream.columnar.hashing import load_partial_word
from stream.columnar.intrinsics import load_word, multiply_and_fold, prefetch
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.string_array import StringArray, copy_bytes

NO_STRING_ID = -1
_LOW_32_BITS = 0xFFFFFFFF
# No id depends on the hash, so it can be fast and unstable. The random seed defends against hash flooding.
_HASH_SEED = np.frombuffer(bytearray(os.urandom(8)), np.uint64)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# How many strings ahead a slot is prefetched. Most of a large table is outside the CPU cache.
_PREFETCH_DISTANCE = 16


class StringDictionary:
    """Assign ids from 0 in order of first occurrence. Strings are compared in full, so none share an id.

    >>> StringDictionary().intern_strings(StringArray.from_strings(["b", "a", "b"])).tolist()
    [0, 1, 0]
    """

    def __init__(self, scratch_directory: Path | None = None) -> None:
        self.size = 0
        self._data = GrowableArray(np.uint8, scratch_directory)
        self._offsets = GrowableArray(np.int64, scratch_directory)
        self._offsets.reserve(1)
        # A slot's high 32 bits are those of the string's hash, and its low 32 bits are the id plus one.
        # An empty slot is 0.
        self._slots = np.zeros(64, np.int64)

    @property
    def strings(self) -> StringArray:
        """The interned strings, indexed by id."""
        offsets = self._offsets.array
        return StringArray(self._data.array, offsets[: self.size], offsets[1 : self.size + 1])

    def intern_strings(self, strings: StringArray) -> Ints:
        """Return the id of each of `strings`, inserting those that are new."""
        ids = np.empty(strings.size, np.int64)
        hashes = _compute_hashes(strings)
        data = self._data.reserve(self._offsets.array[self.size] + strings.lengths.sum())
        offsets = self._offsets.reserve(self.size + strings.size + 1)
        next_index = 0
        while True:
            next_index, self.size = _intern_strings(
                strings, hashes, next_index, data, offsets, self._slots, self.size, ids
            )
            if next_index == strings.size:
                return ids
            new_slots = np.zeros(2 * len(self._slots), np.int64)
            _rehash_slots(self._slots, new_slots)
            self._slots = new_slots

    def preallocate(self, growth_factor: float) -> None:
        """Reserve capacity for `growth_factor` times the current contents."""
        self._data.preallocate(int(growth_factor * self._offsets.array[self.size]))
        self._offsets.preallocate(int(growth_factor * self.size))

    def find_ids(self, strings: StringArray) -> Ints:
        """Return the id of each of `strings`, or `NO_STRING_ID` if it has not been interned."""
        ids = np.empty(strings.size, np.int64)
        _find_ids(strings, _compute_hashes(strings), self._data.array, self._offsets.array, self._slots, ids)
        return ids


def _compute_hashes(strings: StringArray) -> Ints:
    hashes = np.empty(strings.size, np.int64)
    _hash_strings(strings, _HASH_SEED, hashes)
    return hashes


@kernel
def _hash_strings(strings: StringArray, seed: Array, hashes: Ints) -> None:
    for i in range(len(hashes)):
        offset, end = strings.starts[i], strings.ends[i]
        state = multiply_and_fold(seed[0] + np.uint64(end - offset), _HASH_MULTIPLIER)
        while offset + 8 <= end:
            state = multiply_and_fold(state ^ load_word(strings.data, offset), _HASH_MULTIPLIER)
            offset += 8
        state = multiply_and_fold(state ^ load_partial_word(strings.data, offset, end), _HASH_MULTIPLIER)
        hashes[i] = multiply_and_fold(state, _HASH_MULTIPLIER)


@subkernel
def _is_string_equal(strings: StringArray, index: int, data: Bytes, start: int, end: int) -> bool:
    offset = strings.starts[index]
    if strings.ends[index] - offset != end - start:
        return False
    while start + 8 <= end:
        if load_word(strings.data, offset) != load_word(data, start):
            return False
        offset, start = offset + 8, start + 8
    return bool(
        load_partial_word(strings.data, offset, strings.ends[index]) == load_partial_word(data, start, end)
    )


@subkernel
def _find_slot(
    strings: StringArray, index: int, string_hash: int, data: Bytes, offsets: Array, slots: Ints
) -> int:
    """Return the slot that contains string `index`, or the empty slot in which to insert it."""
    mask = len(slots) - 1
    slot = (string_hash >> 32) & mask
    while slots[slot] != 0:
        if (slots[slot] ^ string_hash) >> 32 == 0:
            string_id = (slots[slot] & _LOW_32_BITS) - 1
            if _is_string_equal(strings, index, data, offsets[string_id], offsets[string_id + 1]):
                break
        slot = (slot + 1) & mask
    return slot


@kernel
def _intern_strings(
    strings: StringArray,
    hashes: Ints,
    start_index: int,
    data: Bytes,
    offsets: Array,
    slots: Ints,
    size: int,
    ids: Ints,
) -> tuple[int, int]:
    """Fill `ids` from `start_index` until `slots` is half full. Return the next index and the new size."""
    for i in range(start_index, len(ids)):
        # Prefetch in three stages, each using what the previous one loaded: the slot, the offset, the bytes.
        prefetch(slots, (hashes[min(i + _PREFETCH_DISTANCE, len(hashes) - 1)] >> 32) & (len(slots) - 1))
        upcoming_hash = hashes[min(i + _PREFETCH_DISTANCE // 2, len(hashes) - 1)]
        entry = slots[(upcoming_hash >> 32) & (len(slots) - 1)]
        prefetch(offsets, entry & _LOW_32_BITS)
        upcoming_hash = hashes[min(i + _PREFETCH_DISTANCE // 4, len(hashes) - 1)]
        entry = slots[(upcoming_hash >> 32) & (len(slots) - 1)]
        prefetch(data, offsets[entry & _LOW_32_BITS])
        slot = _find_slot(strings, i, hashes[i], data, offsets, slots)
        if slots[slot] == 0:
            if 2 * size >= len(slots):
                return i, size
            offsets[size + 1] = copy_bytes(
                strings.data, strings.starts[i], strings.ends[i], data, offsets[size]
            )
            size += 1
            slots[slot] = (hashes[i] & ~_LOW_32_BITS) | size
        ids[i] = (slots[slot] & _LOW_32_BITS) - 1
    return len(ids), size


@kernel
def _find_ids(
    strings: StringArray, hashes: Ints, data: Bytes, offsets: Array, slots: Ints, ids: Ints
) -> None:
    for i in range(len(ids)):
        ids[i] = (slots[_find_slot(strings, i, hashes[i], data, offsets, slots)] & _LOW_32_BITS) - 1


@kernel
def _rehash_slots(old_slots: Ints, new_slots: Ints) -> None:
    mask = len(new_slots) - 1
    for entry in old_slots:
        if entry != 0:
            slot = (entry >> 32) & mask
            while new_slots[slot] != 0:
                slot = (slot + 1) & mask
            new_slots[slot] = entry
