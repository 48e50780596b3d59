"""Write posted records to the broker with group commit: requests that arrive during one write share the next.

Invalid records are written too, so that `route` dead-letters and counts them as it does for any producer. They are
validated here only to build the response. The records of erased people get the same response, but are not written.
"""

import asyncio
import logging
import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from stream.broker.base import Broker, Producer
from stream.columnar.string_array import StringArray
from stream.common.time import get_current_time_us
from stream.errors import ServerError
from stream.events.decode import Decoder
from stream.events.transform_decoder import create_decoder
from stream.events.validation.field_errors import FieldError, InvalidValues, summarize_invalid_values
from stream.events.validation.pipeline import Rejection
from stream.protocol.records import OutputBatch, TopicPartition
from stream.web.asgi_responses import build_retry_error
from stream.web.erasure_monitor import ErasureMonitor
from stream.web.ingest.body_parsing import parse_native_body
from stream.web.ingest.segment_api import parse_segment_body
from stream.web.pipeline_monitor import PipelineMonitor

logger = logging.getLogger(__name__)

# Limits the total size of the bodies that are being received or are waiting to be written.
MAX_QUEUED_BYTES = 256 * 2**20
# Only bodies of up to `_SMALL_BODY_BYTES` may use the last quarter, so that large uploads cannot starve them.
_SMALL_BODY_BYTES = 2**20
# Parsing less than this is faster than handing it to a thread.
MIN_THREADED_BYTES = 2**16
# A group takes no further request once it has this many records.
_TARGET_GROUP_RECORDS = 20_000
_RETRY_DELAY_S = 1
# The server reports that it is not ready for this long after a failed write. Writes are still attempted.
_UNREADY_DURATION_S = 5


class WriteResult(NamedTuple):
    rejections: list[Rejection]
    field_errors: tuple[FieldError, ...] = ()


class _PendingWrite(NamedTuple):
    records: StringArray
    future: asyncio.Future[WriteResult]


class IngestQueue:
    """The requests that are waiting for the broker. `run` must be running for `write_records` to return."""

    def __init__(self, broker: Broker, monitor: PipelineMonitor, erasure_monitor: ErasureMonitor) -> None:
        self._broker = broker
        self._monitor = monitor
        self._erasure_monitor = erasure_monitor
        self._pending_writes: deque[_PendingWrite] = deque()
        self._has_pending_writes = asyncio.Event()
        self._decoder: Decoder | None = None
        self._decoder_rules_json = ""
        self._last_error_message = ""
        self._last_error_time_s = -math.inf
        self._group_count = 0
        self.queued_bytes = 0
        self.accepted_count = 0
        self.rejected_count = 0

    @property
    def unready_reason(self) -> str | None:
        """Why events cannot be ingested, or None if they can."""
        if self._decoder is None:
            return "ingestion is starting"
        if time.monotonic() - self._last_error_time_s < _UNREADY_DURATION_S:
            return "the log cannot be written to"
        return None

    def check_load(self) -> None:
        """Raise `HttpError` with status 429 if the pipeline's lag exceeds its limit."""
        if self._monitor.is_overloaded:
            message = f"the lag of {self._monitor.lag:,} events exceeds max_lag; retry shortly"
            raise build_retry_error(429, message, retry_after_s=1)

    @contextmanager
    def open_body_buffer(self) -> Iterator[BodyBuffer]:
        """Yield a buffer whose size counts towards `queued_bytes` until the context exits."""
        buffer = BodyBuffer(self)
        try:
            yield buffer
        finally:
            buffer.clear()

    async def write_records(self, records: StringArray) -> WriteResult:
        """Return the errors among `records` once all are durable. Raise `HttpError` if the write fails."""
        if not records.size:
            return WriteResult([])
        future: asyncio.Future[WriteResult] = asyncio.get_running_loop().create_future()
        self._pending_writes.append(_PendingWrite(records, future))
        self._has_pending_writes.set()
        return await future

    async def run(self) -> None:
        """Write queued requests until cancelled. The monitor must have been polled once."""
        await asyncio.to_thread(self._load_kernels)
        while True:
            try:
                async with self._broker.open_producer() as producer:
                    while not producer.needs_rotation:
                        await self._write_group(producer, await self._dequeue_group())
            except ServerError as error:
                if str(error) != self._last_error_message:
                    logger.error("%s; ingestion fails with status 503 until this is resolved", error)
                self._last_error_message, self._last_error_time_s = str(error), time.monotonic()
                _fail_writes(self._pending_writes)
                self._pending_writes.clear()
                await asyncio.sleep(_RETRY_DELAY_S)

    async def _dequeue_group(self) -> list[_PendingWrite]:
        while not self._pending_writes:
            self._has_pending_writes.clear()
            await self._has_pending_writes.wait()
        group, record_count = [], 0
        while self._pending_writes and record_count < _TARGET_GROUP_RECORDS:
            group.append(self._pending_writes.popleft())
            record_count += group[-1].records.size
        return group

    async def _write_group(self, producer: Producer, group: list[_PendingWrite]) -> None:
        try:
            partition = self._select_next_partition()
            records = StringArray.concat([write.records for write in group])
            # Live steps are user code of unknown cost, so they never run on the event loop.
            if len(records.data) < MIN_THREADED_BYTES and not self._monitor.settings.live_recipe:
                rejections, invalid_values = self._validate_records(records, partition.topic)
            else:
                rejections, invalid_values = await asyncio.to_thread(
                    self._validate_records, records, partition.topic
                )
            output = OutputBatch(partition, records)
            if erasure_filter := self._erasure_monitor.erasure_filter:
                output = await asyncio.to_thread(erasure_filter.filter_output, output)
            if output.record_count:
                await producer.send_batches([output])
        except BaseException:
            _fail_writes(group)
            raise
        if self._last_error_message:
            logger.info("ingestion has recovered")
            self._last_error_message, self._last_error_time_s = "", -math.inf
        self.accepted_count += records.size - len(rejections)
        self.rejected_count += len(rejections)
        _complete_writes(group, rejections, invalid_values)

    def _select_next_partition(self) -> TopicPartition:
        partitions = self._monitor.input_partitions
        self._group_count += 1
        return partitions[self._group_count % len(partitions)]

    def _load_kernels(self) -> None:
        """Load or compile the kernels, so that the first request does not wait for them."""
        samples = [parse_native_body(b"[{}]").records, parse_segment_body("track", b"{}").records]
        self._validate_records(StringArray.concat(samples), self._monitor.input_partitions[0].topic)

    def _validate_records(
        self, records: StringArray, topic: str
    ) -> tuple[list[Rejection], list[InvalidValues]]:
        """Return `Decoder.find_errors` of `records` under the rules of the live generation."""
        generation = self._monitor.live_generation
        decoder = self._decoder
        if decoder is None or self._decoder_rules_json != generation.rules_json:
            transform = self._monitor.settings.get_live_transform(generation.rules)
            decoder = create_decoder(generation.rules, transform, require_transform=False)
        received_us = np.full(records.size, get_current_time_us())
        errors = decoder.find_errors(records, received_us, topic)
        # Assigned last: `unready_reason` takes a decoder to mean that the kernels are loaded.
        self._decoder, self._decoder_rules_json = decoder, generation.rules_json
        return errors


