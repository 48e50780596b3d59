"""Adds the columns of Hive partition directories to the chunks of a file of any format."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from stream.columnar.string_array import StringArray
from stream.events.field_table import match_columns
from stream.events.json_writer import JsonFragment, build_string_members, join_json_fragments
from stream.events.partitions import find_partition_values
from stream.events.readers.record_chunk import SourceChunk, find_other_columns


def add_partition_columns(path: str, chunk: SourceChunk) -> SourceChunk:
    """Return `chunk` with a constant column for each partition directory in `path`. Its fields are updated in place."""
    if not (partition_values := find_partition_values(path, chunk.get_column_names())):
        return chunk
    names, values = list(partition_values), StringArray.from_strings(partition_values.values())
    fields, layout = chunk.fields, chunk.pipeline.layout
    indexes = match_columns(path, names, layout)
    for name, index in indexes.items():
        column = layout.names.index(name)
        # A JSON record may have a key that the sampled records lack.
        rows = np.flatnonzero(fields.packed_ranges[:, column] == 0)
        if partition_values[names[index]]:
            fields.replace_fields(rows, {column: values.take(np.full(len(rows), index))})

    def extract_members(excluded_names: Collection[str]) -> StringArray:
        columns = {
            name: values.take(np.full(fields.row_count, index))
            for name, index in find_other_columns(names, excluded_names).items()
        }
        # The record's own members are last, so that they take precedence.
        fragments = [*build_string_members(columns), JsonFragment("", chunk.extract_members(excluded_names))]
        return join_json_fragments(fragments, fields.row_count)

    return replace(
        chunk,
        extract_members=extract_members,
        has_column=lambda name: name in indexes or chunk.has_column(name),
        get_column_names=lambda: (
            [*file_columns, *names] if (file_columns := chunk.get_column_names()) else ()
        ),
    )
