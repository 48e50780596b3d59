"""The pipeline: five Faust agents, and the Faust services that feed them.

    input topics -> route -> shards -> track -> transitions
                                         |
                                      tallies -> count -> Cassandra
                                                   |
                                                 refit -> models -> simulate -> forecasts

Each agent takes a batch, processes it and commits the result. The agents run as long as the worker. The services
own the consumers and run for one session, in which the worker owns a fixed set of shards. An agent's failure is
raised in its service and ends the session, and the next session resumes from the last commit.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from itertools import chain
from typing import Any

from stream.agents.leader.alert_service import AlertService
from stream.agents.leader.count_service import CountJob, CountService
from stream.agents.leader.refit import RefitJob, RefitService
from stream.agents.leader.simulate import SimulateJob, SimulateService
from stream.agents.leader.webhook import WebhookService
from stream.agents.route.service import RouteJob, RouteService
from stream.agents.session import SessionMaintenanceService, WorkerSession
from stream.agents.supervision import SupervisedService
from stream.agents.track.service import TrackJob, TrackService
from stream.agents.track.stage import LoadedShards
from stream.client.faust_channel import AgentChannel, ChannelApp, Delivery
from stream.common.async_tasks import run_concurrently, run_in_background
from stream.config.settings import Settings
from stream.protocol.records import OutputBatch
from stream.store.base import Store

logger = logging.getLogger(__name__)


async def route(deliveries: AsyncIterable[Delivery[RouteJob]]) -> None:
    """Decode input records and send each event to its person's shard, atomically with the input offsets."""
    executor = _SerialExecutor()
    async for delivery in deliveries:
        async with delivery.acknowledge() as (session, stage, batch):
            outputs = await executor.run(stage.route_batch, batch)
            if session.metadata.erasure_requests:
                outputs = [await _redact_output(session, output) for output in outputs]
            checkpoints, group_offsets = stage.create_checkpoints(batch)
            if outputs or checkpoints:
                await session.commit("route", outputs, checkpoints, group_offsets)


async def track(deliveries: AsyncIterable[Delivery[TrackJob]]) -> None:
    """Update each person's state, and emit transitions and aggregates atomically with the checkpoints."""
    executor = _SerialExecutor()
    async for delivery in deliveries:
        async with delivery.acknowledge() as (session, stage, batch):
            outputs_by_shard = await executor.run(stage.process_batch, batch)
            if checkpoints := stage.create_checkpoints(batch, outputs_by_shard):
                first_offsets = await session.commit("track", chain(*outputs_by_shard.values()), checkpoints)
                session.schedule_trim(stage.get_trim_offsets(checkpoints, first_offsets))


async def count(deliveries: AsyncIterable[Delivery[CountJob]]) -> None:
    """Write the shards' aggregates to the store, and reconcile the counter tables with them."""
    executor = _SerialExecutor()
    async for delivery in deliveries:
        async with delivery.acknowledge() as (store_writer, batches, catalog, is_caught_up):
            await executor.run(store_writer.write_batches, batches, catalog, is_caught_up=is_caught_up)


async def refit(deliveries: AsyncIterable[Delivery[RefitJob]]) -> None:
    """Fit each funnel's model to the aggregates, and publish it."""
    executor = _SerialExecutor()
    async for delivery in deliveries:
        async with delivery.acknowledge() as (refitter, shard_rows, producer):
            outputs = await _isolate_model_failure("refit", executor.run(refitter.refit_models, shard_rows))
            await producer.send_batches(outputs)


async def simulate(deliveries: AsyncIterable[Delivery[SimulateJob]]) -> None:
    """Publish a forecast for each new model, and a response to each simulation request."""
    executor = _SerialExecutor()
    async for delivery in deliveries:
        async with delivery.acknowledge() as (processor, batches, producer):
            outputs = await _isolate_model_failure(
                "simulate", executor.run(processor.process_batches, batches)
            )
            await producer.send_batches(outputs)


class WorkerApp(ChannelApp):
    """The Faust app of one worker process."""

    def __init__(self, settings: Settings, store: Store) -> None:
        super().__init__("funnelstream", settings.cache_directory)
        self._store = store
        self._route_channel = self._add_agent(route)
        self._track_channel = self._add_agent(track)
        self._count_channel = self._add_agent(count)
        self._refit_channel = self._add_agent(refit)
        self._simulate_channel = self._add_agent(simulate)
        self._refit_requested = asyncio.Event()

        # The timer belongs to the app, so that frequent rebalances do not postpone a refit forever.
        @self.timer(settings.refit_every.total_seconds(), name="refit")  # type: ignore[untyped-decorator]
        async def request_refit() -> None:
            self._refit_requested.set()

    async def run_session(self, session: WorkerSession, loaded_shards: LoadedShards) -> None:
        """Run the services of `session` until it finishes. If one fails, stop the others and raise its error."""
        background_services: list[SupervisedService] = [SessionMaintenanceService(session)]
        if session.is_leader:
            background_services += self._create_leader_services(session)
        async with run_in_background(*(service.run() for service in background_services)):
            await run_concurrently(
                RouteService(session, self._route_channel).run(),
                TrackService(session, self._track_channel, loaded_shards).run(),
            )

    def _create_leader_services(self, session: WorkerSession) -> list[SupervisedService]:
        count_service = CountService(session, self._count_channel, self._store)
        services: list[SupervisedService] = [count_service]
        if session.context.is_live:
            services += [
                RefitService(session, self._refit_channel, count_service, self._refit_requested),
                SimulateService(session, self._simulate_channel),
                AlertService(session, count_service),
            ]
            if webhook_url := session.settings.alert_webhook:
                services.append(WebhookService(session.broker, webhook_url))
        return services

    def _add_agent[Job](
        self, function: Callable[[AsyncIterable[Delivery[Job]]], Awaitable[None]]
    ) -> AgentChannel[Job]:
        channel: AgentChannel[Job] = AgentChannel(self)
        self.agent(channel.faust_channel, name=function.__name__)(function)
        return channel


class _SerialExecutor:
    """Run an agent's blocking calls off the event loop, which must stay free for heartbeats and commits.

    A running call cannot be cancelled, so the next call waits for it: two sessions must never increment
    counters at once. The threads are those of the loop's default executor, which `asyncio.run` joins.
    """

    def __init__(self) -> None:
        self._last_call: asyncio.Future[Any] | None = None

    async def run[**Parameters, Result](
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        if self._last_call:
            await asyncio.wait([self._last_call])
            if error := self._last_call.exception():
                logger.debug("a call of a cancelled batch failed: %r", error)
        call = asyncio.get_running_loop().run_in_executor(None, partial(function, *args, **kwargs))
        self._last_call = call
        # Unlike a direct await, this leaves `call` pending if the batch is cancelled.
        await asyncio.wait([call])
        self._last_call = None
        return call.result()


async def _redact_output(session: WorkerSession, output: OutputBatch) -> OutputBatch:
    """Return an `output` of `route` without the dead letters of erased people."""
    if output.topic_partition != session.context.get_shared_partition("dead-letters"):
        return output
    records = output.to_string_arrays()[0].to_bytes()
    return output._replace(
        values=await asyncio.to_thread(session.metadata.erasure_filter.redact_dead_letters, records)
    )


async def _isolate_model_failure(agent_name: str, outputs: Awaitable[list[OutputBatch]]) -> list[OutputBatch]:
    """Return the result of `outputs`, or log its error and return none: a model must not stop the counting."""
    try:
        return await outputs
    except Exception:
        logger.exception("%s failed", agent_name)
        return []
