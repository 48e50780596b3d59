"""A workload packed into reusable Kafka batches, with its expected results."""

import tempfile
from functools import cached_property
from pathlib import Path

import polars as pl

from benchmarks.packing import pack_record_groups
from benchmarks.stored import PipelineCounts
from benchmarks.workloads import WORKLOADS
from stream.analytics.loading import load_source

_WARM_UP_SHARE = 0.1


class Backlog:
    """The workload `name` at a size of `event_count`, split into warm-up batches and timed batches."""

    def __init__(self, name, event_count):
        self.name = name
        self.workload = WORKLOADS[name](event_count)
        self._records = self.workload.encode_records()
        self.event_count = len(self._records)
        self.warm_up_event_count = int(self.event_count * _WARM_UP_SHARE)
        self.record_bytes = self._records.str.len_bytes().mean()
        is_timed = (pl.row_index() >= self.warm_up_event_count).cast(pl.Int32)
        self.warm_up_batches, self.timed_batches = pack_record_groups(
            self.workload.events, self._records, is_timed, is_transactional=True
        )

    @cached_property
    def expected_counts(self):
        """The counts that the file pipeline computes from the same records."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "events.jsonl")
            self._records.to_frame().write_csv(path, include_header=False, quote_style="never")
            return PipelineCounts.from_snapshot(load_source(path, **self.workload.settings).snapshot)

    def count_transitions(self, event_count):
        """Return the number of transitions in the first `event_count` events. Valid only for ordered traffic."""
        return self.workload.events["state"].head(event_count).count()
