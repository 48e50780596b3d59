"""Make a replay reject the same future-dated events as the live run did."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

import msgspec
import numpy as np

from stream.broker.base import Broker
from stream.common.time import to_microseconds
from stream.events.validation.error_messages import IN_THE_FUTURE
from stream.protocol.dead_letters import DeadLetter
from stream.protocol.records import RecordBatch, TopicPartition


class OriginalReceiptTimes:
    """The receipt times of the records that were rejected as future-dated, by partition and offset.

    A record from a producer with a fast clock would be accepted once its timestamp has passed, unless it is
    validated against its original receipt time.
    """

    def __init__(self, received_ms: Mapping[TopicPartition, dict[int, int]]) -> None:
        self._offsets_and_times = {
            partition: np.array(sorted(times_by_offset.items())).T
            for partition, times_by_offset in received_ms.items()
        }

    @classmethod
    async def read_from_dead_letters(cls, broker: Broker) -> OriginalReceiptTimes:
        received_ms: dict[TopicPartition, dict[int, int]] = defaultdict(dict)
        decoder, reason = msgspec.json.Decoder(DeadLetter), IN_THE_FUTURE.encode()
        async for batch in broker.read_batches(TopicPartition(broker.names.qualify_name("dead-letters"), 0)):
            for record in batch.values.to_bytes():
                if reason in record:
                    dead_letter = decoder.decode(record)
                    partition = TopicPartition(dead_letter.topic, dead_letter.partition)
                    received_us = to_microseconds(datetime.fromisoformat(dead_letter.received))
                    received_ms[partition][dead_letter.offset] = received_us // 1000
        return cls(received_ms)

    def restore_times(self, batch: RecordBatch) -> RecordBatch:
        """Return `batch` with the original receipt time as the timestamp of each such record."""
        if batch.topic_partition not in self._offsets_and_times:
            return batch
        offsets, received_ms = self._offsets_and_times[batch.topic_partition]
        indexes = offsets.searchsorted(batch.offsets).clip(max=len(offsets) - 1)
        return batch._replace(
            times_ms=np.where(offsets[indexes] == batch.offsets, received_ms[indexes], batch.times_ms)
        )
