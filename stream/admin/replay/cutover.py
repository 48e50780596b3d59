"""Make another generation live: the old one counts each input up to a cutover offset, and the new one from there.

The live generation is paused with stop offsets under a lease, so counting resumes if the replay dies.
Readers see no other change until one final catalog update.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from stream.admin.generations import set_stop_offsets
from stream.admin.temporary_worker import ensure_worker
from stream.agents.leader.counter_reconciler import compute_counter_values, read_all_counters
from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog, update_catalog
from stream.client.progress import DrainProgressCallback, GenerationProgress, wait_until_drained
from stream.common.async_tasks import run_in_background
from stream.common.time import get_current_time_us, to_microseconds
from stream.config.settings import Settings
from stream.engine.aggregates.aggregate_set import AggregateSet, AggregateSnapshot
from stream.errors import ServerError, StateError
from stream.protocol.catalog import Catalog, Generation, StopOffsets
from stream.protocol.records import TopicPartition, group_offsets_by_topic
from stream.store.aggregate_reader import read_aggregates
from stream.store.base import Store

logger = logging.getLogger(__name__)

# The pause lasts about as long as the last catch-up round, so rounds repeat until the lag is this small.
_MAX_CUTOVER_LAG = 100_000
_MAX_CATCH_UP_ROUNDS = 20
_MAX_ATTEMPTS = 3
_COUNTER_TIMEOUT_S = 60
_COUNTER_POLL_INTERVAL_S = 0.25


class _ConcurrentUpdateError(Exception):
    """The catalog or a generation changed in a way that invalidates this cutover attempt."""


class Cutover:
    """Makes generation `new_number` live. A worker must be running on that generation throughout."""

    def __init__(
        self,
        settings: Settings,
        broker: Broker,
        store: Store,
        new_number: int,
        on_progress: DrainProgressCallback,
    ) -> None:
        self._settings, self._broker, self._store = settings, broker, store
        self._new_number, self._on_progress = new_number, on_progress

    async def run(self, *, is_forced: bool) -> tuple[int, AggregateSnapshot[AggregateSet], bool]:
        """Return the old generation's number, the new one's aggregates at the cutover, and whether it was exact.

        With `is_forced`, do not wait for the old generation to reach the cutover offsets.
        """
        for _ in range(_MAX_ATTEMPTS):
            try:
                return await self._attempt_cutover(await self._catch_up(), is_forced)
            except _ConcurrentUpdateError:
                logger.warning("a concurrent update interrupted the switch; retrying")
        raise StateError(
            "could not keep the live generation paused; stop any other replay, and check the machines' clocks"
        )

    async def _catch_up(self) -> GenerationProgress:
        progress = await self._drain_new_generation()
        for _ in range(_MAX_CATCH_UP_ROUNDS):
            partitions = await self._broker.list_partitions(progress.generation.inputs)
            offset_ranges = await self._broker.get_offset_ranges(partitions)
            end_offsets = {partition: offsets.stop for partition, offsets in offset_ranges.items()}
            lag = sum(end - progress.positions.get(partition, 0) for partition, end in end_offsets.items())
            if lag <= _MAX_CUTOVER_LAG:
                break
            progress = await self._advance_new_generation(end_offsets, get_current_time_us())
        return progress

    async def _attempt_cutover(
        self, new_progress: GenerationProgress, is_forced: bool
    ) -> tuple[int, AggregateSnapshot[AggregateSet], bool]:
        live = (await read_catalog(self._broker)).get_generation()
        if live.number == self._new_number:
            raise StateError(f"another replay has made generation {live.number} live")
        shared_offsets = _select_input_offsets(new_progress.positions, live)
        pause = StopOffsets(group_offsets_by_topic(shared_offsets), get_current_time_us())
        async with self._pause_live_generation(live.number, pause):
            old_progress = None if is_forced else await self._drain_live_generation(live, pause)
            if old_progress:
                new_progress = await self._align_new_generation(old_progress, new_progress)
            snapshot = await asyncio.to_thread(read_aggregates, self._store, self._new_number)
            final_offsets = group_offsets_by_topic(old_progress.positions) if old_progress else {}

            def switch_generations(catalog: Catalog) -> Catalog:
                old = _get_paused_generation(catalog, live.number, pause)
                new = catalog.get_generation(self._new_number)
                if new.stop_offsets != new_progress.generation.stop_offsets:
                    raise _ConcurrentUpdateError
                catalog = catalog.with_generation(
                    replace(old, stop_offsets=replace(pause, offsets=final_offsets))
                )
                catalog = catalog.with_generation(
                    replace(new, stop_offsets=None, cutover_us=get_current_time_us())
                )
                return replace(catalog, live_number=self._new_number)

            catalog = await update_catalog(self._broker, switch_generations)
        await asyncio.to_thread(self._store.write_catalog, catalog)
        await asyncio.to_thread(self._wait_for_counters, snapshot)
        return live.number, snapshot, old_progress is not None

    async def _align_new_generation(
        self, old_progress: GenerationProgress, new_progress: GenerationProgress
    ) -> GenerationProgress:
        """Advance the new generation to the exact offsets and time of `old_progress`, and return its progress."""
        cutover_offsets = new_progress.positions | _select_input_offsets(
            old_progress.positions, new_progress.generation
        )
        if self._settings.clock == "wall":
            stop_time_us = max(shard.route.max_event_time_us for shard in old_progress.shards)
        else:
            stop_time_us = get_current_time_us()
        aligned = await self._advance_new_generation(cutover_offsets, stop_time_us)
        # A person who was erased in only one of the two generations would be retracted twice, or never.
        erasure_counts = {
            shard.track.purged_erasure_count for shard in (*old_progress.shards, *aligned.shards)
        }
        is_aligned = all(
            aligned.positions[partition] == offset for partition, offset in cutover_offsets.items()
        )
        if len(erasure_counts) > 1 or not is_aligned:
            raise _ConcurrentUpdateError
        return aligned

    async def _advance_new_generation(
        self, offsets: Mapping[TopicPartition, int], stop_time_us: int
    ) -> GenerationProgress:
        stop_offsets = StopOffsets(group_offsets_by_topic(offsets), stop_time_us)
        await set_stop_offsets(self._broker, self._new_number, stop_offsets)
        return await self._drain_new_generation()

    async def _drain_new_generation(self) -> GenerationProgress:
        return await wait_until_drained(self._broker, self._store, self._new_number, self._on_progress)

    @asynccontextmanager
    async def _pause_live_generation(self, live_number: int, pause: StopOffsets) -> AsyncIterator[None]:
        """Stop the live generation at `pause` and renew the lease. On exit, resume it if it is still live."""
        lease_duration = 2 * self._settings.session_timeout

        def acquire_lease(catalog: Catalog) -> Catalog:
            generation = catalog.get_generation(live_number)
            if catalog.live_number != live_number:
                raise _ConcurrentUpdateError
            leased_pause = replace(pause, expires_us=get_current_time_us() + to_microseconds(lease_duration))
            return catalog.with_generation(replace(generation, stop_offsets=leased_pause))

        def renew_lease(catalog: Catalog) -> Catalog:
            _get_paused_generation(catalog, live_number, pause)
            return acquire_lease(catalog)

        def release_lease(catalog: Catalog) -> Catalog:
            generation = _get_paused_generation(catalog, live_number, pause)
            return catalog.with_generation(replace(generation, stop_offsets=None))

        async def run_renewal_loop() -> None:
            # The block detects a lost lease itself, and the conflict may be its own successful switch.
            with suppress(_ConcurrentUpdateError):
                while True:
                    await asyncio.sleep(lease_duration.total_seconds() / 4)
                    await update_catalog(self._broker, renew_lease)

        await update_catalog(self._broker, acquire_lease)
        try:
            async with run_in_background(run_renewal_loop()):
                yield
        finally:
            with suppress(_ConcurrentUpdateError, ServerError):
                await update_catalog(self._broker, release_lease)

    async def _drain_live_generation(self, live: Generation, pause: StopOffsets) -> GenerationProgress | None:
        """Return the progress of `live` at `pause`, or None if it is damaged, which a replay exists to repair."""

        def on_progress(progress: GenerationProgress) -> None:
            if not _is_paused(progress.generation, pause):
                raise _ConcurrentUpdateError
            self._on_progress(progress)

        logger.info(
            "pausing generation %d at the cutover offsets; --force switches without waiting", live.number
        )
        internal_topics = self._broker.names.list_generation_topics(live.number, live.rules.shards)
        topics = {*live.inputs, *(topic.name for topic in internal_topics)}
        try:
            if missing_topics := topics - (await self._broker.get_partition_counts(topics)).keys():
                raise StateError(f"topic {min(missing_topics)} was deleted")
            async with ensure_worker(self._settings, self._broker, self._store, live.number):
                return await wait_until_drained(self._broker, self._store, live.number, on_progress)
        except StateError as error:
            logger.warning(
                "the switch will not wait for generation %d, which cannot continue: %s", live.number, error
            )
            return None

    def _wait_for_counters(self, cutover_snapshot: AggregateSnapshot[AggregateSet]) -> None:
        """Wait for the leader to update the counter tables to the new generation.

        Events keep arriving, so each counter need only lie between its value at the cutover and its latest.
        """
        initial = compute_counter_values(cutover_snapshot.rules, cutover_snapshot.aggregates)
        deadline_s = time.monotonic() + _COUNTER_TIMEOUT_S
        while time.monotonic() < deadline_s:
            stored = read_all_counters(self._store)
            snapshot = read_aggregates(self._store, self._new_number)
            latest = compute_counter_values(snapshot.rules, snapshot.aggregates)
            if all(
                min(initial[key], latest[key]) <= stored.get(key, 0) <= max(initial[key], latest[key])
                for key in {*initial, *stored, *latest}
            ):
                return
            time.sleep(_COUNTER_POLL_INTERVAL_S)
        logger.warning("the counter tables do not match the new generation yet; a worker will reconcile them")


def _select_input_offsets(
    offsets: Mapping[TopicPartition, int], generation: Generation
) -> dict[TopicPartition, int]:
    return {
        partition: offset for partition, offset in offsets.items() if partition.topic in generation.inputs
    }


def _is_paused(generation: Generation, pause: StopOffsets) -> bool:
    return generation.stop_offsets is not None and generation.stop_offsets.created_us == pause.created_us


def _get_paused_generation(catalog: Catalog, number: int, pause: StopOffsets) -> Generation:
    """Return the live generation. Raise `_ConcurrentUpdateError` unless it is `number` and still under `pause`."""
    live = catalog.get_generation()
    if live.number != number or not _is_paused(live, pause):
        raise _ConcurrentUpdateError
    return live
