"""A column of UTF-8 strings in a layout that kernels can read."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.hashing import compute_stable_hash
from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel


def to_byte_array(buffer: bytes | bytearray | memoryview) -> Bytes:
    """Return `buffer` as a writable array, copying it unless it is a bytearray.

    Numba would compile a second version of every kernel for a read-only array.
    """
    return np.frombuffer(buffer if isinstance(buffer, bytearray) else bytearray(buffer), np.uint8)


class StringArray(NamedTuple):
    """String `i` is `data[starts[i]:ends[i]]`. An empty string represents a missing value."""

    data: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def from_lengths(cls, data: Bytes, lengths: Array) -> StringArray:
        """Return consecutive strings of `lengths` bytes that share `data`."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def from_hashes(cls, hashes: Array) -> StringArray:
        """Return each of the 64-bit `hashes` as 16 hexadecimal digits."""
        digits = np.frombuffer(hashes.astype(">i8").tobytes().hex().encode(), np.uint8)
        return cls.from_lengths(digits, np.full(len(hashes), 16))

    @classmethod
    def from_bytes(cls, values: Sequence[bytes]) -> StringArray:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return cls.from_lengths(to_byte_array(bytearray().join(values)), lengths)

    @classmethod
    def from_strings(cls, values: Iterable[str]) -> StringArray:
        return cls.from_bytes([value.encode() for value in values])

    @classmethod
    def from_series(cls, column: pl.Series) -> StringArray:
        data = column.str.join("").cast(pl.Binary).item()
        return cls.from_lengths(to_byte_array(data), column.str.len_bytes().fill_null(0).to_numpy())

    @classmethod
    def concat(cls, arrays: Sequence[StringArray]) -> StringArray:
        base_offsets = np.cumsum([0, *(len(array.data) for array in arrays[:-1])])
        row_offsets = np.repeat(base_offsets, [array.size for array in arrays])
        data, starts, ends = map(np.concatenate, zip(*arrays, strict=True))
        return cls(data, starts + row_offsets, ends + row_offsets)

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts

    def take(self, indices: Array | slice) -> StringArray:
        """Return the strings that `indices` selects, sharing `data`."""
        return StringArray(self.data, self.starts[indices], self.ends[indices])

    def to_contiguous(self) -> StringArray:
        """Return a copy whose `data` contains only these strings, in order."""
        lengths = self.lengths
        data = np.empty(lengths.sum(), np.uint8)
        _copy_strings(self, data)
        return StringArray.from_lengths(data, lengths)

    def to_bytes(self) -> list[bytes]:
        contiguous = self.to_contiguous()
        data = contiguous.data.tobytes()
        byte_ranges = zip(contiguous.starts.tolist(), contiguous.ends.tolist(), strict=True)
        return [data[start:end] for start, end in byte_ranges]

    def to_list(self) -> list[str]:
        return [value.decode() for value in self.to_bytes()]

    def to_series(self) -> pl.Series:
        """Return a String series, with a null for each empty string."""
        if not self.lengths.any():
            return pl.repeat(None, self.size, dtype=pl.String, eager=True)
        contiguous = self.to_contiguous()
        buffer = pl.lit(pl.Series([contiguous.data.tobytes()])).first()
        byte_ranges = pl.DataFrame({"start": contiguous.starts, "length": contiguous.lengths})
        values = buffer.bin.slice(pl.col("start"), pl.col("length")).cast(pl.String)
        return byte_ranges.select(pl.when(pl.col("length") > 0).then(values)).to_series()

    def compute_hashes(self, key: int = 0) -> Ints:
        """Return the `compute_stable_hash` of each string under `key`."""
        hashes = np.empty(self.size, np.int64)
        _hash_strings(self, key, hashes)
        return hashes


@subkernel
def copy_bytes(source: Bytes, start: int, end: int, target: Bytes, offset: int) -> int:
    """Copy `source[start:end]` to `target[offset:]` and return the offset after the copy."""
    # Unsigned indices omit the negative-index check, which would prevent vectorization.
    for i in range(end - start):
        target[np.uint64(offset + i)] = source[np.uint64(start + i)]
    return offset + end - start


@kernel
def _copy_strings(strings: StringArray, target: Bytes) -> None:
    offset = 0
    for i in range(len(strings.starts)):
        offset = copy_bytes(strings.data, strings.starts[i], strings.ends[i], target, offset)


@kernel
def _hash_strings(strings: StringArray, key: int, hashes: Ints) -> None:
    for i in range(len(hashes)):
        hashes[i] = compute_stable_hash(strings.data, strings.starts[i], strings.ends[i], key)
