"""Executes event plans: transforms a table with one row per record into a table with one row per event."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import copy_words, pack_range, unpack_range
from stream.config.mapping import Value
from stream.events.error_codes import TOO_MANY_ITEMS
from stream.events.field_table import (
    EVENT_ID_COLUMN,
    LINE_COLUMN,
    MAX_ARRAY_ITEMS,
    FieldTable,
    TypedTimestamps,
    pack_ranges,
    sum_range_lengths,
)
from stream.events.mapping.expressions import ColumnCoalescer, ExpressionCompiler
from stream.events.mapping.planner import EventPlan
from stream.events.mapping.row_selection import RowSelection


@dataclass(frozen=True)
class MappedBatch:
    """One row per event, followed by one row per record that could not be parsed."""

    fields: FieldTable
    record_indexes: Ints  # Per row: its source record.
    plan_indexes: Ints  # Per row: the plan that produced it.
    id_suffixes: (
        Ints  # Per row: the packed range of the suffix that makes its event_id unique within its record.
    )
    filtered: int  # The number of parsed records that produced no event.


class _CompiledPlan:
    def __init__(self, plan: EventPlan, compiler: ExpressionCompiler, columns: Sequence[str]) -> None:
        self.iterated_list = plan.iterated_list
        self._predicates = [(compiler.compile_predicate(*condition), True) for condition in plan.where]
        self._predicates += [(compiler.compile_predicate(*condition), False) for condition in plan.unless]
        values = plan.all_fields
        self._required_getters = [
            compiler.compile_getter(values.get(name, Value(constant=""))) for name in plan.required_fields
        ]
        self._coalescer = ColumnCoalescer(
            (columns.index(name), source, name in plan.implicit_fields)
            for name, value in values.items()
            if name in columns
            for source in compiler.compile_alternatives(value)
        )
        self._name = plan.name
        self._get_id_suffix = compiler.compile_constants([f"#{plan.name}" if plan.name else ""])

    def select_rows(self, rows: RowSelection) -> RowSelection:
        """Return the records among `rows`, or the items of their iterated list, that produce an event."""
        if self.iterated_list:
            record_indexes = rows.batch.arrays[self.iterated_list].record_indexes
            item_indexes = np.flatnonzero(rows.batch.fields.error_codes[record_indexes] == 0)
            rows = RowSelection(rows.batch, record_indexes[item_indexes], item_indexes)
        for predicate, expected in self._predicates:
            if len(rows):
                rows = rows.take(np.flatnonzero(predicate(rows) == expected))
        for getter in self._required_getters:
            if len(rows):
                rows = rows.take(np.flatnonzero(getter(rows)))
        return rows

    def fill_events(self, rows: RowSelection, ranges: Ints, flags: Bytes) -> Ints:
        """Write the event fields for `rows` to `ranges` and `flags`, and return the event_id suffixes."""
        self._coalescer.fill_columns(rows, ranges, flags)
        if not self.iterated_list:
            return self._get_id_suffix(rows)
        positions, prefix = (
            rows.batch.arrays[self.iterated_list].positions[rows.item_indexes],
            f"#{self._name}.",
        )
        strings = StringArray.from_strings(
            f"{prefix}{position + 1}" for position in range(positions.max() + 1)
        )
        offset = rows.batch.fields.append_bytes(strings.data)
        suffixes: Ints = pack_ranges(strings, offset)[positions]
        # `line` defaults to the item's number, which is the end of its suffix.
        item_numbers = suffixes + len(prefix.encode())
        ranges[:, LINE_COLUMN] = np.where(ranges[:, LINE_COLUMN], ranges[:, LINE_COLUMN], item_numbers)
        return suffixes


class MappingExecutor:
    """Applies `plans` to tables that have the columns of `layout`."""

    def __init__(
        self,
        plans: Sequence[EventPlan],
        columns: Sequence[str],
        extra_paths: Sequence[str],
        filtered_plan: EventPlan | None,
    ) -> None:
        """`columns` are the output columns, and `extra_paths` are added to `layout`.

        `filtered_plan`, if set, produces a row for each record that produces no event.
        """
        self.plans = [*plans, *filter(None, [filtered_plan])]
        paths = [path for plan in self.plans for path in plan.paths]
        self._compiler = ExpressionCompiler([*paths, *extra_paths], _find_timestamp_only_paths(self.plans))
        self.layout = self._compiler.layout
        self._compiled_plans = [_CompiledPlan(plan, self._compiler, columns) for plan in self.plans]
        self._column_count, self._has_filtered_plan = len(columns), filtered_plan is not None

    def map_records(self, source: FieldTable) -> MappedBatch:
        """Return the events of `source`. The result takes ownership of the buffer of `source`."""
        parsed = self._compiler.prepare_batch(source)
        for path in {plan.iterated_list for plan in self._compiled_plans if plan.iterated_list}:
            items = parsed.batch.arrays[path]
            source.error_codes[items.record_indexes[items.positions == MAX_ARRAY_ITEMS]] = TOO_MANY_ITEMS
        malformed = np.flatnonzero(source.error_codes)
        parsed = parsed.take(np.flatnonzero(source.error_codes[parsed.record_indexes] == 0))
        selections = [plan.select_rows(parsed) for plan in self._compiled_plans]
        has_output = source.error_codes != 0
        for rows in selections[: len(selections) - self._has_filtered_plan]:
            has_output[rows.record_indexes] = True
        if self._has_filtered_plan:
            selections[-1] = parsed.take(np.flatnonzero(~has_output[parsed.record_indexes]))

        row_counts = list(map(len, selections))
        record_indexes = np.concatenate([*(rows.record_indexes for rows in selections), malformed])
        fields = FieldTable.allocate(source.data, len(record_indexes), self._column_count)
        id_suffixes = np.zeros(len(record_indexes), np.int64)
        start = 0
        for plan, rows, row_count in zip(self._compiled_plans, selections, row_counts, strict=True):
            output, start = slice(start, start + row_count), start + row_count
            if row_count:
                id_suffixes[output] = plan.fill_events(
                    rows, fields.packed_ranges[output], fields.flags[output]
                )
        fields.error_codes[start:] = source.error_codes[malformed]
        fields.error_details[start:] = source.error_details[malformed]
        fields.data, fields.buffer = source.data, source.buffer
        if (timestamps := source.typed_timestamps) is not None:
            fields.typed_timestamps = TypedTimestamps(
                timestamps.times_us[record_indexes], timestamps.is_local
            )
        plan_indexes = np.repeat([*range(len(row_counts)), 0], [*row_counts, len(malformed)])
        return MappedBatch(fields, record_indexes, plan_indexes, id_suffixes, int((~has_output).sum()))


def _find_timestamp_only_paths(plans: Sequence[EventPlan]) -> list[str]:
    """Return the paths that all `plans` use only as the timestamp, which a reader need not convert to text."""
    timestamp = plans[0].fields.get("timestamp")
    if timestamp is None:
        return []
    alternatives = timestamp.field if isinstance(timestamp.field, tuple) else ()
    if not all(value.is_plain for value in (timestamp, *alternatives)):
        return []
    for plan in plans:
        if plan.fields.get("timestamp") != timestamp or "timestamp" in plan.required_fields:
            return []
        if any(plan.paths.count(path) > timestamp.paths.count(path) for path in timestamp.paths):
            return []
    return timestamp.paths


def append_event_id_suffixes(batch: MappedBatch) -> None:
    """Append `batch.id_suffixes` to the event ids. Normalize first, so that a placeholder id remains missing."""
    if batch.id_suffixes.any():
        fields = batch.fields
        id_bytes = sum_range_lengths(fields.packed_ranges[:, EVENT_ID_COLUMN])
        offset = fields.reserve_bytes(id_bytes + sum_range_lengths(batch.id_suffixes))
        fields.release_bytes(_append_suffixes(fields.data, fields.packed_ranges, batch.id_suffixes, offset))


@kernel
def _append_suffixes(data: Bytes, ranges: Array, suffixes: Ints, offset: int) -> int:
    for row in range(len(suffixes)):
        start, end = unpack_range(ranges[row, EVENT_ID_COLUMN])
        if start < end:
            id_start, offset = offset, copy_words(data, start, end, data, offset)
            start, end = unpack_range(suffixes[row])
            offset = copy_words(data, start, end, data, offset)
            ranges[row, EVENT_ID_COLUMN] = pack_range(id_start, offset)
    return offset
