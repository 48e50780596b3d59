"""Copy a worker's input partitions to the archive.

The archiver has its own consumer, so an unavailable archive blocks nothing and needs no buffer. A file store
cannot fence a zombie, so each file's offset range is first committed in the `route` checkpoint. Whichever worker
then writes the file, however late or often, gives it the same name.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from stream.agents.session import WorkerSession
from stream.agents.supervision import SupervisedService
from stream.broker.base import OffsetOutOfRangeError, RecordFilter
from stream.errors import ServerError
from stream.protocol.checkpoints import PlannedArchiveFile
from stream.protocol.records import RecordBatch, TopicPartition
from stream.store.archive import Archive

logger = logging.getLogger(__name__)

# This many unarchived records make a file due before `archive_every` has elapsed.
_FILE_RECORD_THRESHOLD = 250_000
# Uncompressed.
_MAX_FILE_BYTES = 64 * 2**20
_MAX_POLL_INTERVAL_S = 10
_SLOW_CALL_WARNING_S = 30
# A file store that hangs must not exhaust the threads that the stages use.
_archive_executor = ThreadPoolExecutor(1, "archive")


class Archiver(SupervisedService):
    """Archive `partitions` until stopped. `planned_files` are those in the session's initial checkpoints."""

    def __init__(
        self,
        session: WorkerSession,
        archive: Archive,
        partitions: list[TopicPartition],
        planned_files: Iterable[PlannedArchiveFile],
    ) -> None:
        super().__init__()
        self._session = session
        self._archive = archive
        self._partitions = partitions
        self._interval_s = session.settings.archive_every.total_seconds()
        self._planned_files = {file.partition: file for file in planned_files}
        self._committed_files = set(self._planned_files.values())
        self._archive_end_offsets: dict[TopicPartition, int] = {}
        self._caught_up_times_s: dict[TopicPartition, float] = {}

    def get_planned_files(self) -> tuple[PlannedArchiveFile, ...]:
        """Return the latest planned file of each partition, for the `route` stage to checkpoint."""
        return tuple(self._planned_files.values())

    def confirm_committed(self, planned_files: Iterable[PlannedArchiveFile]) -> None:
        """Allow `planned_files` to be written, now that a committed checkpoint contains them."""
        self._committed_files = set(planned_files)

    @SupervisedService.task
    async def _archive_partitions(self) -> None:
        is_failing = False
        while True:
            offset_ranges = await self._session.broker.get_offset_ranges(self._partitions)
            last_error, has_backlog = None, False
            for partition, available_offsets in offset_ranges.items():
                try:
                    has_backlog |= await self._archive_next_file(partition, available_offsets)
                    await self._apply_derived_erasures(partition)
                except (ServerError, OffsetOutOfRangeError) as error:
                    last_error = error
                    self._archive_end_offsets.pop(partition, None)
            if last_error:
                logger.warning("%s; counting continues, and the archive will catch up", last_error)
            elif is_failing:
                logger.info("archiving has resumed")
            is_failing = last_error is not None
            if is_failing or not has_backlog:
                await asyncio.sleep(min(self._interval_s, _MAX_POLL_INTERVAL_S))

    async def _archive_next_file(self, partition: TopicPartition, available_offsets: range) -> bool:
        """Write one archive file for `partition` if one is due.

        Return True if a file was written and unarchived offsets remain.
        """
        if partition not in self._archive_end_offsets:
            file_ranges = await _call_archive(self._archive.list_offset_ranges, partition)
            archive_end = max((file_range.stop for file_range in file_ranges), default=0)
            self._archive_end_offsets[partition] = archive_end
            await _call_archive(self._archive.remove_temporary_files, partition, archive_end)
        if (archive_end := self._archive_end_offsets[partition]) > available_offsets.stop:
            raise ServerError(
                f"archive end offset {archive_end} exceeds Kafka end offset {available_offsets.stop} for "
                f"{partition}; the topic was probably recreated. Set `archive` to a new location"
            )
        unarchived_offsets = range(max(archive_end, available_offsets.start), available_offsets.stop)
        elapsed_s = time.monotonic() - self._caught_up_times_s.get(partition, -self._interval_s)
        is_due = elapsed_s >= self._interval_s or len(unarchived_offsets) >= _FILE_RECORD_THRESHOLD
        if not (unarchived_offsets and is_due):
            return False
        if lost_count := unarchived_offsets.start - archive_end:
            logger.warning("%s offsets of %s expired before they were archived", f"{lost_count:,}", partition)
        file_range, batches = await self._plan_file(partition, unarchived_offsets)
        await self._write_filtered(
            lambda record_filter: self._archive.write_file(
                partition, file_range, list(map(record_filter, batches))
            )
        )
        self._archive_end_offsets[partition] = file_range.stop
        if file_range.stop == available_offsets.stop:
            self._caught_up_times_s[partition] = time.monotonic()
        return file_range.stop < available_offsets.stop

    async def _apply_derived_erasures(self, partition: TopicPartition) -> None:
        """Erase from the files of `partition` the ids that late links have added to a request since the last call."""
        erasure_filter = self._session.metadata.erasure_filter
        derived_count = sum(request.is_derived for request in erasure_filter.tombstones.requests)
        # No file starts at offset -1, so this plans none.
        plan = self._planned_files.get(partition, PlannedArchiveFile(partition, -1, -1))
        if plan.derived_erasure_count < derived_count:
            for file_range in await _call_archive(self._archive.list_offset_ranges, partition):
                await self._write_filtered(partial(self._archive.filter_file, partition, file_range))
            self._planned_files[partition] = replace(plan, derived_erasure_count=derived_count)

    async def _plan_file(
        self, partition: TopicPartition, unarchived_offsets: range
    ) -> tuple[range, list[RecordBatch]]:
        """Return the offset range and the records of the next file, once the range has been committed."""
        last_plan = self._planned_files.get(partition)
        is_planned = last_plan is not None and last_plan.start == unarchived_offsets.start
        file_range = (
            range(last_plan.start, last_plan.stop) if last_plan and is_planned else unarchived_offsets
        )
        batches, file_bytes = [], 0
        async with aclosing(self._session.broker.read_batches(partition, file_range)) as batch_iterator:
            async for batch in batch_iterator:
                batches.append(batch)
                file_bytes += int(batch.values.lengths.sum())
                if file_bytes >= _MAX_FILE_BYTES and not is_planned:
                    file_range = range(file_range.start, int(batch.offsets[-1]) + 1)
                    break
        plan = self._planned_files[partition] = PlannedArchiveFile(
            partition, file_range.start, file_range.stop, last_plan.derived_erasure_count if last_plan else 0
        )
        while plan not in self._committed_files:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return file_range, batches

    async def _write_filtered(self, write_file: Callable[[RecordFilter], object]) -> None:
        """Call `write_file` with the filter of all erasure requests, and again if one is added meanwhile."""
        metadata = self._session.metadata
        # An erasure that was requested during the write may have scanned the archive before the file existed.
        applied_request_count = None
        while applied_request_count != len(metadata.erasure_requests):
            applied_request_count = len(metadata.erasure_requests)
            await _call_archive(write_file, metadata.erasure_filter.filter_inputs)
            await metadata.catch_up()


async def _call_archive[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, called on the archive's thread. Log a warning if it is slow."""
    loop = asyncio.get_running_loop()
    warning_timer = loop.call_later(
        _SLOW_CALL_WARNING_S, logger.warning, "the archive is slow or unavailable; counting continues"
    )
    try:
        return await loop.run_in_executor(_archive_executor, function, *arguments)
    finally:
        warning_timer.cancel()
