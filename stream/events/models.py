"""The event types: the reference definition of which field values are valid and how they are normalized.

The decoder's columns and the published JSON Schemas are derived from these models. The decoder implements the same
value rules in compiled kernels, and a differential test requires it to agree with the models. Only the decoder
enforces the limits that depend on the receipt time or on the size of the record.
"""

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self

import polars as pl
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from stream.common.time import to_datetime, to_microseconds
from stream.config.rules import MISSING_VALUE
from stream.errors import SettingError
from stream.events.batch import ANONYMOUS_PREFIX, MAX_FIELD_BYTES, USER_PREFIX
from stream.events.formats.dates import parse_timestamps
from stream.events.formats.money import parse_amounts

MAX_RECORD_BYTES = 1 << 20
MAX_AMOUNT = 10**12
MIN_TIMESTAMP = datetime(1900, 1, 1, tzinfo=UTC)
PLACEHOLDER_IDS = (
    *("null", "undefined", "[object object]", "none", "nil", "n/a", "\\n", "(not set)"),
    *("anonymous", "guest"),
)
NIL_UUID = "00000000-0000-0000-0000-000000000000"
# An epoch time is in seconds below MIN_EPOCH_MS, in milliseconds below MIN_EPOCH_US, and otherwise in microseconds.
MIN_EPOCH_MS, MIN_EPOCH_US = 10**11, 10**14
# A click with no ad takes the first of these fields that has a value, or else `UNNAMED_AD`.
AD_FALLBACK_FIELDS = ("campaign", "channel")
UNNAMED_AD = "(unnamed)"

_WHITESPACE = "".join(map(chr, range(33))) + "\N{NO-BREAK SPACE}"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.ASCII | re.IGNORECASE)
_ROUNDED_NUMBER = re.compile(r"\d(\.\d+)?[eE]\+\d+", re.ASCII)
# Stricter than `datetime.fromisoformat`, which also accepts forms such as the hour 24.
_ISO_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d|\d{8}(?=T))"
    r"(?:[T ]((?:[01]\d|2[0-3]):?\d\d(?::?\d\d(?:[.,]\d+)?)?) ?(Z|UTC|[+-]\d\d(?::?[0-5]\d)?)?)?",
    re.ASCII,
)


def _normalize_scalar(value: object) -> str:
    """Return `value` as trimmed text, with `7.0` written as `7` and None as the empty string."""
    if value is None:
        return ""
    if not isinstance(value, str | int | float | Decimal):
        raise ValueError("must be text or a number")
    text = (str(value).lower() if isinstance(value, bool) else str(value)).strip(_WHITESPACE)
    if len(text.encode()) > MAX_FIELD_BYTES:
        raise ValueError(f"is longer than {MAX_FIELD_BYTES} bytes")
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text)


def _normalize_text(value: object) -> str | None:
    text = _normalize_scalar(value)
    if text == "NaN" or (isinstance(value, float) and value != value):
        return None
    return text.lower() if text.lower() in ("true", "false") else text or None


def _normalize_id(value: object) -> str | None:
    text = _normalize_text(value)
    if text in ("true", "false") or _ROUNDED_NUMBER.fullmatch(text or ""):
        raise ValueError("must be text or an integer")
    if text is None or text.lower() in (*PLACEHOLDER_IDS, "nan", NIL_UUID):
        return None
    return text.lower() if _UUID.fullmatch(text) else text


def _normalize_currency(currency: str | None) -> str | None:
    """Return `currency` with its ASCII letters in upper case, or None for a placeholder such as `NULL`."""
    # `str.upper` and `str.lower` would also change other letters.
    if not currency or currency.encode().lower().decode() in ("nan", *PLACEHOLDER_IDS):
        return None
    return currency.encode().upper().decode()


