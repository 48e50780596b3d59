"""The state of the `route` stage: which records it routes, and what it checkpoints. It does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stream.agents.route.live_checks import LiveCheckRunner
from stream.agents.route.router import Router
from stream.agents.session import HEARTBEAT_INTERVAL_S
from stream.common.clock import SYSTEM_CLOCK, Clock
from stream.protocol.checkpoints import PlannedArchiveFile, RouteState
from stream.protocol.generation_context import GenerationContext
from stream.protocol.partitioning import compute_input_group
from stream.protocol.records import (
    OutputBatch,
    RecordBatch,
    TopicPartition,
    flatten_offsets,
    group_offsets_by_topic,
)

# Consumer group offsets add a third to the latency of a commit, and only lag monitoring tools read them.
_GROUP_OFFSET_INTERVAL_S = 1


@dataclass(frozen=True)
class RouteBatch:
    """The input of one `route` transaction."""

    record_batches: Sequence[RecordBatch]
    # The next offset of every input partition, once `record_batches` are routed.
    positions: dict[TopicPartition, int]
    lagging_partitions: set[TopicPartition]
    # None if this session does not archive.
    planned_files: tuple[PlannedArchiveFile, ...] | None


class RouteStage:
    """Route batches for the input groups in `states`, resuming from those checkpointed states.

    `available_offsets` has the offsets that the broker retains for each partition of those groups.
    """

    def __init__(
        self,
        context: GenerationContext,
        states: Mapping[int, RouteState],
        available_offsets: Mapping[TopicPartition, range],
        *,
        uses_wall_clock: bool,
        live_checks: LiveCheckRunner | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._context = context
        self._states = dict(states)
        self._uses_wall_clock = uses_wall_clock
        self._live_checks = live_checks
        self._clock = clock
        self._router = Router(
            context, tuple(states), uses_wall_clock=uses_wall_clock, transform=live_checks, clock=clock
        )
        self._router.max_event_time_us = max(state.max_event_time_us for state in states.values())

        stored_positions = flatten_offsets(context.generation.start_offsets)
        for state in states.values():
            stored_positions |= flatten_offsets(state.positions)
        self.start_positions = {
            partition: stored_positions.get(partition, offset_range.start)
            for partition, offset_range in available_offsets.items()
        }
        # Empty unless the generation has stop offsets.
        self._offset_limits: dict[TopicPartition, int] = {}
        if stop_offsets := context.generation.stop_offsets:
            requested_limits = flatten_offsets(stop_offsets.offsets)
            self._offset_limits = {
                partition: max(requested_limits.get(partition, 0), position)
                for partition, position in self.start_positions.items()
            }
        self._last_heartbeat_s = clock.get_monotonic_s()
        self._last_group_offsets = self.start_positions

    def find_stopped_partitions(self, positions: Mapping[TopicPartition, int]) -> set[TopicPartition]:
        """Return the partitions whose position in `positions` has reached the generation's stop offset."""
        return {
            partition for partition, limit in self._offset_limits.items() if positions[partition] >= limit
        }

    def prepare_batch(
        self,
        record_batches: Sequence[RecordBatch],
        positions: Mapping[TopicPartition, int],
        lagging_partitions: set[TopicPartition],
        planned_files: tuple[PlannedArchiveFile, ...] | None = None,
    ) -> RouteBatch:
        """Return the result of a fetch as a batch, without the records at or after the stop offsets."""
        if limits := self._offset_limits:
            record_batches = [batch.take_before(limits[batch.topic_partition]) for batch in record_batches]
            positions = {partition: min(offset, limits[partition]) for partition, offset in positions.items()}
            lagging_partitions = positions.keys() - self.find_stopped_partitions(positions)
        return RouteBatch(record_batches, dict(positions), lagging_partitions, planned_files)

    def route_batch(self, batch: RouteBatch) -> list[OutputBatch]:
        """Return the outputs for `batch`, which must be committed with the result of `create_checkpoints`."""
        outputs = self._router.route_batches(batch.record_batches, batch.lagging_partitions)
        if self._live_checks and self._context.is_live and (report := self._live_checks.take_report()):
            outputs.append(OutputBatch(self._context.get_shared_partition("live-checks"), [report]))
        return outputs

    def create_checkpoints(
        self, batch: RouteBatch
    ) -> tuple[dict[int, bytes], dict[TopicPartition, int] | None]:
        """Return the encoded state of each input group that the routed `batch` changed, and the group offsets.

        The group offsets are None except at a heartbeat, which also checkpoints the unchanged input groups.
        """
        now_s = self._clock.get_monotonic_s()
        is_idle = batch.positions == self._last_group_offsets
        is_heartbeat = now_s - self._last_heartbeat_s > (
            HEARTBEAT_INTERVAL_S if is_idle else _GROUP_OFFSET_INTERVAL_S
        )
        if is_heartbeat:
            self._last_heartbeat_s, self._last_group_offsets = now_s, batch.positions
        checkpoints = {}
        for input_group, previous_state in self._states.items():
            state = self._states[input_group] = self._build_state(input_group, batch)
            if is_heartbeat or state != previous_state:
                checkpoints[input_group] = state.encode()
        return checkpoints, batch.positions if is_heartbeat else None

    def _build_state(self, input_group: int, batch: RouteBatch) -> RouteState:
        positions = {
            partition: offset
            for partition, offset in batch.positions.items()
            if compute_input_group(partition, self._context.rules.shards) == input_group
        }
        if batch.planned_files is None:
            planned_files = self._states[input_group].planned_files
        else:
            planned_files = tuple(file for file in batch.planned_files if file.partition in positions)
        stop_offsets = self._context.generation.stop_offsets
        stop_time_us = stop_offsets.created_us if stop_offsets else None
        max_event_time_us = self._router.max_event_time_us
        is_clock_behind = (
            self._uses_wall_clock and stop_time_us is not None and max_event_time_us < stop_time_us
        )
        return RouteState(
            positions=group_offsets_by_topic(positions),
            max_event_time_us=max_event_time_us,
            is_caught_up=not batch.lagging_partitions and not is_clock_behind,
            stop_time_us=stop_time_us,
            planned_files=planned_files,
            topic_epochs=self._states[input_group].topic_epochs,
        )
