"""Mapping settings, which describe how records in another schema become events."""

import json
import re
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any, Final, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from stream.common.time import load_time_zone

EPOCH_FORMAT = "epoch"
EXCEL_FORMAT = "excel"
SEGMENT_PRESET: Final = "segment"
# Replaced by a property's name in each path template of `Mapping.properties`.
PROPERTY_PLACEHOLDER = "<name>"
MAX_MAPPINGS = MAX_EVENTS = MAX_FIELDS = 128

_LIST_PATH = re.compile(r"(.+?)\[(?:(\d*)|([^=\]]+)=([^\]]*))\]\.(.+)")
_NUMBER = re.compile(r"[+-]?\d*\.?\d+([eE][+-]?\d\d?)?", re.ASCII)


class ListPath(NamedTuple):
    """A path into a list: to every item (`a[].b`), one position (`a[0].b`) or the first match (`a[k=v].b`)."""

    list_path: str
    position: str | None
    key: str | None
    pattern: str | None
    item_path: str


def parse_list_path(path: str) -> ListPath | None:
    """Return the components of `path`, or None if it does not index a list.

    >>> parse_list_path("params[key=plan].value.text")
    ListPath(list_path='params', position=None, key='key', pattern='plan', item_path='value.text')
    """
    return ListPath(*match.groups()) if (match := _LIST_PATH.fullmatch(path)) else None


def find_iterated_lists(paths: list[str]) -> list[str]:
    """Return the sorted paths of the lists that `paths` iterate over with `[]`."""
    parsed_paths = map(parse_list_path, paths)
    return sorted({parsed.list_path for parsed in parsed_paths if parsed and parsed.position == ""})


def _wrap_scalar(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


def _split_at_commas(value: object) -> object:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _format_boolean(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def _normalize_site_host(value: str) -> str:
    """Return the host in `value`, which may be a URL, in lower case and without a leading `www.` or `*.`."""
    if not (match := re.fullmatch(r"(?:\w+://)?(?:www\.|\*?\.)?([\w.-]+)(?::\d+)?/?", value.lower())):
        raise ValueError(f"{value!r} is not a host name such as 'example.com'")
    return match[1]


MappingName = Annotated[str, StringConstraints(min_length=1, max_length=500)]
MappingText = Annotated[str, BeforeValidator(_format_boolean), StringConstraints(strip_whitespace=True)]
OneOrMany = BeforeValidator(_wrap_scalar)
Conditions = dict[MappingName, Annotated[tuple[MappingText, ...], OneOrMany]]
Preset = Literal["segment", "posthog", "ga4", "snowplow", "mixpanel", "amplitude"]
UrlPart = Literal["host", "route", "query"] | Annotated[str, StringConstraints(pattern=r"^(path|\?.+)$")]
Conversion = Literal["lowercase", "channel", "first", "last"]
Hosts = Annotated[
    tuple[Annotated[MappingName, AfterValidator(_normalize_site_host)], ...],
    BeforeValidator(_split_at_commas),
]


class _MappingModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(), sort_keys=True))


class Value(_MappingModel):
    """A constant, a path, or the first present of several values, followed by transformations in field order."""

    constant: MappingText | None = None
    field: MappingName | Annotated[tuple[Value, ...], Field(min_length=1)] | None = None
    where: Conditions = {}
    requires: Value | None = None
    without: Value | None = None
    differs_from: Value | None = None
    strip_prefix: MappingName | None = None
    url_part: UrlPart | None = None
    external_to: Value | None = None
    site_hosts: Hosts = ()
    convert: Conversion | None = None
    patterns: dict[MappingText, MappingText] = {}
    table: dict[MappingText, MappingText] = {}
    times: MappingName | None = None
    minus_items: Value | None = None
    hash_with: tuple[Value, ...] = ()

    def __hash__(self) -> int:
        # Presets nest values deeply, so serializing each one would slow down start-up.
        return hash((self.constant, self.field, self.url_part, self.convert, self.times, *self.where))

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Value) else {"field": value}

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.constant is None) == (self.field is None):
            raise ValueError("set exactly one of `field` and `constant`")
        if self.minus_items and len(find_iterated_lists(self.minus_items.paths)) != 1:
            raise ValueError("`minus_items` must iterate over one list, as in 'lines[].price'")
        if any(len(find_iterated_lists(value.paths)) > 1 for value in self.hash_with):
            raise ValueError("each value of `hash_with` can iterate over only one list")
        return self

    @property
    def is_plain(self) -> bool:
        """Whether the value has no condition and no transformation."""
        return not any(getattr(self, name) for name in self.model_fields_set - {"constant", "field"})

    @property
    def factor(self) -> Value | None:
        """The value of `times`, which is a constant if it is a number and otherwise a path."""
        if self.times is None:
            return None
        if not _NUMBER.fullmatch(self.times):
            return Value(field=self.times)
        # With only three decimals, `1.075` would be read as 1075 beside amounts that have a decimal comma.
        return Value(constant=f"{Decimal(self.times):.12f}")

    @property
    def source_paths(self) -> list[str]:
        """The paths that can supply the value's text."""
        if isinstance(self.field, tuple):
            return [path for alternative in self.field for path in alternative.source_paths]
        return [self.field] if self.field else []

    @property
    def paths(self) -> list[str]:
        """Every path that evaluation reads, including those of conditions and operands."""
        field_paths = (
            [path for alternative in self.field for path in alternative.paths]
            if isinstance(self.field, tuple)
            else self.source_paths
        )
        operands = filter(
            None, (self.requires, self.without, self.differs_from, self.external_to, self.factor)
        )
        aggregates = filter(None, (self.minus_items, *self.hash_with))
        return [
            *field_paths,
            *self.where,
            *(path for operand in operands for path in operand.paths),
            # An aggregate reads every item of a list, but produces no event per item.
            *(path.replace("[].", "[0].") for aggregate in aggregates for path in aggregate.paths),
        ]


