"""The stages that every input goes through: parse, map, normalize and validate."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.config.mapping import Mapping, Value
from stream.config.rules import Rules
from stream.events.error_codes import AMBIGUOUS_TIME, NESTED
from stream.events.field_table import (
    COST_COLUMN,
    EVENT_NAME_FIELD,
    MASK_COLUMN_COUNT,
    NATIVE_COLUMNS,
    TIMESTAMP_COLUMN,
    VALUE_COLUMN,
    ColumnLayout,
    FieldTable,
    list_event_columns,
)
from stream.events.mapping.executor import MappedBatch, MappingExecutor, append_event_id_suffixes
from stream.events.mapping.planner import (
    EventPlan,
    apply_preset,
    has_field_mappings,
    plan_events,
    plan_filtered_records,
)
from stream.events.mapping.value_aliases import VALUE_ALIAS_PATHS, fill_values_from_aliases
from stream.events.parsers.json_scanner import JsonScanner
from stream.events.parsers.string_ranges import get_strings
from stream.events.parsers.tsv_scanner import scan_tsv_records
from stream.events.validation.error_messages import format_rejection_reason
from stream.events.validation.field_errors import InvalidValues
from stream.events.validation.locale_formats import (
    Conventions,
    apply_time_format,
    find_unparsed_timestamps,
    rewrite_timestamps,
)
from stream.events.validation.normalize import normalize_fields
from stream.events.validation.repair import clear_invalid_fields, fill_default_names, parse_formatted_amounts
from stream.events.validation.validator import EventValidator, ValidationResult


class Rejection(NamedTuple):
    index: int  # type: ignore[assignment]  # The record's index in its batch. It shadows `tuple.index`.
    reason: str


@dataclass(frozen=True)
class PreparedBatch:
    """One row per event, validated in the native formats only. The arrays have one entry per row."""

    fields: FieldTable
    validation: ValidationResult
    record_indexes: Ints
    received_us: Ints
    masks: tuple[Ints, Ints]  # The result of `normalize_fields`.
    numeric_ranges: dict[int, Ints]  # The packed ranges of the numeric columns before normalization.
    mapped: MappedBatch | None

    def get_numeric_texts(self, column: int) -> StringArray:
        """Return the fields of the numeric `column` as the source wrote them."""
        return get_strings(self.fields, self.numeric_ranges[column])


@dataclass(frozen=True)
class ValidatedBatch:
    """One row per event. The fields of an accepted event are normalized, in their native columns."""

    fields: FieldTable
    validation: ValidationResult
    record_indexes: Ints  # Per row: its source record.
    rejected: list[Rejection]  # One per record with an invalid event. Its valid events are still accepted.
    filtered: int  # The number of records that produced no event and were not rejected.
    invalid_values: list[InvalidValues]  # The optional fields that were cleared from accepted events.
    localized_columns: list[int]  # The amount columns whose decimal mark may have decided a value.

    def remap_records(self, indexes: Ints) -> ValidatedBatch:
        """Return this batch with record `i` renumbered to `indexes[i]`."""
        rejected = [Rejection(int(indexes[index]), reason) for index, reason in self.rejected]
        invalid_values = [
            group._replace(record_indexes=indexes[group.record_indexes]) for group in self.invalid_values
        ]
        return replace(
            self,
            record_indexes=indexes[self.record_indexes],
            rejected=rejected,
            invalid_values=invalid_values,
        )


class ValidationPipeline:
    """Validates records under one mapping, and retains no state between calls.

    `layout` lists the input columns to read from the source, and `columns` the columns of the result.
    """

    def __init__(
        self,
        rules: Rules,
        mapping: Mapping,
        *,
        normalize_keys: bool = False,
        emit_all_fields: bool = False,
        keeps_filtered: bool = False,
        absent_columns: Collection[str] = (),
    ) -> None:
        """`normalize_keys` matches JSON keys by `normalize_header`.

        `emit_all_fields` also outputs the mapped fields that `rules` does not use. `keeps_filtered` outputs a row with
        the ids of each filtered record. `absent_columns` are the keys of `SHADOW_PROPERTIES` that the source is known
        not to have.
        """
        self.configured_mapping = mapping
        self.mapping = mapping = apply_preset(mapping)
        self.columns = list_event_columns(rules.properties, is_mapped=has_field_mappings(mapping))
        self.executor = None
        self._validated_column_count, self._normalize_keys = len(self.columns), normalize_keys
        plans = plan_events(mapping, rules.properties, absent_columns) if has_field_mappings(mapping) else []
        has_native_value = not plans or any(
            plan.fields.get("value") == Value(field="value") for plan in plans
        )
        alias_paths = VALUE_ALIAS_PATHS if has_native_value else ()
        multiplied_fields = {
            name for plan in plans for name, value in plan.fields.items() if _has_factor(value)
        }
        self._numeric_columns = [
            column
            for column, name in enumerate(self.columns)
            if column in (COST_COLUMN, VALUE_COLUMN) or name in multiplied_fields
        ]
        self._validator = EventValidator(rules, self.columns, mapping, self._numeric_columns)
        if plans:
            if emit_all_fields:
                mapped_fields = (name for plan in plans for name in plan.fields)
                self.columns = tuple(dict.fromkeys((*self.columns, *mapped_fields)))
            filtered_plan = plan_filtered_records(mapping) if keeps_filtered else None
            extra_paths = (*(self.columns if emit_all_fields else ()), *alias_paths)
            self.executor = MappingExecutor(plans, self.columns, extra_paths, filtered_plan)
            self.layout = self.executor.layout
        else:
            timestamp_columns = () if "timestamp" in rules.properties else ("timestamp",)
            self.layout = ColumnLayout((*self.columns, *alias_paths), timestamp_columns)
        names = self.layout.names
        self._alias_columns = np.array([names.index(path) for path in alias_paths], np.int64)
        properties = (name for name in rules.properties if name not in NATIVE_COLUMNS)
        property_paths = {path for name in properties for path in self.get_source_paths([name])}
        self._property_columns = np.flatnonzero([name in property_paths for name in names])

    @cached_property
    def scanner(self) -> JsonScanner:
        return JsonScanner(self.layout.names, normalize_keys=self._normalize_keys)

    def get_source_paths(self, field_names: Sequence[str]) -> list[str]:
        """Return the source paths of `field_names`, or an empty list if any of them is a constant."""
        if self.executor is None:
            return [name for name in field_names if name != EVENT_NAME_FIELD]
        values = [
            value
            for plan in self.executor.plans
            for name, value in plan.all_fields.items()
            if name in field_names
        ]
        if not all(value.source_paths for value in values):
            return []
        return list(dict.fromkeys(path for value in values for path in value.source_paths))

    def parse_records(self, records: StringArray) -> FieldTable:
        """Return the fields of a topic's `records`, parsed as TSV under the Snowplow preset and otherwise as JSON."""
        if self.mapping.preset == "snowplow":
            return scan_tsv_records(records, self.mapping.columns, self.layout)
        return self.scanner.scan_records(records)

    def validate_fields(self, fields: FieldTable, received_us: Ints) -> ValidatedBatch:
        """Return `fields` mapped, normalized and validated, in place. `received_us` has one entry per record."""
        return self.complete_batch(self.prepare_batch(fields, received_us), Conventions())

    def prepare_batch(self, fields: FieldTable, received_us: Ints) -> PreparedBatch:
        """Return `fields` after the stages of `validate_fields` that do not depend on the source's conventions."""
        if self.layout.has_nested_paths:
            self.scanner.expand_embedded_json(fields)
        if fields.has_flags(self._property_columns):
            _accept_lists(fields, self._property_columns.tolist())
        if fields.has_values(self._alias_columns):
            fill_values_from_aliases(fields, self.layout.names.index("value"), self._alias_columns.tolist())
        mapped = self.executor.map_records(fields) if self.executor else None
        if mapped:
            fields, received_us = mapped.fields, received_us[mapped.record_indexes]
        numeric_ranges = {column: fields.packed_ranges[:, column].copy() for column in self._numeric_columns}
        masks = normalize_fields(fields, self._validated_column_count)
        if mapped:
            append_event_id_suffixes(mapped)
        if self.mapping.time_format is not None:
            apply_time_format(fields, self.mapping.time_format)
        validation = self._validator.validate_rows(fields, *masks, received_us)
        record_indexes = mapped.record_indexes if mapped else np.arange(fields.row_count)
        return PreparedBatch(fields, validation, record_indexes, received_us, masks, numeric_ranges, mapped)

    def complete_batch(self, batch: PreparedBatch, conventions: Conventions) -> ValidatedBatch:
        """Return `batch`, which is modified, with its other formats parsed under `conventions`."""
        fields, record_indexes, mapped = batch.fields, batch.record_indexes, batch.mapped
        validation = self._revalidate_timestamps(batch, conventions)
        decimal_marks = conventions.decimal_marks
        if self.mapping.decimal_mark:
            decimal_marks = dict.fromkeys(self._numeric_columns, self.mapping.decimal_mark)
        invalid_values = []
        repair_mask = int(np.bitwise_or.reduce(validation.repair_masks))
        localized_columns = [
            column for column, mark in decimal_marks.items() if mark != "." or repair_mask >> column & 1
        ]
        if repair_mask or localized_columns or self._validated_column_count > MASK_COLUMN_COUNT:
            numeric_texts = {column: batch.get_numeric_texts(column) for column in self._numeric_columns}
            parse_formatted_amounts(fields, validation, numeric_texts, decimal_marks)
            columns = self.columns[: self._validated_column_count]
            invalid_values = clear_invalid_fields(fields, validation, record_indexes, columns)
            fill_default_names(fields, validation)

        reasons: dict[int, str] = {}
        for row in validation.error_codes.nonzero()[0].tolist():
            if (record := int(record_indexes[row])) not in reasons:
                reasons[record] = self._format_reason(row, fields, validation, mapped)
        rejected = [Rejection(record, reason) for record, reason in sorted(reasons.items())]
        filtered_count = mapped.filtered if mapped else 0
        return ValidatedBatch(
            fields, validation, record_indexes, rejected, filtered_count, invalid_values, localized_columns
        )

    def _revalidate_timestamps(self, batch: PreparedBatch, conventions: Conventions) -> ValidationResult:
        """Return the validation of `batch` after its unparsed timestamps are read as other common formats."""
        fields = batch.fields
        if self.mapping.time_format or not len(rows := find_unparsed_timestamps(fields, batch.validation)):
            return batch.validation
        source_ranges = fields.packed_ranges[rows, TIMESTAMP_COLUMN]
        ambiguous_rows = rewrite_timestamps(fields, rows, conventions.date_order, self._validator.zone)
        validation = self._validator.validate_rows(fields, *batch.masks, batch.received_us)
        validation.error_codes[ambiguous_rows] = AMBIGUOUS_TIME
        # A rejection reason quotes the source's text.
        is_rejected = validation.error_codes[rows] != 0
        fields.packed_ranges[rows[is_rejected], TIMESTAMP_COLUMN] = source_ranges[is_rejected]
        return validation

    def _format_reason(
        self, row: int, fields: FieldTable, validation: ValidationResult, mapped: MappedBatch | None
    ) -> str:
        """Return why `row` was rejected, using the source's field names."""
        plan: EventPlan | None = (
            self.executor.plans[mapped.plan_indexes[row]] if self.executor and mapped else None
        )

        def get_source_name(field_name: str) -> str:
            value = plan.fields.get(field_name) if plan else None
            if value and value.source_paths:
                return value.source_paths[0]
            return field_name.replace(EVENT_NAME_FIELD, "type")

        error_field = get_source_name(self.columns[validation.error_columns[row]])
        reason = format_rejection_reason(
            row, fields, validation, error_field, get_source_name("anonymous_id")
        )
        if plan and plan.name and not fields.error_codes[row]:
            return f"{reason} (for the event {plan.name!r})"
        return reason


def _has_factor(value: Value) -> bool:
    return bool(value.times) or (isinstance(value.field, tuple) and any(map(_has_factor, value.field)))


def _accept_lists(fields: FieldTable, columns: Sequence[int]) -> None:
    """Unflag the arrays in `columns`, so that they are stored as their JSON text."""
    for column in columns:
        if len(rows := np.flatnonzero(fields.flags[:, column] == NESTED)):
            fields.flags[rows[fields.data[fields.ranges[rows, column, 0]] == ord("[")], column] = 0
