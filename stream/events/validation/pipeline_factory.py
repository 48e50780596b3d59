"""Selects the validation pipeline for each input file, once its reader knows the column names."""

from collections.abc import Sequence
from functools import cache

from stream.config.mapping import Mapping
from stream.config.rules import SHADOW_PROPERTIES, Rules
from stream.events.field_table import NATIVE_COLUMNS, normalize_header
from stream.events.mapping.inference import COLUMN_ROLES, find_candidate_columns, infer_mapping
from stream.events.mapping.planner import apply_preset
from stream.events.mapping.value_aliases import infer_value
from stream.events.partitions import find_partition_values
from stream.events.validation.pipeline import ValidationPipeline
from stream.events.validation.validator import EVENT_TYPES


class PipelineFactory:
    """Creates pipelines for `rules`. Sources with equal mappings share one."""

    def __init__(self, rules: Rules, *, emit_all_fields: bool) -> None:
        self._rules, self.emit_all_fields = rules, emit_all_fields
        self._get_cached_pipeline = cache(
            lambda mapping, absent_columns=(): ValidationPipeline(
                rules, mapping, emit_all_fields=emit_all_fields, absent_columns=absent_columns
            )
        )

    def get_mapping(self, source_name: str) -> Mapping:
        """Return the configured mapping for `source_name`, with its preset applied."""
        return apply_preset(self._rules.get_mapping(source_name))

    def get_known_headers(self, source_name: str) -> set[str]:
        """Return the normalized column names that distinguish the header row of `source_name` from other rows."""
        mapped_names = self._get_cached_pipeline(self._rules.get_mapping(source_name)).layout.names
        aliases = (alias for _, role_aliases in COLUMN_ROLES.values() for alias in role_aliases.split())
        return set(map(normalize_header, (*NATIVE_COLUMNS, *mapped_names, *aliases)))

    def get_pipeline(self, source_name: str, columns: Sequence[str], *, is_table: bool) -> ValidationPipeline:
        """Return the pipeline for `source_name`, inferring unset mappings from `columns` and its partition columns."""
        configured_mapping = self._rules.get_mapping(source_name)
        mapping = infer_mapping(configured_mapping, columns, is_table=is_table)
        if (partition_values := find_partition_values(source_name, columns)) and not mapping.preset:
            mapping = _infer_partitioned_mapping(configured_mapping, columns, partition_values, is_table)
        columns = [*columns, *partition_values]
        mapped_fields = {name for event in mapping.all_events for name in event.fields}
        is_value_mapped = mapping.preset or "value" in mapped_fields
        if not is_value_mapped and (value := infer_value(columns, maps_order_id="order_id" in mapped_fields)):
            mapping = mapping.model_copy(update={"fields": mapping.fields | {"value": value}})
        has_all_columns = is_table and not apply_preset(mapping).properties
        absent_columns = SHADOW_PROPERTIES.keys() - map(normalize_header, columns) if has_all_columns else ()
        return self._get_cached_pipeline(mapping, frozenset(absent_columns))


def _infer_partitioned_mapping(
    mapping: Mapping, file_columns: Sequence[str], partition_values: dict[str, str], is_table: bool
) -> Mapping:
    """Return `infer_mapping` of all columns, where a partition such as `date` does not take a file column's role."""
    candidates = {
        column_role: find_candidate_columns(column_role, file_columns) for column_role in COLUMN_ROLES
    }
    competing_names = {
        name
        for column_role in COLUMN_ROLES
        if candidates[column_role]
        for name in find_candidate_columns(column_role, list(partition_values))
    } | ({"state"} if candidates["event"] else set())
    columns = [*file_columns, *(name for name in partition_values if name not in competing_names)]
    inferred = infer_mapping(mapping, columns, is_table=is_table)
    # A directory such as `type=raw` is no event type, so the file's own column names the event.
    has_other_type = partition_values.get("type", "") not in ("", *EVENT_TYPES)
    if has_other_type and len(candidates["event"]) == 1 and not inferred.preset:
        has_event_name = inferred.event or inferred.events or inferred.step_times or inferred.pages
        return inferred if has_event_name else inferred.model_copy(update={"event": candidates["event"][0]})
    return inferred
