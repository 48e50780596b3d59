"""The built-in data checks. Their registry keys, keyword arguments and figure names are public."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

import polars as pl
from pydantic import Field, NonNegativeInt

from stream.errors import InputError
from stream.transforms.function_binding import RecipeFunction, require_columns
from stream.transforms.table_transforms import ColumnNames
from stream.transforms.type_inference import infer_column_type

CountBound = NonNegativeInt | None

_NULL_PLACEHOLDERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "undefined", "\\n")


@dataclass(frozen=True)
class CheckMeasurement:
    """The return value of a built-in check."""

    figures: dict[str, Any]
    # One entry per configured bound: a message if the bound is violated, otherwise None.
    bound_results: list[str | None]


def _evaluate_bounds(
    subject: str, value: Any, minimum: Any = None, maximum: Any = None
) -> Iterator[str | None]:
    if minimum is not None:
        yield f"{subject} is {value}, below {minimum}" if value < minimum else None
    if maximum is not None:
        yield f"{subject} is {value}, above {maximum}" if value > maximum else None


def check_dimensions(
    frame: pl.DataFrame,
    *,
    min_rows: CountBound = None,
    max_rows: CountBound = None,
    min_columns: CountBound = None,
    max_columns: CountBound = None,
) -> CheckMeasurement:
    """Return the row and column counts of `frame`, and whether they are within the bounds."""
    bound_results = [
        *_evaluate_bounds("the number of rows", frame.height, min_rows, max_rows),
        *_evaluate_bounds("the number of columns", frame.width, min_columns, max_columns),
    ]
    return CheckMeasurement({"rows": frame.height, "columns": frame.width}, bound_results)


def check_distinct_count(
    frame: pl.DataFrame,
    *,
    id_name: ColumnNames,
    min: CountBound = None,
    max: CountBound = None,
    max_repeats: CountBound = None,
) -> CheckMeasurement:
    """Return the counts of distinct and duplicate values of the columns `id_name`, ignoring rows with nulls."""
    require_columns(frame, id_name)
    keys, key_name = frame.select(id_name).drop_nulls(), ", ".join(id_name)
    distinct_count = keys.n_unique()
    duplicate_count = keys.height - distinct_count
    bound_results = [
        *_evaluate_bounds(f"the number of distinct {key_name}", distinct_count, min, max),
        *_evaluate_bounds(f"the number of repeated {key_name}", duplicate_count, maximum=max_repeats),
    ]
    figures = {"id_name": key_name, "distinct": distinct_count, "repeats": duplicate_count}
    return CheckMeasurement(figures, bound_results)


def check_missing_values(
    frame: pl.DataFrame,
    *,
    columns: ColumnNames = (),
    max: CountBound = None,
    max_share: Annotated[float, Field(ge=0, le=1)] | None = None,
) -> CheckMeasurement:
    """Return the count of nulls and NaNs in each of `columns`, or in every column if it is empty."""
    require_columns(frame, columns)
    null_counts = {
        column.name: column.null_count() for column in frame.select(columns or pl.all()).fill_nan(None)
    }
    bound_results: list[str | None] = []
    for name, count in null_counts.items():
        share = count / (frame.height or 1)
        bound_results += _evaluate_bounds(f"the number of missing values in {name}", count, maximum=max)
        bound_results += _evaluate_bounds(f"the share of missing values in {name}", share, maximum=max_share)
    nonzero_counts = {name: count for name, count in null_counts.items() if count}
    figures = {"columns_with_missing": len(nonzero_counts), "missing": nonzero_counts}
    return CheckMeasurement(figures, bound_results)


def check_date_range(
    frame: pl.DataFrame, *, date_field: str, min: date | None = None, max: date | None = None
) -> CheckMeasurement:
    """Return the earliest and latest value of `date_field`, and whether they are within `min` and `max`."""
    require_columns(frame, [date_field])
    times = frame[date_field].drop_nulls()
    if times.is_empty():
        return CheckMeasurement({"date_field": date_field, "first": None, "last": None}, [])
    times = infer_column_type(times) if times.dtype == pl.String else times
    if times.dtype not in (pl.Date, pl.Datetime):
        raise InputError(
            f"column {date_field!r} must contain only dates or ISO 8601 times; "
            f"its first value is {times[0]!r:.60}"
        )
    dates = times.dt.date()
    bound_results = [
        *_evaluate_bounds("the first date", dates.min(), minimum=min),
        *_evaluate_bounds("the last date", dates.max(), maximum=max),
    ]
    figures = {"date_field": date_field, "first": times.min(), "last": times.max()}
    return CheckMeasurement(figures, bound_results)


def check_column_types(frame: pl.DataFrame, *, expected: dict[str, str] | None = None) -> CheckMeasurement:
    """Return the column types. An `expected` type matches by case-insensitive prefix, so "int" matches Int64."""
    actual_types = {name: str(dtype.base_type()) for name, dtype in frame.schema.items()}
    bound_results = [
        None
        if actual_types.get(name, "").lower().startswith(expected_type.lower())
        else f"{name} is {actual_types.get(name, 'absent')}, not {expected_type}"
        for name, expected_type in (expected or {}).items()
    ]
    return CheckMeasurement(actual_types, bound_results)


def check_null_placeholders(
    frame: pl.DataFrame, *, values: ColumnNames = _NULL_PLACEHOLDERS, max: CountBound = None
) -> CheckMeasurement:
    """Return the count of strings, such as "N/A", that equal one of `values`, ignoring case and surrounding space."""
    placeholders = [value.strip().lower() for value in values]
    is_placeholder = pl.col(pl.String).str.strip_chars().str.to_lowercase().is_in(placeholders)
    counts = {column.name: column.item() for column in frame.select(is_placeholder.sum()) if column.item()}
    bound_results = _evaluate_bounds("the number of null placeholders", sum(counts.values()), maximum=max)
    return CheckMeasurement({"found": bool(counts), "columns": counts}, list(bound_results))


BUILTIN_CHECKS: dict[str, RecipeFunction] = {
    "get_dim": check_dimensions,
    "count_uniques": check_distinct_count,
    "count_missing_cols": check_missing_values,
    "date_range": check_date_range,
    "column_types": check_column_types,
    "has_text_nas": check_null_placeholders,
}
