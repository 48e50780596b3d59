"""The aggregate tables of one shard or of a sum of shards, and their encoding as stored rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cramjam
import msgspec
import numpy as np
import polars as pl

from stream.columnar.arrays import sort_unique
from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.config.rules import Rules
from stream.engine.aggregates.hash_aggregator import HashAggregator
from stream.engine.aggregates.table_schema import TableSchema
from stream.errors import StateError
from stream.events.validation.field_errors import FieldError

ROW_FORMAT = 1


class AggregateSource(Protocol):
    """Read access to aggregate tables."""

    def get_frame(self, table: TableSchema, funnel: str = "") -> pl.DataFrame:
        """Return the nonzero groups of `table` for `funnel`, unordered, with string keys decoded."""


@dataclass(frozen=True)
class AggregateSnapshot[Source: AggregateSource = AggregateSource]:
    """The input of every report and model, whether it was computed from files or read from a store."""

    rules: Rules
    aggregates: Source
    # None before the first event.
    as_of_us: int | None
    read_count: int
    rejected_count: int
    # The number of records that a mapping filtered out.
    filtered_count: int = 0
    field_errors: tuple[FieldError, ...] = ()
    # The aggregates of all segments, if `aggregates` has only some of them.
    unfiltered_aggregates: AggregateSource | None = None


class RowKey(NamedTuple):
    """The key of a stored row, which has all groups of one bucket."""

    table: str
    funnel: str
    bucket: int


class _StoredRow(msgspec.Struct, array_like=True):
    format: int
    table: TableSchema
    strings: list[str]
    # Little-endian 64-bit integers in column-major order. A string key is an index into `strings`.
    columns: bytes


_row_decoder = msgspec.msgpack.Decoder(_StoredRow)


class AggregateSet:
    """Mutable aggregates by table and funnel name. A table that belongs to no funnel uses the name "".

    Facts for `omitted_tables` are discarded, and reading such a table is a programming error.
    """

    def __init__(
        self, dictionary: StringDictionary | None = None, omitted_tables: Collection[TableSchema] = ()
    ) -> None:
        self.omitted_tables = frozenset(omitted_tables)
        self.dictionary = dictionary or StringDictionary()
        # The first string receives `EMPTY_STRING_ID`.
        self.dictionary.intern_strings(StringArray.from_strings([""]))
        self._aggregators: dict[tuple[TableSchema, str], HashAggregator] = {}
        # This excludes the buckets of groups that are still marked dirty in their aggregator.
        self._changed_buckets: dict[tuple[TableSchema, str], set[int]] = {}

    def add_facts(self, table: TableSchema, funnel: str, signs: Ints, **columns: Array | int) -> None:
        """Add one fact per element of `signs`. An integer in `columns` is broadcast to all facts."""
        if not len(signs) or table in self.omitted_tables:
            return
        matrix = np.empty((len(table.columns), len(signs)), np.int64)
        for i, name in enumerate(table.columns):
            matrix[i] = columns[name]
        self._add_matrix(table, funnel, matrix, signs)

    def get_frame(self, table: TableSchema, funnel: str = "") -> pl.DataFrame:
        """Return the nonzero groups of `table` for `funnel`, unordered, with string keys decoded."""
        columns = self._get_columns(table, funnel)
        frame = pl.DataFrame({name: np.ascontiguousarray(column) for name, column in columns.items()})
        for name in table.string_keys:
            strings, indexes = self._decode_strings(columns[name])
            frame = frame.with_columns(pl.Series(name, strings, pl.String).gather(indexes))
        return frame

    def sum_by_keys(
        self, table: TableSchema, funnel: str, keys: Sequence[str], sum_column: str
    ) -> Iterator[tuple[Any, ...]]:
        """Group `table` by `keys`, and return `(*keys, sum)` for each nonzero sum of `sum_column`.

        This avoids `get_frame`, since a Polars query takes milliseconds even on a small frame.
        """
        columns, names = self._get_columns(table, funnel), (*keys, sum_column)
        aggregator = HashAggregator(len(keys), len(names))
        aggregator.add_columns(np.stack([columns[name] for name in names]), np.ones_like(columns[sum_column]))
        decoded_columns = (
            self.dictionary.strings.take(column).to_list() if name in table.string_keys else column.tolist()
            for name, column in zip(names, aggregator.get_nonzero_groups().T, strict=True)
        )
        return zip(*decoded_columns, strict=True)

    def map_string_key(self, key: str, function: Callable[[str], str]) -> AggregateSet:
        """Return a copy with `function` applied to the column `key`. Groups whose keys become equal are summed."""
        copy = AggregateSet(self.dictionary, self.omitted_tables)
        for (table, funnel), aggregator in self._aggregators.items():
            matrix = aggregator.get_nonzero_groups().T
            if key in table.string_keys:
                strings, indexes = self._decode_strings(matrix[table.keys.index(key)])
                mapped_ids = self.dictionary.intern_strings(StringArray.from_strings(map(function, strings)))
                matrix[table.keys.index(key)] = mapped_ids[indexes]
            if matrix.size:
                copy._add_matrix(table, funnel, matrix, np.ones(matrix.shape[1], np.int64))
        return copy

    def merge_from(self, other: AggregateSet) -> None:
        """Add all groups of `other`, which may have a different string dictionary."""
        string_ids = self.dictionary.intern_strings(other.dictionary.strings)
        for (table, funnel), aggregator in other._aggregators.items():
            matrix = aggregator.get_nonzero_groups().T
            for i in map(table.keys.index, table.string_keys):
                matrix[i] = string_ids[matrix[i]]
            if matrix.size:
                self._add_matrix(table, funnel, matrix, np.ones(matrix.shape[1], np.int64))

    def has_changes(self, *, high_priority: bool) -> bool:
        return any(table.is_high_priority == high_priority for table, _ in self._changed_buckets)

    def take_changed_rows(self, *, high_priority: bool) -> dict[RowKey, bytes]:
        """Return the complete stored rows that changed since they were last taken, including emptied rows."""
        rows: dict[RowKey, bytes] = {}
        for table, funnel in list(self._changed_buckets):
            if table.is_high_priority == high_priority:
                self._collect_changed_buckets(table, funnel)
                rows |= self._encode_rows(table, funnel, self._changed_buckets.pop((table, funnel)))
        return rows

    def take_all_rows(self) -> dict[RowKey, bytes]:
        """Return all nonempty stored rows, and reset change tracking."""
        self._changed_buckets.clear()
        rows: dict[RowKey, bytes] = {}
        for (table, funnel), aggregator in self._aggregators.items():
            aggregator.take_dirty_keys()
            rows |= self._encode_rows(table, funnel, None)
        return rows

    def add_rows(self, rows: Iterable[tuple[RowKey, bytes]], sign: int = 1) -> None:
        """Add the stored `rows`, multiplied by `sign`. Raise `StateError` if one has an unknown format."""
        rows_by_table: dict[tuple[TableSchema, str], list[_StoredRow]] = defaultdict(list)
        for key, data in rows:
            row = _row_decoder.decode(cramjam.zstd.decompress(data))
            if row.format != ROW_FORMAT:
                raise _create_release_error(key.table)
            rows_by_table[row.table, key.funnel].append(row)
        for (table, funnel), table_rows in rows_by_table.items():
            blocks = [np.frombuffer(row.columns, "<i8").reshape(len(table.columns), -1) for row in table_rows]
            matrix = np.concatenate(blocks, axis=1)
            strings = StringArray.from_strings(string for row in table_rows for string in row.strings)
            string_ids = self.dictionary.intern_strings(strings)
            row_offsets = np.cumsum([0, *(len(row.strings) for row in table_rows[:-1])])
            string_offsets = np.repeat(row_offsets, [block.shape[1] for block in blocks])
            for i in map(table.keys.index, table.string_keys):
                matrix[i] = string_ids[matrix[i] + string_offsets]
            if matrix.size:
                self._add_matrix(table, funnel, matrix, np.full(matrix.shape[1], sign))

    def _get_columns(self, table: TableSchema, funnel: str) -> dict[str, Ints]:
        assert table not in self.omitted_tables, table.name
        if any(other.name == table.name and other.columns != table.columns for other, _ in self._aggregators):
            raise _create_release_error(table.name)
        groups = self._get_aggregator(table, funnel).get_nonzero_groups()
        return dict(zip(table.columns, groups.T, strict=True))

    def _get_aggregator(self, table: TableSchema, funnel: str) -> HashAggregator:
        if (table, funnel) not in self._aggregators:
            self._aggregators[table, funnel] = HashAggregator(len(table.keys), len(table.columns))
        return self._aggregators[table, funnel]

    def _add_matrix(self, table: TableSchema, funnel: str, matrix: Ints, signs: Ints) -> None:
        aggregator = self._get_aggregator(table, funnel)
        self._changed_buckets.setdefault((table, funnel), set())
        if aggregator.is_full:
            self._collect_changed_buckets(table, funnel)
            aggregator.drop_zero_groups()
        aggregator.add_columns(np.ascontiguousarray(matrix), signs)

    def _collect_changed_buckets(self, table: TableSchema, funnel: str) -> None:
        buckets = self._aggregators[table, funnel].take_dirty_keys() // table.bucket_width
        self._changed_buckets[table, funnel].update(sort_unique(buckets).tolist())

    def _encode_rows(
        self, table: TableSchema, funnel: str, requested_buckets: set[int] | None
    ) -> dict[RowKey, bytes]:
        """Return a stored row for each of `requested_buckets`, or for each nonempty bucket if that is None."""
        groups = self._aggregators[table, funnel].matrix
        buckets = groups[:, 0] // table.bucket_width
        if requested_buckets is None:
            selected = np.arange(len(groups))
        else:
            selected = np.flatnonzero(np.isin(buckets, list(requested_buckets)))
        selected = selected[np.argsort(buckets[selected], kind="stable")]
        columns = np.ascontiguousarray(groups.take(selected, axis=0).T)
        is_nonzero = columns[len(table.keys) :].any(axis=0)
        columns, buckets = columns[:, is_nonzero], buckets[selected[is_nonzero]]
        rows = {}
        for bucket in (
            sort_unique(buckets).tolist() if requested_buckets is None else sorted(requested_buckets)
        ):
            start, end = np.searchsorted(buckets, [bucket, bucket + 1])
            rows[RowKey(table.name, funnel, bucket)] = self._encode_row(table, columns[:, start:end].copy())
        return rows

    def _encode_row(self, table: TableSchema, columns: Ints) -> bytes:
        string_columns = [table.keys.index(name) for name in table.string_keys]
        strings, columns[string_columns] = self._decode_strings(columns[string_columns])
        row = _StoredRow(ROW_FORMAT, table, strings, columns.astype("<i8", copy=False).tobytes())
        return bytes(cramjam.zstd.compress(msgspec.msgpack.encode(row), level=1))

    def _decode_strings(self, string_ids: Ints) -> tuple[list[str], Ints]:
        """Return the distinct strings of `string_ids`, and the index of each id in that list."""
        unique_ids = sort_unique(string_ids.ravel())
        return self.dictionary.strings.take(unique_ids).to_list(), np.searchsorted(unique_ids, string_ids)


def _create_release_error(table_name: str) -> StateError:
    return StateError(
        f"the stored aggregate table {table_name!r} was written by another release of funnelstream; "
        "run this release's worker, which rewrites it"
    )
