"""Vectorized evaluation of a mapping's values and conditions.

A value evaluates to a column of packed byte ranges into the batch's buffer, so selecting and renaming copy no text.
A range is 0 for a missing value, and has its sign bit set for an object or an array.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray, to_byte_array
from stream.columnar.swar import get_byte_range, pack_range, to_int64, trim_whitespace
from stream.config.mapping import ListPath, Value, parse_list_path
from stream.events.error_codes import NESTED
from stream.events.field_table import ColumnLayout, FieldTable, pack_ranges
from stream.events.mapping.row_selection import ArrayItems, Getter, RowPredicate, RowSelection, SourceBatch
from stream.events.mapping.transforms import compile_transforms
from stream.events.parsers.glob_matcher import NO_MATCH, GlobMatcher
from stream.events.parsers.json_arrays import split_json_arrays
from stream.events.parsers.json_scanner import JsonScanner

# Clears the sign bit of a packed range.
_RANGE_MASK = np.iinfo(np.int64).max
# This many output rows stay in the CPU cache while every coalescing step passes over them.
_TILE_ROWS = 256


class ColumnCoalescer:
    """Fills each target column from the first of its alternatives that has a value, like SQL's COALESCE."""

    def __init__(self, alternatives: Iterable[tuple[int, int | Getter, bool]]) -> None:
        """Each alternative is (target column, source column or getter, whether to skip objects and arrays)."""
        self._getters: list[Getter] = []
        steps = []
        for target, source, skip_nested in alternatives:
            if not isinstance(source, int):
                self._getters.append(source)
            # Getter `i` is encoded as the negative source `~i`.
            steps.append((target, source if isinstance(source, int) else -len(self._getters), skip_nested))
        self._steps = np.array(steps, np.int64).reshape(-1, 3)

    def fill_columns(self, rows: RowSelection, ranges: Ints, flags: Bytes) -> None:
        """Write the target columns for `rows` to `ranges` and `flags`, which must be zeroed."""
        computed = np.empty((len(self._getters), len(rows)), np.int64)
        for index, getter in enumerate(self._getters):
            computed[index] = rows.evaluate_cached(getter)
        sources = self._steps[:, 1]
        steps = self._steps[(sources < 0) | rows.batch.has_values[sources.clip(0)]]
        _coalesce_columns(rows.batch.columns, rows.record_indexes, computed, steps, ranges, flags)