def encode_person_id(value: object, *, is_anonymous: bool) -> str:
    """Return the id `value` in the form that histories store. Raise `SettingError` if it is not a valid id.

    >>> encode_person_id(" 7.0", is_anonymous=False)
    'u7'
    """
    try:
        if (text := _normalize_id(value)) is None:
            raise ValueError("is empty, or a placeholder")
    except ValueError as error:
        raise SettingError(f"the id {str(value)[:60]!r} {error}") from None
    return chr(ANONYMOUS_PREFIX if is_anonymous else USER_PREFIX) + text


def _parse_amount(value: object) -> Decimal | None:
    if not (text := _normalize_scalar(value)):
        return None
    if not _NUMBER.fullmatch(text):
        text = parse_amounts(pl.Series([text]))["number"].item()
    if not text or abs(float(text)) > MAX_AMOUNT:
        raise ValueError(f"must be a number below {MAX_AMOUNT:,}")
    return round(Decimal(text), 6)


def _parse_timestamp(value: object) -> datetime:
    text = value.isoformat() if isinstance(value, datetime) else _normalize_scalar(value)
    is_native = _ISO_TIME.fullmatch(text.upper()) or (_NUMBER.fullmatch(text) and abs(float(text)) < 1e13)
    if not is_native:
        text = parse_timestamps(pl.Series([text]))["timestamp"].item() or text
    if match := _ISO_TIME.fullmatch(text.upper()):
        date, time, offset = match.groups("")
        timestamp = datetime.fromisoformat(
            f"{date}T{time.replace(':', '') or '00'}{offset.replace('UTC', 'Z')}"
        )
    elif _NUMBER.fullmatch(text) and abs(float(text)) < 1e16:
        magnitude = abs(round(Decimal(text)))
        time_us = round(Decimal(text) * 1000 ** ((magnitude < MIN_EPOCH_MS) + (magnitude < MIN_EPOCH_US)))
        # Clamped, because `datetime` cannot represent every earlier time.
        timestamp = to_datetime(max(time_us, to_microseconds(MIN_TIMESTAMP) - 1))
    else:
        raise ValueError("must be ISO 8601, an epoch time or an unambiguous date")
    if timestamp.replace(tzinfo=timestamp.tzinfo or UTC) < MIN_TIMESTAMP:
        raise ValueError(f"is before {MIN_TIMESTAMP.year}")
    return timestamp


def _ignore_invalid(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """Return None for an invalid `value`, because an optional field never causes its event to be rejected."""
    try:
        return handler(value)
    except ValueError:
        return None


def _declare_schema(*types: str, **limits: int) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types), "maxLength": MAX_FIELD_BYTES, **limits})


Text = Annotated[
    str, BeforeValidator(_normalize_text), _declare_schema("string", "number", "boolean", minLength=1)
]
OptionalText = Annotated[
    str | None,
    BeforeValidator(_normalize_text),
    WrapValidator(_ignore_invalid),
    _declare_schema("string", "number", "boolean", "null"),
]
Currency = Annotated[OptionalText, AfterValidator(_normalize_currency)]
Id = Annotated[str, BeforeValidator(_normalize_id), _declare_schema("string", "integer", minLength=1)]
OptionalId = Annotated[
    str | None,
    BeforeValidator(_normalize_id),
    WrapValidator(_ignore_invalid),
    _declare_schema("string", "integer", "null"),
]
Amount = Annotated[
    Annotated[Decimal, Field(gt=-MAX_AMOUNT, lt=MAX_AMOUNT)] | None,
    BeforeValidator(_parse_amount),
    WrapValidator(_ignore_invalid),
    _declare_schema("number", "string", "null", exclusiveMinimum=-MAX_AMOUNT, exclusiveMaximum=MAX_AMOUNT),
]
Timestamp = Annotated[datetime, BeforeValidator(_parse_timestamp), _declare_schema("string", "number")]


def _require_person_id(schema: dict[str, Any]) -> None:
    schema["anyOf"] = [{"required": ["user_id"]}, {"required": ["anonymous_id"]}]


