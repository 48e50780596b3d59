"""The isolated topics, keyspace and directory in which one benchmark run executes."""

import asyncio
import tempfile
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka import TopicPartition as KafkaPartition
from aiokafka.admin import AIOKafkaAdminClient
from cassandra.cluster import Cluster, Session

from benchmarks.peers.job import PARTITIONS
from stream.broker.kafka.aiokafka_compat import BatchBuilderAdapter
from stream.broker.kafka.broker import KafkaBroker
from stream.config.settings import ConnectionSettings
from stream.errors import ServerError
from stream.protocol.records import TopicPartition
from stream.protocol.topics import TopicSpec

_TRANSACTION_TIMEOUT_MS = 900_000
_TRANSITION_SCHEMA = {"funnel": pl.String, "from": pl.String, "to": pl.String, "retracted": pl.Boolean}


@dataclass
class BenchmarkEnvironment:
    connections: ConnectionSettings
    directory: Path
    broker: KafkaBroker
    cql: Session
    # Stays connected, so that reading the sink's end offsets takes one request.
    offset_consumer: AIOKafkaConsumer

    @property
    def kafka(self):
        return self.connections.kafka[0]

    @property
    def source(self):
        """The input topic. All event types share it, because the peers require each user's events in order."""
        return self.broker.names.qualify_name("signup-states")

    @property
    def sink(self):
        return self.broker.names.qualify_name("transitions")

    @property
    def sink_partitions(self):
        return [TopicPartition(self.sink, partition) for partition in range(PARTITIONS)]

    def create_producer(self, **options):
        return AIOKafkaProducer(bootstrap_servers=self.kafka, enable_idempotence=True, **options)

    async def send_batches(self, producer, batches):
        """Enqueue `batches`, which are (partition, batch) pairs, and return a future of their delivery."""
        deliveries = [
            await producer.send_batch(BatchBuilderAdapter(batch), self.source, partition=partition)
            for partition, batch in batches
        ]
        return asyncio.gather(*deliveries)

    @asynccontextmanager
    async def stage_batches(self, batches):
        """Write `batches` in an open transaction, and yield the function that commits it."""
        transactional_id = self.broker.names.qualify_name(uuid.uuid4().hex)
        async with self.create_producer(
            transactional_id=transactional_id, transaction_timeout_ms=_TRANSACTION_TIMEOUT_MS
        ) as producer:
            await producer.begin_transaction()
            await (await self.send_batches(producer, batches))
            yield producer.commit_transaction

    async def count_written_offsets(self):
        """Return the number of offsets in the sink, including uncommitted records and transaction markers."""
        partitions = [KafkaPartition(*partition) for partition in self.sink_partitions]
        return sum((await self.offset_consumer.end_offsets(partitions)).values())

    async def count_committed_offsets(self):
        return sum(map(len, (await self.broker.get_offset_ranges(self.sink_partitions)).values()))

    async def is_group_balanced(self, group, member_count):
        """Return whether `group` has `member_count` members with equal numbers of partitions."""
        try:
            assignments = await self.broker.get_group_assignments(group)
        except ServerError:
            # A new broker has not yet elected the group's coordinator.
            return False
        # A member may also be assigned the same partition numbers of a changelog topic.
        return [len(set(partitions)) for partitions in assignments] == [
            PARTITIONS // member_count
        ] * member_count

    async def count_net_transitions(self):
        """Return the committed transitions minus the retracted ones, by (funnel, source, target)."""
        net_counts = Counter()
        for partition, offset_range in (await self.broker.get_offset_ranges(self.sink_partitions)).items():
            async for batch in self.broker.read_batches(partition, offset_range):
                transitions = decode_records(batch.values, _TRANSITION_SCHEMA)
                for *key, is_retracted, count in transitions.group_by(pl.all()).len().rows():
                    net_counts[tuple(key)] += -count if is_retracted else count
        return {key: count for key, count in net_counts.items() if count}

    async def delete_namespace(self):
        namespace = self.connections.namespace
        async with AsyncExitStack() as stack:
            admin = AIOKafkaAdminClient(bootstrap_servers=self.kafka)
            stack.push_async_callback(admin.close)
            await admin.start()
            await admin.delete_topics([topic for topic in await admin.list_topics() if namespace in topic])
        self.cql.execute(f"DROP KEYSPACE IF EXISTS {namespace}", timeout=60)


def decode_records(records, schema):
    """Return the fields in `schema` of the JSON `records`, as a data frame."""
    return pl.read_ndjson(b"\n".join(records.to_bytes()), schema=schema)


@asynccontextmanager
async def open_environment(servers):
    """Yield an environment in a new namespace on `servers`, and delete its topics, tables and files on exit."""
    namespace = f"bench_{uuid.uuid4().hex[:12]}"
    connections = ConnectionSettings(kafka=servers.kafka, cassandra=servers.cassandra, namespace=namespace)
    host, port = servers.cassandra.rsplit(":", 1)
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=servers.directory)))
        cluster = stack.enter_context(Cluster([host], int(port), schema_metadata_enabled=False))
        consumer = await stack.enter_async_context(AIOKafkaConsumer(bootstrap_servers=servers.kafka))
        broker = KafkaBroker(connections)
        environment = BenchmarkEnvironment(connections, directory, broker, cluster.connect(), consumer)
        stack.push_async_callback(environment.delete_namespace)
        await broker.create_topics(
            [TopicSpec(topic, PARTITIONS) for topic in (environment.source, environment.sink)]
        )
        yield environment
