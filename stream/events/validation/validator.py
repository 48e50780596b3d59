"""Determines whether each row is a valid event, and its type. All input sources are validated here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.jit import Array, Bytes, Ints, kernel, subkernel
from stream.columnar.swar import get_byte_range, to_int64
from stream.common.time import HOUR_US, MAX_TIME_US, to_microseconds
from stream.common.timezones import get_time_zone_converter
from stream.config.mapping import Mapping
from stream.config.rules import Rules
from stream.events.error_codes import (
    BAD_TIME,
    BAD_TYPE,
    MISSING_FIELD,
    MISSING_PERSON,
    TOO_EARLY,
    TOO_LATE,
)
from stream.events.field_table import (
    AD_COLUMN,
    ANONYMOUS_ID_COLUMN,
    COST_COLUMN,
    EVENT_NAME_FIELD,
    MASK_COLUMN_COUNT,
    PRODUCT_COLUMN,
    STATE_COLUMN,
    TIMESTAMP_COLUMN,
    TYPE_COLUMN,
    USER_ID_COLUMN,
    VALUE_COLUMN,
    FieldTable,
)
from stream.events.models import MIN_TIMESTAMP, MODELS, Activity
from stream.events.parsers.decimals import NOT_A_NUMBER, parse_decimal
from stream.events.parsers.timestamps import parse_timestamp_column
from stream.events.validation.normalize import FIRST_KEYWORD

EVENT_TYPES = tuple(MODELS)
SIGNUP_STATE, AD_CLICK, PURCHASE, IDENTIFY = map(
    EVENT_TYPES.index, ("signup_state", "ad_click", "purchase", "identify")
)
# The types from IDENTIFY on only relate ids, and are not stored as events.
ALIAS_TYPE = EVENT_TYPES.index("alias")
_PERSON_MASK = 1 << USER_ID_COLUMN | 1 << ANONYMOUS_ID_COLUMN
_TYPE_COUNT = len(EVENT_TYPES)
_MIN_TIMESTAMP_US = to_microseconds(MIN_TIMESTAMP)


@dataclass(frozen=True)
class ValidationResult:
    """Each array has one entry per row."""

    error_codes: Bytes  # Why the row is rejected, or 0.
    error_columns: Bytes  # The column that caused the rejection.
    types: Bytes  # An index into EVENT_TYPES.
    used_columns: Ints  # A bitmask of the columns that have a valid value and that the event's type uses.
    # A bitmask of an accepted event's columns that are invalid, need a default or are not plain numbers.
    repair_masks: Ints
    times_us: Ints
    amounts: Ints  # In millionths.


class EventValidator:
    """Validates tables with the columns `columns`. Required and used fields come from the event models."""

    def __init__(
        self, rules: Rules, columns: Sequence[str], mapping: Mapping, numeric_columns: Sequence[int]
    ) -> None:
        """`numeric_columns` are those that should have plain numbers."""

        def build_mask(names: list[str]) -> int:
            return _build_column_mask(map(columns.index, set(names) - {"type", "timestamp"}))

        self._required_masks, self._used_masks = np.zeros((2, len(EVENT_TYPES)), np.int64)
        for event_type, model in enumerate(MODELS.values()):
            fields = model.model_fields
            properties = rules.properties if issubclass(model, Activity) else ()
            self._required_masks[event_type] = build_mask(
                [name for name in fields if fields[name].is_required()]
            )
            self._used_masks[event_type] = build_mask([*fields, *properties])
        # The first of these columns that has a value is the event's name.
        name_fields = [name for name in (EVENT_NAME_FIELD, "type", "event", "state") if name in columns]
        self._name_columns = np.array([columns.index(name) for name in name_fields], np.int64)
        self._is_name_from_type = mapping.event == "type"
        self._numeric_mask = _build_column_mask(numeric_columns)
        self.zone = mapping.zone or rules.zone

    def validate_rows(
        self, fields: FieldTable, present_masks: Ints, invalid_masks: Ints, received_us: Ints
    ) -> ValidationResult:
        """Return the result for `fields` and the masks of `normalize_fields`. A state's name is copied to `state`."""
        row_count = fields.row_count
        result = ValidationResult(
            error_codes=fields.error_codes.copy(),
            error_columns=np.zeros(row_count, np.uint8),
            types=np.zeros(row_count, np.uint8),
            used_columns=np.zeros(row_count, np.int64),
            repair_masks=np.zeros(row_count, np.int64),
            times_us=self._parse_timestamps(fields),
            amounts=np.zeros(row_count, np.int64),
        )
        _validate_rows(
            fields.data,
            fields.ranges,
            fields.flags,
            present_masks,
            invalid_masks,
            received_us,
            self._name_columns,
            self._is_name_from_type,
            self._required_masks,
            self._used_masks,
            self._numeric_mask,
            result.error_codes,
            result.error_columns,
            result.types,
            result.used_columns,
            result.repair_masks,
            result.times_us,
            result.amounts,
        )
        return result

    def _parse_timestamps(self, fields: FieldTable) -> Ints:
        """Return each row's UTC time in microseconds, or `MAX_TIME_US` if it is missing or invalid."""
        if fields.typed_timestamps is None:
            times_us, is_local = np.empty(fields.row_count, np.int64), np.empty(fields.row_count, np.bool_)
            parse_timestamp_column(fields.data, fields.ranges, times_us, is_local)
        else:
            times_us = fields.typed_timestamps.times_us
            is_local = (times_us != MAX_TIME_US) & fields.typed_timestamps.is_local
        if self.zone != "UTC" and is_local.any():
            return np.where(is_local, get_time_zone_converter(self.zone).to_utc(times_us), times_us)
        return times_us