class BodyBuffer:
    """The body of one request, accounted for in the `queued_bytes` of `queue`."""

    def __init__(self, queue: IngestQueue) -> None:
        self._queue = queue
        self.body = bytearray()

    def append(self, chunk: bytes) -> None:
        """Append `chunk`. Raise `HttpError` with status 429 if the queue has no capacity for it."""
        is_small = len(self.body) + len(chunk) <= _SMALL_BODY_BYTES
        max_bytes = MAX_QUEUED_BYTES if is_small else MAX_QUEUED_BYTES * 3 // 4
        if self._queue.queued_bytes + len(chunk) > max_bytes:
            raise build_retry_error(429, "the ingestion queue is full; retry shortly", retry_after_s=1)
        self._queue.queued_bytes += len(chunk)
        self.body += chunk

    def clear(self) -> None:
        self._queue.queued_bytes -= len(self.body)
        self.body.clear()


def _complete_writes(
    group: list[_PendingWrite], rejections: list[Rejection], invalid_values: list[InvalidValues]
) -> None:
    """Resolve each write with its share of the errors, reindexed from the group to the request."""
    start_indexes = [0, *accumulate(write.records.size for write in group)]
    rejections_by_write: list[list[Rejection]] = [[] for _ in group]
    for record_index, reason in rejections:
        write_index = bisect_right(start_indexes, record_index) - 1
        rejections_by_write[write_index].append(Rejection(record_index - start_indexes[write_index], reason))
    for write, write_rejections, (start, stop) in zip(
        group, rejections_by_write, pairwise(start_indexes), strict=True
    ):
        if not write.future.done():
            field_errors = summarize_invalid_values(
                values.select_records(start, stop) for values in invalid_values
            )
            write.future.set_result(WriteResult(write_rejections, field_errors))


def _fail_writes(writes: Iterable[_PendingWrite]) -> None:
    # The cause is omitted: it names paths and addresses, which a client with only the write key must not see.
    message = "the events could not be stored; send them again. The server's log has the cause"
    for write in writes:
        if not write.future.done():
            write.future.set_exception(build_retry_error(503, message, retry_after_s=5))
