"""The schema of an aggregate table. Tables are additive across people and shards, so every result is a sum of groups.

By convention, `day` is a local date in days since 1970. Amounts and durations are summed in the separate columns
`whole` and `millionths`, since a single sum of millionths could overflow.
"""

import msgspec
import numpy as np

from stream.columnar.jit import Ints

MILLION = 1_000_000
# The id of the empty string, which represents a missing value.
EMPTY_STRING_ID = 0


class TableSchema(msgspec.Struct, frozen=True):
    name: str = msgspec.field(name="name")
    keys: tuple[str, ...] = msgspec.field(name="keys")
    sums: tuple[str, ...] = msgspec.field(name="sums")
    # The dictionary-encoded keys. Their string ids are comparable only within one `AggregateSet`.
    string_keys: tuple[str, ...] = msgspec.field(name="words", default=())
    # A stored row has all groups of one bucket, which is the first key divided by `bucket_width`.
    bucket_width: int = msgspec.field(name="row_span", default=4)
    # Dashboards and counters depend on high-priority tables. The others are larger, and are published less often.
    is_high_priority: bool = msgspec.field(name="is_urgent", default=False)

    def __eq__(self, other: object) -> bool:
        # Publication settings are not part of a table's identity, so stored rows remain valid if those change.
        return isinstance(other, TableSchema) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.name, self.keys, self.sums, self.string_keys

    @property
    def columns(self) -> tuple[str, ...]:
        return self.keys + self.sums


def to_log_bins(values: Ints, bits: int) -> Ints:
    """Return the bin of each of `values`, with `2**bits` equal bins per doubling. Bin 0 contains only zero.

    The bin is derived from the floating-point representation, since logarithms differ between machines.

    >>> to_log_bins(np.array([0, 1, 2, 3, 4]), bits=1).tolist()
    [0, 1, 3, 4, 5]
    """
    bins: Ints = (values.astype(np.float64).view(np.int64) >> (52 - bits)) - (1023 << bits) + 1
    return np.maximum(bins, 0)
