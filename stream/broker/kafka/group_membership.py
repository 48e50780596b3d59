"""Assign shards to workers through a consumer group that consumes no records.

The group only decides which worker should process a shard. Stopping a worker that has missed a rebalance is
the job of `stream.broker.fencing`.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import ConsumerRebalanceListener
from aiokafka import TopicPartition as KafkaPartition

from stream.broker.kafka.connections import translate_kafka_errors
from stream.protocol.records import TopicPartition

REBALANCE_TIMEOUT_S = 30


class KafkaGroupMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Implements `GroupMembership` as the rebalance listener of an `AIOKafkaConsumer`."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self.shards: tuple[int, ...] | None = None
        self.rebalance_lock = asyncio.Lock()

    async def on_partitions_revoked(self, revoked: Collection[Any]) -> None:
        self.shards = None
        with suppress(TimeoutError):
            async with asyncio.timeout(REBALANCE_TIMEOUT_S / 2), self.rebalance_lock:
                pass

    async def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        self._consumer.pause(*assigned)
        self.shards = tuple(sorted(number for _, number in assigned))

    async def get_committed_offset(self, partition: TopicPartition) -> int | None:
        """Return the group's committed offset for `partition`, or None if it has none."""
        with translate_kafka_errors("read the group's offsets"):
            offset: int | None = await self._consumer.committed(KafkaPartition(*partition))
        return offset

    async def commit_offsets(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Commit `offsets` for the group. Raise `ServerError` if their partitions were reassigned."""
        with translate_kafka_errors("commit the group's offsets"):
            await self._consumer.commit(
                {KafkaPartition(*partition): offset for partition, offset in offsets.items()}
            )

    async def maintain_membership(self) -> None:
        with translate_kafka_errors("join the workers' group"):
            while True:
                await self._consumer.getmany(timeout_ms=5000)
