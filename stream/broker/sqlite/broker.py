"""The `Broker` interface on a SQLite file. As with Kafka, several processes may use it concurrently."""

import asyncio
import fcntl
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import IO

import numpy as np

from stream.broker.base import (
    DEFAULT_FETCH_BYTES,
    UNKNOWN_TOPIC_ID,
    Broker,
    Consumer,
    GroupMembership,
    Producer,
    RecordFilter,
    TopicIdReader,
)
from stream.broker.sqlite import chunks
from stream.columnar.jit import Array
from stream.common.sqlite import SqliteDatabase
from stream.config.settings import ConnectionSettings
from stream.errors import ServerError
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition
from stream.protocol.topics import ResourceNames, TopicSpec

# How often to check for another process's writes, or for its leaving a group.
_POLL_INTERVAL_S = 0.1


class SqliteBroker(Broker):
    def __init__(self, settings: ConnectionSettings) -> None:
        self.names = ResourceNames(settings.namespace)
        self.database = SqliteDatabase(_get_database_path(settings), chunks.LOG_FORMAT)
        self.display_name = f"the data directory {self.database.path.parent}"
        # The partitions that each idle consumer waits on, keyed by the callback that wakes it.
        self.waiting_consumers: dict[Callable[[], object], Collection[TopicPartition]] = {}
        # A dedicated thread, so that a commit never queues behind an agent's batch.
        self._write_executor = ThreadPoolExecutor(1, "broker")

    @staticmethod
    def create_file(settings: ConnectionSettings) -> None:
        """Create the broker's file in the data directory of `settings`, unless it exists."""
        SqliteDatabase.create_file(_get_database_path(settings), chunks.LOG_FORMAT, chunks.SCHEMA)

    async def get_partition_counts(self, topics: Iterable[str]) -> dict[str, int]:
        with self.database.read_transaction() as connection:
            counts = dict(connection.execute("SELECT topic, COUNT(*) FROM partitions GROUP BY topic"))
        return {topic: counts[topic] for topic in topics if topic in counts}

    @asynccontextmanager
    async def open_topic_id_reader(self, topics: Collection[str]) -> AsyncIterator[TopicIdReader]:
        """Report no ids, since no command deletes an input topic of a data directory."""

        async def read_ids() -> dict[str, str]:
            return dict.fromkeys(topics, UNKNOWN_TOPIC_ID)

        yield read_ids

    async def create_topics(self, topics: Collection[TopicSpec]) -> None:
        def insert_missing_topics(connection: Connection) -> None:
            for name, partition_count, retention_ms in topics:
                if not connection.execute("SELECT 1 FROM partitions WHERE topic = ?", (name,)).fetchone():
                    connection.executemany(
                        "INSERT INTO partitions (topic, number, retention_ms) VALUES (?, ?, ?)",
                        [(name, number, retention_ms) for number in range(partition_count)],
                    )

        await self.run_transaction(insert_missing_topics)

    async def delete_topics(self, topics: Collection[str]) -> None:
        def delete_rows(connection: Connection) -> None:
            for topic in topics:
                connection.execute(
                    "DELETE FROM chunks WHERE place IN (SELECT id FROM partitions WHERE topic = ?)", (topic,)
                )
                connection.execute("DELETE FROM partitions WHERE topic = ?", (topic,))

        await self.run_transaction(delete_rows)

    async def trim_partitions(self, start_offsets: Mapping[TopicPartition, int]) -> None:
        """Also apply every topic's retention, since workers call this every few seconds."""

        def apply_retention(connection: Connection) -> None:
            chunks.trim_partitions(connection, chunks.find_retention_offsets(connection, _get_time_ms()))

        await self.run_transaction(lambda connection: chunks.trim_partitions(connection, start_offsets))
        await self.run_transaction(apply_retention)

    async def filter_topics(self, filters: Mapping[str, RecordFilter]) -> None:
        for partition in await self.list_partitions(filters):
            async for batch in self.read_batches(partition):
                if len(batch.offsets):
                    retained = await asyncio.to_thread(filters[partition.topic], batch)
                    await self.erase_records(
                        partition, np.setdiff1d(batch.offsets, retained.offsets).tolist()
                    )
        await asyncio.to_thread(self.database.truncate_wal)

    async def erase_records(self, partition: TopicPartition, offsets: Iterable[int]) -> None:
        """Delete the records of `partition` at `offsets`. Consumers then skip those offsets."""
        sorted_offsets, chunk_end = sorted(offsets), 0

        def match_records(batch: RecordBatch) -> Array:
            return np.isin(batch.offsets, sorted_offsets)

        for offset in sorted_offsets:
            if offset >= chunk_end:
                chunk_end = await self.run_transaction(
                    partial(
                        chunks.erase_from_chunk,
                        partition=partition,
                        offset=offset,
                        match_records=match_records,
                    )
                )

    async def get_offset_ranges(
        self, partitions: Collection[TopicPartition], *, read_committed: bool = True
    ) -> dict[TopicPartition, range]:
        with self.database.read_transaction() as connection:
            rows = chunks.get_partition_rows(connection, partitions)
        return {partition: row.offset_range for partition, row in rows.items()}

    async def find_offsets_by_time(
        self, partitions: Collection[TopicPartition], time_ms: int
    ) -> dict[TopicPartition, int]:
        query = "SELECT stop - count FROM chunks WHERE place = ? AND time_ms >= ? ORDER BY stop LIMIT 1"
        with self.database.read_transaction() as connection:
            return {
                partition: max(first_offset, row.offset_range.start)
                for partition, row in chunks.get_partition_rows(connection, partitions).items()
                for (first_offset,) in connection.execute(query, (row.id, time_ms))
            }

    @asynccontextmanager
    async def open_consumer(
        self,
        positions: Mapping[TopicPartition, int],
        fetch_bytes: int = DEFAULT_FETCH_BYTES,
        topic_ids: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Consumer]:
        yield _SqliteConsumer(self, positions, fetch_bytes)

    @asynccontextmanager
    async def open_producer(self, transactional_id: str | None = None) -> AsyncIterator[Producer]:
        if transactional_id is None:
            yield _SqliteProducer(self, None)
            return
        fencing_token = (transactional_id, uuid.uuid4().hex)
        await self._execute_statement("REPLACE INTO writers VALUES (?, ?)", fencing_token)
        try:
            yield _SqliteProducer(self, fencing_token)
        finally:
            with suppress(ServerError):
                await self._execute_statement("DELETE FROM writers WHERE id = ? AND token = ?", fencing_token)

    @asynccontextmanager
    async def join_group(
        self, group: str, topic: str, session_timeout_s: float
    ) -> AsyncIterator[GroupMembership]:
        """Assign every shard to the first member. The next takes over when that one leaves or dies."""
        with self._open_lock_file(group) as lock_file:
            yield _FileLockMembership(lock_file, len(await self.list_partitions([topic])))

    async def get_group_assignments(self, group: str) -> list[tuple[int, ...]]:
        """Return the assignment of the active member. Standby members are not listed."""
        with self._open_lock_file(group) as lock_file:
            if try_lock_file(lock_file, fcntl.LOCK_SH):
                return []
            return [tuple(range(os.fstat(lock_file.fileno()).st_size))]

    async def run_transaction[Result](self, operation: Callable[[Connection], Result]) -> Result:
        """Run `operation` in a write transaction on the writer thread, and return its result."""

        def run_operation() -> Result:
            with self.database.write_transaction() as connection:
                return operation(connection)

        return await asyncio.get_running_loop().run_in_executor(self._write_executor, run_operation)

    async def _execute_statement(self, statement: str, parameters: tuple[object, ...]) -> None:
        await self.run_transaction(lambda connection: connection.execute(statement, parameters).close())

    def _open_lock_file(self, group: str) -> IO[bytes]:
        lock_directory = self.database.path.with_name("locks")
        lock_directory.mkdir(exist_ok=True)
        return (lock_directory / group).open("ab")


