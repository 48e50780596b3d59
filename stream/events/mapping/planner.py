"""Expands a mapping's preset, shorthands and defaults into plans that give the source of every event field."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stream.config.mapping import PROPERTY_PLACEHOLDER, EventMapping, Mapping, Value, find_iterated_lists
from stream.config.rules import CORE_FIELDS, MISSING_VALUE, SHADOW_PROPERTIES
from stream.events.field_table import EVENT_NAME_FIELD, NATIVE_COLUMNS
from stream.events.mapping.pages import build_page_state
from stream.events.mapping.presets import build_preset

_SIGNUP_STATE = Value(constant="signup_state")
_NATIVE_EVENT_NAME = Value.model_validate(
    {"field": ["event", "state"], "where": {"type": ["", "signup_state"]}}
)


@dataclass(frozen=True)
class EventPlan:
    """How to produce one kind of event from a record. `where` and `unless` hold (path, patterns) pairs."""

    name: str
    where: tuple[tuple[str, tuple[str, ...]], ...]
    unless: tuple[tuple[str, tuple[str, ...]], ...]
    fields: dict[str, Value]
    # Fields looked up through `Mapping.properties`. An object or array at such a path is treated as missing.
    implicit_fields: dict[str, Value]
    required_fields: tuple[str, ...]

    @property
    def all_fields(self) -> dict[str, Value]:
        return self.fields | self.implicit_fields

    @cached_property
    def paths(self) -> list[str]:
        """Every path that the plan reads, once per use."""
        condition_paths = [path for path, _ in self.where + self.unless]
        return condition_paths + [path for value in self.all_fields.values() for path in value.paths]

    @property
    def iterated_list(self) -> str | None:
        """The path of the list that produces one event per item, if there is one."""
        return next(iter(find_iterated_lists(self.paths)), None)


def apply_preset(mapping: Mapping) -> Mapping:
    """Return `mapping` with defaults from its preset. `fields` and `events` are overridden key by key."""
    if mapping.preset is None:
        return mapping
    preset = build_preset(mapping.preset, mapping.site_hosts)
    # An `item_remainder` event subtracts the preset's item prices, so it does not apply to replaced items.
    remainders = {f"{name}_remainder" for name in mapping.events}
    preset_events = {name: event for name, event in preset.events.items() if name not in remainders}
    overrides = {name: value for name, value in mapping if value}
    merged = {
        "fields": preset.fields | mapping.fields,
        "events": preset_events | mapping.events,
        "properties": mapping.properties + preset.properties,
    }
    return preset.model_copy(update=overrides | merged)


def has_field_mappings(mapping: Mapping) -> bool:
    """Return whether `mapping` sets anything other than the source's name and format."""
    return any(
        value
        for name, value in mapping
        if name not in ("sources", "site_hosts", "columns", "time_format", "zone")
    )


def plan_events(
    mapping: Mapping, properties: Sequence[str], absent_columns: Collection[str] = ()
) -> list[EventPlan]:
    """Return a plan per event of `mapping`, whose preset must be applied. `properties` is `Rules.properties`.

    `absent_columns` are the keys of `SHADOW_PROPERTIES` that the source is known not to have.
    """
    step_events = {
        state: EventMapping(
            fields={"event": Value(constant=state), "timestamp": Value(field=column)}, needs=("timestamp",)
        )
        for state, column in mapping.step_times.items()
    }
    events = step_events | mapping.events or {"": EventMapping()}
    plans = [_plan_event(mapping, name, event, properties) for name, event in events.items()]
    shadow_fields = {
        shadow: Value.model_validate([*_list_property_paths(mapping, name), {"constant": MISSING_VALUE}])
        for name, shadow in SHADOW_PROPERTIES.items()
        if shadow in properties and name not in absent_columns and _is_mapped_from_elsewhere(name, plans)
    }
    return [replace(plan, implicit_fields=plan.implicit_fields | shadow_fields) for plan in plans]


