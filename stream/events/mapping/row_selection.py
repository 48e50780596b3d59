"""The rows on which a mapping's values and conditions are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_dictionary import StringDictionary
from stream.events.field_table import FieldTable
from stream.events.parsers.string_ranges import get_strings


@dataclass(frozen=True)
class ArrayItems:
    """The items of the array at one path, across all records of a batch."""

    columns: Ints  # Packed ranges, indexed by [path within the item, item].
    record_indexes: Ints
    positions: Ints  # Each item's index in its array.
    _distinct_values: dict[int, tuple[Ints, Ints]] = field(default_factory=dict)

    def find_distinct_values(self, fields: FieldTable, column: int) -> tuple[Ints, Ints]:
        """Return a packed range for each distinct text of `column`, and each item's index among them.

        The result is cached, since a mapping may select by many keys of one list.
        """
        if column not in self._distinct_values:
            dictionary = StringDictionary()
            indexes = dictionary.intern_strings(get_strings(fields, self.columns[column]))
            ranges = np.zeros(dictionary.size, np.int64)
            ranges[indexes] = self.columns[column]
            self._distinct_values[column] = ranges, indexes
        return self._distinct_values[column]


@dataclass(frozen=True)
class SourceBatch:
    """A batch of parsed records, prepared for evaluation."""

    fields: FieldTable
    columns: Ints  # Packed ranges, indexed by [column, record].
    has_values: Array  # Per column: whether any record has a value.
    constants_offset: int  # The offset of the constant pool in `fields.data`.
    arrays: dict[str, ArrayItems]
    # By list path and selector: the index of each record's selected item, or -1.
    selected_items: dict[tuple[str | None, ...], Ints] = field(default_factory=dict)


@dataclass(frozen=True)
class RowSelection:
    """A subset of the records of `batch`, or of one array's items if `item_indexes` is set."""

    batch: SourceBatch
    record_indexes: Ints
    item_indexes: Ints | None = None
    cache: dict[Getter, Ints] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.record_indexes)

    def take(self, indexes: Ints) -> RowSelection:
        """Return the rows at `indexes`, which must be strictly increasing."""
        if len(indexes) == len(self):
            return self
        item_indexes = None if self.item_indexes is None else self.item_indexes[indexes]
        cache = {getter: ranges[indexes] for getter, ranges in self.cache.items()}
        return RowSelection(self.batch, self.record_indexes[indexes], item_indexes, cache)

    def select_records(self) -> tuple[RowSelection, Ints]:
        """Return the distinct records of these rows, and for each row the index of its record among them."""
        if self.item_indexes is None:
            return self, np.arange(len(self))
        record_indexes, inverse = np.unique(self.record_indexes, return_inverse=True)
        return RowSelection(self.batch, record_indexes), inverse

    def select_items(self, list_path: str) -> tuple[RowSelection, Ints]:
        """Return the items at `list_path` of these records, and for each item the index of its row."""
        row_by_record = np.full(self.batch.fields.row_count, -1)
        row_by_record[self.record_indexes] = np.arange(len(self))
        record_indexes = self.batch.arrays[list_path].record_indexes
        item_indexes = np.flatnonzero(row_by_record[record_indexes] >= 0)
        items = RowSelection(self.batch, record_indexes[item_indexes], item_indexes)
        return items, row_by_record[items.record_indexes]

    def evaluate_cached(self, getter: Getter) -> Ints:
        if getter not in self.cache:
            self.cache[getter] = getter(self)
        return self.cache[getter]


Getter = Callable[[RowSelection], Ints]
RowPredicate = Callable[[RowSelection], Array]
