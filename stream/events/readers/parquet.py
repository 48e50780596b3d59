"""The Parquet reader, which reads only the required columns."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial

import polars as pl

from stream.columnar.string_array import StringArray
from stream.errors import InputError
from stream.events.field_table import match_columns
from stream.events.parsers.dataframe import format_uuids, transform_leaves
from stream.events.parsers.parquet_footer import LeafColumn, ParquetFooter
from stream.events.readers.dataframe import (
    DataFrameReader,
    extract_frame_members,
    format_frame_row,
    slice_frames,
)
from stream.events.readers.read_errors import translate_read_errors
from stream.events.readers.record_chunk import SourceChunk
from stream.events.validation.pipeline_factory import PipelineFactory


def read_parquet_chunks(source_name: str, path: str, factory: PipelineFactory) -> Iterator[SourceChunk]:
    """Yield the rows of the file at `path`, which error messages call `source_name`."""
    with open(path, "rb") as file:
        footer = ParquetFooter(file)
    with ExitStack() as stack:
        if any(leaf.is_unsupported for leaf in footer.leaves):
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            path = shutil.copyfile(path, copy.name)
            footer.remove_unsupported_types(copy)
            copy.flush()
        yield from _read_table(source_name, _scan_file(path, footer.leaves), factory)


def _scan_file(path: str, leaves: Sequence[LeafColumn]) -> pl.LazyFrame:
    # Polars duplicates the descriptor, so a chunk can still read its other columns once a temporary file is deleted.
    with open(path, "rb") as file:
        table = pl.scan_parquet(file)
    remaining_leaves = iter(leaves)

    def convert_leaf(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if (leaf := next(remaining_leaves, None)) is None:
            raise EOFError("its Parquet schema is inconsistent")
        if leaf.is_int96 and isinstance(dtype, pl.Datetime) and dtype.time_zone is None:
            return values.dt.replace_time_zone("UTC")
        if leaf.is_uuid and dtype == pl.Binary:
            return format_uuids(values.bin.encode("hex"))
        if leaf.wide_decimal_scale is not None:
            return values.map_elements(partial(_format_decimal, scale=leaf.wide_decimal_scale), pl.String)
        return values

    # `pl.col` would read a name such as `*` or `^a$` as a pattern.
    return table.select(
        transform_leaves(pl.nth(index), dtype, convert_leaf).alias(name)
        for index, (name, dtype) in enumerate(table.collect_schema().items())
    )


def _format_decimal(unscaled_bytes: bytes, scale: int) -> str:
    unscaled = int.from_bytes(unscaled_bytes, signed=True)
    units, fraction = divmod(abs(unscaled), 10**scale)
    return f"{'-' * (unscaled < 0)}{units}.{fraction:0{scale}}".rstrip("0").rstrip(".")


def _read_table(source_name: str, table: pl.LazyFrame, factory: PipelineFactory) -> Iterator[SourceChunk]:
    column_names, row_count = table.collect_schema().names(), table.select(pl.len()).collect().item()
    pipeline = factory.get_pipeline(source_name, column_names, is_table=True)
    required_indexes = sorted(set(match_columns(source_name, column_names, pipeline.layout).values()))
    reads_all_columns = factory.emit_all_fields
    # A frame with no columns would have no rows.
    selection = table if reads_all_columns else table.select(pl.nth(required_indexes or [0]))
    schema = selection.collect_schema()
    batches = selection.collect_batches() if row_count else [schema.to_frame()]
    reader = DataFrameReader(source_name, schema.names(), schema.dtypes(), pipeline)

    @lru_cache(maxsize=1)
    def read_all_columns(offset: int, length: int) -> pl.DataFrame:
        with translate_read_errors(source_name):
            return table.slice(offset, length).collect()

    read_count = 0
    for chunk in reader.read_chunks(slice_frames(batches), row_count):
        if not reads_all_columns:
            read_frame = partial(read_all_columns, read_count, chunk.fields.row_count)
            chunk = _add_unread_columns(source_name, chunk, column_names, read_frame)
        read_count += chunk.fields.row_count
        yield chunk
    # After a panic in one of Polars' threads, `collect_batches` ends without an error.
    if read_count != row_count:
        raise InputError(
            f"cannot read {source_name}: only {read_count:,} of its {row_count:,} rows could be decoded; "
            "it is corrupt or uses an unsupported Parquet encoding"
        )


def _add_unread_columns(
    source_name: str, chunk: SourceChunk, column_names: list[str], read_frame: Callable[[], pl.DataFrame]
) -> SourceChunk:
    """Return `chunk` with all of `column_names`. `read_frame` returns them, and is called only if they are needed."""
    is_readable = True

    def extract_members(excluded_names: Collection[str]) -> StringArray:
        with translate_read_errors(source_name):
            return extract_frame_members(read_frame(), column_names, excluded_names)

    def get_record_text(row: int) -> bytes:
        nonlocal is_readable
        if is_readable:
            try:
                return format_frame_row(read_frame(), column_names, row)
            except InputError:
                # A column that no setting needs must not stop the run.
                is_readable = False
        return chunk.get_record_text(row)

    return replace(
        chunk,
        extract_members=extract_members,
        get_record_text=get_record_text,
        get_column_names=lambda: column_names,
    )
