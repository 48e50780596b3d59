"""Drive the `route` and `track` stages synchronously, with in-memory topics and a manual clock.

The stages are those that the Faust agents run. The driver replaces the broker, the agents' commits and the
services' fetches, so it does not cover fencing, erasure or the leader's work.
"""

import json
from collections import defaultdict
from datetime import datetime

import numpy as np

from stream.agents.leader.counter_reconciler import compute_counter_values
from stream.agents.leader.shard_row_cache import ShardRowCache
from stream.agents.route.stage import RouteStage
from stream.agents.track.restore import ShardRestorer
from stream.agents.track.shard_processor import ShardProcessorConfig
from stream.agents.track.stage import TrackStage
from stream.client.bootstrap import build_generation
from stream.columnar.string_array import StringArray
from stream.common.time import SECOND_US, to_microseconds
from stream.config.loader import load_settings
from stream.protocol.aggregate_rows import sum_shards
from stream.protocol.checkpoints import decode_route_state, decode_track_state
from stream.protocol.generation_context import GenerationContext
from stream.protocol.records import RecordBatch, TopicPartition
from stream.protocol.topics import ResourceNames
from tests.support.cluster import encode_signup_event


def parse_time_us(time_of_day):
    """Return the time `time_of_day`, such as "09:00", on the day of the driver's events."""
    return to_microseconds(datetime.fromisoformat(f"2026-01-01T{time_of_day}Z"))


class ManualClock:
    """A `Clock` that moves only when `advance` is called."""

    def __init__(self, time_of_day="12:00"):
        self._time_us = parse_time_us(time_of_day)

    def advance(self, duration_s):
        self._time_us += round(duration_s * SECOND_US)

    def get_monotonic_s(self):
        return self._time_us / SECOND_US

    def get_wall_time_us(self):
        return self._time_us


