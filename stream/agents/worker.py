"""A worker: join the consumer group, and run the Faust app on the assigned shards, one session at a time."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from stream.agents.faust_app import WorkerApp
from stream.agents.metadata_consumer import MetadataConsumer, MetadataService
from stream.agents.session import WorkerSession
from stream.agents.track.stage import LoadedShards
from stream.broker.base import Broker, GroupMembership, OffsetOutOfRangeError
from stream.broker.fencing import acquire_shards
from stream.common.async_tasks import run_in_background
from stream.common.backoff import ExponentialBackoff
from stream.config.settings import Settings
from stream.errors import ServerError, StateError
from stream.protocol.catalog import Catalog
from stream.protocol.generation_context import GenerationContext
from stream.store.base import Store

logger = logging.getLogger(__name__)

_INITIAL_RETRY_DELAY_S = 0.25
_MAX_RETRY_DELAY_S = 8
# An attempt that ran this long was healthy, so its failure resets the backoff.
_HEALTHY_DURATION_S = 30
# A consumer can lose a race with the previous owner's trimming, but not repeatedly.
_MAX_OUT_OF_RANGE_ERRORS = 2
_SHUTDOWN_TIMEOUT_S = 10
_ASSIGNMENT_POLL_INTERVAL_S = 0.1


class Worker:
    """Process the live generation, following each cutover, or only the generation `generation_number`."""

    def __init__(
        self,
        settings: Settings,
        broker: Broker,
        store: Store,
        catalog: Catalog,
        generation_number: int | None = None,
    ) -> None:
        self._settings = settings
        self._broker = broker
        self._store = store
        self._pinned_generation_number = generation_number
        self._metadata = MetadataConsumer(broker, catalog)
        self._loaded_shards: LoadedShards = {}
        self._stop_requested = asyncio.Event()

    def stop(self) -> None:
        """Make `run` finish the current batches, leave the group and return."""
        self._stop_requested.set()

    async def run(self) -> None:
        """Run until `stop` is called, retrying after server errors."""
        cache_directory = self._settings.cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)
        # Fail at startup, with a clear error, if the directory is not writable.
        tempfile.TemporaryFile(dir=cache_directory).close()
        app = WorkerApp(self._settings, self._store)
        async with app.run_agents():
            try:
                async with (
                    asyncio.timeout(None) as deadline,
                    run_in_background(self._limit_shutdown(deadline)),
                ):
                    await self._repeat_with_backoff(lambda: self._run_generation(app))
            except TimeoutError:
                if not deadline.expired():
                    raise
                logger.warning(
                    "shutdown timed out after %d s; the next owner resumes from the last commit",
                    _SHUTDOWN_TIMEOUT_S,
                )

    async def _limit_shutdown(self, deadline: asyncio.Timeout) -> None:
        await self._stop_requested.wait()
        deadline.reschedule(asyncio.get_running_loop().time() + _SHUTDOWN_TIMEOUT_S)

    async def _repeat_with_backoff(self, attempt: Callable[[], Awaitable[bool]]) -> None:
        """Call `attempt` until it returns True or the worker stops, backing off after each failure."""
        backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S)
        out_of_range_count = 0
        while not self._stop_requested.is_set():
            start_s = time.monotonic()
            try:
                if await attempt():
                    return
                backoff.reset()
                out_of_range_count = 0
            except (ServerError, OffsetOutOfRangeError) as error:
                if time.monotonic() - start_s > _HEALTHY_DURATION_S:
                    backoff.reset()
                    out_of_range_count = 0
                out_of_range_count += isinstance(error, OffsetOutOfRangeError)
                if out_of_range_count > _MAX_OUT_OF_RANGE_ERRORS:
                    raise StateError(
                        f"{error}. To skip expired input, set FUNNELSTREAM_SKIP_EXPIRED=true for one start; "
                        "if an internal topic lost the records, rebuild with `funnelstream replay --switch`"
                    ) from error
                retry_delay_s = backoff.record_failure()
                logger.warning("%s; restarting from the last commit in %.2g s", error, retry_delay_s)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stop_requested.wait(), retry_delay_s)

    def _build_context(self) -> GenerationContext:
        catalog = self._metadata.catalog
        generation = catalog.get_generation(self._pinned_generation_number)
        if generation.stop_offsets:
            # A changed context ends the session, which a mere renewal of the stop offsets must not do.
            generation = replace(generation, stop_offsets=replace(generation.stop_offsets, expires_us=None))
        is_live = generation.number == catalog.live_number
        return GenerationContext(self._broker.names, generation, is_live, catalog.token)

    async def _run_generation(self, app: WorkerApp) -> bool:
        """Run sessions in the current generation's consumer group until a cutover or a stop. Return False."""
        context = self._build_context()
        generation_number = context.generation.number
        group = self._broker.names.get_client_id(generation_number, "workers")
        checkpoint_topic = context.get_internal_partition("checkpoints", 0).topic
        session_timeout_s = self._settings.session_timeout.total_seconds()
        metadata_service = MetadataService(self._broker, self._metadata)
        async with (
            self._broker.join_group(group, checkpoint_topic, session_timeout_s) as membership,
            run_in_background(membership.maintain_membership(), metadata_service.run()),
        ):
            await self._repeat_with_backoff(
                lambda: self._process_assignment(app, membership, generation_number)
            )
        return False

    async def _process_assignment(
        self, app: WorkerApp, membership: GroupMembership, generation_number: int
    ) -> bool:
        """Run one session if shards are assigned. Return True if the generation has been replaced."""
        if self._build_context().generation.number != generation_number:
            self._loaded_shards.clear()
            return True
        if membership.shards:
            async with membership.rebalance_lock:
                await self._run_session(app, membership, generation_number)
        else:
            # During a rebalance the shards stay loaded, since they may be assigned here again.
            if membership.shards is not None:
                self._loaded_shards.clear()
            await asyncio.sleep(_ASSIGNMENT_POLL_INTERVAL_S)
        return False

    async def _run_session(self, app: WorkerApp, membership: GroupMembership, generation_number: int) -> None:
        shards, context = membership.shards, self._build_context()
        if not shards or context.generation.number != generation_number:
            return

        def is_cancelled() -> bool:
            return (
                self._stop_requested.is_set()
                or membership.shards is not shards
                or self._build_context() != context
            )

        async with acquire_shards(self._broker, generation_number, shards) as ownership:
            # Stop offsets or a cutover written before the acquisition must be seen: their writer cannot have
            # fenced this session.
            await self._metadata.catch_up()
            if is_cancelled():
                return
            session = WorkerSession(
                settings=self._settings,
                broker=self._broker,
                metadata=self._metadata,
                context=context,
                shards=shards,
                ownership=ownership,
                input_partitions=await self._broker.list_partitions(context.generation.inputs),
                is_cancelled=is_cancelled,
            )
            await app.run_session(session, self._loaded_shards)
