"""Operations on integer arrays that NumPy lacks or implements slowly."""

import numpy as np

from stream.columnar.jit import Array, Ints


def sort_unique(values: Array) -> Ints:
    """Return the distinct `values` in ascending order.

    `np.unique` hashes them, which is several times slower than sorting.
    """
    sorted_values = np.sort(values)
    is_new = np.ones(len(sorted_values), np.bool_)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_new[1:])
    return sorted_values[is_new].astype(np.int64, copy=False)


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """Return each index `i` repeated `counts[i]` times, and the ordinal of each repetition.

    >>> [array.tolist() for array in expand_counts(np.array([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    indexes = np.repeat(np.arange(len(counts)), counts)
    return indexes, np.arange(len(indexes)) - (np.cumsum(counts) - counts)[indexes]
