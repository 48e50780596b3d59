"""Run a replay: recount the inputs into a generation that runs alongside the live one."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from stream.admin.generations import add_generation, set_stop_offsets
from stream.admin.replay.cutover import Cutover
from stream.admin.replay.offset_bounds import ReplayBound, find_unavailable_offsets
from stream.admin.replay.retained_counts import describe_dropped_counts
from stream.admin.temporary_worker import run_temporary_worker
from stream.analytics.report.diff import MetricDifference, diff_snapshots
from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.broker.topic_epochs import refresh_topic_ids
from stream.client.bootstrap import bootstrap_pipeline, build_generation
from stream.client.progress import DrainProgressCallback, read_progress, wait_until_drained
from stream.common.time import get_current_time_us
from stream.config.settings import Settings
from stream.errors import ServerError, SettingError, StateError
from stream.protocol.catalog import Catalog, Generation, StopOffsets
from stream.protocol.records import TopicPartition, flatten_offsets, group_offsets_by_topic
from stream.protocol.topics import TopicSpec
from stream.store.aggregate_reader import read_aggregates
from stream.store.archive import Archive
from stream.store.base import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayRequest:
    start_bound: ReplayBound | None = None
    end_bound: ReplayBound | None = None
    should_switch: bool = False
    allows_gaps: bool = False
    # Switch without waiting for the live generation to reach the cutover offsets.
    is_forced: bool = False
    # Switch even if the new generation lacks counts that the live one has retained without their events.
    drops_retained_counts: bool = False

    def __post_init__(self) -> None:
        if self.should_switch and self.end_bound:
            raise SettingError(
                "--to stops the generation permanently, so it cannot go live; omit --to or --switch"
            )
        if self.is_forced and not self.should_switch:
            raise SettingError("--force requires --switch")


@dataclass(frozen=True)
class ReplayResult:
    generation: int
    # The generation that was live when the replay ended, or that the replay replaced.
    compared_with: int
    switched: bool
    # Whether no transition was missed or repeated at the cutover. None without a cutover.
    exact_seam: bool | None
    # None if the aggregates of `compared_with` cannot be read.
    differences: list[MetricDifference] | None


async def run_replay(
    settings: Settings,
    broker: Broker,
    store: Store,
    request: ReplayRequest,
    on_progress: DrainProgressCallback,
) -> ReplayResult:
    """Recount the inputs under `settings` as `request` specifies. Return the differences from the live counts."""
    # A replay needs an existing catalog: it must not create one under a mistyped namespace.
    await read_catalog(broker)
    catalog = await bootstrap_pipeline(broker, store, settings)
    await asyncio.to_thread(store.write_catalog, catalog)
    number = await _prepare_generation(settings, broker, catalog, request)
    is_exact = None
    async with run_temporary_worker(settings, broker, store, number):
        if request.should_switch:
            cutover = Cutover(settings, broker, store, number, on_progress)
            baseline_number, snapshot, is_exact = await cutover.run(is_forced=request.is_forced)
        else:
            await wait_until_drained(broker, store, number, on_progress)
            baseline_number = (await read_catalog(broker)).live_number
            snapshot = await asyncio.to_thread(read_aggregates, store, number)
    try:
        differences = diff_snapshots(
            await asyncio.to_thread(read_aggregates, store, baseline_number), snapshot
        )
    except (ServerError, StateError) as error:
        logger.warning("cannot compare with generation %d: %s", baseline_number, error)
        differences = None
    return ReplayResult(number, baseline_number, request.should_switch, is_exact, differences)


async def _prepare_generation(
    settings: Settings, broker: Broker, catalog: Catalog, request: ReplayRequest
) -> int:
    """Create or resume the generation for `request`, set its stop offsets, and return its number."""
    start_bound, end_bound = request.start_bound, request.end_bound
    bounds = " ".join(str(bound) for bound in (start_bound, end_bound) if bound)
    requested = replace(build_generation(settings, 0), replay_bounds=bounds, allows_gaps=request.allows_gaps)
    if not settings.inputs:
        await broker.create_topics([TopicSpec(name, settings.shards) for name in requested.inputs])
    partitions = await broker.list_partitions(requested.inputs)
    catalog = await refresh_topic_ids(broker, catalog, requested.inputs)
    requested = replace(requested, topic_epochs=catalog.topic_epochs)
    resumed = _find_resumable_generation(settings, catalog, requested)
    archive = Archive(settings.archive, catalog.token, catalog.topic_epochs) if settings.archive else None
    available_ranges = await broker.get_offset_ranges(partitions)
    await _validate_lost_counts(broker, archive, catalog, requested, request, available_ranges)

    start_offsets = dict.fromkeys(available_ranges, 0)
    end_offsets = {partition: offsets.stop for partition, offsets in available_ranges.items()}
    stop_offsets = None
    if resumed and resumed.stop_offsets:
        start_offsets = (await read_progress(broker, resumed)).positions
        if end_bound:
            stop_offsets = resumed.stop_offsets
            end_offsets = flatten_offsets(stop_offsets.offsets)
    else:
        if start_bound:
            start_offsets |= await start_bound.resolve_offsets(broker, archive, available_ranges)
        if end_bound:
            end_offsets |= await end_bound.resolve_offsets(broker, archive, available_ranges)
        is_empty = all(start_offsets[partition] >= end for partition, end in end_offsets.items())
        if bounds and is_empty and not request.should_switch:
            raise SettingError(
                f"there are no records within {bounds}; times are record timestamps, not event times"
            )
    if not request.allows_gaps:
        replay_ranges = {
            partition: range(start_offsets[partition], end) for partition, end in end_offsets.items()
        }
        gaps = await asyncio.to_thread(find_unavailable_offsets, archive, replay_ranges, available_ranges)
        _raise_for_gaps(gaps, broker, archive)

    stop_offsets = stop_offsets or StopOffsets(group_offsets_by_topic(end_offsets), get_current_time_us())
    if resumed:
        logger.info("resuming generation %d", resumed.number)
        await set_stop_offsets(broker, resumed.number, stop_offsets, allows_gaps=request.allows_gaps)
        return resumed.number
    generation = replace(
        requested, start_offsets=group_offsets_by_topic(start_offsets), stop_offsets=stop_offsets
    )
    return (await add_generation(broker, generation)).number


async def _validate_lost_counts(
    broker: Broker,
    archive: Archive | None,
    catalog: Catalog,
    requested: Generation,
    request: ReplayRequest,
    available_ranges: Mapping[TopicPartition, range],
) -> None:
    """Raise `StateError` if `requested` would lack counts of the live generation, unless `request` accepts that.

    Retained counts are lost only by a switch, so without one they cause a warning.
    """
    live = catalog.get_generation()
    shared_inputs = [topic for topic in live.inputs if topic in requested.inputs]
    recreated_topics = catalog.find_recreated_topics(shared_inputs, live.topic_epochs)
    if recreated_topics and not request.allows_gaps:
        raise StateError(
            f"input topic {recreated_topics[0]} was deleted and created again, and a replay reads only its new "
            "records, so it would count fewer events than were sent. Continue with --allow-gaps"
        )
    all_ranges = {partition: range(offsets.stop) for partition, offsets in available_ranges.items()}
    skips_input = bool(
        request.start_bound
        or recreated_topics
        or len(shared_inputs) < len(live.inputs)
        or await asyncio.to_thread(find_unavailable_offsets, archive, all_ranges, available_ranges)
    )
    if description := await describe_dropped_counts(broker, live, skips_input=skips_input):
        if request.should_switch and not request.drops_retained_counts:
            raise StateError(f"{description}. To switch without those counts, add --drop-retained-counts")
        logger.warning("%s; the new generation will not have them", description)


def _find_resumable_generation(
    settings: Settings, catalog: Catalog, requested: Generation
) -> Generation | None:
    """Return the newest generation that an equivalent replay created, or None.

    A generation that has been live is never resumed, since it may have been replaced for being damaged.
    """
    candidates = (
        generation
        for generation in reversed(catalog.generations.values())
        if generation.number > catalog.live_number
        and generation.cutover_us is None
        and generation.rules == settings.rules
        and set(generation.inputs) == set(requested.inputs)
        and not catalog.find_recreated_topics(generation.inputs, generation.topic_epochs)
        and generation.replay_bounds == requested.replay_bounds
        and (requested.allows_gaps or not generation.allows_gaps)
    )
    return next(candidates, None)


def _raise_for_gaps(
    gaps: list[tuple[TopicPartition, range]], broker: Broker, archive: Archive | None
) -> None:
    if gaps:
        partition, gap = gaps[0]
        sources = broker.display_name + (f" or in the archive {archive.name}" if archive else "")
        other_gaps = f", nor are {len(gaps) - 1} more ranges" if len(gaps) > 1 else ""
        raise StateError(
            f"offsets {gap.start:,} to {gap.stop - 1:,} of {partition} have expired and are not in {sources}"
            f"{other_gaps}, so a replay would count fewer events than were sent. "
            "Start later with --from, or continue with --allow-gaps"
        )