def _build_column_mask(columns: Iterable[int]) -> int:
    return sum(1 << column for column in columns if column < MASK_COLUMN_COUNT)


@subkernel
def _copy_field(ranges: Array, flags: Bytes, row: int, source: int, target: int) -> None:
    ranges[row, target, 0], ranges[row, target, 1] = ranges[row, source, 0], ranges[row, source, 1]
    flags[row, target] = flags[row, source]


@kernel
def _validate_rows(
    data: Bytes,
    ranges: Array,
    flags: Bytes,
    present_masks: Ints,
    invalid_masks: Ints,
    received_us: Ints,
    name_columns: Array,
    is_name_from_type: bool,
    required_masks: Ints,
    used_masks: Ints,
    numeric_mask: int,
    error_codes: Bytes,
    error_columns: Bytes,
    types: Bytes,
    used_columns: Ints,
    repair_masks: Ints,
    times_us: Ints,
    amounts: Ints,
) -> None:
    for row in range(len(error_codes)):
        if error_codes[row]:
            continue
        present, invalid, i = present_masks[row], invalid_masks[row], 0
        while i < len(name_columns) - 1 and not present >> name_columns[i] & 1:
            i += 1
        name_column = name_columns[i]
        # The first keywords are the event types, in order.
        event_type = flags[row, name_column] - FIRST_KEYWORD
        is_known_type = 0 <= event_type < _TYPE_COUNT
        if name_column != TYPE_COLUMN:
            # An event name is a state, unless it is a type's name and the type's required fields are present.
            if (
                not is_known_type
                or required_masks[event_type] & ~present
                or (event_type >= IDENTIFY and not is_name_from_type)
            ):
                _copy_field(ranges, flags, row, name_column, STATE_COLUMN)
                event_type = SIGNUP_STATE
                present |= (present >> name_column & 1) << STATE_COLUMN
                invalid &= ~(1 << STATE_COLUMN)
            is_known_type = True

        error_code, column, time_us = 0, TIMESTAMP_COLUMN, times_us[row]
        if not present >> name_column & 1:
            error_code, column = MISSING_FIELD, name_columns[0]
        elif invalid_masks[row] >> name_column & 1:
            error_code, column = flags[row, name_column], name_column
        elif not is_known_type:
            error_code, column = BAD_TYPE, name_column
        elif invalid & (required_masks[event_type] | 1 << TIMESTAMP_COLUMN):
            column = trailing_zeros(invalid & (required_masks[event_type] | 1 << TIMESTAMP_COLUMN))
            error_code = flags[row, column]
        elif required_masks[event_type] & ~present:
            error_code, column = MISSING_FIELD, trailing_zeros(required_masks[event_type] & ~present)
        elif not present & _PERSON_MASK:
            error_code, column = MISSING_PERSON, USER_ID_COLUMN
        elif not present & ~invalid & _PERSON_MASK:
            column = trailing_zeros(invalid & _PERSON_MASK)
            error_code = flags[row, column]
        elif time_us == MAX_TIME_US:
            error_code = BAD_TIME if present >> TIMESTAMP_COLUMN & 1 else MISSING_FIELD
        elif time_us < _MIN_TIMESTAMP_US:
            error_code = TOO_EARLY
        elif time_us > received_us[row] + HOUR_US:
            error_code = TOO_LATE
        else:
            used, repair = present & ~invalid & used_masks[event_type], invalid & used_masks[event_type]
            amount_mask = (event_type == PURCHASE) << VALUE_COLUMN | (event_type == AD_CLICK) << COST_COLUMN
            repair |= (
                (event_type == PURCHASE) << PRODUCT_COLUMN | (event_type == AD_CLICK) << AD_COLUMN
            ) & ~used
            pending_mask = used & numeric_mask
            while pending_mask:
                column, pending_mask = trailing_zeros(pending_mask), pending_mask & (pending_mask - 1)
                start, end = get_byte_range(ranges, row, column)
                number = parse_decimal(data, start, end, to_int64(6))
                if number == NOT_A_NUMBER:
                    repair |= 1 << column
                elif amount_mask >> column & 1:
                    amounts[row] = number
            types[row], used_columns[row], repair_masks[row] = event_type, used, repair
        error_codes[row], error_columns[row] = error_code, column