class _SqliteConsumer(Consumer):
    def __init__(
        self, broker: SqliteBroker, positions: Mapping[TopicPartition, int], fetch_bytes: int
    ) -> None:
        super().__init__(positions)
        self._broker, self._fetch_bytes = broker, fetch_bytes
        self._active_partitions = dict.fromkeys(positions)

    def pause_partition(self, partition: TopicPartition) -> None:
        self._active_partitions.pop(partition, None)

    async def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        if not (lagging_positions := await self._wait_for_records(timeout_s)):
            return []
        results = await asyncio.to_thread(self._read_chunks, lagging_positions)
        for batch, next_offset, end_offset in results:
            self.positions[batch.topic_partition] = next_offset
            self.end_offsets[batch.topic_partition] = end_offset
        return [batch for batch, _, _ in results if len(batch.offsets)]

    async def _wait_for_records(self, timeout_s: float) -> dict[TopicPartition, int]:
        """Return the positions of the partitions that have unread records, waiting up to `timeout_s` for any."""
        loop, write_event = asyncio.get_running_loop(), asyncio.Event()
        wake_consumer = partial(loop.call_soon_threadsafe, write_event.set)
        deadline_s = time.monotonic() + timeout_s
        self._broker.waiting_consumers[wake_consumer] = self._active_partitions
        try:
            while True:
                write_event.clear()
                is_first_fetch = not self.end_offsets
                offset_ranges = await self._broker.get_offset_ranges(self._active_partitions)
                end_offsets = {partition: offsets.stop for partition, offsets in offset_ranges.items()}
                self.end_offsets |= end_offsets
                lagging_positions = {
                    partition: self.positions[partition]
                    for partition, end_offset in end_offsets.items()
                    if self.positions[partition] != end_offset
                }
                remaining_s = deadline_s - time.monotonic()
                if lagging_positions or (is_first_fetch and end_offsets) or remaining_s <= 0:
                    return lagging_positions
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(remaining_s, _POLL_INTERVAL_S)):
                        await write_event.wait()
        finally:
            del self._broker.waiting_consumers[wake_consumer]

    def _read_chunks(self, positions: Mapping[TopicPartition, int]) -> list[tuple[RecordBatch, int, int]]:
        with self._broker.database.read_transaction() as connection:
            return list(chunks.fetch_batches(connection, positions, self._fetch_bytes))


