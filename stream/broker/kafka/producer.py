"""A Kafka producer that writes columnar batches, with or without a transaction."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka import TopicPartition as KafkaPartition

from stream.broker.kafka.aiokafka_compat import (
    BatchBuilderAdapter,
    add_partition_to_transaction,
    translate_fencing_assertions,
)
from stream.broker.kafka.connections import translate_kafka_errors
from stream.broker.kafka.record_batch import PackedBatch, pack_batches
from stream.protocol.records import OutputBatch, TopicPartition

logger = logging.getLogger(__name__)

# aiokafka retries forever, so every write needs a timeout. This one is below the transaction timeout of 60 s.
WRITE_TIMEOUT_S = 45
_WARN_AFTER_S = 5
# After 2**31 records to one partition, aiokafka's sequence numbers turn negative and Kafka rejects them.
_ROTATION_RECORD_COUNT = 2**30


class KafkaProducer:
    """Implements `Producer` on a started `AIOKafkaProducer`."""

    def __init__(self, producer: Any, *, is_transactional: bool) -> None:
        self._producer, self._is_transactional = producer, is_transactional
        self._record_count = 0
        self._previous_partitions: list[TopicPartition] = []

    @property
    def needs_rotation(self) -> bool:
        return self._record_count > _ROTATION_RECORD_COUNT

    async def send_batches(self, outputs: Iterable[OutputBatch]) -> dict[TopicPartition, int]:
        with translate_kafka_errors("write to Kafka"):
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                return await self._send_outputs(outputs)

    async def commit_batches(
        self,
        outputs: Iterable[OutputBatch],
        offsets: Mapping[TopicPartition, int] | None = None,
        group: str = "",
    ) -> dict[TopicPartition, int]:
        warning_timer = asyncio.get_running_loop().call_later(
            _WARN_AFTER_S, logger.warning, "Kafka is slow or down; waiting"
        )
        try:
            with translate_kafka_errors("commit to Kafka"), translate_fencing_assertions():
                async with asyncio.timeout(WRITE_TIMEOUT_S):
                    await self._producer.begin_transaction()
                    # aiokafka commits even if the broker rejected a batch, so await every delivery first.
                    first_offsets = await self._send_outputs(outputs)
                    if offsets:
                        group_offsets = {
                            KafkaPartition(*partition): offset for partition, offset in offsets.items()
                        }
                        await self._producer.send_offsets_to_transaction(group_offsets, group)
                    await self._producer.commit_transaction()
                    return first_offsets
        finally:
            warning_timer.cancel()

    async def _send_outputs(self, outputs: Iterable[OutputBatch]) -> dict[TopicPartition, int]:
        outputs = [output for output in outputs if output.record_count]
        self._record_count += sum(output.record_count for output in outputs)
        batches_by_partition = await asyncio.to_thread(self._pack_outputs, outputs)
        if self._is_transactional:
            # A broker that is killed just after deciding a commit can complete it without writing markers, which
            # blocks `read_committed` consumers forever. Markers of the next commit end that transaction too.
            for partition in self._previous_partitions:
                add_partition_to_transaction(self._producer, partition)
            self._previous_partitions = list(batches_by_partition)
        first_offsets = await _gather_all(
            self._send_to_partition(partition, batches) for partition, batches in batches_by_partition.items()
        )
        return dict(zip(batches_by_partition, first_offsets, strict=True))

    def _pack_outputs(self, outputs: list[OutputBatch]) -> dict[TopicPartition, list[PackedBatch]]:
        now_ms = time.time_ns() // 1_000_000
        batches_by_partition: dict[TopicPartition, list[PackedBatch]] = defaultdict(list)
        for output in outputs:
            batches_by_partition[output.topic_partition] += pack_batches(
                *output.to_string_arrays(), now_ms, is_transactional=self._is_transactional
            )
        return batches_by_partition

    async def _send_to_partition(self, partition: TopicPartition, batches: list[PackedBatch]) -> int:
        """Send `batches` in order, wait for their delivery, and return the offset of the first record."""
        topic, number = partition
        deliveries = [
            await self._producer.send_batch(BatchBuilderAdapter(batch), topic, partition=number)
            for batch in batches
        ]
        return int((await _gather_all(deliveries))[0].offset)


async def _gather_all(awaitables: Iterable[Any]) -> list[Any]:
    """Return the results of `awaitables`. Raise the first error only after all of them have finished."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
