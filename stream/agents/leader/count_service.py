"""Feed the `count` agent from the `tallies` topic, and serve audit requests."""

import asyncio
import logging
from contextlib import suppress
from typing import NamedTuple

from stream.agents.leader.store_writer import StoreWriter
from stream.agents.session import FETCH_TIMEOUT_S, WorkerSession
from stream.agents.supervision import SupervisedService
from stream.broker.base import OffsetOutOfRangeError
from stream.client.faust_channel import AgentChannel
from stream.client.shard_queries import query_shards
from stream.errors import ServerError
from stream.protocol.audit import AuditRequest, decode_audit_message, encode_audit_message
from stream.protocol.catalog import Catalog
from stream.protocol.queries import REPUBLISH_QUERY
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition
from stream.store.base import Store

logger = logging.getLogger(__name__)

# Shards publish at different times, and a store write costs about the same for one shard as for all.
_BATCH_INTERVAL_S = 0.25
_AUDIT_FETCH_TIMEOUT_S = 5
_AUDIT_POLL_INTERVAL_S = 0.2
_REPUBLISH_POLL_INTERVAL_S = 0.25


class CountJob(NamedTuple):
    store_writer: StoreWriter
    batches: list[RecordBatch]
    catalog: Catalog
    is_caught_up: bool


class CountService(SupervisedService):
    """Consume the aggregates of every shard into `row_cache`, which the other leader services read."""

    def __init__(self, session: WorkerSession, channel: AgentChannel[CountJob], store: Store) -> None:
        super().__init__()
        self._session = session
        self._channel = channel
        self._store_writer = StoreWriter(session.context, store)
        self.row_cache = self._store_writer.row_cache
        # Set once `row_cache` has everything that was published before the session began.
        self.caught_up = asyncio.Event()

    async def on_stop(self) -> None:
        self._store_writer.is_closed = True

    @SupervisedService.task
    async def _consume_aggregates(self) -> None:
        context = self._session.context
        partitions = [
            context.get_internal_partition("tallies", shard) for shard in range(context.rules.shards)
        ]
        while True:
            # A shard trims only up to a full publication, so after a trim the consumer can restart from there.
            with suppress(OffsetOutOfRangeError):
                await self._submit_batches(partitions)
            self.row_cache.discard_incomplete_publications()

    async def _submit_batches(self, partitions: list[TopicPartition]) -> None:
        session = self._session
        offset_ranges = await session.broker.get_offset_ranges(partitions)
        start_offsets = {partition: offsets.start for partition, offsets in offset_ranges.items()}
        async with session.broker.open_consumer(start_offsets) as consumer:
            while True:
                await session.wait_for_next_batch("count", _BATCH_INTERVAL_S)
                batches = await consumer.fetch_batches(2 * FETCH_TIMEOUT_S)
                is_caught_up = all(
                    consumer.positions[partition] >= offsets.stop
                    for partition, offsets in offset_ranges.items()
                )
                await self._channel.submit(
                    CountJob(self._store_writer, batches, session.metadata.catalog, is_caught_up)
                )
                if is_caught_up:
                    self.caught_up.set()

    @SupervisedService.timer(_REPUBLISH_POLL_INTERVAL_S)
    async def _send_republish_requests(self) -> None:
        session, pending_requests = self._session, self._store_writer.verifier.republish_requests
        if not (requests := pending_requests.copy()):
            return
        arguments = {shard: b"%d" % version for shard, version in requests.items()}
        try:
            await query_shards(session.broker, session.context.generation, REPUBLISH_QUERY, arguments)
        except ServerError as error:
            logger.warning("cannot request a full publication of the aggregates: %s; retrying", error)
            return
        for shard, version in requests.items():
            if pending_requests[shard] == version:
                del pending_requests[shard]

    @SupervisedService.task
    async def _serve_audits(self) -> None:
        broker, context = self._session.broker, self._session.context
        partition, last_audit_id = context.get_shared_partition("audits"), None
        end_offset = (await broker.get_offset_ranges([partition]))[partition].stop
        async with broker.open_consumer({partition: end_offset}) as consumer:
            while True:
                for batch in await consumer.fetch_batches(_AUDIT_FETCH_TIMEOUT_S):
                    for message in map(decode_audit_message, batch.values.to_bytes()):
                        # The client repeats its request until it has a response.
                        if (
                            isinstance(message, AuditRequest)
                            and message.generation == context.generation.number
                            and message.id != last_audit_id
                        ):
                            last_audit_id = message.id
                            await broker.send_batches(
                                OutputBatch(partition, [await self._run_audit(message.id)])
                            )

    async def _run_audit(self, audit_id: str) -> bytes:
        """Return the encoded response, once the `count` agent has audited the store between two writes."""
        self._store_writer.request_audit(audit_id)
        while (response := self._store_writer.audit_response) is None:  # noqa: ASYNC110
            await asyncio.sleep(_AUDIT_POLL_INTERVAL_S)
        return encode_audit_message(response)