class ExpressionCompiler:
    """Compiles values and conditions into functions of a `RowSelection`."""

    def __init__(self, paths: Iterable[str], timestamp_columns: Iterable[str]) -> None:
        """`paths` must include every path that the compiled expressions read."""
        record_paths: list[str] = []
        item_paths: dict[str, list[str]] = {}
        for path in paths:
            if parsed := parse_list_path(path):
                item_paths.setdefault(parsed.list_path, []).extend(
                    filter(None, (parsed.key, parsed.item_path))
                )
            record_paths.append(parsed.list_path if parsed else path)
        self.layout = ColumnLayout(record_paths, timestamp_columns)
        self._item_scanners = {
            path: JsonScanner(ColumnLayout(names).names) for path, names in item_paths.items()
        }
        self._constant_pool = bytearray()
        self._getters: dict[Value, Getter] = {}
        self._predicates: dict[tuple[str, ...], RowPredicate] = {}

    def prepare_batch(self, fields: FieldTable) -> RowSelection:
        """Append the constants and array items to `fields`, and return its successfully parsed records."""
        constants_offset = fields.append_bytes(to_byte_array(bytes(self._constant_pool)))
        arrays = {path: self._parse_array_items(fields, path) for path in self._item_scanners}
        batch = SourceBatch(fields, *_build_columns(fields), constants_offset, arrays)
        return RowSelection(batch, np.flatnonzero(fields.error_codes == 0))

    def compile_constants(self, constants: Sequence[str]) -> Callable[[RowSelection], Ints]:
        """Return a function that gives the packed range of each of `constants` in a batch."""
        strings = StringArray.from_strings(constants)
        ranges = pack_ranges(strings, len(self._constant_pool)) * (strings.lengths > 0)
        self._constant_pool += strings.data.tobytes()
        return lambda rows: _shift_ranges(ranges, rows.batch.constants_offset)

    def compile_alternatives(self, value: Value) -> list[int | Getter]:
        """Return the source columns and getters that can supply `value`, in priority order."""
        if value.is_plain and isinstance(value.field, tuple):
            return [
                source for alternative in value.field for source in self.compile_alternatives(alternative)
            ]
        if value.is_plain and isinstance(value.field, str) and not parse_list_path(value.field):
            return [self.layout.names.index(value.field)]
        if value not in self._getters:
            self._getters[value] = self._compile_value(value)
        return [self._getters[value]]

    def compile_getter(self, value: Value, *, skip_nested: bool = False) -> Getter:
        """Return a getter for `value`. An object or array yields its JSON text, or is missing if `skip_nested`."""
        alternatives = self.compile_alternatives(value)

        def get_ranges(rows: RowSelection) -> Ints:
            result = np.zeros(len(rows), np.int64)
            for source in alternatives:
                if not isinstance(source, int):
                    ranges = rows.evaluate_cached(source)
                    if len(alternatives) > 1 and not ranges.any():
                        continue
                elif rows.batch.has_values[source]:
                    ranges = rows.batch.columns[source].take(rows.record_indexes)
                else:
                    continue
                ranges = np.maximum(ranges, 0) if skip_nested else ranges & _RANGE_MASK
                result = np.where(result, result, ranges) if len(alternatives) > 1 else ranges
            return result

        return get_ranges

    def compile_predicate(self, path: str, patterns: Sequence[str]) -> RowPredicate:
        """Return a predicate for whether the value at `path` matches any of the glob `patterns`."""
        getter, matcher = self.compile_getter(Value(field=path)), GlobMatcher(patterns, has_wildcards=True)

        def match_rows(rows: RowSelection) -> Array:
            ranges = getter(rows)
            is_match: Array = matcher.match_ranges(rows.batch.fields.data, ranges) != NO_MATCH
            return is_match

        # Plans that have the same condition share its result.
        predicate = self._predicates.setdefault((path, *patterns), match_rows)
        return lambda rows: rows.evaluate_cached(predicate)

    def _compile_value(self, value: Value) -> Getter:
        if value.is_plain and value.constant is not None:
            get_constant = self.compile_constants([value.constant])
            return lambda rows: get_constant(rows).repeat(len(rows))
        if value.is_plain and (list_path := parse_list_path(str(value.field))):
            return self._compile_list_path(list_path)
        source = Value(constant=value.constant, field=value.field)
        get_source = self.compile_getter(source, skip_nested=value.convert not in ("first", "last"))
        transforms = list(compile_transforms(value, self))

        def compute_ranges(rows: RowSelection) -> Ints:
            ranges = get_source(rows)
            for transform in transforms:
                if not ranges.any():
                    break
                ranges = transform(rows, ranges)
            return ranges

        return compute_ranges

    def _compile_list_path(self, path: ListPath) -> Getter:
        column = self._item_scanners[path.list_path].names.index(path.item_path)
        if path.position == "":
            return lambda rows: rows.batch.arrays[path.list_path].columns[column][rows.item_indexes]
        select_items, selector_key = self._compile_item_selector(path), path[:-1]

        def get_ranges(rows: RowSelection) -> Ints:
            batch = rows.batch
            if selector_key not in batch.selected_items:
                batch.selected_items[selector_key] = select_items(batch)
            item_ranges = batch.arrays[path.list_path].columns[column]
            if not len(item_ranges):
                return np.zeros(len(rows), np.int64)
            item_indexes = batch.selected_items[selector_key].take(rows.record_indexes)
            ranges: Ints = item_ranges.take(item_indexes) * (item_indexes >= 0)
            return ranges

        return get_ranges

    def _compile_item_selector(self, path: ListPath) -> Callable[[SourceBatch], Ints]:
        """Return a function that gives, per record, the index of the item that `path` selects, or -1."""
        matcher = GlobMatcher([path.pattern or ""], has_wildcards=True)

        def select_items(batch: SourceBatch) -> Ints:
            items = batch.arrays[path.list_path]
            if path.key is None:
                is_match = items.positions == int(path.position or 0)
            else:
                key_column = self._item_scanners[path.list_path].names.index(path.key)
                keys, key_indexes = items.find_distinct_values(batch.fields, key_column)
                is_match = matcher.match_ranges(batch.fields.data, keys) != NO_MATCH
                is_match = is_match.take(key_indexes) if is_match.any() else is_match[:0]
            # Reversed, so that a record's first match is written last.
            matches = np.flatnonzero(is_match)[::-1]
            item_by_record = np.full(batch.fields.row_count, -1)
            item_by_record[items.record_indexes[matches]] = matches
            return item_by_record

        return select_items

    def _parse_array_items(self, fields: FieldTable, path: str) -> ArrayItems:
        column = self.layout.names.index(path)
        records = np.flatnonzero((fields.packed_ranges[:, column] != 0) & (fields.error_codes == 0))
        records = records[fields.data[fields.ranges[records, column, 0]] == ord("[")]
        items, array_indexes = split_json_arrays(fields.get_column(column, records))
        object_indexes = np.flatnonzero(fields.data[items.starts] == ord("{"))
        items, array_indexes = items.take(object_indexes), array_indexes[object_indexes]
        item_fields = self._item_scanners[path].scan_records(items)
        offset = fields.append_bytes(item_fields.data)
        columns = _shift_ranges(np.maximum(_build_columns(item_fields)[0], 0), offset)
        item_counts = np.bincount(array_indexes)
        positions = np.arange(len(array_indexes)) - (item_counts.cumsum() - item_counts).repeat(item_counts)
        return ArrayItems(columns, records[array_indexes], positions)


