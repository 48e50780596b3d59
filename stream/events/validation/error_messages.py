"""The user-facing rejection reason for each error code."""

from stream.events import error_codes as codes
from stream.events.batch import MAX_FIELD_BYTES
from stream.events.field_table import MAX_ARRAY_ITEMS, TIMESTAMP_COLUMN, FieldTable
from stream.events.models import MAX_AMOUNT, MAX_RECORD_BYTES, MIN_TIMESTAMP
from stream.events.parsers.json_scanner import MAX_DEPTH
from stream.events.validation.validator import EVENT_TYPES, ValidationResult

# A replay searches stored dead letters for this text, so it must not change.
IN_THE_FUTURE = "is in the future: more than an hour after the event was received"
_MAX_VALUE_CHARACTERS = 60
_TEMPLATES = {
    codes.TOO_LARGE: f"the record is larger than {MAX_RECORD_BYTES >> 20} MB",
    codes.NOT_JSON: "the record is not valid JSON: it is malformed or truncated after {detail} bytes",
    codes.NOT_AN_OBJECT: "the record is not a JSON object",
    codes.TOO_DEEP: f"the record is nested more than {MAX_DEPTH} levels deep",
    codes.WRONG_FIELD_COUNT: "the row has {detail} field(s), unlike the header; "
    "it is truncated or has an extra separator",
    codes.BAD_QUOTES: "field {detail} of the row has an unclosed quote, or text after its closing quote",
    codes.TOO_MANY_ITEMS: f"a list in the record has more than {MAX_ARRAY_ITEMS:,} items",
    codes.MISSING_FIELD: "{field} is missing",
    codes.MISSING_PERSON: "{field} and {anonymous_id} are both missing, or are placeholders such as 'null'",
    codes.BAD_TYPE: f"{{field}} {{value}} is not one of {', '.join(EVENT_TYPES)}; "
    "to read a column as state names, pass it as --event",
    codes.BAD_TIME: "{field} {value} is not a time; write ISO 8601 or epoch time, or set mapping.time_format",
    codes.TOO_EARLY: f"{{field}} {{value}} is before {MIN_TIMESTAMP.year}",
    codes.TOO_LATE: "{field} {value} " + IN_THE_FUTURE,
    codes.BAD_AMOUNT: f"{{field}} {{value}} is not an amount; write a number like 12.5, below {MAX_AMOUNT:,}",
    codes.AMBIGUOUS_TIME: "{field} {value} is ambiguous; write ISO 8601 with a UTC offset, or set "
    "mapping.time_format for the order of day and month, or mapping.zone for a zone's abbreviation",
    codes.AMBIGUOUS_AMOUNT: "{field} {value} is ambiguous: its separator may be a decimal mark or group thousands; "
    "set mapping.decimal_mark to '.' or ','",
    codes.NESTED: "{field} {value} is an object or a list; expected text or a number",
    codes.TOO_LONG: f"{{field}} {{value}} is longer than {MAX_FIELD_BYTES} bytes",
    codes.NOT_UTF8: "{field} {value} is not valid UTF-8; save or send it as UTF-8",
    codes.NOT_AN_ID: "{field} {value} is not an id; write text or an integer",
    codes.ROUNDED_ID: "{field} {value} is a rounded number, which has lost digits; export ids as text",
}


def format_rejection_reason(
    row: int, fields: FieldTable, validation: ValidationResult, error_field: str, anonymous_id_field: str
) -> str:
    """Return why `row` was rejected. `error_field` and `anonymous_id_field` are the source's field names."""
    column = int(validation.error_columns[row])
    if column == TIMESTAMP_COLUMN and fields.typed_timestamps is not None:
        value = str(fields.typed_timestamps.times_us[row].astype("datetime64[us]"))
    else:
        value = fields.get_field(row, column).decode(errors="replace")
    error_code, detail = int(validation.error_codes[row]), int(fields.error_details[row])
    return format_error(error_code, error_field, value, anonymous_id_field, detail)


def format_error(
    error_code: int, field: str, value: str, anonymous_id_field: str = "anonymous_id", detail: int = 0
) -> str:
    """Return the message for `error_code` about `value` in `field`. `detail` is from `FieldTable.error_details`."""
    if len(value) > _MAX_VALUE_CHARACTERS:
        value = value[:_MAX_VALUE_CHARACTERS] + "..."
    return _TEMPLATES[error_code].format(
        field=field, anonymous_id=anonymous_id_field, value=repr(value), detail=detail
    )
