"""Converts the columns of a Polars data frame to a `FieldTable`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import polars as pl

from stream.columnar.string_array import StringArray
from stream.common.time import MAX_TIME_US
from stream.events.error_codes import NESTED
from stream.events.field_table import ColumnLayout, FieldTable, TypedTimestamps, match_columns
from stream.events.parsers.arrow_strings import copy_string_columns

# UTF-8 in hexadecimal, with no control characters but tab, LF and CR.
_HEX_TEXT = (
    "^(?:0[9ad]|[2-7].|(?:c[2-9a-f]|d.|e0[ab].|ed[89].|e[1-9a-cef][89ab].|(?:f0[9ab]|f[1-3][89ab]|f48).[89ab].)"
    "[89ab].)*$"
)
_CONTROL_CHARACTER = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"
_UUID_BYTES = 16


class DataFrameParser:
    """Reads the `layout` columns from frames that have the given `column_names` and `dtypes`."""

    def __init__(
        self,
        source_name: str,
        column_names: Sequence[str],
        dtypes: Sequence[pl.DataType],
        layout: ColumnLayout,
    ) -> None:
        self._layout = layout
        self.source_indexes = match_columns(source_name, column_names, layout)
        # A typed timestamp column is converted to text only if it has a fallback column or is also a property.
        timestamp_columns = layout.timestamp_columns & set(self.source_indexes)
        name = next(iter(timestamp_columns)) if len(timestamp_columns) == 1 else None
        is_typed = name and dtypes[self.source_indexes[name]] in (pl.Datetime, pl.Date)
        self._typed_timestamp_column = name if is_typed else None

    def parse_frame(self, frame: pl.DataFrame) -> FieldTable:
        names = self._layout.names
        fields = FieldTable.allocate(np.empty(0, np.uint8), frame.height, len(names))
        text_columns = {}
        for name, index in self.source_indexes.items():
            series = frame.to_series(index)
            if name == self._typed_timestamp_column:
                fields.typed_timestamps = _convert_timestamps(series)
            elif series.null_count() < frame.height:
                text_columns[names.index(name)] = _cast_to_text(series)
                if series.dtype.is_nested():
                    fields.flags[:, names.index(name)] = NESTED * series.is_not_null().to_numpy()
        copy_string_columns(fields, text_columns)
        return fields


def convert_to_strings(series: pl.Series) -> StringArray:
    """Return the values of `series` as text, with an empty string for each null."""
    fields = FieldTable.allocate(np.empty(0, np.uint8), len(series), 1)
    copy_string_columns(fields, {0: _cast_to_text(series)})
    return fields.get_column(0)


def transform_leaves(
    values: pl.Expr, dtype: pl.DataType, transform: Callable[[pl.Expr, pl.DataType], pl.Expr]
) -> pl.Expr:
    """Return `values`, of type `dtype`, with `transform` applied to each non-nested part in depth-first order.

    `transform` returns its first argument to leave a part unchanged. The keys of a map become strings.
    """
    if isinstance(dtype, pl.Struct):
        changed_fields = []
        for field in dtype.fields:
            original = pl.field(field.name)
            if (
                result := transform_leaves(original, cast(pl.DataType, field.dtype), transform)
            ) is not original:
                changed_fields.append(result.alias(field.name))
        return values.struct.with_fields(changed_fields) if changed_fields else values
    if isinstance(dtype, pl.List | pl.Array):
        element = pl.element()
        result = transform_leaves(element, cast(pl.DataType, dtype.inner), transform)
        items = values.arr.to_list() if isinstance(dtype, pl.Array) else values
        return values if result is element else items.list.eval(result)
    if isinstance(dtype, pl.Map):
        entries = values.map.entries()
        result = transform_leaves(
            entries, pl.List(pl.Struct({"key": dtype.key, "value": dtype.value})), transform
        )
        if result is entries and dtype.key == pl.String:
            return values
        # JSON keys are strings.
        return result.list.eval(
            pl.element().struct.with_fields(pl.field("key").cast(pl.String))
        ).list.to_map()
    if isinstance(dtype, pl.BaseExtension):
        return transform_leaves(values.ext.storage(), cast(pl.DataType, dtype.ext_storage()), transform)
    return transform(values, dtype)


def format_uuids(hex_digits: pl.Expr) -> pl.Expr:
    """Return `hex_digits`, which has 32 digits in each value, in the form 8-4-4-4-12."""
    groups = ((0, 8), (8, 4), (12, 4), (16, 4), (20, 12))
    return pl.concat_str([hex_digits.str.slice(*group) for group in groups], separator="-")


def _decode_binary(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return binary `values` as their UTF-8 text, or else as a UUID if they have 16 bytes, or else as hexadecimal."""
    if dtype != pl.Binary:
        return values
    hex_digits = values.bin.encode("hex")
    return pl.coalesce(
        pl.when(hex_digits.str.contains(_HEX_TEXT)).then(hex_digits).str.decode("hex").cast(pl.String),
        pl.when(values.bin.size() == _UUID_BYTES).then(format_uuids(hex_digits)),
        hex_digits,
    )


def _cast_to_text(series: pl.Series) -> pl.Series:
    """Return `series` as a String series. Nested values become JSON."""
    if series.dtype == pl.Binary:
        # Hive and Impala write text without its type annotation.
        with suppress(pl.exceptions.ComputeError):
            if not (text := series.cast(pl.String)).str.contains(_CONTROL_CHARACTER).any():
                return text
    if series.dtype.is_nested() or isinstance(series.dtype, pl.Binary | pl.BaseExtension):
        series = (
            series.to_frame().select(transform_leaves(pl.first(), series.dtype, _decode_binary)).to_series()
        )
    if series.dtype.is_nested():
        encoded = series.alias("").to_frame().select(pl.struct(pl.all()).struct.json_encode()).to_series()
        series = encoded.str.strip_prefix('{"":').str.strip_suffix("}").set(series.is_null(), None)
    elif series.dtype == pl.Object:
        return pl.Series(["" if value is None else str(value) for value in series], dtype=pl.String)
    elif series.dtype == pl.Duration:
        series = series.dt.to_string()
    elif series.dtype.is_float():
        # A larger float may have lost digits. Scientific notation makes validation reject it as an id.
        max_exact_integer = 2 ** (24 if series.dtype == pl.Float32 else 53)
        is_inexact = series.is_finite() & (series.abs() > max_exact_integer) & (series.abs() < 1e16)
        if is_inexact.any():
            texts = [np.format_float_scientific(value, trim="-") for value in series.filter(is_inexact)]
            series = series.cast(pl.String).scatter(is_inexact.arg_true(), pl.Series(texts, dtype=pl.String))
    return series.cast(pl.String)


def _convert_timestamps(series: pl.Series) -> TypedTimestamps:
    is_local = getattr(series.dtype, "time_zone", None) is None
    return TypedTimestamps(series.dt.epoch("us").fill_null(MAX_TIME_US).to_numpy(writable=True), is_local)