def _shift_ranges(ranges: Ints, offset: int) -> Ints:
    return np.where(ranges, ranges + (offset | offset << 32), 0)


def _build_columns(fields: FieldTable) -> tuple[Ints, Array]:
    """Return the trimmed ranges of `fields` in column-major order, and whether each column has any value.

    Most columns that a mapping may read are empty, and this order lets evaluation skip them.
    """
    columns = np.zeros(fields.flags.shape[::-1], np.int64)
    has_values = np.zeros(fields.flags.shape[1], np.bool_)
    _transpose_ranges(fields.data, fields.ranges, fields.flags, fields.error_codes, columns, has_values)
    return columns, has_values


@kernel
def _transpose_ranges(
    data: Bytes, ranges: Array, flags: Bytes, error_codes: Bytes, columns: Ints, has_values: Array
) -> None:
    for record in range(len(error_codes)):
        for column in range(0 if error_codes[record] else len(has_values)):
            start, end = get_byte_range(ranges, record, column)
            if start < end:
                start, end = trim_whitespace(data, start, end)
                if start < end:
                    i, j = np.uint64(record), np.uint64(column)
                    columns[j, i] = pack_range(start, end) | to_int64(flags[i, j] == NESTED) << 63
                    has_values[j] = True


@kernel
def _coalesce_columns(
    columns: Ints, record_indexes: Ints, computed: Ints, steps: Ints, ranges: Ints, flags: Bytes
) -> None:
    for tile_start in range(0, len(record_indexes), _TILE_ROWS):
        for step in range(len(steps)):
            target, source, skip_nested = np.uint64(steps[step, 0]), steps[step, 1], steps[step, 2]
            for row in range(tile_start, min(tile_start + _TILE_ROWS, len(record_indexes))):
                i = np.uint64(row)
                packed_range = (
                    columns[np.uint64(source), np.uint64(record_indexes[i])]
                    if source >= 0
                    else computed[np.uint64(~source), i]
                )
                if ranges[i, target] == 0:
                    ranges[i, target] = max(packed_range, 0)
                    if packed_range < 0 and not skip_nested:
                        ranges[i, target], flags[i, target] = packed_range & _RANGE_MASK, NESTED