class _SqliteProducer:
    """Implements `Producer`. Every write is atomic, and fails unless `fencing_token` is None or current."""

    needs_rotation = False

    def __init__(self, broker: SqliteBroker, fencing_token: tuple[str, str] | None) -> None:
        self._broker, self._fencing_token = broker, fencing_token

    async def send_batches(self, outputs: Iterable[OutputBatch]) -> dict[TopicPartition, int]:
        outputs = list(outputs)

        def append_outputs(connection: Connection) -> dict[TopicPartition, int]:
            query = "SELECT 1 FROM writers WHERE id = ? AND token = ?"
            if self._fencing_token and not connection.execute(query, self._fencing_token).fetchone():
                raise ServerError(
                    f"cannot commit to {self._broker.display_name}: "
                    "the producer was fenced: another worker has taken over"
                )
            return chunks.append_chunks(connection, list(chunks.pack_chunks(outputs)), _get_time_ms())

        first_offsets = await self._broker.run_transaction(append_outputs)
        for wake_consumer, partitions in self._broker.waiting_consumers.copy().items():
            if any(partition in partitions for partition in first_offsets):
                # A consumer on another thread may have closed its event loop since the copy.
                with suppress(RuntimeError):
                    wake_consumer()
        return first_offsets

    async def commit_batches(
        self,
        outputs: Iterable[OutputBatch],
        offsets: Mapping[TopicPartition, int] | None = None,
        group: str = "",
    ) -> dict[TopicPartition, int]:
        return await self.send_batches(outputs)


class _FileLockMembership:
    """Implements `GroupMembership`: the holder of the lock on `lock_file` owns every shard."""

    def __init__(self, lock_file: IO[bytes], shard_count: int) -> None:
        self._lock_file, self._shard_count = lock_file, shard_count
        self.shards: tuple[int, ...] | None = ()
        self.rebalance_lock = asyncio.Lock()

    async def maintain_membership(self) -> None:
        while not try_lock_file(self._lock_file):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
        # The file's size publishes the shard count. A sparse file needs no space, so this works on a full disk.
        self._lock_file.truncate(self._shard_count)
        self.shards = tuple(range(self._shard_count))
        await asyncio.Event().wait()


def try_lock_file(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> bool:
    """Lock `file` in `mode` without blocking, and return whether that succeeded.

    The lock is released when the file is closed or the process ends, even by a crash.
    """
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _get_database_path(settings: ConnectionSettings) -> Path:
    return settings.embedded_directory / "log.sqlite"


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000
