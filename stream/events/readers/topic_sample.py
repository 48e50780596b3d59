"""Checks a sample of a topic's records for the paths that its mapping names."""

from collections.abc import Mapping, Sequence

import numpy as np

from stream.columnar.string_array import StringArray
from stream.config.rules import Rules
from stream.events.marking import UNMARKED, detect_markers
from stream.events.readers.json import read_json_chunks
from stream.events.readers.required_columns import UnobservedPaths
from stream.events.validation.pipeline_factory import PipelineFactory


def list_unobserved_paths(records_by_topic: Mapping[str, Sequence[bytes]], rules: Rules) -> list[str]:
    """Return a message for each mapping of `rules` that names a path that none of its topics' records has."""
    factory, paths = PipelineFactory(rules, emit_all_fields=False), UnobservedPaths(rules)
    for topic, values in records_by_topic.items():
        records = StringArray.from_bytes(values)
        # A marked record does not use its topic's mapping.
        records = records.take(detect_markers(records) == UNMARKED)
        batches = [(records, np.arange(records.size))]
        for chunk in read_json_chunks(topic, batches, "record", factory, lambda: 0.0):
            paths.observe_chunk(f"the sample of {topic}", chunk)
    return paths.list_messages()
