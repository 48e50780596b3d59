"""The built-in transforms for arbitrary tables. Their registry keys and keyword arguments are public."""

from typing import Annotated, Any, Literal

import polars as pl
from pydantic import AfterValidator

from stream.config.mapping import OneOrMany
from stream.errors import InputError
from stream.transforms.function_binding import (
    STEP_NOTES,
    RecipeFunction,
    require_columns,
    validate_arguments_with,
)


def _validate_sql_expression(sql: str) -> str:
    try:
        pl.sql_expr(sql)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"not an SQL expression: {str(error).splitlines()[0]}") from None
    return sql


SqlExpression = Annotated[str, AfterValidator(_validate_sql_expression)]
ColumnNames = Annotated[tuple[str, ...], OneOrMany]


def filter_rows(frame: pl.DataFrame, *, where: SqlExpression) -> pl.DataFrame:
    return frame.filter(pl.sql_expr(where))


def derive_columns(frame: pl.DataFrame, *, columns: dict[str, SqlExpression]) -> pl.DataFrame:
    return frame.with_columns(pl.sql_expr(sql).alias(name) for name, sql in columns.items())


def select_columns(frame: pl.DataFrame, *, columns: ColumnNames) -> pl.DataFrame:
    require_columns(frame, columns)
    return frame.select(columns)


def rename_columns(frame: pl.DataFrame, *, columns: dict[str, str]) -> pl.DataFrame:
    require_columns(frame, columns)
    return frame.rename(columns)


def sort_rows(frame: pl.DataFrame, *, by: ColumnNames, descending: bool = False) -> pl.DataFrame:
    require_columns(frame, by)
    return frame.sort(by, descending=descending, maintain_order=True, nulls_last=True)


def deduplicate_rows(frame: pl.DataFrame, *, by: ColumnNames = ()) -> pl.DataFrame:
    require_columns(frame, by)
    return frame.unique(by or None, keep="first", maintain_order=True)


def aggregate_rows(
    frame: pl.DataFrame, *, by: ColumnNames, columns: dict[str, SqlExpression]
) -> pl.DataFrame:
    """Return one row for each group of `frame` by the columns `by`, with the aggregates that `columns` defines."""
    require_columns(frame, by)
    aggregations = (pl.sql_expr(sql).alias(name) for name, sql in columns.items())
    return frame.group_by(by, maintain_order=True).agg(aggregations)


def _count_split_outputs(arguments: dict[str, Any]) -> int:
    return len(arguments.get("values", ())) + bool(arguments.get("rest"))


@validate_arguments_with(_count_split_outputs)
def split_rows(
    frame: pl.DataFrame, *, by: str, values: ColumnNames, rest: bool = False
) -> list[pl.DataFrame]:
    """Return a frame for each of `values` in the column `by`, and with `rest`, one of the unmatched rows."""
    require_columns(frame, [by])
    keys = frame[by].cast(pl.String)
    outputs = [frame.filter(keys == value) for value in values]
    unmatched_rows = frame.filter(~keys.is_in(values).fill_null(False))
    if rest:
        outputs.append(unmatched_rows)
    elif unmatched_rows.height:
        STEP_NOTES.get().append(
            f"{unmatched_rows.height:,} rows have a {by} that is not in `values`; "
            "set `rest: true` to write them to an extra output"
        )
    return outputs


def join_frames(
    *frames: pl.DataFrame, on: ColumnNames, how: Literal["inner", "left", "full", "semi", "anti"] = "inner"
) -> pl.DataFrame:
    """Return `frames` joined from left to right. A duplicate column name gets its input's number as a suffix."""
    for frame in frames:
        require_columns(frame, on)
    result = frames[0]
    for input_number, frame in enumerate(frames[1:], 2):
        for name in on:
            dtypes = {result.schema[name], frame.schema[name]}
            if pl.String in dtypes and len(dtypes) > 1:
                raise InputError(
                    f"column {name!r} is a string in only some inputs; add it to the reader's `text`"
                )
        result = result.join(
            frame, on=on, how=how, suffix=f"_{input_number}", coalesce=True, maintain_order="left_right"
        )
    return result


def concatenate_frames(*frames: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(frames, how="diagonal_relaxed")


ROW_WISE_TRANSFORMS: dict[str, RecipeFunction] = {"filter": filter_rows, "derive": derive_columns}
TABLE_TRANSFORMS: dict[str, RecipeFunction] = {
    **ROW_WISE_TRANSFORMS,
    "select": select_columns,
    "rename": rename_columns,
    "sort": sort_rows,
    "unique": deduplicate_rows,
    "aggregate": aggregate_rows,
    "split": split_rows,
    "join": join_frames,
    "concatenate": concatenate_frames,
}
