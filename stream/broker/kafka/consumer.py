"""A Kafka consumer that reads committed records from explicit offsets into columnar batches."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import errors

from stream.broker.base import Consumer, OffsetOutOfRangeError
from stream.broker.kafka.aiokafka_compat import FetchClient, PartitionResponse
from stream.broker.kafka.connections import translate_kafka_errors
from stream.broker.kafka.record_batch import unpack_batches
from stream.errors import ServerError
from stream.protocol.records import RecordBatch, TopicPartition

logger = logging.getLogger(__name__)

# How long the broker delays a fetch that finds no records.
_LONG_POLL_MS = 2_000
_RETRY_DELAY_S = 0.2
_WARN_AFTER_S = 5
# A failure that lasts this long is not a leader change, so it is raised to the caller.
_RETRY_TIMEOUT_S = 30
_MIN_PARTITION_FETCH_BYTES = 2**16
# Smaller responses are decoded on the event loop.
_MIN_THREADED_DECODE_BYTES = 2**16


class _FetchResult(NamedTuple):
    batch: RecordBatch
    next_offset: int
    end_offset: int


class KafkaConsumer(Consumer):
    """Keeps at most one fetch in flight per partition, grouped into one request per leader."""

    def __init__(
        self, client: FetchClient, positions: Mapping[TopicPartition, int], fetch_bytes: int
    ) -> None:
        super().__init__(positions)
        self._client, self._fetch_bytes = client, fetch_bytes
        self._active_partitions = deque(positions)
        self._pending_fetches: dict[asyncio.Task[list[_FetchResult]], list[TopicPartition]] = {}
        self._failing_since_s: dict[TopicPartition, float] = {}
        self._has_warned = False

    @property
    def verifies_topic_ids(self) -> bool:
        return not self._client.has_fetched_by_name

    def pause_partition(self, partition: TopicPartition) -> None:
        with suppress(ValueError):
            self._active_partitions.remove(partition)

    def close(self) -> None:
        for task in self._pending_fetches:
            if not task.cancel():
                # Retrieve the exception, so that asyncio does not log it.
                task.exception()

    async def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        self._start_fetches()
        if not self._pending_fetches:
            await asyncio.sleep(timeout_s)
            return []
        await asyncio.wait(self._pending_fetches, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        batches = []
        for task in [task for task in self._pending_fetches if task.done()]:
            del self._pending_fetches[task]
            for batch, next_offset, end_offset in task.result():
                self.positions[batch.topic_partition] = next_offset
                self.end_offsets[batch.topic_partition] = end_offset
                if len(batch.offsets):
                    batches.append(batch)
        # Prefetch while the caller processes these batches, but only with a backlog: otherwise it would be stale.
        if any(map(self.has_lag, self._active_partitions)):
            self._start_fetches()
        return batches

    def _start_fetches(self) -> None:
        in_flight = {partition for partitions in self._pending_fetches.values() for partition in partitions}
        partitions_by_leader: dict[int | None, list[TopicPartition]] = defaultdict(list)
        # A full response omits the partitions that were requested last, so rotate the order to avoid starvation.
        self._active_partitions.rotate(len(self._active_partitions) // 2 | 1)
        for partition in self._active_partitions:
            if partition not in in_flight:
                partitions_by_leader[self._client.get_leader(partition)].append(partition)
        for leader, partitions in partitions_by_leader.items():
            self._pending_fetches[asyncio.create_task(self._fetch_from_leader(leader, partitions))] = (
                partitions
            )

    async def _fetch_from_leader(
        self, leader: int | None, partitions: list[TopicPartition]
    ) -> list[_FetchResult]:
        lagging_count = max(1, sum(map(self.has_lag, self._active_partitions)))
        has_end_offsets = all(partition in self.end_offsets for partition in partitions)
        with translate_kafka_errors("read from Kafka"):
            try:
                if leader is None or leader < 0:
                    raise errors.LeaderNotAvailableError(partitions[0].topic)
                responses = await self._client.fetch_partitions(
                    leader,
                    {partition: self.positions[partition] for partition in partitions},
                    max_wait_ms=_LONG_POLL_MS if has_end_offsets else 0,
                    max_bytes=2 * self._fetch_bytes,
                    max_partition_bytes=max(_MIN_PARTITION_FETCH_BYTES, self._fetch_bytes // lagging_count),
                )
            except errors.KafkaError as error:
                await self._handle_failures(dict.fromkeys(partitions, error))
                return []
            successes, failures = {}, {}
            for partition, response in responses.items():
                if response.error_code:
                    failures[partition] = errors.for_code(response.error_code)(partition)
                else:
                    successes[partition] = response
                    self._failing_since_s.pop(partition, None)
            self._has_warned &= bool(self._failing_since_s)
            if failures:
                await self._handle_failures(failures)
            if sum(len(response.records) for response in successes.values()) < _MIN_THREADED_DECODE_BYTES:
                return self._decode_responses(successes)
            return await asyncio.to_thread(self._decode_responses, successes)

    def _decode_responses(self, responses: dict[TopicPartition, PartitionResponse]) -> list[_FetchResult]:
        return [
            _FetchResult(*unpack_batches(partition, records, self.positions[partition], aborted), end_offset)
            for partition, (_, end_offset, aborted, records) in responses.items()
            if records or self.end_offsets.get(partition) != end_offset
        ]

    async def _handle_failures(self, failures: Mapping[TopicPartition, Any]) -> None:
        """Raise if any of `failures` is fatal or has lasted too long. Otherwise prepare for a retry."""
        for partition, error in failures.items():
            if isinstance(error, errors.OffsetOutOfRangeError):
                raise OffsetOutOfRangeError(
                    f"Kafka no longer has offset {self.positions[partition]} of {partition.topic}, "
                    f"partition {partition.partition}, which had not been read"
                )
            failure_duration_s = time.monotonic() - self._failing_since_s.setdefault(
                partition, time.monotonic()
            )
            if not error.retriable or failure_duration_s > _RETRY_TIMEOUT_S:
                raise ServerError(f"cannot read {partition.topic} from Kafka: {error}")
            if failure_duration_s > _WARN_AFTER_S and not self._has_warned:
                self._has_warned = True
                logger.warning("cannot read %s from Kafka: %s; retrying", partition.topic, error)
        await asyncio.sleep(_RETRY_DELAY_S)
        await self._client.refresh_metadata()