class EventMapping(_MappingModel):
    where: Conditions = {}
    unless: Conditions = {}
    fields: dict[MappingName, Value] = Field(default={}, max_length=MAX_FIELDS)
    prefer: dict[MappingName, Value] = Field(default={}, max_length=MAX_FIELDS)
    needs: Annotated[tuple[MappingName, ...], BeforeValidator(_split_at_commas)] = ()


class Mapping(EventMapping):
    sources: Annotated[tuple[MappingName, ...], OneOrMany] = ()
    preset: Preset | None = None
    site_hosts: Hosts = ()
    columns: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = ()
    user: MappingName | None = None
    time: MappingName | None = None
    event: MappingName | None = None
    url: MappingName | None = None
    time_format: MappingName | None = None
    decimal_mark: Literal[".", ","] | None = None
    zone: Annotated[str, AfterValidator(lambda name: load_time_zone(name).key)] | None = None
    states: dict[MappingText, MappingText] = {}
    pages: dict[MappingText, MappingText] = {}
    step_times: dict[MappingName, MappingName] = Field(default={}, max_length=MAX_EVENTS)
    events: dict[MappingName, EventMapping] = Field(default={}, max_length=MAX_EVENTS)
    properties: Annotated[tuple[MappingName, ...], OneOrMany] = ()

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, value: str | None) -> str | None:
        if value is not None and value not in (EPOCH_FORMAT, EXCEL_FORMAT) and "%" not in value:
            raise ValueError(
                f"{value!r} is not a time format; use a pattern such as '%d/%m/%Y %H:%M', "
                f"{EXCEL_FORMAT!r} or {EPOCH_FORMAT!r}"
            )
        if value is not None and "%Z" in value:
            raise ValueError(
                f"time zone names (%Z) in {value!r} are ambiguous; use %z, or the literal name and set `zone`"
            )
        return value

    @model_validator(mode="after")
    def _validate_paths(self) -> Self:
        for template in self.properties:
            if PROPERTY_PLACEHOLDER not in template:
                raise ValueError(
                    f"`properties` entry {template!r} must contain {PROPERTY_PLACEHOLDER}, "
                    f"as in '{template}.{PROPERTY_PLACEHOLDER}'"
                )
        for name in self.events.keys() & self.step_times.keys():
            raise ValueError(f"{name!r} is in both `events` and `step_times`")
        for event in self.all_events:
            values = [*(self.fields | event.fields).values(), *(self.prefer | event.prefer).values()]
            paths = [*self.where, *self.unless, *event.where, *event.unless]
            lists = find_iterated_lists([*paths, *(path for value in values for path in value.paths)])
            if len(lists) > 1:
                raise ValueError(f"an event can iterate over only one list, not {' and '.join(lists)}")
        return self

    @property
    def all_events(self) -> list[EventMapping]:
        """This mapping, which holds the settings common to its events, followed by each of `events`."""
        return [self, *self.events.values()]

    def matches_source(self, source: str) -> bool:
        """Return whether a pattern in `sources` matches `source`, with or without its directory or namespace."""
        return any(
            fnmatchcase(source, prefix + pattern) for pattern in self.sources for prefix in ("", "*[/.\\]")
        )
