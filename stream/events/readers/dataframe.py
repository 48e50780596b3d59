"""The reader for Polars data frames, through which pandas frames, Parquet files and workbooks are also read."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from stream.columnar.string_array import StringArray
from stream.events.json_writer import JsonFragment, build_string_members, join_json_fragments
from stream.events.parsers.dataframe import DataFrameParser, convert_to_strings
from stream.events.readers.read_errors import translate_read_errors
from stream.events.readers.record_chunk import SourceChunk, find_other_columns
from stream.events.validation.pipeline import ValidationPipeline

CHUNK_ROWS = 1 << 15


def slice_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `frames` in slices of `CHUNK_ROWS`. An empty frame is yielded too, so that its columns are checked."""
    for frame in frames:
        yield from frame.iter_slices(CHUNK_ROWS) if frame.height else [frame]


def convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Return the pandas `frame` as a Polars frame, including its named index levels.

    `pl.from_pandas` requires PyArrow, and rejects a column that mixes numbers with text.
    """
    columns = []
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    for name, column in frame.items():
        if getattr(column.dtype, "tz", None) is not None:
            utc_times = column.dt.tz_convert(None).to_numpy("datetime64[us]")
            series = pl.Series(utc_times).dt.replace_time_zone("UTC")
        elif column.dtype.kind == "M":
            series = pl.Series(column.to_numpy("datetime64[us]"))
        elif isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb":
            series = pl.Series(column.to_numpy(), nan_to_null=True)
        else:
            series = pl.Series(
                column.astype("string").to_numpy(object, na_value="").tolist(), dtype=pl.String
            )
        columns.append(series.alias(str(name)))
    return pl.DataFrame(columns)


def extract_frame_members(
    frame: pl.DataFrame, column_names: Sequence[str], excluded_names: Collection[str]
) -> StringArray:
    """Return the JSON members of each row of `frame`, as `SourceChunk.extract_members` does.

    `column_names` are the names of its columns, and those in `excluded_names` are omitted.
    """
    fragments = []
    for name, index in find_other_columns(column_names, excluded_names).items():
        series = frame.to_series(index)
        if series.dtype.is_nested():
            fragments.append(JsonFragment(f",{json.dumps(name)}:", convert_to_strings(series)))
        else:
            fragments += build_string_members({name: convert_to_strings(series)})
    return join_json_fragments(fragments, frame.height)


def format_frame_row(frame: pl.DataFrame, column_names: Sequence[str], row: int) -> bytes:
    """Implement `SourceChunk.get_record_text` for `frame`, whose columns have the names `column_names`."""
    try:
        values = frame.row(row)
    except ValueError, OverflowError, pl.exceptions.PanicException:
        # Python's `datetime` ends with the year 9999.
        values = frame.slice(row, 1).select(pl.all().to_physical()).row(0)
    return json.dumps(dict(zip(column_names, values, strict=True)), default=str, skipkeys=True).encode()


class DataFrameReader:
    """Converts frames with the given `column_names` and `dtypes` to chunks for `pipeline`."""

    def __init__(
        self,
        source_name: str,
        column_names: Sequence[str],
        dtypes: Sequence[pl.DataType],
        pipeline: ValidationPipeline,
    ) -> None:
        self._source_name, self._pipeline, self._column_names = source_name, pipeline, column_names
        self._parser = DataFrameParser(source_name, column_names, dtypes, pipeline.layout)

    def read_chunks(self, frames: Iterable[pl.DataFrame], total_rows: int) -> Iterator[SourceChunk]:
        """Yield one chunk for each of `frames`. `total_rows` is used only to report progress."""
        row_offset = 0
        for frame in frames:
            yield self._convert_frame(frame, row_offset, (row_offset + frame.height) / max(total_rows, 1))
            row_offset += frame.height

    def _convert_frame(self, frame: pl.DataFrame, row_offset: int, fraction_done: float) -> SourceChunk:
        def extract_members(excluded_names: Collection[str]) -> StringArray:
            with translate_read_errors(self._source_name):
                return extract_frame_members(frame, self._column_names, excluded_names)

        return SourceChunk(
            self._pipeline,
            self._parser.parse_frame(frame),
            "row",
            np.arange(frame.height) + row_offset + 1,
            fraction_done,
            get_record_text=lambda row: format_frame_row(frame, self._column_names, row),
            extract_members=extract_members,
            has_column=self._parser.source_indexes.__contains__,
            get_column_names=lambda: self._column_names,
        )
