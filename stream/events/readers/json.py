"""The reader for JSON Lines files and JSON documents."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from stream.columnar.intrinsics import SIMD_BLOCK_BYTES, mask_bytes_equal
from stream.columnar.jit import Bytes, Ints, kernel
from stream.columnar.string_array import StringArray, to_byte_array
from stream.columnar.swar import PADDING_BYTES, load_byte
from stream.errors import InputError
from stream.events.error_codes import NESTED
from stream.events.models import MAX_RECORD_BYTES
from stream.events.parsers.json_arrays import split_json_arrays
from stream.events.parsers.json_scanner import JsonScanner
from stream.events.readers.record_chunk import SourceChunk
from stream.events.readers.text_blocks import BLOCK_BYTES
from stream.events.validation.pipeline import ValidationPipeline
from stream.events.validation.pipeline_factory import PipelineFactory

_KEY_SAMPLE_SIZE = 100
_MAX_CHUNK_LINES = 1 << 16
_LF = ord("\n")
_WHITESPACE = tuple(b" \t\r")

# Records, and the one-based position of each in its file.
NumberedRecords = tuple[StringArray, Ints]


def split_lines(blocks: Iterable[bytearray]) -> Iterator[NumberedRecords]:
    """Yield the non-blank lines in `blocks`, with their line numbers."""
    line = 1
    for block in blocks:
        block = block if b"\n" in block else block.replace(b"\r", b"\n")
        block += b"" if block.endswith(b"\n") else b"\n"
        size, offset = len(block), 0
        block += bytes(PADDING_BYTES)
        while offset < size:
            locations = np.empty((3, _MAX_CHUNK_LINES), np.int64)
            line_count, offset, line = _find_lines(to_byte_array(block), offset, line, locations)
            starts, ends, line_numbers = locations[:, :line_count]
            yield StringArray(to_byte_array(block), starts, ends), line_numbers


def split_document(source_name: str, prefix: bytes, file: IO[bytes]) -> Iterator[NumberedRecords]:
    """Yield the items of the JSON array, or the concatenated objects, in `prefix` and the rest of `file`.

    Raise `InputError` if an item exceeds `MAX_RECORD_BYTES`.
    """
    block, item_count = prefix, 0
    while True:
        new_bytes = file.read(BLOCK_BYTES)
        block += new_bytes
        items, _ = split_json_arrays(StringArray.from_bytes([block]))
        if items.lengths.max(initial=0) > MAX_RECORD_BYTES:
            raise InputError(
                f"{source_name} has an item of over {MAX_RECORD_BYTES >> 20} MB, or an unclosed quote or bracket; "
                "if its events are in a list inside an object, extract the list, for example with jq -c '.events[]'"
            )
        is_array_open = prefix.lstrip().startswith(b"[") and not block.rstrip().endswith(b"]")
        if new_bytes and items.size:
            # The last item may continue in the next block.
            block, items = block[items.starts[-1] :], items.take(slice(-1))
        elif (
            not new_bytes
            and is_array_open
            and block.rstrip(b", \t\r\n").endswith(b"}")
            and _is_valid_json(items.take(slice(-1, None)))
        ):
            # The file was truncated between two items. Add a malformed one, so that the truncation is reported.
            items = StringArray.concat([items, StringArray.from_strings(["{"])])
        if items.size or not new_bytes:
            yield items, np.arange(items.size) + item_count + 1
        if not new_bytes:
            return
        item_count += items.size


def read_json_chunks(
    source_name: str,
    batches: Iterable[NumberedRecords],
    location_unit: str,
    factory: PipelineFactory,
    get_fraction_done: Callable[[], float],
) -> Iterator[SourceChunk]:
    """Yield a chunk for each of `batches`. The mapping is inferred from the first batch that has any keys."""
    keys: list[str] = []
    for records, locations in batches:
        if not keys:
            keys = _sample_keys(records)
            pipeline = factory.get_pipeline(source_name, keys, is_table=False)
        yield _parse_chunk(pipeline, records, keys, location_unit, locations, get_fraction_done())


def _is_valid_json(records: StringArray) -> bool:
    return not JsonScanner([]).scan_records(records).error_codes.any()


def _sample_keys(records: StringArray) -> list[str]:
    keys: dict[str, object] = {}
    for record in records.take(slice(None, None, records.size // _KEY_SAMPLE_SIZE + 1)).to_bytes():
        with contextlib.suppress(ValueError, RecursionError):
            keys |= members if isinstance(members := json.loads(record), dict) else {}
    return list(keys)


def _parse_chunk(
    pipeline: ValidationPipeline,
    records: StringArray,
    keys: list[str],
    location_unit: str,
    locations: Ints,
    fraction_done: float,
) -> SourceChunk:
    fields, names = pipeline.scanner.scan_records(records), pipeline.layout.names
    return SourceChunk(
        pipeline,
        fields,
        location_unit,
        locations,
        fraction_done,
        get_record_text=lambda row: (
            records.data[records.starts[row] : records.ends[row]].tobytes().rstrip(b"\r")
        ),
        extract_members=lambda excluded_names: pipeline.scanner.extract_members(records, excluded_names),
        has_column=lambda name: bool(fields.ranges[:, names.index(name), 1].any()),
        get_column_names=lambda: keys,
        has_nested_values=lambda name: bool((fields.flags[:, names.index(name)] == NESTED).any()),
        is_table=False,
    )


@kernel
def _find_lines(data: Bytes, offset: int, line: int, locations: Ints) -> tuple[int, int, int]:
    """Write each non-blank line's start, end and number to `locations`.

    Return the number of lines written, and the offset and line number that follow them.
    """
    count = 0
    while offset < len(data) - PADDING_BYTES and count < locations.shape[1]:
        start = offset
        while load_byte(data, offset) in _WHITESPACE:
            offset += 1
        if load_byte(data, offset) != _LF:
            while not mask_bytes_equal(data, offset, _LF):
                offset += SIMD_BLOCK_BYTES
            offset += trailing_zeros(mask_bytes_equal(data, offset, _LF))
            locations[0, count], locations[1, count], locations[2, count] = start, offset, line
            count += 1
        offset, line = offset + 1, line + 1
    return count, offset, line
