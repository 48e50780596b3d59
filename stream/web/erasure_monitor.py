"""Follow the erasure requests, so that the server neither stores nor serves the records of erased people."""

import asyncio
import logging

from stream.admin.erasure.completion import ensure_workers, erase_raw_records, wait_until_purged
from stream.broker.catalog_repository import find_catalog, get_catalog_partition, read_catalog
from stream.client.erasure_filter import ErasureFilter
from stream.client.progress import has_workers
from stream.client.shard_queries import read_erasure_requests
from stream.common.async_tasks import run_concurrently
from stream.errors import FunnelstreamError
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from stream.web.context import ServerContext

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.2
_FETCH_TIMEOUT_S = 1
_RETRY_DELAY_S = 2


class ErasureMonitor:
    """Keeps `erasure_filter` current. On a data directory, it also completes every request."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        # None until there is a request.
        self.erasure_filter: ErasureFilter | None = None

    @property
    def request_count(self) -> int:
        return len(self.erasure_filter.tombstones.requests) if self.erasure_filter else 0

    async def poll(self) -> bool:
        """Update `erasure_filter`, and return whether a worker has created the catalog."""
        catalog = await find_catalog(self._context.broker)
        if catalog and (requests := await read_erasure_requests(self._context.broker)):
            self.erasure_filter = ErasureFilter(catalog, requests)
        return catalog is not None

    async def run(self) -> None:
        """Run until cancelled."""
        await run_concurrently(self._follow_requests(), self._complete_requests())

    async def _follow_requests(self) -> None:
        broker = self._context.broker
        partitions = get_catalog_partition(broker), TopicPartition(broker.names.qualify_name("forgotten"), 0)
        while True:
            try:
                if await self.poll():
                    async with broker.open_consumer(dict.fromkeys(partitions, 0)) as consumer:
                        while True:
                            if await consumer.fetch_batches(_FETCH_TIMEOUT_S):
                                await self.poll()
            except FunnelstreamError as error:
                # `PipelineMonitor` reports an unreadable broker.
                logger.debug("cannot read the erasure requests: %s", error)
            await asyncio.sleep(_RETRY_DELAY_S)

    async def _complete_requests(self) -> None:
        completed_count = 0
        while self._context.settings.is_embedded:
            await asyncio.sleep(_POLL_INTERVAL_S)
            try:
                if completed_count < self.request_count:
                    completed_count = await self._complete_pending_requests()
            except (FunnelstreamError, OSError) as error:
                logger.warning("cannot complete an erasure: %s; retrying in %d s", error, _RETRY_DELAY_S)
                await asyncio.sleep(_RETRY_DELAY_S)

    async def _complete_pending_requests(self) -> int:
        """Complete the requests that no server has, and return the number of completed requests.

        This repeats the work of a `forget` command that finishes, and so erases the records that were being
        posted while it ran.
        """
        settings, broker, store = self._context.settings, self._context.broker, self._context.store
        # The count is in the log, so that a restored backup has its own.
        partition = TopicPartition(broker.names.qualify_name("forgotten-completed"), 0)
        await broker.create_topics([TopicSpec(partition.topic, 1)])
        last_records = await broker.read_records(partition, (await broker.get_offset_range(partition))[-1:])
        completed_count = int(last_records[0]) if last_records else 0
        catalog = await read_catalog(broker)
        # Until the server's worker has started, a temporary one would take its shards.
        if completed_count >= self.request_count or not await has_workers(broker, catalog.live_number):
            return completed_count
        async with ensure_workers(settings, broker, store, catalog):
            purged = await wait_until_purged(broker, store, catalog)
        await erase_raw_records(settings, broker, store, catalog, purged)
        await broker.send_batches(OutputBatch(partition, [b"%d" % len(purged.requests)]))
        logger.info("the erasure requests are complete")
        return len(purged.requests)
