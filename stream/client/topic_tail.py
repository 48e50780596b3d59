"""Read the latest records of a topic."""

import asyncio
from typing import NamedTuple

from stream.broker.base import Broker
from stream.errors import ServerError

_TIMEOUT_S = 10


class TopicTail(NamedTuple):
    # Newest first.
    records: list[bytes]
    # None if there are no records.
    last_timestamp_ms: int | None
    # Over all partitions of the topic.
    end_offset_sum: int


async def read_topic_tail(broker: Broker, topic: str, offset_count: int) -> TopicTail:
    """Return the committed records among the last `offset_count` offsets of each partition of `topic`.

    `topic` has no namespace prefix. Raise `ServerError` if reading times out.
    """
    partitions = await broker.list_partitions([broker.names.qualify_name(topic)])
    available_ranges = await broker.get_offset_ranges(partitions)
    tail_ranges = {
        partition: offsets[-offset_count:] for partition, offsets in available_ranges.items() if offsets
    }
    start_offsets = {partition: offsets.start for partition, offsets in tail_ranges.items()}
    # Each is (timestamp_ms, offset, record).
    entries: list[tuple[int, int, bytes]] = []
    try:
        async with asyncio.timeout(_TIMEOUT_S), broker.open_consumer(start_offsets) as consumer:
            while any(
                consumer.positions[partition] < offsets.stop for partition, offsets in tail_ranges.items()
            ):
                for fetched_batch in await consumer.fetch_batches(1):
                    batch = fetched_batch.take_before(tail_ranges[fetched_batch.topic_partition].stop)
                    entries += zip(
                        batch.times_ms.tolist(), batch.offsets.tolist(), batch.values.to_bytes(), strict=True
                    )
    except TimeoutError:
        raise ServerError(f"reading topic {topic!r} timed out after {_TIMEOUT_S} s") from None
    entries.sort(reverse=True)
    return TopicTail(
        records=[record for _, _, record in entries],
        last_timestamp_ms=entries[0][0] if entries else None,
        end_offset_sum=sum(offsets.stop for offsets in available_ranges.values()),
    )
