"""Deliver whole batches to Faust agents, and report each outcome to the sender.

Faust's Kafka transport is disabled. It costs about 200 microseconds per event, acknowledges events whose agent
failed, reads aborted records and cannot commit past a transaction marker.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import faust
from faust.app.base import BootStrategy


class _NoKafkaBootStrategy(BootStrategy):
    enable_kafka = False
    enable_sensors = False


class ChannelApp(faust.App):
    """A Faust app with no transport and no web server, whose agents read from `AgentChannel`s."""

    BootStrategy = _NoKafkaBootStrategy
    # By default Faust logs the lifecycle of a subclass under the subclass's module.
    logger = logging.getLogger("faust")

    def __init__(self, name: str, data_directory: Path) -> None:
        super().__init__(name, web_enabled=False, datadir=data_directory)
        self.agent_channels: list[AgentChannel[Any]] = []

    @asynccontextmanager
    async def run_agents(self) -> AsyncIterator[None]:
        """Run the app for the duration of the block, which starts once every agent can receive."""
        await self.start()
        try:
            self.flow_control.resume()
            # A channel drops values until its agent has subscribed.
            while not all(channel.has_subscriber for channel in self.agent_channels):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            yield
        finally:
            await self.stop()


class Delivery[Payload]:
    """A payload in a channel, whose sender awaits the outcome."""

    def __init__(self, payload: Payload) -> None:
        self.payload = payload
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._cancel_scope: asyncio.Timeout | None = None
        self._block_exited = asyncio.Event()

    def report_success(self) -> None:
        if not self._outcome.done():
            self._outcome.set_result(None)

    def report_failure(self, error: Exception) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    @asynccontextmanager
    async def acknowledge(self) -> AsyncIterator[Payload]:
        """Yield the payload, and report the outcome of the block to the sender.

        An exception is raised in the sender, not in the agent: Faust would restart the agent and silently drop
        the batch. If the sender is cancelled, so is the block, and a commit cannot outlive its session.
        """
        try:
            async with asyncio.timeout(0 if self._outcome.cancelled() else None) as self._cancel_scope:
                yield self.payload
        except Exception as error:
            self.report_failure(error)
        else:
            self.report_success()
        finally:
            # If the agent itself was cancelled, there is no outcome yet, and the sender would wait forever.
            if not self._outcome.done():
                self.report_failure(RuntimeError("the agent was cancelled while it processed a batch"))
            self._cancel_scope = None
            self._block_exited.set()

    async def wait_for_outcome(self) -> None:
        """Return when the agent reports success, or raise the error that it reports."""
        try:
            await self._outcome
        except asyncio.CancelledError:
            if self._cancel_scope:
                self._cancel_scope.reschedule(asyncio.get_running_loop().time())
                await self._block_exited.wait()
            raise


class AgentChannel[Payload]:
    """A request-reply channel to one agent. Payloads are passed by reference, without serialization."""

    def __init__(self, app: ChannelApp) -> None:
        self.faust_channel: Any = app.channel()
        app.agent_channels.append(self)

    @property
    def has_subscriber(self) -> bool:
        return bool(self.faust_channel.subscriber_count)

    async def submit(self, payload: Payload) -> None:
        """Return when the agent has processed `payload`, or raise the agent's error."""
        delivery = Delivery(payload)
        await self.faust_channel.put(delivery)
        await delivery.wait_for_outcome()
