"""The base model and the annotated field types that all settings share."""

from collections import Counter
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    WithJsonSchema,
)

from stream.common.time import format_duration, parse_duration

MAX_DURATION = timedelta(days=36_500)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


def split_comma_separated(value: object) -> object:
    """Return the non-blank items of a comma-separated string. Return any other `value` unchanged."""
    return [item for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def validate_unique_names(kind: str, names: list[str]) -> None:
    """Raise `ValueError` if `names` contains a duplicate. `kind` describes the names in the message."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"duplicate {kind} {name!r}")


def _validate_duration(value: object) -> timedelta:
    duration = value if isinstance(value, timedelta) else parse_duration(str(value))
    if not timedelta() < duration <= MAX_DURATION:
        raise ValueError(f"must be above zero and at most {MAX_DURATION.days} days, not {value}")
    return duration


def _normalize_values(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item).lower() if isinstance(item, bool) else item for item in items]


Duration = Annotated[
    timedelta, BeforeValidator(_validate_duration), PlainSerializer(format_duration, when_used="json")
]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Names = Annotated[tuple[Name, ...], BeforeValidator(split_comma_separated)]
# One value or a list. Unlike in `Names`, a comma is part of the value.
Values = Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_normalize_values)]
# Results serialize it as a JSON number with full precision.
Money = Annotated[Decimal, WithJsonSchema({"type": "number"})]