class Event(BaseModel):
    """The base of all events. An undeclared field is a property, such as `device`."""

    model_config = ConfigDict(
        frozen=True, extra="allow", defer_build=True, json_schema_extra=_require_person_id
    )
    topic: ClassVar[str]

    type: str
    timestamp: Timestamp = Field(description="ISO 8601, or epoch seconds, milliseconds or microseconds.")
    event_id: OptionalId = Field(None, description="Events of one person with one event_id count once.")
    user_id: OptionalId = Field(None, description="A known user.")
    anonymous_id: OptionalId = Field(None, description="A visitor. An event with both ids links them.")

    @model_validator(mode="after")
    def _validate_person_id(self) -> Self:
        if self.user_id is None and self.anonymous_id is None:
            raise ValueError("an event requires a user_id or an anonymous_id")
        return self


class Activity(Event):
    """An event that is stored in a history, with its descriptive fields."""

    state: OptionalText = None
    ad: OptionalText = None
    company: OptionalText = None
    campaign: OptionalText = None
    channel: OptionalText = None
    product: OptionalText = None
    currency: Currency = Field(None, description="Amounts in different currencies are never added.")

    @model_validator(mode="wrap")
    @classmethod
    def _fill_currency(cls, record: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Return the validated `record`. If it has no currency, it takes the one that its amount is written with."""
        event = handler(record)
        for name in cls.model_fields.keys() & {"cost", "value"}:
            has_text = isinstance(record, dict) and isinstance(record.get(name), str)
            if has_text and getattr(event, name) is not None and event.currency is None:
                vars(event)["currency"] = parse_amounts(pl.Series([record[name]]))["currency"].item()
        return event


class SignupState(Activity):
    """A person reached a state, such as a step of a funnel."""

    topic = "signup-states"

    type: Literal["signup_state"]
    state: Text
    is_touch: OptionalText = Field(
        None, description="If true, the visit is a touch of its channel for attribution, but no ad click."
    )
    referrer_host: OptionalText = Field(
        None, description="The site that the visit came from. A repeat of it within a session is no touch."
    )


class AdClick(Activity):
    """A person clicked an ad."""

    topic = "ad-clicks"

    type: Literal["ad_click"]
    ad: OptionalText = Field(None, description="By default the campaign, then the channel, then (unnamed).")
    cost: Amount = Field(None, description="What the click cost, exact to six places.")

    @model_validator(mode="after")
    def _fill_ad(self) -> Self:
        names = (getattr(self, field) for field in ("ad", *AD_FALLBACK_FIELDS))
        vars(self)["ad"] = next(filter(None, names), UNNAMED_AD)
        return self


class Purchase(Activity):
    """A person bought a product."""

    topic = "purchases"

    type: Literal["purchase"]
    product: Annotated[OptionalText, AfterValidator(lambda product: product or MISSING_VALUE)] = MISSING_VALUE
    value: Amount = Field(None, description="What was paid, exact to six places. A refund is negative.")
    order_id: OptionalId = Field(None, description="A person's purchases with one order_id are one order.")
    line: OptionalText = Field(
        None, description="The line of the order. Lines with one product, line and value count once."
    )
    is_refund: OptionalText = Field(
        None, description="If true, a refund of value, whatever its sign. With no value, a full refund."
    )


class Identify(Event):
    """An anonymous visitor turned out to be a known user."""

    topic = "signup-states"

    type: Literal["identify"]
    user_id: Id
    anonymous_id: Id


class Alias(Event):
    """Two ids are one person. Each may be a user id or an anonymous id."""

    topic = "signup-states"

    type: Literal["alias"]
    user_id: Id = Field(description="The id to report the person under.")
    previous_id: Id = Field(description="The person's other id.")


MODELS: dict[str, type[Event]] = {
    "signup_state": SignupState,
    "ad_click": AdClick,
    "purchase": Purchase,
    "identify": Identify,
    "alias": Alias,
}
