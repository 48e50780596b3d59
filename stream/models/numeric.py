"""Array operations shared by the models."""

import numpy as np

from stream.columnar.jit import Array, Floats

EPSILON = 1e-12


def compute_prefix_sums(values: Floats) -> Floats:
    """Return the exclusive prefix sums of `values` along the last axis, followed by the total.

    >>> compute_prefix_sums(np.array([1.0, 2.0, 3.0])).tolist()
    [0.0, 1.0, 3.0, 6.0]
    """
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, dtype=np.float64, out=sums[..., 1:])
    return sums


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Return `numerator / denominator`, with 0 where `denominator` is not positive."""
    quotient: Floats = numerator / np.where(denominator > 0, denominator, np.inf)
    return quotient


def interpolate_rows(table: Floats, rows: Array | int, positions: Array) -> Floats:
    """Return `table[rows, positions]`, interpolating linearly at fractional `positions`."""
    lower_columns = np.minimum(positions.astype(np.int64), table.shape[-1] - 2)
    flat_indexes = rows * table.shape[-1] + lower_columns
    lower = table.take(flat_indexes)
    values: Floats = lower + (table.take(flat_indexes + 1) - lower) * (positions - lower_columns)
    return values


def scatter_add(shape: tuple[int, ...], indexes: tuple[Array | int, ...], values: Array) -> Floats:
    """Return an array of `shape` in which each of `values` is added at its element of `indexes`."""
    flat_indexes = np.ravel_multi_index(indexes, shape)
    sums = np.bincount(flat_indexes, values, int(np.prod(shape)))
    return sums.astype(np.float64, copy=False).reshape(shape)
