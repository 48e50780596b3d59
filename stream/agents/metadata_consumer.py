"""Consume the two topics that every worker needs in full: the catalog and the erasure requests."""

import asyncio
import logging

from msgspec.structs import replace

from stream.agents.supervision import SupervisedService
from stream.broker.base import Broker
from stream.broker.catalog_repository import get_catalog_partition, select_valid_revisions, try_update_catalog
from stream.client.erasure_filter import ErasureFilter
from stream.common.time import get_current_time_us
from stream.engine.erasure import TOMBSTONE_FORMAT, ErasureRequest
from stream.errors import StateError
from stream.protocol import codec
from stream.protocol.catalog import Catalog
from stream.protocol.records import TopicPartition

logger = logging.getLogger(__name__)

_FETCH_TIMEOUT_S = 0.5
_EXPIRY_POLL_INTERVAL_S = 1


class MetadataConsumer:
    """The latest catalog and all erasure requests, kept current by `consume_updates`."""

    def __init__(self, broker: Broker, catalog: Catalog) -> None:
        self._broker = broker
        self._erasure_partition = TopicPartition(broker.names.qualify_name("forgotten"), 0)
        self._positions = {get_catalog_partition(broker): 0, self._erasure_partition: 0}
        self.catalog = catalog
        self.erasure_requests: list[ErasureRequest] = []
        # The filter of `erasure_requests` under `catalog`. It is replaced whenever either changes.
        self.erasure_filter = ErasureFilter(catalog, [])

    async def consume_updates(self) -> None:
        """Run until cancelled. A later call resumes from the same positions."""
        async with self._broker.open_consumer(self._positions) as consumer:
            while True:
                for batch in await consumer.fetch_batches(_FETCH_TIMEOUT_S):
                    records = batch.values.to_bytes()
                    if batch.topic_partition == self._erasure_partition:
                        self.erasure_requests += [
                            codec.decode_record(record, ErasureRequest, TOMBSTONE_FORMAT)
                            for record in records
                        ]
                    elif revisions := select_valid_revisions(records, self.catalog.revision):
                        self.catalog = revisions[-1]
                    self.erasure_filter = ErasureFilter(self.catalog, list(self.erasure_requests))
                self._positions = dict(consumer.positions)

    async def catch_up(self) -> None:
        """Wait until `consume_updates`, which must be running, has read every record written so far.

        Raise `StateError` if records have been deleted from either topic.
        """
        offset_ranges = await self._broker.get_offset_ranges(self._positions)
        for partition, offset_range in offset_ranges.items():
            if offset_range.start:
                raise StateError(
                    f"the records before offset {offset_range.start} were deleted from {partition.topic}, "
                    "which requires unlimited retention"
                )
        for partition, offset_range in offset_ranges.items():
            while self._positions[partition] < offset_range.stop:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


class MetadataService(SupervisedService):
    """Keep `metadata` current, and undo the pause that an abandoned cutover leaves in the catalog."""

    def __init__(self, broker: Broker, metadata: MetadataConsumer) -> None:
        super().__init__()
        self._broker = broker
        self._metadata = metadata

    @SupervisedService.task
    async def _consume_updates(self) -> None:
        await self._metadata.consume_updates()

    @SupervisedService.timer(_EXPIRY_POLL_INTERVAL_S)
    async def _remove_expired_stop_offsets(self) -> None:
        catalog = self._metadata.catalog
        generation = catalog.get_generation()
        stop_offsets = generation.stop_offsets
        if stop_offsets and stop_offsets.expires_us and stop_offsets.expires_us < get_current_time_us():
            logger.warning("a replay paused the workers for a switch and did not finish; resuming")
            await try_update_catalog(
                self._broker, catalog.with_generation(replace(generation, stop_offsets=None))
            )
