"""Generation of an initial configuration file from the first records of the input files."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import polars as pl

from stream.cli.column_inference import FileSample
from stream.cli.step_inference import InferredFunnel, infer_funnel
from stream.common.time import get_current_time_us
from stream.config.encoding import DEFAULT_ENCODING
from stream.config.funnel import MAX_EXITS, Funnel
from stream.config.mapping import Mapping
from stream.config.rules import Rules
from stream.engine.shard import Shard
from stream.engine.state.timelines import build_timelines
from stream.errors import InputError
from stream.events.field_table import NATIVE_COLUMNS, normalize_header
from stream.events.readers.event_reader import read_events
from stream.events.readers.file_discovery import find_data_files
from stream.events.readers.format_detection import read_source_chunks
from stream.events.readers.record_chunk import SourceChunk
from stream.events.validation.pipeline_factory import PipelineFactory

_SAMPLE_RECORD_COUNT = 20_000
_SAMPLE_EVENT_COUNT = 200_000
_SAMPLE_FILE_COUNT = 200
_MAX_COLUMNS = 500
_MAX_LISTED_NAMES = 20
_ROLE_DESCRIPTIONS = {"user": "the user's id", "time": "the event's time", "event": "the event's name"}

# The keyword arguments of a `Mapping`. A role with no candidate column has the value None.
_MappingFields = dict[str, Any]


def generate_config(
    paths: Sequence[str],
    on_warning: Callable[[str], object] = lambda _: None,
    encoding: str = DEFAULT_ENCODING,
) -> str:
    """Return commented YAML settings for `paths`. A directory or a glob is sampled from its first files.

    Each uncertain choice is a comment in the result, and is also passed to `on_warning`.
    """
    samples = [_sample_files(find_data_files(path), encoding) for path in paths]
    shared_columns = set.intersection(*(set(sample.columns) for sample in samples)) if paths[1:] else set()
    inferred = [sample.infer_mapping(shared_columns) for sample in samples]
    mappings = [mapping.fields for mapping in inferred]
    funnel, errors = _infer_sample_funnel(samples, mappings, encoding)
    dimensions = _suggest_dimensions(samples, mappings)
    warnings = [
        f"in {path}, {warning}" if paths[1:] else warning
        for path, mapping in zip(paths, inferred, strict=True)
        for warning in mapping.warnings
    ] + funnel.warnings
    for message in (*(f"unsure: {warning}" for warning in warnings), *errors):
        on_warning(message)

    lines = ["# Settings for funnelstream. They are inferred from the first records, so check them."]
    lines += [*(f"# Unsure: {_escape_comment(warning)}" for warning in warnings), ""]
    if encoding != DEFAULT_ENCODING:
        lines.append(f"encoding: {encoding}")
    lines += _format_mapping_section(paths, mappings)
    lines += [f"# To fix: {_escape_comment(error)}" for error in errors]
    if funnel.other_names:
        lines.append(f"# Other names: {_format_list(funnel.other_names[:_MAX_LISTED_NAMES])}")
    steps = funnel.steps if len(funnel.steps) > 1 else Funnel().steps
    exits = f"exits: {_format_list(funnel.exits[:MAX_EXITS])}" if funnel.exits else "# exits: [cancelled]"
    lines += [
        f"steps: {_format_list(steps)}  # in the order that people take them",
        "window: 30d  # the time allowed from the first step",
        f"{exits}  # events that end an attempt",
        f"# by: {_format_list(dimensions[:1])}  # segments; any of {_format_list(dimensions)}",
        "zone: UTC  # for days, and for times with no offset",
    ]
    return "\n".join(lines) + "\n"


def _sample_files(paths: list[str], encoding: str) -> FileSample:
    """Return the first records of `paths`, up to the first table whose columns differ from those before it."""
    factory = PipelineFactory(Rules(), emit_all_fields=False)
    chunks: list[SourceChunk] = []
    records: list[dict[str, str]] = []
    for path in paths[:_SAMPLE_FILE_COUNT]:
        with closing(read_source_chunks(path, factory, encoding)) as file_chunks:
            chunk = next(file_chunks)
        if chunks and chunk.is_table and {*chunk.get_column_names()} != {*chunks[0].get_column_names()}:
            break
        chunks.append(chunk)
        valid_rows = np.flatnonzero(chunk.fields.error_codes == 0)[: _SAMPLE_RECORD_COUNT - len(records)]
        records += [
            dict(_flatten_record(json.loads("{" + members[1:].decode(errors="replace") + "}")))
            for members in chunk.extract_members(()).take(valid_rows).to_bytes()
        ]
        if len(records) == _SAMPLE_RECORD_COUNT:
            break
    columns = dict.fromkeys(filter(None, chunks[0].get_column_names()))
    columns |= dict.fromkeys(name for record in records for name in record)
    mapping = chunks[0].pipeline.configured_mapping
    return FileSample(paths[: len(chunks)], records, list(columns)[:_MAX_COLUMNS], mapping)


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the text of each non-empty scalar in `record`."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{name}.")
        elif isinstance(value, str | int | float) and (text := str(value).strip()):
            yield prefix + name, text.encode(errors="replace").decode()


def _suggest_dimensions(samples: list[FileSample], mappings: list[_MappingFields]) -> list[str]:
    mapped_columns = {value for mapping in mappings for value in mapping.values() if isinstance(value, str)}
    native_columns = set(map(normalize_header, NATIVE_COLUMNS))
    candidates = dict.fromkeys(name for sample in samples for name in sample.list_categorical_columns())
    dimensions = [
        name
        for name in candidates
        if name not in mapped_columns and normalize_header(name) not in native_columns
    ]
    return [*dimensions[:_MAX_LISTED_NAMES], "weekday", "hour"]


def _infer_sample_funnel(
    samples: list[FileSample], mappings: list[_MappingFields], encoding: str
) -> tuple[InferredFunnel, list[str]]:
    """Return the funnel of the first events, and an error message for each file that its mapping cannot read."""
    shard, errors = Shard(Rules()), []
    for sample, mapping in zip(samples, mappings, strict=True):
        event_count = 0
        try:
            for chunk in read_events(
                list(sample.paths),
                Rules(mapping=Mapping(**mapping)),
                now_us=get_current_time_us(),
                encoding=encoding,
            ):
                shard.add_local_events(chunk.decoded.events)
                event_count += len(chunk.decoded.events)
                if event_count >= _SAMPLE_EVENT_COUNT:
                    break
        except InputError as error:
            errors.append(str(error))
    return infer_funnel(_build_event_frame(shard)), errors


def _build_event_frame(shard: Shard) -> pl.DataFrame:
    """Return the `person` and `name` of the events in `shard` other than ad clicks, each person's in time order."""
    history = shard.history
    timelines = build_timelines(history, np.flatnonzero(history.people["length"]), history.end_row)
    names = pl.Series(shard.aggregates.dictionary.strings.to_list(), dtype=pl.String)
    frame = pl.DataFrame(
        {
            "person": timelines.compute_person_indexes(),
            "name": names.gather(history.attribute_sets.event_names[timelines.rows["attribute_set_id"]]),
        }
    )
    return frame.filter(~pl.col("name").is_in(["ad_click", ""]))


