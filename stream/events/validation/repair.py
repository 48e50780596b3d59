"""The slow path for accepted events: parses formatted amounts, clears invalid fields and fills in defaults."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.config.rules import MISSING_VALUE
from stream.events.error_codes import AMBIGUOUS_AMOUNT, BAD_AMOUNT
from stream.events.field_table import (
    AD_COLUMN,
    COST_COLUMN,
    CURRENCY_COLUMN,
    IS_REFUND_COLUMN,
    MASK_COLUMN_COUNT,
    NATIVE_COLUMNS,
    PRODUCT_COLUMN,
    VALUE_COLUMN,
    FieldTable,
)
from stream.events.formats.money import ColumnDecimalMark, parse_amounts
from stream.events.models import AD_FALLBACK_FIELDS, UNNAMED_AD
from stream.events.parsers.decimals import (
    AMBIGUOUS_POINT,
    FORMATTED,
    NOT_A_NUMBER,
    classify_numbers,
    parse_millionths,
)
from stream.events.validation.field_errors import InvalidValues
from stream.events.validation.normalize import FIRST_KEYWORD
from stream.events.validation.validator import AD_CLICK, IDENTIFY, PURCHASE, ValidationResult

_AMOUNT_COLUMN_TYPES = {COST_COLUMN: AD_CLICK, VALUE_COLUMN: PURCHASE}


def parse_formatted_amounts(
    fields: FieldTable,
    validation: ValidationResult,
    source_texts: Mapping[int, StringArray],
    decimal_marks: Mapping[int, ColumnDecimalMark],
) -> None:
    """Rewrite formatted amounts as plain numbers, and flag those that are invalid.

    `source_texts` has each numeric column before normalization, which would shorten `2.000` to `2`.
    """
    for column, texts in source_texts.items():
        decimal_mark = decimal_marks.get(column)
        if column < MASK_COLUMN_COUNT:
            is_formatted = _has_column(validation.repair_masks, column)
            is_used = _has_column(validation.used_columns, column)
        else:
            is_formatted = classify_numbers(texts) == FORMATTED
            is_used = _has_properties(validation) & (fields.flags[:, column] == 0) & (texts.lengths > 0)
        if decimal_mark in (",", "mixed"):
            is_formatted |= classify_numbers(texts) == AMBIGUOUS_POINT
        rows = np.flatnonzero(is_formatted & is_used)
        if not len(rows):
            continue
        parsed = parse_amounts(texts.take(rows).to_series(), decimal_mark)
        numbers = StringArray.from_series(parsed["number"])
        amounts = parse_millionths(numbers)
        is_valid = amounts != NOT_A_NUMBER
        fields.replace_fields(rows[is_valid], {column: numbers.take(is_valid)})
        if column not in _AMOUNT_COLUMN_TYPES:
            continue

        # In an event of another type the column is a property, for which any text is valid.
        is_amount = validation.types[rows] == _AMOUNT_COLUMN_TYPES[column]
        validation.amounts[rows[is_amount]] = np.where(is_valid, amounts, 0)[is_amount]
        is_invalid = is_amount & ~is_valid
        error_codes = np.where(parsed["is_ambiguous"].to_numpy(), AMBIGUOUS_AMOUNT, BAD_AMOUNT)
        fields.flags[rows[is_invalid], column] = error_codes[is_invalid]
        validation.repair_masks[rows] &= ~(1 << column)
        validation.repair_masks[rows[is_invalid]] |= 1 << column
        validation.used_columns[rows[is_invalid]] &= ~(1 << column)
        _fill_currencies(
            fields, validation, rows, parsed["currency"].set(pl.Series(~(is_amount & is_valid)), None)
        )


def clear_invalid_fields(
    fields: FieldTable, validation: ValidationResult, record_indexes: Ints, columns: Sequence[str]
) -> list[InvalidValues]:
    """Clear the invalid fields of the accepted events, and return them. Amounts must already be parsed."""
    groups, any_row_mask = [], int(np.bitwise_or.reduce(validation.repair_masks))
    for column, name in enumerate(columns):
        if column >= MASK_COLUMN_COUNT:
            is_candidate = _has_properties(validation)
        elif any_row_mask >> column & 1:
            is_candidate = _has_column(validation.repair_masks, column)
        else:
            continue
        flags = fields.flags[:, column]
        rows = np.flatnonzero(is_candidate & (flags != 0) & (flags < FIRST_KEYWORD))
        if len(rows):
            values = fields.get_column(column, rows)
            groups.append(InvalidValues(name, record_indexes[rows], flags[rows], values))
            fields.packed_ranges[rows, column] = fields.flags[rows, column] = 0
        if column == VALUE_COLUMN:
            # A refund with no value would refund its whole order.
            refund_rows = rows[_has_column(validation.used_columns[rows], IS_REFUND_COLUMN)]
            _fill_constant(fields, validation, refund_rows, column, "0")
    return groups


def fill_default_names(fields: FieldTable, validation: ValidationResult) -> None:
    """Give a product to each accepted purchase that has none, and an ad to each such click."""

    def find_rows(event_type: int, column: int) -> Ints:
        is_accepted = (validation.error_codes == 0) & (validation.types == event_type)
        return np.flatnonzero(is_accepted & ~_has_column(validation.used_columns, column))

    _fill_constant(fields, validation, find_rows(PURCHASE, PRODUCT_COLUMN), PRODUCT_COLUMN, MISSING_VALUE)
    rows = find_rows(AD_CLICK, AD_COLUMN)
    for column in map(NATIVE_COLUMNS.index, AD_FALLBACK_FIELDS):
        has_value = _has_column(validation.used_columns[rows], column)
        fields.packed_ranges[rows[has_value], AD_COLUMN] = fields.packed_ranges[rows[has_value], column]
        validation.used_columns[rows[has_value]] |= 1 << AD_COLUMN
        rows = rows[~has_value]
    _fill_constant(fields, validation, rows, AD_COLUMN, UNNAMED_AD)


def _fill_currencies(
    fields: FieldTable, validation: ValidationResult, rows: Ints, currencies: pl.Series
) -> None:
    """Write the non-null `currencies` to those of `rows` whose currency field is empty."""
    is_filled = currencies.is_not_null().to_numpy() & (fields.get_column(CURRENCY_COLUMN, rows).lengths == 0)
    fields.replace_fields(
        rows[is_filled], {CURRENCY_COLUMN: StringArray.from_series(currencies).take(is_filled)}
    )
    validation.used_columns[rows[is_filled]] |= 1 << CURRENCY_COLUMN


def _fill_constant(
    fields: FieldTable, validation: ValidationResult, rows: Ints, column: int, text: str
) -> None:
    if len(rows):
        fields.replace_fields(rows, {column: StringArray.from_strings([text])})
        validation.used_columns[rows] |= 1 << column


def _has_properties(validation: ValidationResult) -> Array:
    is_activity: Array = (validation.error_codes == 0) & (validation.types < IDENTIFY)
    return is_activity


def _has_column(masks: Ints, column: int) -> Array:
    has_column: Array = masks & 1 << column != 0
    return has_column
