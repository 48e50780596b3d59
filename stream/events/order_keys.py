"""The `order_key` of a stored row, which identifies a purchase's order, product and line.

The key is `mix(mix(mix(0, hash(order_id) ^ line_bits), hash(product)), hash(""))`, where `line_bits` is the low
`_LINE_BITS` bits of `hash(line)`, or 0 without a line. `mix_hash` is invertible, so the key and the product give
the remaining bits of `hash(order_id)`, which all lines of an order share. They are compared only within a person.

Older rows have `hash(line)` in place of `hash("")`, and no `line_bits`. Without a line, their key is the same.
With one, it decodes to an arbitrary order hash, so the row is an order of its own.
"""

from typing import Any

import numpy as np

from stream.columnar.hashing import compute_stable_hash, mix_hash, unmix_hash
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.swar import get_byte_range, to_int64
from stream.events.field_table import LINE_COLUMN, ORDER_ID_COLUMN, PRODUCT_COLUMN

_LINE_BITS = 24
# `compute_stable_hash` of the empty string, with the key 0.
_EMPTY_HASH = -3315872660926475476


@subkernel
def compute_order_key(data: Bytes, ranges: Array, row: int) -> Any:
    """Return the nonzero key of the purchase in `row` of a field table. It must have an order_id."""
    zero = to_int64(0)
    start, end = get_byte_range(ranges, row, ORDER_ID_COLUMN)
    order_hash = compute_stable_hash(data, start, end, zero)
    start, end = get_byte_range(ranges, row, LINE_COLUMN)
    if start < end:
        order_hash ^= compute_stable_hash(data, start, end, zero) & (1 << _LINE_BITS) - 1
    start, end = get_byte_range(ranges, row, PRODUCT_COLUMN)
    product_hash = compute_stable_hash(data, start, end, zero)
    return mix_hash(mix_hash(mix_hash(zero, order_hash), product_hash), _EMPTY_HASH) or -1


def decode_order_hashes(order_keys: Ints, product_hashes: Ints) -> Ints:
    """Return the non-negative hash of the order_id in each of `order_keys`, which must be nonzero."""
    order_hashes = np.empty(len(order_keys), np.int64)
    _decode_order_hashes(order_keys, product_hashes, order_hashes)
    return order_hashes


@kernel
def _decode_order_hashes(order_keys: Ints, product_hashes: Ints, order_hashes: Ints) -> None:
    for i in range(len(order_keys)):
        line_hash = unmix_hash(unmix_hash(unmix_hash(order_keys[i]) ^ _EMPTY_HASH) ^ product_hashes[i])
        order_hashes[i] = np.uint64(line_hash) >> np.uint64(_LINE_BITS)
