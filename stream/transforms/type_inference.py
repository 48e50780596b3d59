"""Type inference for string columns."""

from contextlib import suppress

import polars as pl

_INTEGER_PATTERN = r"0|-?[1-9]\d*"
_FLOAT_PATTERN = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d+)?"
_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
_DATETIME_PATTERN = _DATE_PATTERN + r"[T ]\d\d:\d\d:\d\d(\.\d+)?"
_UTC_OFFSET_PATTERN = r"(Z|[-+]\d\d:?\d\d)"


def infer_column_type(column: pl.Series) -> pl.Series:
    """Return the string `column` as numbers, booleans, dates or datetimes, if all its values convert.

    A column that may contain ids (leading zeros, or too many digits) is returned unchanged.

    >>> columns = ["7", None], ["7", "007"], ["1.5", "2"], ["1" * 20]
    >>> [infer_column_type(pl.Series(values)).dtype for values in columns]
    [Int64, String, Float64, String]
    """
    values = column.drop_nulls()

    def all_match(pattern: str) -> bool:
        # Testing the first value alone rejects most patterns without a full scan.
        return len(values) > 0 and all(
            sample.str.contains(f"^({pattern})$").all() for sample in (values[:1], values)
        )

    with suppress(pl.exceptions.PolarsError):
        if all_match(_INTEGER_PATTERN):
            return column.cast(pl.Int64)
        if all_match(_FLOAT_PATTERN):
            return column.cast(pl.Float64)
        if all_match("true|false"):
            return column == "true"
        if all_match(_DATE_PATTERN):
            return column.str.to_date("%F")
        for offset_pattern, offset_format in (("", ""), (_UTC_OFFSET_PATTERN, "%#z")):
            if all_match(_DATETIME_PATTERN + offset_pattern):
                return column.str.replace(" ", "T").str.to_datetime(
                    f"%FT%T%.f{offset_format}", time_unit="us"
                )
    return column
