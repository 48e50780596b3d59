"""Erase people from a shard: write a new snapshot without them, and restore the shard from it.

Nothing takes effect until the final transaction, which retracts their transitions and points the checkpoint at
the new snapshot. If the worker fails before it, the shard is unchanged and the next owner repeats the erasure.
"""

import asyncio
import itertools
import uuid
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from stream.agents.session import WorkerSession
from stream.agents.track.restore import restore_shard
from stream.agents.track.shard_processor import ShardProcessor
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.erasure import ErasurePlan, ErasureRequest, Tombstones, plan_erasure
from stream.engine.late_links import get_stored_links
from stream.engine.state.event_history import FIRST_ROW
from stream.protocol.aggregate_rows import VersionedRow, join_fragments, split_row
from stream.protocol.records import OutputBatch
from stream.protocol.shard_messages import (
    RetainedAggregates,
    SnapshotHeader,
    decode_messages,
    encode_messages,
)

_SNAPSHOT_RECORDS_PER_COMMIT = 32


async def apply_next_erasure_requests(
    session: WorkerSession, processor: ShardProcessor, erasure_requests: Sequence[ErasureRequest]
) -> ShardProcessor:
    """Apply the next run of `erasure_requests` that agree on `keeps_counts`, and return the new processor.

    The long histories of `processor` must be flushed, and it must not be used afterwards.
    """
    applied_count = processor.state.applied_erasure_count
    keeps_counts = erasure_requests[applied_count].keeps_counts
    next_requests = list(
        itertools.takewhile(
            lambda request: request.keeps_counts == keeps_counts, erasure_requests[applied_count:]
        )
    )
    applied_requests = erasure_requests[: applied_count + len(next_requests)]
    # An earlier request can list events of the ids in these, and it matches no other row of the history.
    tombstones = Tombstones(applied_requests, session.context.token)
    plan = await asyncio.to_thread(plan_erasure, processor.shard, tombstones, keeps_counts=keeps_counts)
    # A link can have arrived after the request's ids were resolved.
    links = await asyncio.to_thread(get_stored_links, processor.shard.history)
    derived_requests = await asyncio.to_thread(processor.extend_erasures, links, tombstones)
    return await commit_erasure(session, processor, plan, applied_requests, derived_requests)


async def commit_erasure(
    session: WorkerSession,
    processor: ShardProcessor,
    plan: ErasurePlan,
    applied_requests: Sequence[ErasureRequest],
    extra_outputs: Sequence[OutputBatch] = (),
) -> ShardProcessor:
    """Commit `plan` with `extra_outputs`, and return the processor that replaces `processor`.

    `applied_requests` are all the erasure requests that the shard has applied once this commits.
    """
    previous_state, context, shard_index = processor.state, session.context, processor.shard_index
    # Records in `shards` can contain the ids even if the history does not, so the snapshot supersedes them all.
    state = replace(
        previous_state,
        applied_erasure_count=len(applied_requests),
        snapshot_offset=previous_state.next_offset,
        is_published=False,
    )
    state.end_row = state.long_history_end_row = state.snapshot_end_row = FIRST_ROW + len(plan.retained_rows)
    records: Iterator[bytes]
    if plan.has_erased_rows:
        state.snapshot_id, state.snapshot_record_count = uuid.uuid4().hex, 0
        records = itertools.chain(
            _encode_retained_aggregates(processor, plan.retained_aggregates, state.snapshot_id),
            processor.encode_snapshot_records(plan.retained_rows, state.snapshot_id),
        )
    else:
        new_row_indexes = plan.retained_rows[previous_state.snapshot_end_row - FIRST_ROW :]
        records = processor.encode_snapshot_records(new_row_indexes, state.snapshot_id)

    snapshot_partition = context.get_internal_partition("snapshots", shard_index)
    outputs = [*extra_outputs, *processor.forward_events(plan.forwarded_events)]
    while chunk := await asyncio.to_thread(list, itertools.islice(records, _SNAPSHOT_RECORDS_PER_COMMIT)):
        state.snapshot_record_count += len(chunk)
        if plan.has_erased_rows:
            # A snapshot is ignored until a checkpoint refers to it, so its records can be committed early.
            await session.commit("track", [OutputBatch(snapshot_partition, chunk)], {})
        else:
            outputs.append(OutputBatch(snapshot_partition, chunk))
    if context.is_live:
        outputs += await asyncio.to_thread(processor.build_transition_outputs, plan.transitions)

    processor.state, processor.tombstones = state, Tombstones(applied_requests, context.token)
    checkpoint = processor.create_checkpoint()
    if plan.has_erased_rows:
        # The in-memory shard still has the erased rows, so it must not be mistaken for this checkpoint.
        processor.state = replace(state, checkpoint_id="")
    await session.commit("track", outputs, {shard_index: checkpoint})
    if plan.has_erased_rows:
        return await restore_shard(session.broker, processor.config, shard_index, state, applied_requests)
    return processor


async def purge_replaced_records(session: WorkerSession, processor: ShardProcessor) -> None:
    """Delete the records that the snapshot of `processor` supersedes, and checkpoint the deletion."""
    shard_index = processor.shard_index
    snapshot_partition = session.context.get_internal_partition("snapshots", shard_index)
    trim_offsets = processor.get_trim_offsets({})
    trim_offsets[snapshot_partition] = await _find_snapshot_start_offset(session, processor)
    # This commit fails for a zombie, which may have mistaken its successor's snapshot for a superseded one.
    await session.commit("track", [], {shard_index: processor.create_checkpoint()})
    await session.broker.trim_partitions(trim_offsets)
    processor.state.purged_erasure_count = processor.state.applied_erasure_count
    await session.commit("track", [], {shard_index: processor.create_checkpoint()})


def _encode_retained_aggregates(
    processor: ShardProcessor, aggregates: AggregateSet, snapshot_id: str
) -> Iterator[bytes]:
    """Yield `aggregates` summed with those retained earlier, so that repeated erasures do not add records."""
    aggregates.add_rows((key, row.data) for key, row in join_fragments(processor.retained_fragments).items())
    for key, data in aggregates.take_all_rows().items():
        for fragment in split_row(key, VersionedRow(0, data)):
            yield encode_messages([SnapshotHeader(snapshot_id), RetainedAggregates(fragment)])


async def _find_snapshot_start_offset(session: WorkerSession, processor: ShardProcessor) -> int:
    """Return the offset of the current snapshot's first record, or the end offset if it has none."""
    partition = session.context.get_internal_partition("snapshots", processor.shard_index)
    offset_range = (await session.broker.get_offset_ranges([partition], read_committed=False))[partition]
    header, start_offset = SnapshotHeader(processor.state.snapshot_id), offset_range.stop
    async for batch in session.broker.read_batches(partition, offset_range):
        for offset, record in zip(batch.offsets.tolist(), batch.values.to_bytes(), strict=True):
            if offset < start_offset and decode_messages(record)[0] == header:
                start_offset = offset
    return start_offset
