"""Feed the `route` agent from the input topics, or from the archive where they have expired."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from stream.agents.route.archive_reader import ArchiveReader
from stream.agents.route.archiver import Archiver
from stream.agents.route.live_checks import create_live_check_runner
from stream.agents.route.receipt_times import OriginalReceiptTimes
from stream.agents.route.recreated_topics import reconcile_topic_epochs
from stream.agents.route.stage import RouteBatch, RouteStage
from stream.agents.session import FETCH_TIMEOUT_S, WorkerSession
from stream.agents.supervision import SupervisedService
from stream.broker.base import Consumer, TopicIdReader
from stream.client.faust_channel import AgentChannel
from stream.common.async_tasks import run_in_background
from stream.common.throttle import Throttle
from stream.protocol.checkpoints import decode_route_state
from stream.protocol.partitioning import compute_input_group
from stream.protocol.records import TopicPartition
from stream.store.archive import Archive

# Compressed bytes per partition. Larger fetches cost memory and gain no throughput.
_FETCH_BYTES = 2**21
_TOPIC_CHECK_INTERVAL_S = 2


class RouteJob(NamedTuple):
    session: WorkerSession
    stage: RouteStage
    batch: RouteBatch


class RouteService(SupervisedService):
    """Consume the input groups of `session` until it finishes, and archive them if an archive is set."""

    def __init__(self, session: WorkerSession, channel: AgentChannel[RouteJob]) -> None:
        super().__init__()
        self._session = session
        self._channel = channel

    @SupervisedService.task
    async def _consume_inputs(self) -> None:
        session = self._session
        async with session.broker.open_topic_id_reader(session.context.generation.inputs) as read_topic_ids:
            await self._route_inputs(read_topic_ids)

    async def _route_inputs(self, read_topic_ids: TopicIdReader) -> None:
        session, settings, context = self._session, self._session.settings, self._session.context
        states = {
            input_group: decode_route_state(session.ownership.initial_states[input_group, "route"])
            for input_group in session.shards
        }
        partitions = [
            partition
            for partition in session.input_partitions
            if compute_input_group(partition, context.rules.shards) in states
        ]
        live_checks = None
        if settings.live_recipe:
            live_checks = await asyncio.to_thread(create_live_check_runner, settings, context.rules)
        topic_ids = await read_topic_ids()
        available_offsets = await session.broker.get_offset_ranges(partitions)
        catalog, states = await reconcile_topic_epochs(session, states, topic_ids, available_offsets)
        stage = RouteStage(
            context,
            states,
            available_offsets,
            uses_wall_clock=settings.clock == "wall",
            live_checks=live_checks,
        )

        archive = Archive(settings.archive, context.token, catalog.topic_epochs) if settings.archive else None
        archiver = None
        if archive and context.is_live and partitions:
            planned_files = [file for state in states.values() for file in state.planned_files]
            archiver = Archiver(session, archive, partitions, planned_files)
        async with (
            self._open_source(stage, available_offsets, archive, topic_ids) as source,
            run_in_background(*([archiver.run()] if archiver else [])),
        ):
            await self._submit_batches(stage, source, archiver, read_topic_ids, topic_ids)

    @asynccontextmanager
    async def _open_source(
        self,
        stage: RouteStage,
        available_offsets: Mapping[TopicPartition, range],
        archive: Archive | None,
        topic_ids: Mapping[str, str],
    ) -> AsyncIterator[Consumer | ArchiveReader]:
        """Yield an archive reader if any position has expired, or else a consumer. A session uses only one."""
        session, positions = self._session, stage.start_positions
        stopped_partitions = stage.find_stopped_partitions(positions)
        broker_start_offsets = {
            partition: offset_range.start
            for partition, offset_range in available_offsets.items()
            if positions[partition] < offset_range.start and partition not in stopped_partitions
        }
        if broker_start_offsets:
            context = session.context
            skip_gaps = session.settings.skip_expired if context.is_live else context.generation.allows_gaps
            yield ArchiveReader(archive, positions, broker_start_offsets, skip_gaps=skip_gaps)
            return
        async with session.broker.open_consumer(positions, _FETCH_BYTES, topic_ids) as consumer:
            # Pause before the first fetch, because a stop offset may itself have expired.
            for partition in stopped_partitions:
                consumer.pause_partition(partition)
            yield consumer

    async def _submit_batches(
        self,
        stage: RouteStage,
        source: Consumer | ArchiveReader,
        archiver: Archiver | None,
        read_topic_ids: TopicIdReader,
        topic_ids: Mapping[str, str],
    ) -> None:
        session = self._session
        receipt_times = (
            OriginalReceiptTimes({})
            if session.context.is_live
            else await OriginalReceiptTimes.read_from_dead_letters(session.broker)
        )
        topic_check_throttle = Throttle(_TOPIC_CHECK_INTERVAL_S, cooldown_factor=0)
        verified_progress = None
        while await session.wait_for_next_batch("route"):
            record_batches = list(
                map(receipt_times.restore_times, await source.fetch_batches(FETCH_TIMEOUT_S))
            )
            lagging_partitions = set(filter(source.has_lag, source.positions))
            planned_files = archiver.get_planned_files() if archiver else None
            batch = stage.prepare_batch(record_batches, source.positions, lagging_partitions, planned_files)
            for partition in stage.find_stopped_partitions(batch.positions):
                source.pause_partition(partition)
            # The archiver fetches by name, as does a consumer of an old broker, so those may read a recreated topic.
            is_fetched_by_id = isinstance(source, Consumer) and source.verifies_topic_ids
            progress = None if is_fetched_by_id else batch.positions, planned_files
            if progress != verified_progress or topic_check_throttle.is_due():
                with topic_check_throttle.measure_run():
                    if await read_topic_ids() != topic_ids:
                        session.request_end()
                        return
                verified_progress = progress
            await self._channel.submit(RouteJob(session, stage, batch))
            if archiver and planned_files:
                archiver.confirm_committed(planned_files)
            if isinstance(source, ArchiveReader) and source.is_finished:
                session.request_end()
