"""Opens a path, standard input or a data frame, and selects the reader for its format."""

import codecs
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, Protocol, cast

import polars as pl

from stream.config.encoding import DEFAULT_ENCODING
from stream.errors import InputError
from stream.events.parsers.parquet_footer import PARQUET_MAGIC
from stream.events.readers.csv import read_csv_chunks
from stream.events.readers.dataframe import DataFrameReader, convert_pandas_frame, slice_frames
from stream.events.readers.file_discovery import find_data_files
from stream.events.readers.json import read_json_chunks, split_document, split_lines
from stream.events.readers.json_layout import has_adjacent_objects, join_multiline_records
from stream.events.readers.parquet import read_parquet_chunks
from stream.events.readers.partition_columns import add_partition_columns
from stream.events.readers.read_errors import translate_read_errors
from stream.events.readers.record_chunk import SourceChunk
from stream.events.readers.text_blocks import TranscodingReader, read_blocks, validate_utf8
from stream.events.validation.pipeline_factory import PipelineFactory

STDIN = "-"
# The format is detected from this many bytes at the start of a file.
_PREFIX_BYTES = 4096
_GZIP_MAGIC, _ZIP_MAGIC = b"\x1f\x8b", b"PK\x03\x04"
_UNSUPPORTED_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "is a legacy or password-protected workbook; save it as xlsx or CSV",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18": "is compressed, but not with gzip; decompress it",
    rb"Obj\x01|ORC[\x00-\x1f]": "is an Avro or ORC file; export it as Parquet",
}
# UTF-16 or UTF-32: a byte order mark, or ASCII characters between zero bytes.
_WIDE_TEXT = rb"\xff\xfe|(\0\0)?\xfe\xff|\0{0,3}([ -~]\0{1,3}){2}"


class PandasFrame(Protocol):
    @property
    def iloc(self) -> Any: ...


EventSource = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame


def get_source_name(source: EventSource) -> str:
    """Return the name of `source` in error messages, which `Mapping.sources` also matches against."""
    if not isinstance(source, str | os.PathLike):
        return "the data frame"
    return "standard input" if source == STDIN else os.fspath(source)


def expand_sources(sources: EventSource | list[EventSource]) -> list[EventSource]:
    """Return `sources` as a list, with each directory or glob replaced by its data files."""
    expanded: list[EventSource] = []
    for source in sources if isinstance(sources, list) else [sources]:
        expanded += find_data_files(os.fspath(source)) if isinstance(source, str | os.PathLike) else [source]
    return expanded


def read_source_chunks(
    source: EventSource, factory: PipelineFactory, encoding: str = DEFAULT_ENCODING
) -> Generator[SourceChunk]:
    """Yield the records of `source`, whose text is in `encoding`. Raise `InputError` if it cannot be read.

    A table with no rows yields one empty chunk, so that its columns are still checked.
    """
    name = get_source_name(source)
    with translate_read_errors(name, encoding):
        if isinstance(source, str | os.PathLike):
            with open(
                sys.stdin.fileno() if source == STDIN else source, "rb", closefd=source != STDIN
            ) as file:
                for chunk in _read_file_chunks(name, file, factory, encoding):
                    yield add_partition_columns(name, chunk)
        else:
            frame = _convert_to_polars(source)
            pipeline = factory.get_pipeline(name, frame.columns, is_table=True)
            reader = DataFrameReader(name, frame.columns, frame.dtypes, pipeline)
            yield from reader.read_chunks(slice_frames([frame]), frame.height)


def reject_unsupported_format(name: str, prefix: bytes) -> None:
    """Raise `InputError` if the file `name`, which starts with `prefix`, has an unsupported binary format."""
    for signature, message in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, prefix, re.DOTALL):
            raise InputError(f"{name} {message}")


def _convert_to_polars(frame: pl.DataFrame | pl.LazyFrame | PandasFrame) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    if not hasattr(frame, "iloc"):
        raise InputError(f"cannot read a {type(frame).__name__}; pass a path or a DataFrame")
    return convert_pandas_frame(frame)


def _read_file_chunks(
    name: str, raw_file: io.BufferedReader, factory: PipelineFactory, encoding: str
) -> Iterator[SourceChunk]:
    size = os.fstat(raw_file.fileno()).st_size if raw_file.seekable() else 0
    is_gzip = raw_file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    file = cast(IO[bytes], gzip.GzipFile(fileobj=raw_file) if is_gzip else raw_file)
    prefix = file.read(_PREFIX_BYTES)

    def get_fraction_done() -> float:
        return min(raw_file.tell() / size, 1.0) if size else 0.0

    reject_unsupported_format(name, prefix)
    if prefix.startswith(_ZIP_MAGIC):
        # Imported here so that other formats do not pay the import time of fastexcel.
        from stream.events.readers.xlsx import read_workbook_chunks

        yield from read_workbook_chunks(name, prefix + file.read(), factory)
    elif prefix.startswith(PARQUET_MAGIC) and size and os.path.isfile(name) and not is_gzip:
        yield from read_parquet_chunks(name, name, factory)
    elif prefix.startswith(PARQUET_MAGIC):
        # Parquet's metadata is in its footer, so a stream must be spooled to a file first.
        with tempfile.NamedTemporaryFile() as spool_file:
            spool_file.write(prefix)
            shutil.copyfileobj(file, spool_file)
            spool_file.flush()
            yield from read_parquet_chunks(name, spool_file.name, factory)
    else:
        if encoding != DEFAULT_ENCODING:
            file = io.BufferedReader(TranscodingReader(prefix, file, encoding))
            prefix = file.read(_PREFIX_BYTES)
        yield from _read_text_chunks(name, prefix, file, factory, get_fraction_done)


def _read_text_chunks(
    name: str,
    prefix: bytes,
    file: IO[bytes],
    factory: PipelineFactory,
    get_fraction_done: Callable[[], float],
) -> Iterator[SourceChunk]:
    prefix = prefix.removeprefix(codecs.BOM_UTF8)
    if not prefix.strip() and len(prefix) < _PREFIX_BYTES // 2:
        raise InputError(f"{name} is empty")
    if re.match(_WIDE_TEXT, prefix):
        raise InputError(
            f"{name} is not UTF-8 text; name its encoding with --encoding, such as utf-16, or save it as UTF-8"
        )
    if re.match(rb"\s*(\[\s*[{\]]|\{[ \t]*[\r\n]+\s*\")", prefix) or has_adjacent_objects(prefix):
        items = split_document(name, prefix, file)
        yield from read_json_chunks(name, items, "item", factory, get_fraction_done)
    elif re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower()) or _is_json_lines(prefix):
        lines = join_multiline_records(split_lines(read_blocks(prefix, file)))
        yield from read_json_chunks(name, lines, "line", factory, get_fraction_done)
    else:
        yield from read_csv_chunks(name, validate_utf8(read_blocks(prefix, file)), factory, get_fraction_done)


def _is_json_lines(prefix: bytes) -> bool:
    """Return whether one of the first two lines of `prefix` opens an object. The first may be malformed."""
    return any(line.lstrip().startswith(b"{") for line in prefix.lstrip().splitlines()[:2])
