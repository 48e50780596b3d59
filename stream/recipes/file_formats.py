"""The built-in readers and writers. A reader takes a binary file; a writer takes an output and a binary file."""

import csv
import gzip
import io
import json
from pathlib import PurePosixPath
from typing import IO, Annotated

import polars as pl
from pydantic import Field, NonNegativeInt

from stream.common.spreadsheet import escape_formulas, unescape_formulas
from stream.errors import InputError
from stream.events.readers.csv import detect_separator
from stream.events.readers.format_detection import reject_unsupported_format
from stream.events.readers.xlsx_compaction import compact_workbook
from stream.transforms.function_binding import RecipeFunction, require_columns
from stream.transforms.table_transforms import ColumnNames
from stream.transforms.type_inference import infer_column_type

Separator = Annotated[str, Field(pattern=r"^[\x01-\x7f]$")]

_MAX_FIELD_LENGTH = 2**30
_GZIP_LEVEL = 6
_FORMAT_BY_SUFFIX = {"ndjson": "jsonl", "pq": "parquet"} | dict.fromkeys(("svg", "html", "md", "txt"), "text")


def read_csv(
    file: IO[bytes],
    *,
    separator: Separator | None = None,
    skip_rows: NonNegativeInt = 0,
    columns: ColumnNames = (),
    encoding: str = "utf-8-sig",
    null_values: ColumnNames = (),
    text: ColumnNames = (),
) -> pl.DataFrame:
    """Return the table in `file`, inferring the type of every column except those in `text`.

    `columns` names the columns of a headerless file. `separator` defaults to a comma, and is detected if the
    first row has none.
    """
    lines = _decode_lines(file.read(), encoding)[skip_rows:]
    separator = _select_separator(lines, separator)
    frame = pl.read_csv(
        _normalize_rows(lines, separator, skip_rows).encode(),
        separator=separator,
        has_header=not columns,
        new_columns=columns or None,
        null_values=list(null_values) or None,
        infer_schema=False,
    ).rename(str.strip)
    require_columns(frame, text)
    frame = frame.select(unescape_formulas(pl.all()))
    return pl.DataFrame([column if column.name in text else infer_column_type(column) for column in frame])


def _decode_lines(content: bytes, encoding: str) -> list[str]:
    try:
        return io.StringIO(content.decode(encoding), newline="").readlines()
    except UnicodeError:
        reject_unsupported_format("the file", content)
        raise InputError(
            f"the file is not {encoding} text; save it as UTF-8, or set the reader's `encoding`"
        ) from None


def _select_separator(lines: list[str], configured_separator: str | None) -> str:
    """Return the separator of `lines`. Raise `InputError` if `configured_separator` is evidently wrong."""
    first_line = next((line for line in lines if line.strip("\r\n")), "")
    separator = configured_separator or ","
    if separator in first_line or (detected_separator := detect_separator(first_line)) not in first_line:
        return separator
    if configured_separator:
        raise InputError(
            f"the file has only one column; set the reader's `separator: {json.dumps(detected_separator)}`"
        )
    return detected_separator


def _normalize_rows(lines: list[str], separator: str, skipped_line_count: int) -> str:
    """Return `lines` without blank rows. Raise `InputError` if a row is malformed.

    Polars would pad a short row with nulls, and read a blank line as a row.
    """
    csv.field_size_limit(_MAX_FIELD_LENGTH)
    reader = csv.reader(lines, delimiter=separator, strict=True)
    row_texts, row_start, column_count = [], 0, 0
    try:
        for row in reader:
            column_count = column_count or len(row)
            if row and len(row) != column_count:
                raise InputError(
                    f"line {skipped_line_count + row_start + 1} has {len(row)} field(s) instead of "
                    f"{column_count}; it is truncated or has an extra separator, or the reader needs `skip_rows`"
                )
            # In a table of one column, a blank line is a null.
            if row or column_count == 1:
                row_texts.append("".join(lines[row_start : reader.line_num]).rstrip("\r\n"))
            row_start = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {skipped_line_count + row_start + 1} is truncated or incorrectly quoted: {error}"
        ) from None
    if not row_texts:
        raise InputError("the file is empty")
    return "\n".join([*row_texts, ""])


def write_csv(frame: pl.DataFrame, file: IO[bytes], *, separator: Separator = ",") -> None:
    """Write `frame`, escaping any string that a spreadsheet would evaluate. `read_csv` reverses the escaping."""
    strings = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    frame.with_columns(escape_formulas(strings, reversible=True)).write_csv(file, separator=separator)


def read_tsv(file: IO[bytes]) -> pl.DataFrame:
    return read_csv(file, separator="\t")


def read_jsonl(file: io.BytesIO) -> pl.DataFrame:
    return pl.read_ndjson(file, infer_schema_length=None) if file.getvalue() else pl.DataFrame()


def read_xlsx(file: IO[bytes], *, sheet: str | None = None) -> pl.DataFrame:
    content, _ = compact_workbook("the file", file.read())
    return pl.read_excel(content, sheet_name=sheet, infer_schema_length=None)


def read_text(file: IO[bytes]) -> str:
    return file.read().decode()


def write_text(text: str, file: IO[bytes]) -> None:
    file.write(text.encode())


# The keys and the keyword arguments are public. The lambdas hide Polars' other parameters from recipes.
READERS: dict[str, RecipeFunction] = {
    "csv": read_csv,
    "tsv": read_tsv,
    "parquet": lambda file: pl.read_parquet(file),
    "json": lambda file: pl.read_json(file, infer_schema_length=None),
    "jsonl": read_jsonl,
    "xlsx": read_xlsx,
    "text": read_text,
}
WRITERS: dict[str, RecipeFunction] = {
    "csv": write_csv,
    "tsv": lambda frame, file: write_csv(frame, file, separator="\t"),
    "parquet": lambda frame, file: frame.write_parquet(file),
    "json": lambda frame, file: frame.write_json(file),
    "jsonl": lambda frame, file: frame.write_ndjson(file),
    "text": write_text,
}


def detect_file_format(file_name: str) -> str:
    """Return the format that the suffix of `file_name` indicates, ignoring `.gz`.

    >>> detect_file_format("views.NDJSON.gz")
    'jsonl'
    """
    suffix = PurePosixPath(file_name.lower().removesuffix(".gz")).suffix[1:]
    return _FORMAT_BY_SUFFIX.get(suffix, suffix)


def decompress_content(file_name: str, content: bytes) -> io.BytesIO:
    """Return `content` as a file, decompressed if `file_name` ends with `.gz`."""
    return io.BytesIO(gzip.decompress(content) if file_name.lower().endswith(".gz") else content)


def compress_content(file_name: str, buffer: io.BytesIO) -> bytes:
    """Return the content of `buffer`, compressed if `file_name` ends with `.gz`."""
    if not file_name.lower().endswith(".gz"):
        return buffer.getvalue()
    # A fixed mtime makes the output deterministic, which the step cache relies on.
    return gzip.compress(buffer.getvalue(), _GZIP_LEVEL, mtime=0)
