"""Run a worker inside a command's process, so that the command works whether or not workers are running."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stream.agents.worker import Worker
from stream.broker import open_broker
from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.progress import has_workers, wait_until_stored
from stream.client.shard_queries import query_shards
from stream.common.async_tasks import run_blocking, run_in_background
from stream.config.settings import Settings
from stream.store import open_store
from stream.store.base import Store

logger = logging.getLogger(__name__)

_MEMBERSHIP_POLL_INTERVAL_S = 1
_STARTUP_POLL_INTERVAL_S = 0.05
_STORE_TIMEOUT_S = 5


@asynccontextmanager
async def run_temporary_worker(
    settings: Settings, broker: Broker, store: Store, generation_number: int
) -> AsyncIterator[None]:
    """Run a worker on the generation, alongside any others, until the block exits. Its errors fail the block."""
    worker = Worker(settings, broker, store, await read_catalog(broker), generation_number)
    stopped = asyncio.Event()

    async def run_worker() -> None:
        await worker.run()
        stopped.set()

    async with run_in_background(run_worker()):
        yield
        worker.stop()
        await stopped.wait()


@asynccontextmanager
async def ensure_worker(
    settings: Settings, broker: Broker, store: Store, generation_number: int
) -> AsyncIterator[None]:
    """If the generation has no worker, or loses its last one, run a temporary worker until the block exits."""
    block_exited, stopped = asyncio.Event(), asyncio.Event()

    async def run_standby() -> None:
        while not block_exited.is_set() and await has_workers(broker, generation_number):
            with suppress(TimeoutError):
                await asyncio.wait_for(block_exited.wait(), _MEMBERSHIP_POLL_INTERVAL_S)
        if not block_exited.is_set():
            logger.info("generation %d has no worker; starting a temporary one", generation_number)
            async with run_temporary_worker(settings, broker, store, generation_number):
                await block_exited.wait()
                # A new owner publishes every row again. If it stopped before storing them, `audit` would list them.
                generation = (await read_catalog(broker)).get_generation(generation_number)
                with suppress(TimeoutError):
                    await asyncio.wait_for(wait_until_stored(broker, store, generation), _STORE_TIMEOUT_S)
        stopped.set()

    async with run_in_background(run_standby()):
        yield
        block_exited.set()
        await stopped.wait()


@asynccontextmanager
async def open_query_broker(settings: Settings) -> AsyncIterator[Broker]:
    """Yield the broker for shard queries. A data directory whose server is stopped gets a temporary worker."""
    broker = open_broker(settings)
    if not settings.is_embedded:
        yield broker
        return
    live_number = (await read_catalog(broker)).live_number
    with open_store(settings) as store:
        async with ensure_worker(settings, broker, store, live_number):
            while not await has_workers(broker, live_number):  # noqa: ASYNC110
                await asyncio.sleep(_STARTUP_POLL_INTERVAL_S)
            yield broker


def query_live_shards(settings: Settings, kind: str, arguments: bytes = b"") -> list[bytes]:
    """Send a query of `kind` with `arguments` to every shard of the live generation, and return the responses."""

    async def query_all_shards() -> list[bytes]:
        async with open_query_broker(settings) as broker:
            generation = (await read_catalog(broker)).get_generation()
            shard_arguments = dict.fromkeys(range(generation.rules.shards), arguments)
            responses = await query_shards(broker, generation, kind, shard_arguments)
        return list(responses.values())

    return run_blocking(query_all_shards())
