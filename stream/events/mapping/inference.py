"""Infers the unset parts of a file's mapping from its column names, where they are unambiguous."""

from collections.abc import Sequence
from typing import Any

from stream.config.mapping import Mapping, Preset, Value
from stream.events.field_table import normalize_header
from stream.events.mapping.planner import has_field_mappings

# For each shorthand setting: the native columns that make it unnecessary, and common column names for it.
COLUMN_ROLES = {
    "user": (
        ("user_id", "anonymous_id"),
        "user_id user uid distinct_id customer_id customer visitor_id visitor person_id member_id case_id case",
    ),
    "time": (
        ("timestamp",),
        "timestamp time ts datetime date event_time event_timestamp event_date occurred_at created_at @timestamp",
    ),
    "event": (("type", "event", "state"), "event event_name event_type action activity step stage"),
}
_CAMEL_CASE_IDS = {"anonymous_id": "anonymousId", "event_id": "eventId"}
# A source that has all of a preset's signature columns uses that preset.
_PRESET_SIGNATURES: dict[Preset, tuple[str, ...]] = {
    "segment": ("messageId", "type"),
    "posthog": ("distinct_id", "event", "timestamp", "properties"),
    "ga4": ("user_pseudo_id", "event_name", "event_timestamp"),
    "snowplow": ("collector_tstamp", "domain_userid", "event"),
    "amplitude": ("event_type", "event_time", "amplitude_id"),
}
# Records that have their ids in `properties` are recognized by having only these keys. The first match applies.
_PRESET_ENVELOPES: dict[Preset, set[str]] = {
    "mixpanel": {"event", "properties"},
    "posthog": {"event", "properties", "timestamp", "uuid", "offset", "api_key", "$set", "$set_once"},
}


def find_candidate_columns(column_role: str, columns: Sequence[str]) -> list[str]:
    """Return the `columns` that have a common name for `column_role`, a key of `COLUMN_ROLES`."""
    aliases = set(map(normalize_header, COLUMN_ROLES[column_role][1].split()))
    return [column for column in columns if normalize_header(column) in aliases]


def infer_mapping(mapping: Mapping, columns: Sequence[str], *, is_table: bool) -> Mapping:
    """Return `mapping` with a preset or shorthands inferred from `columns`.

    Native names match by `normalize_header` if `is_table` is set, and exactly otherwise.
    """
    normalize = normalize_header if is_table else str
    present_names = set(map(normalize, columns))
    if not has_field_mappings(mapping):
        for preset, signature in _PRESET_SIGNATURES.items():
            if present_names.issuperset(map(normalize, signature)):
                return mapping.model_copy(update={"preset": preset})
        for preset, envelope in _PRESET_ENVELOPES.items():
            if {"event", "properties"} <= set(columns) <= envelope:
                return mapping.model_copy(update={"preset": preset})
    if mapping.preset:
        return mapping

    mapped_fields = {name for event in mapping.all_events for name in event.fields}
    mapped_fields |= {"timestamp", "event"} if mapping.step_times else {"event"} if mapping.pages else set()
    assigned_columns = {mapping.user, mapping.time, mapping.event}
    inferred: dict[str, Any] = {}
    for column_role, (native_names, _) in COLUMN_ROLES.items():
        candidates = [
            column
            for column in find_candidate_columns(column_role, columns)
            if column not in assigned_columns
        ]
        # Next to a user column or an event column, `anonymous_id` and `state` have a different meaning.
        if column_role == "user" or any(
            normalize_header(column).startswith("event") for column in candidates
        ):
            sufficient_names = [name for name in native_names if name not in ("anonymous_id", "state")]
        else:
            sufficient_names = list(native_names)
        is_resolved = (
            getattr(mapping, column_role)
            or mapped_fields.intersection(native_names)
            or present_names.intersection(map(normalize, sufficient_names))
        )
        if len(candidates) == 1 and not is_resolved:
            inferred[column_role] = candidates[0]
    id_fields = {
        name: Value(field=key)
        for name, key in _CAMEL_CASE_IDS.items()
        if key in present_names and name not in present_names
    }
    if "anonymous_id" in id_fields:
        # The sampled records may all precede the first sign-in, and so lack the user id key.
        id_fields["user_id"] = Value.model_validate(["userId", "user_id"])
    return mapping.model_copy(update=inferred | {"fields": id_fields | mapping.fields})
