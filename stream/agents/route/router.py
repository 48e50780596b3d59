"""Decode input records, and partition the events and watermarks among the shards."""

from collections.abc import Collection, Sequence

import numpy as np

from stream.columnar.string_array import StringArray
from stream.common.clock import SYSTEM_CLOCK, Clock
from stream.common.time import MAX_TIME_US, MIN_TIME_US, SECOND_US
from stream.events.batch import EventBatch
from stream.events.decode import DecodedBatch
from stream.events.transform_decoder import LiveTransform, create_decoder
from stream.events.validation.field_errors import summarize_invalid_values
from stream.protocol.dead_letters import encode_dead_letter
from stream.protocol.generation_context import GenerationContext
from stream.protocol.partitioning import pack_by_shard
from stream.protocol.receipt_times import compute_receipt_times
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition
from stream.protocol.shard_messages import EventRows, InputCounts, ShardMessage, Watermark, encode_messages

# Small batches are decoded together to amortize the fixed cost, up to a size that fits in the CPU cache.
_MAX_DECODE_GROUP_BYTES = 2**20


class Router:
    """Turn the records of `input_groups` into `shards` records and dead letters. It does no I/O."""

    def __init__(
        self,
        context: GenerationContext,
        input_groups: tuple[int, ...],
        *,
        uses_wall_clock: bool,
        transform: LiveTransform | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._context = context
        self._input_groups = input_groups
        self._uses_wall_clock = uses_wall_clock
        self._clock = clock
        self._decoder = create_decoder(context.rules, transform)
        self.max_event_time_us = MIN_TIME_US
        # The earliest event time in each partition's latest batch, taken as the lower bound of its backlog.
        self._low_watermarks_us: dict[TopicPartition, int] = {}
        self._last_watermark: Watermark | None = None

    def route_batches(
        self, batches: Sequence[RecordBatch], lagging_partitions: Collection[TopicPartition]
    ) -> list[OutputBatch]:
        """Return the outputs for `batches`. `lagging_partitions` have unread records and limit the watermark."""
        rules, now_us = self._context.rules, self._clock.get_wall_time_us()
        dead_letters: list[bytes] = []
        decoded_batches = [
            self._decode_group(group, now_us, dead_letters)
            for group in _group_batches(batches, by_topic=bool(rules.mappings))
        ]
        events = EventBatch.concat([decoded.events for decoded in decoded_batches])
        rows_by_shard = pack_by_shard(events, rules.shards, rules.attribute_fields) if decoded_batches else {}

        control_messages: dict[int, list[ShardMessage]] = {shard: [] for shard in range(rules.shards)}
        if read_count := sum(len(batch.offsets) for batch in batches):
            filtered_count = sum(decoded.filtered for decoded in decoded_batches)
            invalid_values = (group for decoded in decoded_batches for group in decoded.invalid_values)
            field_errors = summarize_invalid_values(invalid_values, is_masked=True)
            input_counts = InputCounts(read_count, len(dead_letters), filtered_count, field_errors)
            control_messages[self._input_groups[0]].append(input_counts)
        if watermark := self._advance_watermark(lagging_partitions, now_us):
            for messages in control_messages.values():
                messages.append(watermark)
        outputs = [
            self._build_shard_output(shard, rows_by_shard.get(shard, []), messages)
            for shard, messages in control_messages.items()
            if shard in rows_by_shard or messages
        ]
        if dead_letters and self._context.is_live:
            outputs.append(OutputBatch(self._context.get_shared_partition("dead-letters"), dead_letters))
        return outputs

    def _decode_group(
        self, batches: Sequence[RecordBatch], now_us: int, dead_letters: list[bytes]
    ) -> DecodedBatch:
        """Return `batches` decoded in one call, and append their rejected records to `dead_letters`."""
        records = (
            batches[0].values
            if len(batches) == 1
            else StringArray.concat([batch.values for batch in batches])
        )
        received_us = compute_receipt_times(np.concatenate([batch.times_ms for batch in batches]), now_us)
        decoded = self._decoder.decode_json(records, received_us, batches[0].topic_partition.topic)
        self.max_event_time_us = max(self.max_event_time_us, decoded.max_event_time_us)
        batch_starts = np.cumsum([0, *(len(batch.offsets) for batch in batches[:-1])])
        min_times_us = np.minimum.reduceat(decoded.times_us, batch_starts).tolist()
        for batch, min_time_us in zip(batches, min_times_us, strict=True):
            if min_time_us != MAX_TIME_US:
                self._low_watermarks_us[batch.topic_partition] = min_time_us
        if decoded.rejected:
            rejected_indexes = np.array([rejection.index for rejection in decoded.rejected])
            batch_indexes = (np.searchsorted(batch_starts, rejected_indexes, side="right") - 1).tolist()
            for (index, reason), record, batch_index in zip(
                decoded.rejected, records.take(rejected_indexes).to_bytes(), batch_indexes, strict=True
            ):
                batch = batches[batch_index]
                offset = int(batch.offsets[index - batch_starts[batch_index]])
                dead_letters.append(
                    encode_dead_letter(record, reason, batch.topic_partition, offset, received_us[index])
                )
        return decoded

    def _advance_watermark(
        self, lagging_partitions: Collection[TopicPartition], now_us: int
    ) -> Watermark | None:
        """Return the watermark to broadcast, or None if it equals the last one."""
        if self._uses_wall_clock and not lagging_partitions:
            stop_offsets = self._context.generation.stop_offsets
            wall_time_us = (
                min(now_us, stop_offsets.created_us) if stop_offsets else now_us - now_us % SECOND_US
            )
            self.max_event_time_us = max(self.max_event_time_us, wall_time_us)
        low_watermark_us = min(
            (self._low_watermarks_us.get(partition, MIN_TIME_US) for partition in lagging_partitions),
            default=MAX_TIME_US,
        )
        watermark = Watermark(self._input_groups, self.max_event_time_us, low_watermark_us)
        if watermark == self._last_watermark:
            return None
        self._last_watermark = watermark
        return watermark

    def _build_shard_output(
        self, shard: int, event_rows: Sequence[EventRows], control_messages: list[ShardMessage]
    ) -> OutputBatch:
        # The watermark comes last, so that a shard's clock never passes events that are still in flight.
        records = [encode_messages([rows]) for rows in event_rows[:-1]]
        records.append(encode_messages([*event_rows[-1:], *control_messages]))
        return OutputBatch(self._context.get_internal_partition("shards", shard), records)


def _group_batches(batches: Sequence[RecordBatch], *, by_topic: bool) -> list[list[RecordBatch]]:
    """Return the non-empty `batches` in groups to decode together. With `by_topic`, a group has one topic."""
    groups: list[list[RecordBatch]] = []
    group_bytes = _MAX_DECODE_GROUP_BYTES
    for batch in batches:
        if len(batch.offsets):
            group_bytes += len(batch.values.data)
            if group_bytes > _MAX_DECODE_GROUP_BYTES or (
                by_topic and batch.topic_partition.topic != groups[-1][0].topic_partition.topic
            ):
                groups.append([])
                group_bytes = len(batch.values.data)
            groups[-1].append(batch)
    return groups