def plan_filtered_records(mapping: Mapping) -> EventPlan:
    """Return an unconditional plan that reads only a record's person ids and timestamp under `mapping`."""
    plan = _plan_event(mapping, "", EventMapping(), ())
    fields: dict[str, Value] = {
        name: plan.fields[name] for name in ("user_id", "anonymous_id", "timestamp") if name in plan.fields
    }
    return replace(plan, where=(), unless=(), required_fields=(), fields=fields, implicit_fields={})


def _plan_event(mapping: Mapping, name: str, event: EventMapping, properties: Sequence[str]) -> EventPlan:
    fields = mapping.fields | _expand_shorthands(mapping)
    is_state = (fields | event.fields).get("type", _SIGNUP_STATE) == _SIGNUP_STATE
    if event.fields.keys() & {"event", "state"} or ("type" in event.fields and not is_state):
        fields = {key: value for key, value in fields.items() if key not in ("event", "state", "url")}
    fields |= event.fields
    required_fields = [*mapping.needs, *event.needs]

    name_field = "state" if "type" in fields else EVENT_NAME_FIELD
    url, state = fields.pop("url", None), fields.pop("state", None)
    event_name = fields.pop("event", state)
    if is_state and mapping.pages and (url or not event_name):
        page_state = build_page_state(url or Value(field="url"), mapping.pages)
        required_fields += [] if event_name else ["event"]
        event_name = (
            Value(field=(page_state, _rename_states(event_name, mapping))) if event_name else page_state
        )
    elif is_state and (event_name or mapping.states):
        event_name = _rename_states(event_name or _NATIVE_EVENT_NAME, mapping)
    if event_name:
        fields[name_field] = event_name

    # `dead-letters resend` adds a top-level event_id, whatever the mapping.
    fields["event_id"] = Value.model_validate([*filter(None, [fields.get("event_id")]), "event_id"])
    implicit_fields = {}
    if mapping.properties:
        for key in (*CORE_FIELDS[2:], *properties):
            implicit_fields[key] = Value.model_validate(_list_property_paths(mapping, key))
    else:
        fields = {key: Value(field=key) for key in (*NATIVE_COLUMNS, *properties)} | fields
    for key, value in (mapping.prefer | event.prefer).items():
        values = implicit_fields if key in implicit_fields and key not in fields else fields
        values[key] = Value(field=(value, values[key])) if key in values else value
    return EventPlan(
        name=name,
        where=(*mapping.where.items(), *event.where.items()),
        unless=(*mapping.unless.items(), *event.unless.items()),
        fields=fields,
        implicit_fields={key: value for key, value in implicit_fields.items() if key not in fields},
        required_fields=tuple(name_field if key in ("event", "state") else key for key in required_fields),
    )


def _list_property_paths(mapping: Mapping, name: str) -> list[str]:
    """Return the paths at which `mapping` looks up the property `name`, in priority order."""
    paths = [template.replace(PROPERTY_PLACEHOLDER, name) for template in mapping.properties]
    return list(dict.fromkeys([*paths, name] if "." in name or not paths else paths))


def _is_mapped_from_elsewhere(name: str, plans: Sequence[EventPlan]) -> bool:
    """Return whether `plans` determine the native field `name` without the source's column of that name."""
    values = [plan.fields.get(EVENT_NAME_FIELD) or plan.fields.get(name) for plan in plans]
    return any(value and name not in value.paths for value in values)


def _expand_shorthands(mapping: Mapping) -> dict[str, Value]:
    fields = {key: Value(field=path) for key in ("event", "url") if (path := getattr(mapping, key))}
    for key, path in (("user_id", mapping.user), ("timestamp", mapping.time)):
        if path:
            fields[key] = Value(field=(Value(field=path), mapping.fields.get(key, Value(field=key))))
    return fields


def _rename_states(event_name: Value, mapping: Mapping) -> Value:
    return Value(field=(event_name,), table=mapping.states) if mapping.states else event_name