class StageDriver:
    """One worker that owns every shard. Each input topic has one partition, and `settings` are the worker's."""

    def __init__(self, scratch_directory, **settings):
        self.settings = load_settings(**{"shards": 1, "steps": "cart,paid", "window": "30m"} | settings)
        self.clock = ManualClock()
        generation = build_generation(self.settings, 1)
        self.context = GenerationContext(ResourceNames(None), generation, is_live=True, token="ab" * 16)
        self._shard_indexes = range(self.context.rules.shards)
        self._processor_config = ShardProcessorConfig(
            self.context, scratch_directory, self.settings.snapshot_every, 1, self.clock
        )
        self._records = defaultdict(list)
        self._start_offsets = defaultdict(int)
        self._checkpoints = defaultdict(bytes)
        self.restart()

    def restart(self):
        """Discard everything in memory, and restore both stages from what has been committed."""
        partitions = [TopicPartition(topic, 0) for topic in self.context.generation.inputs]
        self._route_stage = RouteStage(
            self.context,
            {index: self.get_route_state(index) for index in self._shard_indexes},
            {partition: self._get_offset_range(partition) for partition in partitions},
            uses_wall_clock=self.settings.clock == "wall",
            clock=self.clock,
        )
        self._input_positions = dict(self._route_stage.start_positions)
        self._loaded_shards = {index: self._restore_shard(index) for index in self._shard_indexes}
        self._track_stage = TrackStage(self._loaded_shards, self.clock)

    def send_event(self, user, step, time_of_day, topic="signup-states"):
        self.send_record(encode_signup_event(user, step, f"2026-01-01T{time_of_day}:00Z"), topic)

    def send_record(self, record, topic="signup-states"):
        self._records[TopicPartition(topic, 0)].append(record)

    def run_route(self, *, max_records=None, commit=True):
        """Route one batch, of up to `max_records` per partition. Return whether it had anything to commit."""
        record_batches, lagging_partitions = [], set()
        for partition, position in self._input_positions.items():
            unread_offsets = range(position, len(self._records[partition]))
            offsets = unread_offsets[:max_records]
            record_batches.append(self._read_batch(partition, offsets))
            self._input_positions[partition] += len(offsets)
            if len(offsets) < len(unread_offsets):
                lagging_partitions.add(partition)
        batch = self._route_stage.prepare_batch(record_batches, self._input_positions, lagging_partitions)
        outputs = self._route_stage.route_batch(batch)
        checkpoints, _ = self._route_stage.create_checkpoints(batch)
        if commit:
            self._commit("route", outputs, checkpoints)
        return bool(outputs or checkpoints)

    def run_track(self, *, commit=True):
        """Track one batch and trim what it supersedes. Return whether it had anything to commit."""
        record_batches, positions = [], {}
        for index, processor in self._loaded_shards.items():
            partition = self.context.get_internal_partition("shards", index)
            positions[partition] = len(self._records[partition])
            record_batches.append(
                self._read_batch(partition, range(processor.state.next_offset, positions[partition]))
            )
        if not (batch := self._track_stage.prepare_batch(record_batches, positions)):
            return False
        outputs_by_shard = self._track_stage.process_batch(batch)
        checkpoints = self._track_stage.create_checkpoints(batch, outputs_by_shard)
        if commit:
            outputs = [output for shard_outputs in outputs_by_shard.values() for output in shard_outputs]
            first_offsets = self._commit("track", outputs, checkpoints)
            self._start_offsets |= self._track_stage.get_trim_offsets(checkpoints, first_offsets)
        return bool(checkpoints)

    def run_stages(self, *, max_records=None):
        """Run one batch through both stages, without advancing the clock."""
        self.run_route(max_records=max_records)
        self.run_track()

    def drain(self):
        """Run both stages, a second apart, until `track` has nothing left to commit."""
        for _ in range(20):
            self.run_route()
            if not self.run_track() and all(
                self.get_track_state(index).is_published for index in self._shard_indexes
            ):
                return
            self.clock.advance(1)
        raise AssertionError("the track stage still commits after 20 batches")

    def get_route_state(self, input_group=0):
        return decode_route_state(self._checkpoints["route", input_group])

    def get_track_state(self, shard_index=0):
        return decode_track_state(self._checkpoints["track", shard_index])

    def read_records(self, partition):
        """Return the untrimmed records of `partition`."""
        return self._records[partition][self._start_offsets[partition] :]

    def read_transitions(self):
        """Return every transition sent, in order, as (user, target), with "-" before a retracted target."""
        transitions = map(json.loads, self.read_records(self.context.get_shared_partition("transitions")))
        return [
            (transition["user_id"], ("-" if transition["retracted"] else "") + transition["to"])
            for transition in transitions
        ]

    def read_step_counts(self):
        """Return the nonzero step counters that a new leader would compute from the `tallies` topic."""
        row_cache, rules = ShardRowCache(), self.context.rules
        for index in self._shard_indexes:
            partition = self.context.get_internal_partition("tallies", index)
            row_cache.add_batches([self._read_batch(partition, self._get_offset_range(partition))])
        aggregates = sum_shards(rules, list(row_cache.rows_by_shard.values())).aggregates
        counters = compute_counter_values(rules, aggregates)
        return {key[-1]: count for key, count in counters.items() if key[0] == "step_counts" and count}

    def _restore_shard(self, index):
        restorer = ShardRestorer(self._processor_config, index, self.get_track_state(index), [])
        restorer.load_snapshot_records(
            self.read_records(self.context.get_internal_partition("snapshots", index))
        )
        tail = self._read_batch(self.context.get_internal_partition("shards", index), restorer.tail_offsets)
        restorer.load_tail_records(tail.values.to_bytes())
        return restorer.build_processor()

    def _get_offset_range(self, partition):
        return range(self._start_offsets[partition], len(self._records[partition]))

    def _read_batch(self, partition, offsets):
        assert offsets.start >= self._start_offsets[partition], f"{offsets} of {partition} has been trimmed"
        values = StringArray.from_bytes(self._records[partition][offsets.start : offsets.stop])
        times_ms = np.full(len(offsets), self.clock.get_wall_time_us() // 1000)
        return RecordBatch(partition, np.arange(offsets.start, offsets.stop), times_ms, values)

    def _commit(self, stage, outputs, checkpoints):
        first_offsets = {}
        for output in outputs:
            records = self._records[output.topic_partition]
            first_offsets.setdefault(output.topic_partition, len(records))
            records += output.to_string_arrays()[0].to_bytes()
        self._checkpoints |= {(stage, index): state for index, state in checkpoints.items()}
        return first_offsets
