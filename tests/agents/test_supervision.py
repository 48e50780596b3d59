"""How a failure or a cancellation passes between a service, its caller and an agent."""

import asyncio

import pytest

from stream.agents.supervision import SupervisedService
from stream.client.faust_channel import AgentChannel, ChannelApp
from stream.errors import ServerError


class TwoTaskService(SupervisedService):
    """One task blocks until it is cancelled, and the other raises `error`."""

    def __init__(self, error):
        super().__init__()
        self._error = error
        self.is_blocked = asyncio.Event()
        self.is_cleaned_up = False

    @SupervisedService.task
    async def _block(self):
        try:
            self.is_blocked.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.is_cleaned_up = True

    @SupervisedService.task
    async def _raise_error(self):
        await self.is_blocked.wait()
        raise self._error


async def test_failed_task_stops_the_other_tasks_and_is_raised_without_logging(caplog):
    service = TwoTaskService(ServerError("fenced"))
    with pytest.raises(ServerError, match="fenced"):
        await service.run()
    assert service.is_cleaned_up
    assert not caplog.records


@pytest.mark.parametrize("loop_iteration_count", range(12))
async def test_cancellation_at_any_point_of_a_failure_leaves_no_task_running(loop_iteration_count):
    service = TwoTaskService(ServerError("fenced"))
    task = asyncio.create_task(service.run())
    await service.is_blocked.wait()
    for _ in range(loop_iteration_count):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises((asyncio.CancelledError, ServerError)):
        await task
    assert service.is_cleaned_up


async def test_timer_logs_no_warning_when_a_run_outlasts_its_interval(caplog):
    class SlowTimerService(SupervisedService):
        run_count = 0

        @SupervisedService.timer(0.001)
        async def _run_slowly(self):
            await asyncio.sleep(0.01)
            self.run_count += 1
            if self.run_count == 3:
                raise ServerError("third run")

    with pytest.raises(ServerError, match="third run"):
        await SlowTimerService().run()
    assert not caplog.records


@pytest.fixture
async def channel(tmp_path):
    """The channel of an agent whose payloads are coroutine functions, which it awaits."""
    app = ChannelApp("test", tmp_path)
    channel = AgentChannel(app)

    @app.agent(channel.faust_channel, name="await_payloads")
    async def await_payloads(deliveries):
        async for delivery in deliveries:
            async with delivery.acknowledge() as function:
                await function()

    async with app.run_agents():
        yield channel


async def assert_agent_is_running(channel):
    is_processed = asyncio.Event()

    async def mark_processed():
        is_processed.set()

    await channel.submit(mark_processed)
    assert is_processed.is_set()


@pytest.mark.parametrize("error_type", [ServerError, TimeoutError])
async def test_agent_error_is_raised_in_the_sender(channel, error_type):
    async def fail_commit():
        raise error_type("cannot commit")

    with pytest.raises(error_type, match="cannot commit"):
        await channel.submit(fail_commit)
    await assert_agent_is_running(channel)


async def test_cancelled_agent_fails_its_sender(channel):
    async def raise_cancellation():
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="the agent was cancelled"):
        await asyncio.wait_for(channel.submit(raise_cancellation), 10)


async def test_cancelled_sender_returns_only_after_its_commit_is_cancelled(channel):
    has_started, has_exited = asyncio.Event(), asyncio.Event()

    async def block_in_commit():
        try:
            has_started.set()
            await asyncio.Event().wait()
        finally:
            has_exited.set()

    sender = asyncio.create_task(channel.submit(block_in_commit))
    await has_started.wait()
    sender.cancel()
    with pytest.raises(asyncio.CancelledError):
        await sender
    assert has_exited.is_set()
    await assert_agent_is_running(channel)
