"""Hash functions for kernels. Stored data depends on their values, so they must never change."""

from typing import Any

import numpy as np

from stream.columnar.intrinsics import load_byte, load_word
from stream.columnar.jit import Bytes, subkernel


@subkernel
def _rotate_left(value: Any, bit_count: int) -> Any:
    return (value << np.uint64(bit_count)) | (value >> np.uint64(64 - bit_count))


@subkernel
def _apply_sip_round(v0: Any, v1: Any, v2: Any, v3: Any) -> tuple[Any, Any, Any, Any]:
    v0, v2 = v0 + v1, v2 + v3
    v1, v3 = _rotate_left(v1, 13) ^ v0, _rotate_left(v3, 16) ^ v2
    v0, v2 = _rotate_left(v0, 32) + v3, v2 + v1
    return v0, _rotate_left(v1, 17) ^ v2, _rotate_left(v2, 32), _rotate_left(v3, 21) ^ v0


@subkernel
def load_partial_word(data: Bytes, start: int, end: int) -> Any:
    """Return `data[start:end]`, which must be under eight bytes, as a zero-extended little-endian word."""
    if start + 8 <= len(data):
        return load_word(data, start) & ~(~np.uint64(0) << np.uint64(8 * (end - start)))
    word = np.uint64(0)
    while start < end:
        end -= 1
        word = word << np.uint64(8) | np.uint64(load_byte(data, end))
    return word


@subkernel
def compute_stable_hash(data: Bytes, start: int, end: int, key: int) -> Any:
    """Return the SipHash-1-3 of `data[start:end]`, with `key` as both halves of the 128-bit key."""
    key_word = np.uint64(key)
    v0, v1 = key_word ^ np.uint64(0x736F6D6570736575), key_word ^ np.uint64(0x646F72616E646F6D)
    v2, v3 = key_word ^ np.uint64(0x6C7967656E657261), key_word ^ np.uint64(0x7465646279746573)
    offset = start
    while offset + 8 <= end:
        word = load_word(data, offset)
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3 ^ word)
        v0 ^= word
        offset += 8
    word = load_partial_word(data, offset, end) | (np.uint64(end - start) << np.uint64(56))
    v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3 ^ word)
    v0, v2 = v0 ^ word, v2 ^ np.uint64(0xFF)
    for _ in range(3):
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3)
    return np.int64(v0 ^ v1 ^ v2 ^ v3)


@subkernel
def mix_hash(seed: Any, value: Any) -> Any:
    """Return the hash `seed` combined with the integer `value`, using the SplitMix64 finalizer."""
    bits = (np.uint64(seed) ^ np.uint64(value)) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))


@subkernel
def unmix_hash(mixed_hash: Any) -> Any:
    """Return `seed ^ value`, given `mixed_hash = mix_hash(seed, value)`."""
    bits = np.uint64(mixed_hash)
    bits = (bits ^ (bits >> np.uint64(31)) ^ (bits >> np.uint64(62))) * np.uint64(0x319642B2D24D8EC3)
    bits = (bits ^ (bits >> np.uint64(27)) ^ (bits >> np.uint64(54))) * np.uint64(0x96DE1B173F119089)
    bits ^= (bits >> np.uint64(30)) ^ (bits >> np.uint64(60))
    return np.int64(bits - np.uint64(0x9E3779B97F4A7C15))
