"""The broker interface, which the Kafka and SQLite brokers implement."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from stream.errors import ServerError, StateError
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition
from stream.protocol.topics import ResourceNames, TopicSpec

DEFAULT_FETCH_BYTES = 2**22
# The id of every topic on a broker that has no topic ids.
UNKNOWN_TOPIC_ID = ""

# Returns the current id of each topic. Raises `ServerError` if one does not exist.
TopicIdReader = Callable[[], Awaitable[dict[str, str]]]
# Returns the records of a batch that are to be retained.
RecordFilter = Callable[[RecordBatch], RecordBatch]


class OffsetOutOfRangeError(StateError):
    """A requested offset is no longer in its partition."""


class Consumer(ABC):
    """Reads committed records from a fixed set of partitions."""

    def __init__(self, positions: Mapping[TopicPartition, int]) -> None:
        # The next offset of each partition. It is past any transaction markers that were fetched.
        self.positions = dict(positions)
        # The last stable offset of each partition at its latest fetch. Absent until the first fetch.
        self.end_offsets: dict[TopicPartition, int] = {}

    @property
    def verifies_topic_ids(self) -> bool:
        """Whether the broker has confirmed that every fetch so far was from the topics with the requested ids."""
        return False

    def has_lag(self, partition: TopicPartition) -> bool:
        """Return whether `partition` has unread records, or has not been fetched yet."""
        return partition not in self.end_offsets or self.positions[partition] < self.end_offsets[partition]

    @abstractmethod
    def pause_partition(self, partition: TopicPartition) -> None:
        """Stop fetching from `partition`."""

    @abstractmethod
    async def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        """Return the next records, waiting up to `timeout_s`.

        Returns as soon as any position advances, even if only past a transaction marker.
        """


class Producer(Protocol):
    """Appends records. Discard a producer after any failure: the outcome of its last write is unknown."""

    @property
    def needs_rotation(self) -> bool:
        """Whether this producer must be replaced soon, before its sequence numbers overflow."""

    async def send_batches(self, outputs: Iterable[OutputBatch]) -> dict[TopicPartition, int]:
        """Write `outputs` durably, and return the offset of the first record written to each partition."""

    async def commit_batches(
        self,
        outputs: Iterable[OutputBatch],
        offsets: Mapping[TopicPartition, int] | None = None,
        group: str = "",
    ) -> dict[TopicPartition, int]:
        """Send `outputs` in one transaction, and return the same offsets as `send_batches`.

        `offsets` are committed for the consumer `group`, only so that Kafka's tools can show its lag.
        """


class GroupMembership(Protocol):
    # The assigned shards, or None during a rebalance.
    shards: tuple[int, ...] | None
    # Hold this while processing the shards. A rebalance waits for it, up to a timeout.
    rebalance_lock: asyncio.Lock

    async def maintain_membership(self) -> None:
        """Stay in the group until cancelled."""


class Broker(ABC):
    """A partitioned, transactional log. It needs no closing, and may be used from any event loop."""

    names: ResourceNames
    # How error messages refer to this broker.
    display_name: str

    @abstractmethod
    async def get_partition_counts(self, topics: Iterable[str]) -> dict[str, int]:
        """Return the partition count of each of `topics` that exists."""

    @abstractmethod
    def open_topic_id_reader(self, topics: Collection[str]) -> AbstractAsyncContextManager[TopicIdReader]:
        """Open a reader of the ids of `topics`. A topic that is deleted and created again has a new id."""

    @abstractmethod
    async def create_topics(self, topics: Collection[TopicSpec]) -> None:
        """Create those of `topics` that are missing. If none is, no admin permissions are needed."""

    @abstractmethod
    async def delete_topics(self, topics: Collection[str]) -> None:
        """Delete those of `topics` that exist."""

    @abstractmethod
    async def trim_partitions(self, start_offsets: Mapping[TopicPartition, int]) -> None:
        """Delete the records before `start_offsets`."""

    @abstractmethod
    async def filter_topics(self, filters: Mapping[str, RecordFilter]) -> None:
        """Physically erase from each topic in `filters` the records that its filter does not return.

        Other records keep their offsets. A broker that cannot delete individual records does nothing.
        """

    @abstractmethod
    async def get_offset_ranges(
        self, partitions: Collection[TopicPartition], *, read_committed: bool = True
    ) -> dict[TopicPartition, range]:
        """Return the available offsets of `partitions`.

        With `read_committed` a range ends at the last stable offset; otherwise it includes open transactions.
        """

    @abstractmethod
    async def find_offsets_by_time(
        self, partitions: Collection[TopicPartition], time_ms: int
    ) -> dict[TopicPartition, int]:
        """Return the offset of the first record at or after `time_ms`, for those `partitions` that have one."""

    @abstractmethod
    def open_consumer(
        self,
        positions: Mapping[TopicPartition, int],
        fetch_bytes: int = DEFAULT_FETCH_BYTES,
        topic_ids: Mapping[str, str] | None = None,
    ) -> AbstractAsyncContextManager[Consumer]:
        """Open a consumer at `positions`. `fetch_bytes` limits the compressed bytes per partition and fetch.

        `topic_ids` are the ids of the topics to which `positions` apply; see `Consumer.verifies_topic_ids`.
        """

    @abstractmethod
    def open_producer(self, transactional_id: str | None = None) -> AbstractAsyncContextManager[Producer]:
        """Open a producer. This fences any other with `transactional_id`, and ends its open transaction."""

    @abstractmethod
    def join_group(
        self, group: str, topic: str, session_timeout_s: float
    ) -> AbstractAsyncContextManager[GroupMembership]:
        """Join `group`, whose members divide the partition numbers of `topic` among themselves."""

    @abstractmethod
    async def get_group_assignments(self, group: str) -> list[tuple[int, ...]]:
        """Return the partition numbers of each member of `group`. They are empty during a rebalance."""

    async def list_partitions(self, topics: Collection[str]) -> list[TopicPartition]:
        """Return all partitions of `topics`. Raise `ServerError` if a topic does not exist."""
        partition_counts = await self.get_partition_counts(topics)
        for topic in topics:
            if topic not in partition_counts:
                raise ServerError(f"topic {topic!r} does not exist, or this user may not access it")
        return [
            TopicPartition(topic, number) for topic in topics for number in range(partition_counts[topic])
        ]

    async def get_offset_range(self, partition: TopicPartition, *, read_committed: bool = True) -> range:
        """Return the available offsets of one `partition`. See `get_offset_ranges`."""
        return (await self.get_offset_ranges([partition], read_committed=read_committed))[partition]

    async def read_batches(
        self, partition: TopicPartition, offset_range: range | None = None
    ) -> AsyncGenerator[RecordBatch]:
        """Yield the committed records of `partition` in `offset_range`, by default all that exist at the call."""
        if offset_range is None:
            offset_range = await self.get_offset_range(partition)
        if not offset_range:
            return
        async with self.open_consumer({partition: offset_range.start}) as consumer:
            while consumer.positions[partition] < offset_range.stop:
                for batch in await consumer.fetch_batches(1):
                    yield batch.take_before(offset_range.stop)

    async def read_records(self, partition: TopicPartition, offset_range: range | None = None) -> list[bytes]:
        """Return the values of the records that `read_batches` yields."""
        batches = self.read_batches(partition, offset_range)
        return [value async for batch in batches for value in batch.values.to_bytes()]

    async def send_batches(self, *outputs: OutputBatch) -> dict[TopicPartition, int]:
        """Write `outputs` with a temporary producer, and return the first offset written to each partition."""
        async with self.open_producer() as producer:
            return await producer.send_batches(outputs)
