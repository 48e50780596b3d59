"""Integer sums grouped by integer keys."""

import numpy as np

from stream.columnar.hashing import mix_hash
from stream.columnar.jit import Array, Ints, kernel, subkernel

_LOW_32_BITS = 0xFFFFFFFF
_MIN_SLOT_COUNT = 64


class HashAggregator:
    """An open-addressing hash table. Each group is a row of `matrix`: `key_width` keys, then the sums.

    >>> aggregator = HashAggregator(key_width=1, width=2)
    >>> _ = aggregator.add_columns(np.array([[7, 8, 7], [1, 5, 2]]), signs=np.array([1, 1, -1]))
    >>> aggregator.matrix.tolist()
    [[7, -1], [8, 5]]
    """

    def __init__(self, key_width: int, width: int) -> None:
        self.key_width = key_width
        self._group_count = 0
        self._is_dirty = np.zeros(0, np.bool_)
        self._rehash_groups(np.zeros((0, width), np.int64), _MIN_SLOT_COUNT)

    @property
    def matrix(self) -> Ints:
        return self._buffer[: self._group_count]

    @property
    def is_full(self) -> bool:
        return 4 * self._group_count > 3 * len(self._buffer)

    def get_nonzero_groups(self) -> Ints:
        return self.matrix[self.matrix[:, self.key_width :].any(axis=1)]

    def add_columns(self, columns: Ints, signs: Ints) -> Ints:
        """Add the values of each input `columns[:, i]`, multiplied by `signs[i]`, to the group of its key.

        Return the index in `matrix` of each input's group.
        """
        group_indexes = np.empty(len(signs), np.int64)
        next_input = 0
        while True:
            next_input, self._group_count = _accumulate_inputs(
                columns,
                signs,
                next_input,
                self.key_width,
                self._buffer,
                self._slots,
                self._group_count,
                self._is_dirty,
                group_indexes,
            )
            if next_input == len(signs):
                return group_indexes
            self._rehash_groups(self.matrix, 2 * len(self._slots))

    def take_dirty_keys(self) -> Ints:
        """Return the first key column of the groups that were updated since the last call."""
        dirty_groups = np.flatnonzero(self._is_dirty)
        self._is_dirty[dirty_groups] = False
        keys: Ints = self._buffer[dirty_groups, 0]
        return keys

    def drop_zero_groups(self) -> None:
        """Free the groups whose sums are all zero, as every group of pending entries eventually is."""
        nonzero_groups = self.get_nonzero_groups()
        self._is_dirty = self._is_dirty[:0]
        self._rehash_groups(nonzero_groups, max(_MIN_SLOT_COUNT, 1 << (4 * len(nonzero_groups)).bit_length()))

    def _rehash_groups(self, groups: Ints, slot_count: int) -> None:
        # A slot has the high 32 bits of the key's hash and, below them, the group index plus 1. An empty slot is 0.
        self._slots = np.zeros(slot_count, np.int64)
        self._buffer = np.zeros((slot_count // 2, groups.shape[1]), np.int64)
        self._is_dirty = np.pad(self._is_dirty, (0, len(self._buffer) - len(self._is_dirty)))
        self._group_count = len(groups)
        self._buffer[: self._group_count] = groups
        _fill_slots(self._buffer, self._group_count, self.key_width, self._slots)


@subkernel
def _combine_hash(key_hash: int, key: int) -> int:
    return (key_hash ^ (key_hash >> 29) ^ key) * 0x2545F4914F6CDD1D


@kernel
def _fill_slots(groups: Ints, group_count: int, key_width: int, slots: Ints) -> None:
    mask = len(slots) - 1
    for group in range(group_count):
        key_hash = 0
        for column in range(key_width):
            key_hash = _combine_hash(key_hash, groups[group, column])
        key_hash = mix_hash(key_hash, 0)
        slot = (key_hash >> 32) & mask
        while slots[slot] != 0:
            slot = (slot + 1) & mask
        slots[slot] = (key_hash & ~_LOW_32_BITS) | (group + 1)


@kernel
def _accumulate_inputs(
    columns: Ints,
    signs: Ints,
    first_input: int,
    key_width: int,
    groups: Ints,
    slots: Ints,
    group_count: int,
    is_dirty: Array,
    group_indexes: Ints,
) -> tuple[int, int]:
    """Add inputs until `groups` is full. Return the first unprocessed input and the new group count."""
    mask = len(slots) - 1
    # Hashing column by column is much faster. `group_indexes` stores each hash until its input is processed.
    hashes = group_indexes[first_input:]
    for i in range(len(hashes)):
        hashes[i] = 0
    for column in range(key_width):
        keys = columns[column, first_input:]
        for i in range(len(keys)):
            hashes[i] = _combine_hash(hashes[i], keys[i])
    # Unsigned indexes spare each array access the check for a negative index.
    key_end, width = np.uint64(key_width), np.uint64(groups.shape[1])
    for input_index in range(first_input, len(signs)):
        index = np.uint64(input_index)
        key_hash = mix_hash(group_indexes[index], 0)
        slot = (key_hash >> 32) & mask
        entry = slots[np.uint64(slot)]
        while entry:
            if (entry ^ key_hash) >> 32 == 0:
                group, differing_bits = np.uint64((entry & _LOW_32_BITS) - 1), 0
                for key_column in range(key_end):
                    differing_bits |= groups[group, key_column] ^ columns[key_column, index]
                if differing_bits == 0:
                    break
            slot = (slot + 1) & mask
            entry = slots[np.uint64(slot)]
        if not entry:
            if group_count == len(groups):
                return input_index, group_count
            for key_column in range(key_end):
                groups[np.uint64(group_count), key_column] = columns[key_column, index]
            group_count += 1
            entry = slots[np.uint64(slot)] = (key_hash & ~_LOW_32_BITS) | group_count
        group, sign = np.uint64((entry & _LOW_32_BITS) - 1), signs[index]
        group_indexes[index], is_dirty[group] = group, True
        for sum_column in range(key_end, width):
            groups[group, sum_column] += sign * columns[sum_column, index]
    return len(signs), group_count