def _format_mapping_section(paths: Sequence[str], mappings: list[_MappingFields]) -> list[str]:
    if all(mapping == mappings[0] for mapping in mappings):
        return (
            ["mapping:", *(f"  {line}" for line in _format_mapping(mappings[0])), ""] if mappings[0] else []
        )
    lines = ["mappings:"]
    for path, mapping in zip(paths, mappings, strict=True):
        lines.append(f"  - sources: {_format_scalar(_to_source_pattern(path))}")
        lines += [f"    {line}" for line in _format_mapping(mapping)]
    return [*lines, ""]


def _to_source_pattern(path: str) -> str:
    if not os.path.exists(path):
        return path
    name = glob.escape(os.path.basename(os.path.abspath(path)))
    return f"{name}/*" if os.path.isdir(path) else name


def _format_mapping(mapping: _MappingFields) -> Iterator[str]:
    for name, value in mapping.items():
        if name == "preset":
            yield f"preset: {value}"
            yield "# states: {Signed Up: lead}  # from event names to steps"
            yield '# pages: {"/pricing*": opportunity}  # from URL paths to steps'
        elif name == "step_times":
            yield "step_times:  # each step, and the column with the time when it was reached"
            yield from (
                f"  {_format_scalar(step)}: {_format_scalar(column)}" for step, column in value.items()
            )
        else:
            yield f"{name}: {_format_scalar(value or 'COLUMN')}  # the column with {_ROLE_DESCRIPTIONS[name]}"


def _format_scalar(text: str) -> str:
    """Return `text` as a YAML scalar, quoted only if necessary."""
    if re.fullmatch(r"[A-Za-z_]\w*( \w+)*", text, re.ASCII) and text != "null":
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _format_list(names: Sequence[str]) -> str:
    return f"[{', '.join(map(_format_scalar, names))}]"


def _escape_comment(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]
