"""The difference between two folds of the same people."""

from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Ints, kernel


class Delta(NamedTuple):
    """Rows with a sign of -1 if they were removed and +1 if they were added."""

    rows: Ints
    signs: Ints


def compute_delta(before: Ints, after: Ints) -> Delta:
    """Return the rows of `after` minus the rows of `before`.

    Common rows always cancel if both inputs are sorted. Otherwise one may remain, once with each sign.

    >>> rows, signs = compute_delta(np.array([[1], [2]]), np.array([[2], [3]]))
    >>> rows.tolist(), signs.tolist()
    ([[1], [3]], [-1, 1])
    """
    if not len(before):
        return Delta(after, np.ones(len(after), np.int64))
    rows = np.empty((len(before) + len(after), after.shape[1]), np.int64)
    signs = np.empty(len(rows), np.int64)
    row_count = _merge_rows(before, after, rows, signs)
    return Delta(rows[:row_count], signs[:row_count])


@kernel
def _merge_rows(before: Ints, after: Ints, rows: Ints, signs: Ints) -> int:
    i = j = row_count = 0
    width = rows.shape[1]
    while i < len(before) or j < len(after):
        is_removed = j == len(after)
        if i < len(before) and j < len(after):
            column = 0
            while column < width and before[i, column] == after[j, column]:
                column += 1
            if column == width:
                i, j = i + 1, j + 1
                continue
            is_removed = before[i, column] < after[j, column]
        for column in range(width):
            rows[row_count, column] = before[i, column] if is_removed else after[j, column]
        signs[row_count] = -1 if is_removed else 1
        i, j, row_count = i + is_removed, j + (not is_removed), row_count + 1
    return row_count
