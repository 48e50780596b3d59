"""Consume `transitions` in a user's Faust agent: committed records only, each at least once."""

import asyncio
import logging
import signal
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stream.broker.kafka.broker import KafkaBroker
from stream.broker.kafka.group_membership import KafkaGroupMembership
from stream.client.faust_channel import AgentChannel, ChannelApp, Delivery
from stream.common.async_tasks import run_in_background
from stream.common.backoff import ExponentialBackoff
from stream.config.loader import load_settings
from stream.errors import ServerError, SettingError
from stream.protocol.records import TopicPartition
from stream.protocol.transitions import Transition, decode_transition

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.2
_REJOIN_DELAY_S = 1
_INITIAL_RETRY_DELAY_S = 0.25
_MAX_RETRY_DELAY_S = 30
# Compressed bytes per partition.
_FETCH_BYTES = 2**16

TransitionsAgent = Callable[[AsyncIterable[list[Transition]]], Awaitable[None]]
_TransitionsChannel = AgentChannel[list[Transition]]
_TransitionsDelivery = Delivery[list[Transition]]


class TransitionsApp:
    """A Faust app whose agent receives batches of transitions. Processes with one `group` share the partitions.

    `settings` are those of the command line, such as `kafka`, `namespace` and `config`. The attribute `faust` is
    the underlying Faust app, for timers and tasks.
    """

    def __init__(self, group: str, **settings: Any) -> None:
        self._settings = load_settings(**settings)
        self._broker = KafkaBroker(self._settings)
        self._group = self._broker.names.qualify_name(group)
        self._topic = self._broker.names.qualify_name("transitions")
        self._data_directory = tempfile.TemporaryDirectory()
        self.faust = ChannelApp(group, Path(self._data_directory.name))
        self._channel: _TransitionsChannel | None = None
        self._stop_requested = asyncio.Event()

    def agent(self, function: TransitionsAgent) -> TransitionsAgent:
        """Register `function` as the app's only agent, and return it.

        A batch is acknowledged when the agent requests the next one. If the agent raises, it is restarted with
        the same batch.
        """
        if self._channel:
            raise SettingError("a TransitionsApp has one agent; create another app, with a different group")
        self._channel = AgentChannel(self.faust)

        async def supervise_agent(stream: AsyncIterable[_TransitionsDelivery]) -> None:
            deliveries = aiter(stream)
            async for delivery in deliveries:
                await _run_agent(function, delivery, deliveries)

        self.faust.agent(self._channel.faust_channel, name=function.__name__)(supervise_agent)
        return function

    def main(self) -> None:
        """Run until SIGINT or SIGTERM."""

        async def run_until_signal() -> None:
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, self.stop)
            await self.run()

        asyncio.run(run_until_signal())

    def stop(self) -> None:
        """Make `run` finish the current batch and return."""
        self._stop_requested.set()

    async def run(self) -> None:
        """Run until `stop` is called. Raise `SettingError` if no agent is registered."""
        if self._channel is None:
            raise SettingError("this TransitionsApp has no agent; decorate one with @app.agent")
        # Raises if the topic is missing, which the loop below would retry forever.
        await self._broker.list_partitions([self._topic])
        session_timeout_s = self._settings.session_timeout.total_seconds()
        async with self.faust.run_agents():
            while not self._stop_requested.is_set():
                try:
                    async with self._broker.join_group(
                        self._group, self._topic, session_timeout_s
                    ) as membership:
                        await self._consume_as_member(self._channel, membership)
                except ServerError as error:
                    logger.warning("%s; restarting from the group's committed offsets", error)
                    await self._sleep_unless_stopped(_REJOIN_DELAY_S)

    async def _consume_as_member(
        self, channel: _TransitionsChannel, membership: KafkaGroupMembership
    ) -> None:
        async with run_in_background(membership.maintain_membership()):
            while not self._stop_requested.is_set():
                if membership.shards:
                    async with membership.rebalance_lock:
                        await self._consume_assignment(channel, membership)
                else:
                    await self._sleep_unless_stopped(_POLL_INTERVAL_S)

    async def _consume_assignment(
        self, channel: _TransitionsChannel, membership: KafkaGroupMembership
    ) -> None:
        """Deliver the assigned partitions to `channel` until a rebalance or a stop."""
        assignment = membership.shards
        offset_ranges = await self._broker.get_offset_ranges(
            [TopicPartition(self._topic, index) for index in assignment or ()]
        )
        committed_offsets = {}
        for partition, offset_range in offset_ranges.items():
            offset = await membership.get_committed_offset(partition)
            committed_offsets[partition] = offset_range.start if offset is None else offset

        def is_finished() -> bool:
            return self._stop_requested.is_set() or membership.shards is not assignment

        async with self._broker.open_consumer(committed_offsets, _FETCH_BYTES) as consumer:
            while not is_finished():
                batches = await consumer.fetch_batches(_POLL_INTERVAL_S)
                records = [record for batch in batches for record in batch.values.to_bytes()]
                backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S)
                while records:
                    try:
                        await channel.submit(list(map(decode_transition, records)))
                        break
                    except Exception:
                        retry_delay_s = backoff.record_failure()
                        logger.exception("the agent failed; retrying the batch in %.2g s", retry_delay_s)
                    await self._sleep_unless_stopped(retry_delay_s)
                    if is_finished():
                        return
                if consumer.positions != committed_offsets:
                    committed_offsets = dict(consumer.positions)
                    await membership.commit_offsets(committed_offsets)

    async def _sleep_unless_stopped(self, duration_s: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop_requested.wait(), duration_s)


async def _run_agent(
    function: TransitionsAgent,
    delivery: _TransitionsDelivery,
    later_deliveries: AsyncIterator[_TransitionsDelivery],
) -> None:
    """Run `function` from `delivery` on. When it returns or raises, its current delivery fails."""

    async def iterate_batches() -> AsyncIterator[list[Transition]]:
        nonlocal delivery
        while True:
            yield delivery.payload
            delivery.report_success()
            if (next_delivery := await anext(later_deliveries, None)) is None:
                return
            delivery = next_delivery

    try:
        await function(iterate_batches())
    except Exception as error:
        delivery.report_failure(error)
    else:
        delivery.report_failure(RuntimeError("the agent returned without requesting the next batch"))
