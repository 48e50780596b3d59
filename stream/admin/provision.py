"""Create or print the topics, tables and grants with which a worker can run without admin permissions."""

from stream.broker.catalog_repository import find_catalog
from stream.broker.kafka import acls
from stream.broker.kafka.broker import KafkaBroker
from stream.client.bootstrap import build_generation, list_required_topics
from stream.config.settings import Settings
from stream.protocol.catalog import Generation
from stream.protocol.topics import ResourceNames
from stream.store import cql_schema
from stream.store.cassandra import CassandraStore


async def resolve_generation(settings: Settings, broker: KafkaBroker | None) -> Generation:
    """Return the live generation of `broker`, or else the first one that a worker would create from `settings`."""
    catalog = await find_catalog(broker) if broker else None
    return catalog.get_generation() if catalog else build_generation(settings, 1)


def build_provision_commands(
    settings: Settings, generation: Generation, principal: str, role: str
) -> dict[str, list[str]]:
    """Return the commands that provision `generation` for the Kafka `principal` and the Cassandra `role`."""
    names = ResourceNames(settings.namespace)
    return {
        "topics": [
            acls.format_topic_command(topic, settings.kafka_replication)
            for topic in list_required_topics(names, generation)
        ],
        "acls": [acl.format_command(principal) for acl in acls.build_worker_acls(names, generation.inputs)],
        "cql": [
            *cql_schema.format_schema(settings).splitlines(),
            *cql_schema.format_grants(cql_schema.get_keyspace_name(settings), role),
        ],
    }


async def provision_kafka(settings: Settings, broker: KafkaBroker, principal: str | None) -> int:
    """Create the missing topics, grant `principal` a worker's ACLs, and return the number of required topics."""
    generation = await resolve_generation(settings, broker)
    topics = list_required_topics(broker.names, generation)
    await broker.create_topics(topics)
    if principal:
        await acls.create_acls(broker, acls.build_worker_acls(broker.names, generation.inputs), principal)
    return len(topics)


def provision_cassandra(store: CassandraStore, role: str | None) -> None:
    """Create the missing tables, and grant `role` a worker's permissions."""
    store.create_missing_tables()
    if role:
        store.grant_permissions(role)
