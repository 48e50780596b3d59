"""Export of per-person tables to CSV or Parquet."""

from pathlib import Path

import polars as pl

from stream.common.spreadsheet import escape_formulas
from stream.errors import SettingError

EXPORT_SUFFIXES = (".csv", ".parquet")


def validate_export_path(path: Path) -> None:
    """Raise `SettingError` unless `path` has one of `EXPORT_SUFFIXES` and its directory exists."""
    if path.suffix.lower() not in EXPORT_SUFFIXES:
        raise SettingError(
            f"cannot infer the output format of {path}; end its name with {' or '.join(EXPORT_SUFFIXES)}"
        )
    if not path.parent.is_dir():
        raise SettingError(f"cannot write {path}: the directory {path.parent} does not exist")


def export_table(table: pl.DataFrame | pl.LazyFrame, path: Path) -> None:
    """Write `table` in the format of `path`'s suffix. In CSV, strings are quoted and formulas are escaped."""
    validate_export_path(path)
    with path.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            table.lazy().sink_parquet(file)
        else:
            table.lazy().with_columns(escape_formulas(pl.col(pl.String))).sink_csv(
                file, quote_style="non_numeric", datetime_format="%Y-%m-%dT%H:%M:%S%.fZ"
            )
