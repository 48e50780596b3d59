"""Faust services that live for less time than the app, and whose failure the worker handles."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import faust


class SupervisedService(faust.Service):
    """A Faust service that raises the first failure of its tasks and timers in the caller of `run`.

    By default a failed task crashes the whole app. Here a failure is usually a broker outage or fencing, from
    which the worker recovers by starting a new session, with new services.
    """

    mundane_level = "debug"

    def __init__(self) -> None:
        super().__init__()
        self._running_tasks: set[asyncio.Future[Any]] = set()

    async def run(self) -> None:
        """Run until every task has returned, one has failed or the caller is cancelled, and then stop."""
        try:
            await self.start()
            while self._running_tasks and self.crash_reason is None:
                _, self._running_tasks = await asyncio.wait(
                    self._running_tasks, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            await self._stop_uninterrupted()
        if self.crash_reason is not None:
            raise self.crash_reason

    def add_future(self, coro: Awaitable[Any]) -> asyncio.Future[Any]:
        task = super().add_future(coro)
        self._running_tasks.add(task)
        return task

    def itertimer(self, interval: Any, **options: Any) -> AsyncIterator[float]:
        # With a constant clock, a timer sleeps `interval` between runs and measures no drift. Otherwise it logs
        # a warning whenever a run outlasts `interval`, as every run does during a broker outage.
        options["clock"] = lambda: 0.0
        return super().itertimer(interval, **options)

    async def crash(self, reason: BaseException) -> None:
        if self.crash_reason is None:
            self.crash_reason = reason

    async def _stop_uninterrupted(self) -> None:
        # If `stop` itself is cancelled, it leaves tasks running, and they would write during the next session.
        stop_task = asyncio.create_task(self.stop())
        try:
            await asyncio.shield(stop_task)
        except asyncio.CancelledError:
            await asyncio.shield(stop_task)
            raise
