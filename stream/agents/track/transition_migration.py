"""Correct the `transitions` topic after an upgrade that changes the fold.

Aggregates need no migration, since they are recomputed whenever a shard is restored. The previous fold's code is not
available, so its output can only be read from the topic. Every step compares the topic with the current fold, which
makes the migration idempotent.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy as np

from stream.agents.track.shard_processor import ShardProcessor
from stream.broker.base import Broker, Producer
from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.common.time import MAX_TIME_US, MIN_TIME_US, to_microseconds
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.engine.transitions import TransitionCollector
from stream.events.batch import LINK
from stream.protocol.partitioning import compute_shards
from stream.protocol.records import OutputBatch
from stream.protocol.transitions import Transition, decode_transition, retract_record

# The number of offsets that are read to find the time of a partition's oldest record.
_PROBE_OFFSETS = 1000


class _StoredTransition(NamedTuple):
    record: bytes
    transition: Transition


async def migrate_transitions(broker: Broker, producer: Producer, processor: ShardProcessor) -> None:
    """Emit the current transitions of `processor` that the topic lacks, and retract those that no longer exist."""
    partition, shard = processor.transitions_partition, processor.shard
    offsets = (await broker.get_offset_ranges([partition], read_committed=False))[partition]
    complete_since_us = await _find_complete_since_us(broker, processor, offsets)

    # By id, the number of emissions minus the number of retractions.
    net_counts: Counter[str] = Counter()
    async for stored_batch in _read_shard_transitions(broker, processor, offsets):
        for _, transition in stored_batch:
            net_counts[transition.id] += -1 if transition.retracted else 1

    for people in shard.split_into_groups(np.flatnonzero(shard.history.people["length"])):
        outputs = await asyncio.to_thread(
            _serialize_missing, processor, people, net_counts, complete_since_us
        )
        if outputs:
            await producer.commit_batches(outputs)

    # Only the ids that the current fold does not produce remain in `net_counts`.
    earliest_times_us = await asyncio.to_thread(_compute_earliest_times_us, shard.history)
    async for stored_batch in _read_shard_transitions(broker, processor, offsets):
        stale = [
            stored
            for stored in stored_batch
            if not stored.transition.retracted and net_counts.pop(stored.transition.id, 0) > 0
        ]
        if processor.retained_fragments and stale:
            stale = _exclude_evicted(stale, shard.history, earliest_times_us)
        if stale:
            retractions = [retract_record(stored.record) for stored in stale]
            keys = [stored.transition.person_id[1:] for stored in stale]
            await producer.commit_batches([OutputBatch(partition, retractions, keys)])


async def _find_complete_since_us(broker: Broker, processor: ShardProcessor, offsets: range) -> int:
    """Return the time before which a transition may have been emitted although `offsets` does not contain it."""
    cutover_us = processor.config.context.generation.cutover_us or MIN_TIME_US
    if not offsets.start:
        return cutover_us
    batches = broker.read_batches(processor.transitions_partition, offsets[:_PROBE_OFFSETS])
    times_ms = [batch.times_ms[0] async for batch in batches if len(batch.times_ms)]
    return max(cutover_us, 1000 * int(times_ms[0]) if times_ms else processor.state.as_of_us)


async def _read_shard_transitions(
    broker: Broker, processor: ShardProcessor, offsets: range
) -> AsyncIterator[list[_StoredTransition]]:
    """Yield batches of the records in `offsets` that belong to the shard and generation of `processor`."""
    context = processor.config.context
    async for batch in broker.read_batches(processor.transitions_partition, offsets):
        stored_batch = [
            _StoredTransition(record, decode_transition(record)) for record in batch.values.to_bytes()
        ]
        shard_indexes = compute_shards(_get_person_ids(stored_batch), context.rules.shards).tolist()
        yield [
            stored
            for stored, shard_index in zip(stored_batch, shard_indexes, strict=True)
            if shard_index == processor.shard_index
            and stored.transition.generation == context.generation.number
        ]


def _serialize_missing(
    processor: ShardProcessor, people: Ints, net_counts: Counter[str], complete_since_us: int
) -> list[OutputBatch]:
    """Return the current transitions of `people` that the topic lacks. Remove all their ids from `net_counts`."""
    collector, serializer = TransitionCollector(processor.shard), processor.transition_serializer
    processor.shard.emit_current_state(people, collector)
    outputs = []
    for batch in collector.take_batches():
        is_missing = batch.time_us >= complete_since_us
        for i, transition_id in enumerate(serializer.compute_ids(batch)):
            if transition_id in net_counts:
                is_missing[i] = net_counts.pop(transition_id) <= 0
        if is_missing.any():
            records = serializer.serialize(batch.take(is_missing))
            outputs.append(OutputBatch(processor.transitions_partition, records.values, records.keys))
    return outputs


def _compute_earliest_times_us(history: EventHistory) -> Ints:
    """Return the earliest row time of each person, followed by `MAX_TIME_US` for the index `NO_STRING_ID`."""
    rows, earliest_times_us = history.rows[FIRST_ROW:], np.full(history.ids.size + 1, MAX_TIME_US)
    # An unlink has no time, and merges and aliases outlive eviction.
    has_time = rows["attribute_set_id"] >= LINK
    np.minimum.at(earliest_times_us, rows["person"][has_time], rows["time_us"][has_time])
    return earliest_times_us


def _exclude_evicted(
    stored_batch: list[_StoredTransition], history: EventHistory, earliest_times_us: Ints
) -> list[_StoredTransition]:
    """Return `stored_batch` without the transitions that predate their person's rows.

    Their counts were retained and cannot be refolded.
    """
    person_times_us = earliest_times_us[history.ids.find_ids(_get_person_ids(stored_batch))].tolist()
    return [
        stored
        for stored, earliest_us in zip(stored_batch, person_times_us, strict=True)
        if to_microseconds(stored.transition.timestamp) >= earliest_us
    ]


def _get_person_ids(stored_batch: list[_StoredTransition]) -> StringArray:
    return StringArray.from_bytes([stored.transition.person_id for stored in stored_batch])
