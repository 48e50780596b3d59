"""The CSV and TSV file reader, which detects the header row and the separator."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Bytes, Ints
from stream.columnar.string_array import StringArray, to_byte_array
from stream.columnar.swar import PADDING_BYTES
from stream.events.field_table import FieldTable, match_columns, normalize_header
from stream.events.json_writer import build_string_members, join_json_fragments
from stream.events.mapping.presets import SNOWPLOW_COLUMNS
from stream.events.parsers.csv_scanner import count_line_ends, scan_csv_rows
from stream.events.readers.record_chunk import (
    MAX_PREAMBLE_LINES,
    SourceChunk,
    find_other_columns,
    score_header,
)
from stream.events.validation.pipeline import ValidationPipeline
from stream.events.validation.pipeline_factory import PipelineFactory

# Bounds memory for a block of very short rows, since every row has a byte range for each requested column.
_MAX_CHUNK_ROWS = 1 << 16
_HEADER_SEARCH_BYTES = 1 << 17
_SEPARATORS = ",;\t|"
_NO_QUOTE = -1


class _Header(NamedTuple):
    column_names: list[str]
    separator: str
    last_line: int  # 0 if the file has no header row.
    end_offset: int
    quote: int = ord('"')


def read_csv_chunks(
    source_name: str,
    blocks: Iterator[bytearray],
    factory: PipelineFactory,
    get_fraction_done: Callable[[], float],
) -> Iterator[SourceChunk]:
    """Yield the rows in `blocks`, of which there must be at least one."""
    block: bytearray | None = next(blocks)
    assert block is not None
    header = _detect_header(
        block, factory.get_known_headers(source_name), factory.get_mapping(source_name).columns
    )
    parser = _BlockParser(
        source_name, header, factory.get_pipeline(source_name, header.column_names, is_table=True)
    )
    offset, line = header.end_offset, header.last_line + 1
    while block is not None:
        fraction_done, next_block = get_fraction_done(), next(blocks, None)
        size = len(block)
        block += bytes(PADDING_BYTES)
        data = to_byte_array(block)
        while True:
            chunk, offset, line = parser.parse_chunk(data, offset, line, next_block is None, fraction_done)
            yield chunk
            if chunk.fields.row_count < _MAX_CHUNK_ROWS:
                break
        # Any unparsed bytes are a row whose quoted field continues in the next block.
        block = block[offset:size] + next_block if next_block is not None and offset < size else next_block
        offset = 0


def detect_separator(header_line: str) -> str:
    """Return the separator that splits `header_line` into the most column names, or a comma if none does."""
    header_bytes = bytearray(header_line.encode(errors="replace") or b"\n")
    return _detect_header(header_bytes, set(), ()).separator


def _detect_header(block: bytearray, known_headers: set[str], configured_columns: Sequence[str]) -> _Header:
    """Return the best-scoring header row in `block`.

    `configured_columns` names the columns of a headerless file. A header row with the same names is still used.
    """
    lines = block[:_HEADER_SEARCH_BYTES].splitlines(keepends=True)[: MAX_PREAMBLE_LINES + 1]
    line_ends = list(itertools.accumulate(map(len, lines)))
    texts = [line.decode(errors="replace") for line in lines]
    candidates = []
    for first_index, separator in itertools.product(range(len(lines)), _SEPARATORS):
        reader = csv.reader(texts[first_index:], delimiter=separator, skipinitialspace=True)
        try:
            column_names = [name.strip() for name in next(reader)]
        except csv.Error:
            column_names = []
        last_line = first_index + reader.line_num
        candidates.append(_Header(column_names, separator, last_line, line_ends[last_line - 1]))
    best = max(candidates, key=lambda header: score_header(header.column_names, known_headers))
    if configured_columns == SNOWPLOW_COLUMNS or (
        not configured_columns and texts[0].count("\t") == len(SNOWPLOW_COLUMNS) - 1
    ):
        # Snowplow's enriched lines have no header and no quoting. Its warehouse exports have a header.
        is_export = "collector_tstamp" in map(str.lower, best.column_names)
        return best if is_export else _Header(list(SNOWPLOW_COLUMNS), "\t", 0, 0, _NO_QUOTE)
    normalized_columns = list(map(normalize_header, configured_columns))
    if not configured_columns or normalized_columns == list(map(normalize_header, best.column_names)):
        return best
    separator_counts = Counter(
        header.separator for header in candidates if len(header.column_names) == len(configured_columns)
    )
    return _Header(list(configured_columns), max(_SEPARATORS, key=separator_counts.__getitem__), 0, 0)


class _BlockParser:
    def __init__(self, source_name: str, header: _Header, pipeline: ValidationPipeline) -> None:
        self._header, self._pipeline = header, pipeline
        self._source_indexes = match_columns(source_name, header.column_names, pipeline.layout)

    def parse_chunk(
        self, data: Bytes, start: int, line: int, is_last_block: bool, fraction_done: float
    ) -> tuple[SourceChunk, int, int]:
        """Return the rows of `data` from offset `start`, and the offset and line number that follow them."""
        header, names = self._header, self._pipeline.layout.names

        def scan_columns(
            source_indexes: list[int], columns: list[int], column_count: int
        ) -> tuple[FieldTable, Ints, int, int]:
            target_columns = np.full(len(header.column_names), -1)
            target_columns[source_indexes] = columns
            max_rows = min(_MAX_CHUNK_ROWS, count_line_ends(data, start) + 1)
            table = FieldTable.allocate(data.copy(), max_rows, column_count)
            locations = np.empty((3, max_rows), np.int64)
            row_count, end, next_line = scan_csv_rows(
                *(data, start, line, is_last_block, ord(header.separator), header.quote, target_columns),
                *(table.data, table.packed_ranges, table.error_codes, table.error_details, locations),
            )
            # Two requested names can match one source column, which is scanned once and copied here.
            for source_index, column in zip(source_indexes, columns, strict=True):
                if target_columns[source_index] != column:
                    table.ranges[:, column] = table.ranges[:, target_columns[source_index]]
            return table.take(slice(row_count)), locations[:, :row_count], end, next_line

        def extract_members(excluded_names: Collection[str]) -> StringArray:
            indexes = find_other_columns(header.column_names, excluded_names)
            table = scan_columns(list(indexes.values()), list(range(len(indexes))), len(indexes))[0]
            columns = {name: table.get_column(column) for column, name in enumerate(indexes)}
            return join_json_fragments(build_string_members(columns), fields.row_count)

        fields, (line_numbers, row_starts, row_ends), end, next_line = scan_columns(
            list(self._source_indexes.values()), list(map(names.index, self._source_indexes)), len(names)
        )
        chunk = SourceChunk(
            self._pipeline,
            fields,
            "line",
            line_numbers,
            fraction_done,
            get_record_text=lambda row: data[row_starts[row] : row_ends[row]].tobytes(),
            extract_members=extract_members,
            has_column=self._source_indexes.__contains__,
            get_column_names=lambda: header.column_names,
            is_spreadsheet=True,
            separator=header.separator,
        )
        return chunk, end, next_line
