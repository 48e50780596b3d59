"""Structured concurrency helpers that raise the first failure directly, not in an `ExceptionGroup`."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any


def run_blocking[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Return the result of `coroutine` like `asyncio.run`, even if this thread has a running event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


async def run_concurrently[Result](*coroutines: Coroutine[Any, Any, Result]) -> list[Result]:
    """Return the results of `coroutines` in order. If one fails, cancel the others and raise its error."""
    with _unwrap_exception_group():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@asynccontextmanager
async def run_in_background(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `coroutines` until the block exits. If one fails, cancel the block and raise its error."""
    with _unwrap_exception_group():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            yield
            for task in tasks:
                task.cancel()


@contextmanager
def _unwrap_exception_group() -> Iterator[None]:
    try:
        yield
    except ExceptionGroup as group:
        first_error = group.exceptions[0]
        raise first_error from first_error.__cause__
