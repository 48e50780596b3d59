"""Rewrites timestamps from custom or locale-specific formats to the native ones, for validation."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.config.mapping import EPOCH_FORMAT, EXCEL_FORMAT
from stream.errors import SettingError
from stream.events.error_codes import BAD_TIME, TOO_LATE
from stream.events.field_table import TIMESTAMP_COLUMN, FieldTable
from stream.events.formats.dates import DateOrder, parse_timestamps
from stream.events.formats.money import ColumnDecimalMark
from stream.events.validation.validator import ValidationResult

EXCEL_SERIAL_1970, EXCEL_SERIAL_2100 = 25_569, 73_051
_ISO_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"
_COMPACT_TIME_LENGTH = len("20260131180000")


class Conventions(NamedTuple):
    """How to read the ambiguous values of a file. A topic has none, since its records are read independently."""

    date_order: DateOrder | None = None
    decimal_marks: Mapping[int, ColumnDecimalMark] = {}  # By column.


def apply_time_format(fields: FieldTable, time_format: str) -> None:
    """Rewrite the timestamps that match `time_format` as ISO 8601. Raise `SettingError` if it is invalid.

    Other timestamps are unchanged, because they may already be ISO 8601, which `send` publishes.
    """
    if time_format == EPOCH_FORMAT:
        return
    rows = find_text_rows(fields, TIMESTAMP_COLUMN, np.ones(fields.row_count, np.bool_))
    texts = _get_series(fields, TIMESTAMP_COLUMN, rows)
    if time_format == EXCEL_FORMAT:
        days = texts.str.replace(",", ".").cast(pl.Float64, strict=False) - EXCEL_SERIAL_1970
        days = days.set(days.abs() > EXCEL_SERIAL_2100, None)
        times = (days * 86_400_000).round().cast(pl.Int64, strict=False).cast(pl.Datetime("ms"))
    else:
        try:
            # `.%f` is a fraction of a second in Python, but a count of nanoseconds in Polars.
            times = texts.str.to_datetime(time_format.replace(".%f", "%.f"), time_unit="us", strict=False)
        except pl.exceptions.PolarsError as error:
            cause = str(error).splitlines()[0]
            raise SettingError(f"mapping.time_format {time_format!r} cannot be used: {cause}") from None
    has_time_zone = getattr(times.dtype, "time_zone", None) is not None
    _replace_non_null(fields, TIMESTAMP_COLUMN, rows, times.dt.to_string(_ISO_FORMAT + "%:z" * has_time_zone))


def find_unparsed_timestamps(fields: FieldTable, validation: ValidationResult) -> Ints:
    """Return the rows that are rejected for a timestamp that may be in another format."""
    if fields.typed_timestamps is not None or not validation.error_codes.any():
        return np.zeros(0, np.int64)
    # As epoch milliseconds, a date and time without separators is in the future.
    is_compact = fields.get_column(TIMESTAMP_COLUMN).lengths == _COMPACT_TIME_LENGTH
    is_unparsed = (validation.error_codes == BAD_TIME) | (validation.error_codes == TOO_LATE) & is_compact
    return find_text_rows(fields, TIMESTAMP_COLUMN, is_unparsed)


def rewrite_timestamps(fields: FieldTable, rows: Ints, order: DateOrder | None, zone: str) -> Ints:
    """Rewrite the timestamps of `rows` as `parse_timestamps` does, and return the rows that are ambiguous."""
    timestamps, is_ambiguous = parse_timestamps(_get_series(fields, TIMESTAMP_COLUMN, rows), order, zone)
    _replace_non_null(fields, TIMESTAMP_COLUMN, rows, timestamps)
    return rows[np.flatnonzero(is_ambiguous.to_numpy())]


def find_text_rows(fields: FieldTable, column: int, is_selected: Array) -> Ints:
    """Return the `is_selected` rows whose field in `column` is valid text and not a keyword."""
    return np.flatnonzero(is_selected & (fields.flags[:, column] == 0) & (fields.error_codes == 0))


def _get_series(fields: FieldTable, column: int, rows: Ints) -> pl.Series:
    return fields.get_column(column, rows).to_series()


def _replace_non_null(fields: FieldTable, column: int, rows: Ints, values: pl.Series) -> None:
    """Write the non-null `values` to their `rows` of `column`."""
    rows = rows[values.is_not_null().to_numpy()]
    if len(rows):
        fields.replace_fields(rows, {column: StringArray.from_series(values.drop_nulls())})
