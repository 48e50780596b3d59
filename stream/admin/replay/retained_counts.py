"""Find the counts of the live generation that have no history, and that a replay would not rebuild."""

from contextlib import aclosing

from stream.broker.base import Broker
from stream.broker.fencing import read_track_state
from stream.client.shard_queries import read_erasure_requests
from stream.protocol.catalog import Generation
from stream.protocol.checkpoints import TrackState
from stream.protocol.records import TopicPartition
from stream.protocol.shard_messages import RetainedAggregates, SnapshotHeader, decode_messages


async def describe_dropped_counts(broker: Broker, live: Generation, *, skips_input: bool) -> str | None:
    """Return a description of the retained counts of `live` that a replay would lack, or None if there are none.

    A replay counts the people that `retention` evicted again from their input, unless it `skips_input`.
    """
    sources = []
    # A generation never counts the people who were erased before it was created.
    requests = [
        request for request in await read_erasure_requests(broker) if request.until_us > live.created_us
    ]
    if any(request.keeps_counts for request in requests):
        sources.append("people erased by `forget --keep-counts`")
    if skips_input:
        sources.append("people evicted by `retention` whose input this replay does not read")
    if not sources or not await _may_have_retained_aggregates(broker, live):
        return None
    return (
        f"generation {live.number} has counts without their events, which a replay cannot rebuild: those of "
        + (", and of any ".join(sources))
    )


async def _may_have_retained_aggregates(broker: Broker, generation: Generation) -> bool:
    shard_count = generation.rules.shards
    topics = [
        broker.names.get_generation_topic(name, generation.number) for name in ("snapshots", "checkpoints")
    ]
    if len(await broker.get_partition_counts(topics)) < len(topics):
        return True
    for shard in range(shard_count):
        state = await read_track_state(broker, generation.number, shard)
        # Retaining aggregates starts a new snapshot.
        is_rewritten = state.snapshot_id != TrackState().snapshot_id and state.snapshot_record_count
        if is_rewritten and await _starts_with_aggregates(broker, TopicPartition(topics[0], shard), state):
            return True
    return False


async def _starts_with_aggregates(broker: Broker, partition: TopicPartition, state: TrackState) -> bool:
    """Return whether the snapshot of `state` starts with retained aggregates, or True if `partition` has lost it."""
    offset_range = await broker.get_offset_range(partition, read_committed=False)
    async with aclosing(broker.read_batches(partition, offset_range)) as batches:
        async for batch in batches:
            for header, *messages in map(decode_messages, batch.values.to_bytes()):
                if header == SnapshotHeader(state.snapshot_id):
                    return any(isinstance(message, RetainedAggregates) for message in messages)
    return True
