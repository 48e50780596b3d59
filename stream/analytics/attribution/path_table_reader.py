"""Reader for precomputed path tables, which have one row per path, such as `search > email`, with its totals."""

import gzip
import os
import sys
from pathlib import Path

import numpy as np
import polars as pl

from stream.columnar.jit import Floats
from stream.config.encoding import DEFAULT_ENCODING
from stream.config.rules import MISSING_VALUE
from stream.errors import InputError
from stream.events.field_table import normalize_header
from stream.events.readers.csv import detect_separator
from stream.events.readers.dataframe import convert_pandas_frame
from stream.events.readers.format_detection import (
    STDIN,
    EventSource,
    get_source_name,
    reject_unsupported_format,
)
from stream.events.readers.read_errors import translate_read_errors
from stream.models.attribution.paths import ChannelPaths

TOUCH_SEPARATOR = ">"
# The accepted column names for each role. Matching ignores case, spaces and underscores.
COLUMN_ALIASES = {
    "path": ("path", "paths", "channel_path", "conversion_path", "journey"),
    "conversions": ("total_conversions", "conversions", "conversion", "conv", "converted"),
    "value": ("total_conversion_value", "conversion_value", "value", "conv_value", "revenue"),
    "nulls": ("total_null", "total_nulls", "null", "nulls", "conv_null", "non_conversions"),
}
_MAX_MAGNITUDE = 1e18


def read_path_table(source: EventSource, encoding: str = DEFAULT_ENCODING) -> ChannelPaths:
    """Return the paths in the CSV file, Parquet file or data frame `source`. Raise `InputError` if it is invalid."""
    source_name, table = get_source_name(source), _read_table(source, encoding)
    columns = {column_role: _find_column(table, column_role) for column_role in COLUMN_ALIASES}
    for column_role in ("path", "conversions"):
        if columns[column_role] is None:
            raise InputError(
                f"{source_name} has no {column_role} column; name it one of: {', '.join(COLUMN_ALIASES[column_role])}. "
                f"Its columns are: {', '.join(name[:80] for name in table.columns[:20])}"
            )
    conversions, values, non_conversions = (
        np.zeros(table.height)
        if (name := columns[column_role]) is None
        else _parse_numbers(source_name, table[name], column_role)
        for column_role in ("conversions", "value", "nulls")
    )
    if len(invalid_rows := np.flatnonzero((conversions == 0) & (values != 0))):
        raise InputError(
            f"{source_name}, row {invalid_rows[0] + 1}, has a value but no conversions; correct either"
        )
    has_count = conversions + non_conversions > 0
    channel_lists = table[str(columns["path"])].filter(has_count)
    if not isinstance(channel_lists.dtype, pl.List):
        channel_lists = channel_lists.cast(pl.String).str.split(TOUCH_SEPARATOR)
    outcomes = np.column_stack([conversions, values])[has_count]
    return ChannelPaths.from_channel_lists(
        channel_lists.cast(pl.List(pl.String)), [MISSING_VALUE], outcomes, non_conversions[has_count]
    )


def _read_table(source: EventSource, encoding: str) -> pl.DataFrame:
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, pl.DataFrame) else convert_pandas_frame(source)
    with translate_read_errors(get_source_name(source), encoding):
        data = sys.stdin.buffer.read() if source == STDIN else Path(source).read_bytes()
        data = gzip.decompress(data) if os.fspath(source).endswith(".gz") else data
        if data.startswith(b"PAR1"):
            return pl.read_parquet(data)
        reject_unsupported_format(get_source_name(source), data)
        text = data.decode(encoding).removeprefix("\ufeff")
        header_line = text.lstrip().partition("\n")[0]
        return pl.read_csv(text.encode(), separator=detect_separator(header_line), infer_schema=False)


def _find_column(table: pl.DataFrame, column_role: str) -> str | None:
    column_by_key = {normalize_header(name): name for name in table.columns}
    keys = map(normalize_header, COLUMN_ALIASES[column_role])
    return next((column_by_key[key] for key in keys if key in column_by_key), None)


def _parse_numbers(source_name: str, column: pl.Series, column_role: str) -> Floats:
    """Return `column` as floats, with 0 for blank fields. Only the `value` column role may be negative."""
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        column = column.cast(pl.String).str.strip_chars().replace("", None)
    numbers: Floats = (
        column.cast(pl.Float64, strict=False).zip_with(column.is_not_null(), pl.Series([0.0])).to_numpy()
    )
    minimum = -_MAX_MAGNITUDE if column_role == "value" else 0
    if len(invalid_rows := np.flatnonzero(~((minimum <= numbers) & (numbers <= _MAX_MAGNITUDE)))):
        row = int(invalid_rows[0])
        raise InputError(
            f"{source_name}, row {row + 1}, has {str(column[row])[:80]!r} as {column.name}; "
            f"write a plain number{'' if minimum else ' from 0 up'}, such as 1234.5"
        )
    return numbers
