"""Reads sources as decoded events for `report`, as native JSON records for `send`, or as frames for recipes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Bytes, Ints
from stream.columnar.string_array import StringArray
from stream.common.threads import prefetch_items
from stream.config.encoding import DEFAULT_ENCODING
from stream.config.rules import CLOCK_DIMENSIONS, Rules
from stream.events.decode import DecodedBatch
from stream.events.error_codes import NESTED
from stream.events.field_table import (
    ANONYMOUS_ID_COLUMN,
    CURRENCY_COLUMN,
    EVENT_ID_COLUMN,
    EVENT_NAME_FIELD,
    STATE_COLUMN,
    USER_ID_COLUMN,
)
from stream.events.json_writer import JsonFragment, build_string_members, join_json_fragments
from stream.events.marking import NATIVE_MARKER, TABLE_MARKER, format_marker_prefix
from stream.events.models import MODELS
from stream.events.parsers.dataframe import convert_to_strings
from stream.events.readers.conventions import MAX_LOOKAHEAD_RECORDS, PreparedChunk, infer_conventions
from stream.events.readers.derived_ids import EventIdDeriver
from stream.events.readers.format_detection import (
    EventSource,
    expand_sources,
    get_source_name,
    read_source_chunks,
)
from stream.events.readers.record_chunk import SourceChunk, find_other_columns
from stream.events.readers.repeated_totals import raise_if_totals_repeat
from stream.events.readers.required_columns import RequiredColumns, UnobservedPaths
from stream.events.transform_decoder import LiveTransform, create_decoder
from stream.events.validation.field_errors import FieldError, InvalidValues
from stream.events.validation.pipeline import Rejection, ValidatedBatch
from stream.events.validation.pipeline_factory import PipelineFactory
from stream.events.validation.validator import EVENT_TYPES, PURCHASE

MAX_REJECTED_TEXT_BYTES = 64 << 10
# If a JSON chunk of this many records is entirely rejected and lacks a column, fail without reading the rest.
_FAIL_FAST_RECORDS = 1000
# Indexed by event type.
DEFAULT_TOPICS = tuple(model.topic for model in MODELS.values())

# Receives the fraction of the input that has been read.
ProgressCallback = Callable[[float], None]


class RejectedRecord(NamedTuple):
    origin: str  # For example, "events.csv, line 12".
    reason: str
    text: bytes  # Truncated to MAX_REJECTED_TEXT_BYTES.


@dataclass(frozen=True)
class _OutputChunk:
    source: str
    fraction_done: float  # Across all sources.
    _source_chunk: SourceChunk
    rejected: list[Rejection]
    invalid_values: list[InvalidValues]

    def list_field_errors(self) -> list[FieldError]:
        """Return a summary of each of `invalid_values`, whose example starts with its origin."""
        errors = ((group.summarize(), int(group.record_indexes.min())) for group in self.invalid_values)
        return [
            replace(error, example=f"{self.format_origin(index)}: {error.example}") for error, index in errors
        ]

    def iter_rejected_records(self) -> Iterator[RejectedRecord]:
        chunk = self._source_chunk
        for index, reason in self.rejected:
            text = chunk.get_record_text(index)[:MAX_REJECTED_TEXT_BYTES]
            yield RejectedRecord(self.format_origin(index), reason, text)

    def format_origin(self, index: int) -> str:
        """Return the source and the location of the record at `index`."""
        return f"{self.source}, {self._source_chunk.location_unit} {self._source_chunk.locations[index]}"


@dataclass(frozen=True)
class EventChunk(_OutputChunk):
    decoded: DecodedBatch


@dataclass(frozen=True)
class NativeRecordChunk(_OutputChunk):
    """`records`, `keys`, `types` and `times_us` have one entry per accepted event."""

    records: StringArray
    keys: StringArray
    types: Bytes  # Indexes into DEFAULT_TOPICS.
    times_us: Ints
    record_count: int  # The number of source records read.
    filtered: int


@dataclass(frozen=True)
class EventFrameChunk(_OutputChunk):
    frame: pl.DataFrame  # One row per accepted event.
    filtered: int


def read_events(
    source: EventSource | list[EventSource],
    rules: Rules,
    *,
    now_us: int,
    progress: ProgressCallback | None = None,
    transform: LiveTransform | None = None,
    encoding: str = DEFAULT_ENCODING,
) -> Iterator[EventChunk]:
    """Yield the events of `source`, received at `now_us`. `transform` implements `rules.live_steps`.

    Parsing, validation and the caller each run in a separate thread, and each sees the records in order.
    Raise `InputError` if a source lacks a required column, or if no source has a segment's column.
    """
    return _report_progress(
        prefetch_items(_decode_chunks(source, rules, now_us, transform, encoding)), progress
    )


def read_records(
    source: EventSource | list[EventSource],
    rules: Rules,
    *,
    now_us: int,
    progress: ProgressCallback | None = None,
    encoding: str = DEFAULT_ENCODING,
) -> Iterator[NativeRecordChunk]:
    """Yield native JSON records that decode to the events of `read_events`, and retain all other columns.

    Live steps are not applied, because the worker applies them when it decodes these records.
    """
    return _report_progress(_encode_chunks(source, rules, now_us, encoding), progress)


def read_event_frames(source: pl.DataFrame, rules: Rules, *, now_us: int) -> Iterator[EventFrameChunk]:
    """Yield the records of `read_records` as columns, without encoding them as JSON.

    `timestamp` is a UTC datetime, nested columns of `source` keep their type, and all others are strings.
    """
    for name, fraction_done, chunk, batch in _validate_chunks(
        source, rules, [], now_us, emit_all_fields=True
    ):
        validation = batch.validation
        rows = np.flatnonzero(validation.error_codes == 0)
        native_fields = _extract_native_fields(chunk, batch, rows)
        columns = {
            "type": pl.Series(EVENT_TYPES).gather(validation.types[rows]),
            "timestamp": pl.Series(validation.times_us[rows]).cast(pl.Datetime("us", "UTC")),
            **{field: strings.to_series() for field, strings in native_fields.items()},
        }
        source_rows = chunk.locations[batch.record_indexes[rows]] - 1
        other_columns = find_other_columns(source.columns, _list_consumed_columns(chunk, native_fields))
        for column_name, index in other_columns.items():
            series = source.to_series(index).gather(source_rows)
            columns[column_name] = (
                series if series.dtype.is_nested() else convert_to_strings(series).to_series()
            )
        yield EventFrameChunk(
            name,
            fraction_done,
            chunk,
            batch.rejected,
            batch.invalid_values,
            pl.DataFrame(columns),
            batch.filtered,
        )


def _report_progress[Chunk: _OutputChunk](
    chunks: Generator[Chunk], progress: ProgressCallback | None
) -> Iterator[Chunk]:
    with closing(chunks):
        for chunk in chunks:
            yield chunk
            if progress is not None:
                progress(chunk.fraction_done)
    if progress is not None:
        progress(1.0)


def _decode_chunks(
    source: EventSource | list[EventSource],
    rules: Rules,
    now_us: int,
    transform: LiveTransform | None,
    encoding: str,
) -> Generator[EventChunk]:
    decoder = create_decoder(rules, transform)
    segments = [name for name in rules.by if name not in (*CLOCK_DIMENSIONS, "type", "state")]
    if rules.live_steps:
        segments = []  # A step may create a segment's column.
    for name, fraction_done, chunk, batch in _validate_chunks(
        source, rules, segments, now_us, emit_all_fields=False, encoding=encoding
    ):
        received_us = np.full(chunk.fields.row_count, now_us)
        decoded = decoder.pack_events([decoder.apply_transform(batch, received_us)], received_us)
        yield EventChunk(name, fraction_done, chunk, decoded.rejected, decoded.invalid_values, decoded)


def _encode_chunks(
    source: EventSource | list[EventSource], rules: Rules, now_us: int, encoding: str
) -> Generator[NativeRecordChunk]:
    for name, fraction_done, chunk, batch in _validate_chunks(
        source, rules, [], now_us, emit_all_fields=True, encoding=encoding
    ):
        validation = batch.validation
        rows = np.flatnonzero(validation.error_codes == 0)
        has_user_id = validation.used_columns[rows] >> USER_ID_COLUMN & 1
        keys = batch.fields.get_column(np.where(has_user_id, USER_ID_COLUMN, ANONYMOUS_ID_COLUMN), rows)
        yield NativeRecordChunk(
            name,
            fraction_done,
            chunk,
            batch.rejected,
            batch.invalid_values,
            records=_encode_records(chunk, batch, rows),
            keys=keys.to_contiguous(),
            types=validation.types[rows],
            times_us=validation.times_us[rows],
            record_count=chunk.fields.row_count,
            filtered=batch.filtered,
        )


def _encode_records(chunk: SourceChunk, batch: ValidatedBatch, rows: Ints) -> StringArray:
    """Return the events at `rows` of `batch` as marked JSON records, with the other columns of `chunk`."""
    validation = batch.validation
    native_fields = _extract_native_fields(chunk, batch, rows)
    members = {"timestamp": _format_timestamps(validation.times_us[rows]), **native_fields}
    if "value" in members:
        members["value"] = _blank_missing_values(members["value"], validation.types[rows] == PURCHASE)
    other_members = chunk.extract_members(_list_consumed_columns(chunk, native_fields))
    prefix = format_marker_prefix(TABLE_MARKER if chunk.is_table else NATIVE_MARKER)
    type_names = StringArray.from_strings(EVENT_TYPES).take(validation.types[rows])
    fragments = [
        JsonFragment(f'{prefix},"type":', type_names, is_string=True),
        *build_string_members(members),
        JsonFragment("", other_members.take(batch.record_indexes[rows])),
        JsonFragment("", StringArray.from_strings(["}"]).take(np.zeros_like(rows))),
    ]
    return join_json_fragments(fragments, len(rows))


def _blank_missing_values(values: StringArray, is_purchase: Array) -> StringArray:
    """Return `values` with a space for each purchase that has none.

    A worker reads a space as missing, whereas it would fill an absent value from a column such as `total`.
    """
    is_missing = (is_purchase & (values.lengths == 0)).view(np.uint8)
    if not is_missing.any():
        return values
    spaces = StringArray.from_strings(["", " "]).take(is_missing)
    return join_json_fragments([JsonFragment("", values), JsonFragment("", spaces)], values.size)


def _extract_native_fields(chunk: SourceChunk, batch: ValidatedBatch, rows: Ints) -> dict[str, StringArray]:
    """Return the validated text fields of the events at `rows` of `batch`. An invalid value is empty."""
    pipeline, fields = chunk.pipeline, batch.fields
    used_columns = batch.validation.used_columns[rows]
    is_converted = chunk.is_table or pipeline.executor
    # JSON members are copied verbatim, unless a worker would read them differently without the rest of the file.
    converted_columns = (*batch.localized_columns, CURRENCY_COLUMN) if batch.localized_columns else ()
    native_fields = {}
    for column, name in enumerate(pipeline.columns):
        if column in (EVENT_ID_COLUMN, USER_ID_COLUMN, ANONYMOUS_ID_COLUMN, STATE_COLUMN):
            is_valid = used_columns >> column & 1 == 1
        elif name in ("type", "timestamp", EVENT_NAME_FIELD) or not (
            is_converted or column in converted_columns
        ):
            continue
        else:
            is_valid = fields.flags[rows, column] != NESTED
        data, starts, ends = fields.get_column(column, rows)
        native_fields[name] = StringArray(data, starts, np.where(is_valid, ends, starts))
    return native_fields


def _list_consumed_columns(chunk: SourceChunk, native_field_names: Iterable[str]) -> set[str]:
    """Return the source columns that the native fields replace."""
    mapping = chunk.pipeline.mapping
    mapped_columns = filter(None, (mapping.user, mapping.time, mapping.event))
    return {"type", "timestamp", *native_field_names, *mapped_columns}


def _format_timestamps(times_us: Ints) -> StringArray:
    times = pl.Series(times_us).cast(pl.Datetime("us"))
    return StringArray.from_series(times.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ"))


def _validate_chunks(
    source: EventSource | list[EventSource],
    rules: Rules,
    segments: list[str],
    now_us: int,
    *,
    emit_all_fields: bool,
    encoding: str = DEFAULT_ENCODING,
) -> Iterator[tuple[str, float, SourceChunk, ValidatedBatch]]:
    """Yield (source name, overall fraction done, parsed chunk, validated batch) for each chunk of `source`."""
    sources = expand_sources(source)
    factory = PipelineFactory(rules.decoding_rules, emit_all_fields=emit_all_fields)
    unobserved_paths = UnobservedPaths(rules)

    def prepare_chunks(
        name: str, chunks: Iterable[SourceChunk], is_last_source: bool
    ) -> Iterator[PreparedChunk]:
        nonlocal segments
        required = None
        for chunk in chunks:
            pipeline, row_count = chunk.pipeline, chunk.fields.row_count
            if not (required and required.column_names):
                required = RequiredColumns(name, pipeline, segments)
            # Validation copies fields between columns, so the source's columns are observed first.
            required.observe_chunk(chunk)
            if chunk.is_table:
                required.raise_if_missing(include_segments=is_last_source)
            unobserved_paths.observe_chunk(name, chunk)
            batch = pipeline.prepare_batch(chunk.fields, np.full(row_count, now_us))
            if (
                required.column_names
                and row_count >= _FAIL_FAST_RECORDS
                and batch.validation.error_codes.all()
            ):
                required.raise_if_missing(include_segments=False)
            raise_if_totals_repeat(name, required.column_names, rules.get_mapping(name), batch)
            yield chunk, batch
        if required and required.column_names:
            required.raise_if_missing(include_segments=is_last_source)
            segments = list(required.missing_segments)

    pending: deque[tuple[str, float, SourceChunk, ValidatedBatch]] = deque()
    record_count = 0
    for index, current_source in enumerate(sources):
        name, id_deriver = get_source_name(current_source), EventIdDeriver()
        with closing(prefetch_items(read_source_chunks(current_source, factory, encoding))) as chunks:
            prepared_chunks = prepare_chunks(name, chunks, index == len(sources) - 1)
            for chunk, prepared, conventions in infer_conventions(name, prepared_chunks):
                batch = chunk.pipeline.complete_batch(prepared, conventions)
                id_deriver.assign_missing_ids(batch.fields, batch.validation)
                pending.append((name, (index + chunk.fraction_done) / len(sources), chunk, batch))
                record_count += chunk.fields.row_count
                # Sent records cannot be retracted, so they are buffered while the mapping may be misspelled.
                if (
                    not (emit_all_fields and unobserved_paths.has_missing_paths)
                    or record_count > MAX_LOOKAHEAD_RECORDS
                ):
                    while pending:
                        yield pending.popleft()
    unobserved_paths.raise_if_any()
    yield from pending
