"""The `Broker` interface on Kafka."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka import TopicPartition as KafkaPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete

from stream.broker.base import DEFAULT_FETCH_BYTES, Broker, Consumer, Producer, RecordFilter, TopicIdReader
from stream.broker.kafka.aiokafka_compat import (
    FetchClient,
    create_sticky_assignor,
    decode_member_assignments,
    read_topic_ids,
)
from stream.broker.kafka.connections import build_client_options, start_client, translate_kafka_errors
from stream.broker.kafka.consumer import KafkaConsumer
from stream.broker.kafka.group_membership import REBALANCE_TIMEOUT_S, KafkaGroupMembership
from stream.broker.kafka.producer import KafkaProducer
from stream.config.settings import ConnectionSettings
from stream.errors import ServerError, SettingError
from stream.protocol.records import TopicPartition
from stream.protocol.topics import ResourceNames, TopicSpec

_REQUEST_TIMEOUT_S = 30
_METADATA_POLL_INTERVAL_S = 0.05


class KafkaBroker(Broker):
    """Holds no connection: each method opens the clients that it needs."""

    def __init__(self, settings: ConnectionSettings) -> None:
        if not settings.kafka:
            raise SettingError(
                "Kafka's address is required; pass --kafka HOST:PORT, or a server's --data-dir"
            )
        self.names = ResourceNames(settings.namespace)
        self.display_name = f"Kafka at {','.join(settings.kafka)}"
        self._replication_factor = settings.kafka_replication
        self._client_options = build_client_options(settings)
        self._connect_action = f"reach {self.display_name}"
        self._connect_timeout_s = settings.connect_timeout.total_seconds()

    async def get_partition_counts(self, topics: Iterable[str]) -> dict[str, int]:
        requested_topics = set(topics)
        async with self.open_admin_client() as admin:
            # Describing a topic by name would auto-create it, with the broker's defaults, where that is enabled.
            descriptions = await admin.describe_topics()
        return {
            description["topic"]: len(description["partitions"])
            for description in descriptions
            if description["topic"] in requested_topics
        }

    @asynccontextmanager
    async def open_topic_id_reader(self, topics: Collection[str]) -> AsyncIterator[TopicIdReader]:
        async def read_ids() -> dict[str, str]:
            async with self._limit_request():
                return await read_topic_ids(admin, topics)

        async with self._start_client(AIOKafkaAdminClient(**self._client_options)) as admin:
            yield read_ids

    async def create_topics(self, topics: Collection[TopicSpec]) -> None:
        existing_topics = await self.get_partition_counts(topic.name for topic in topics)
        new_topics = [self._build_new_topic(topic) for topic in topics if topic.name not in existing_topics]
        if not new_topics:
            return
        async with self.open_admin_client() as admin:
            for name, error_code, *details in (await admin.create_topics(new_topics)).topic_errors:
                if error_code not in (0, errors.TopicAlreadyExistsError.errno):
                    reason = details[0] if details and details[0] else errors.for_code(error_code).__name__
                    raise ServerError(f"cannot create topic {name!r}: {reason}")
            names = [topic.name for topic in new_topics]
            while len(await self.get_partition_counts(names)) < len(names):  # noqa: ASYNC110
                await asyncio.sleep(_METADATA_POLL_INTERVAL_S)

    async def delete_topics(self, topics: Collection[str]) -> None:
        async with self.open_admin_client() as admin:
            for name, error_code, *_ in (await admin.delete_topics(list(topics))).topic_error_codes:
                if error_code not in (0, errors.UnknownTopicOrPartitionError.errno):
                    raise ServerError(f"cannot delete topic {name!r}: {errors.for_code(error_code).__name__}")

    async def trim_partitions(self, start_offsets: Mapping[TopicPartition, int]) -> None:
        if start_offsets:
            deletions = {
                KafkaPartition(*partition): RecordsToDelete(offset)
                for partition, offset in start_offsets.items()
            }
            async with self.open_admin_client() as admin:
                await admin.delete_records(deletions)

    async def filter_topics(self, filters: Mapping[str, RecordFilter]) -> None:
        """Do nothing. Kafka cannot delete individual records, so they remain until retention removes them."""

    async def get_offset_ranges(
        self, partitions: Collection[TopicPartition], *, read_committed: bool = True
    ) -> dict[TopicPartition, range]:
        if not partitions:
            return {}
        kafka_partitions = [KafkaPartition(*partition) for partition in partitions]
        isolation_level = "read_committed" if read_committed else "read_uncommitted"
        async with (
            self._open_kafka_consumer(isolation_level=isolation_level) as consumer,
            self._limit_request(),
        ):
            start_offsets = await consumer.beginning_offsets(kafka_partitions)
            end_offsets = await consumer.end_offsets(kafka_partitions)
        return {
            TopicPartition(*partition): range(start_offsets[partition], end_offsets[partition])
            for partition in kafka_partitions
        }

    async def find_offsets_by_time(
        self, partitions: Collection[TopicPartition], time_ms: int
    ) -> dict[TopicPartition, int]:
        times_ms = {KafkaPartition(*partition): time_ms for partition in partitions}
        async with (
            self._open_kafka_consumer(isolation_level="read_committed") as consumer,
            self._limit_request(),
        ):
            matches = await consumer.offsets_for_times(times_ms)
        return {TopicPartition(*partition): match.offset for partition, match in matches.items() if match}

    @asynccontextmanager
    async def open_consumer(
        self,
        positions: Mapping[TopicPartition, int],
        fetch_bytes: int = DEFAULT_FETCH_BYTES,
        topic_ids: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Consumer]:
        async with self._start_client(FetchClient(topic_ids or {}, **self._client_options)) as client:
            await client.track_topics({partition.topic for partition in positions})
            with closing(KafkaConsumer(client, positions, fetch_bytes)) as consumer:
                yield consumer

    @asynccontextmanager
    async def open_producer(self, transactional_id: str | None = None) -> AsyncIterator[Producer]:
        producer = AIOKafkaProducer(
            transactional_id=transactional_id,
            enable_idempotence=True,
            retry_backoff_ms=20,
            **self._client_options,
        )
        async with self._start_client(producer, min_timeout_s=_REQUEST_TIMEOUT_S):
            yield KafkaProducer(producer, is_transactional=transactional_id is not None)

    @asynccontextmanager
    async def join_group(
        self, group: str, topic: str, session_timeout_s: float
    ) -> AsyncIterator[KafkaGroupMembership]:
        async with self._open_kafka_consumer(
            group_id=group,
            auto_offset_reset="latest",
            partition_assignment_strategy=[create_sticky_assignor()],
            session_timeout_ms=int(1000 * session_timeout_s),
            heartbeat_interval_ms=min(1000, int(1000 * session_timeout_s / 6)),
            rebalance_timeout_ms=1000 * REBALANCE_TIMEOUT_S,
        ) as consumer:
            membership = KafkaGroupMembership(consumer)
            consumer.subscribe([topic], listener=membership)
            yield membership

    async def get_group_assignments(self, group: str) -> list[tuple[int, ...]]:
        async with self.open_admin_client() as admin:
            try:
                (response,) = await admin.describe_consumer_groups([group])
            except errors.CoordinatorNotAvailableError:
                # Kafka creates its offsets topic only when a group is first used.
                return []
            return decode_member_assignments(response, group)

    @asynccontextmanager
    async def open_admin_client(self) -> AsyncIterator[Any]:
        """Yield a new admin client. They are not reused, since one does not reconnect to a restarted broker."""
        async with (
            self._start_client(AIOKafkaAdminClient(**self._client_options)) as admin,
            self._limit_request(),
        ):
            yield admin

    def _build_new_topic(self, topic: TopicSpec) -> Any:
        config = topic.build_config(self._replication_factor)
        new_topic = NewTopic(topic.name, topic.partition_count, 1, topic_configs=config)
        # The constructor rejects -1, which selects the broker's default.
        new_topic.replication_factor = self._replication_factor or -1
        return new_topic

    def _open_kafka_consumer(self, **overrides: Any) -> AbstractAsyncContextManager[Any]:
        # An out-of-range offset must be an error: a silent reset would lose or repeat events.
        options = {"enable_auto_commit": False, "auto_offset_reset": "none", **self._client_options}
        return self._start_client(AIOKafkaConsumer(**options | overrides))

    def _start_client(self, client: Any, min_timeout_s: float = 0) -> AbstractAsyncContextManager[Any]:
        timeout_s = max(self._connect_timeout_s, min_timeout_s)
        return start_client(client, self._client_options, self._connect_action, timeout_s)

    @asynccontextmanager
    async def _limit_request(self) -> AsyncIterator[None]:
        """Apply the request timeout to the block, and translate its Kafka errors."""
        with translate_kafka_errors(self._connect_action):
            async with asyncio.timeout(_REQUEST_TIMEOUT_S):
                yield
