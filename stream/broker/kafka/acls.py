"""Kafka-only administration: the ACLs that a worker needs, and topic configuration."""

import shlex
from collections.abc import Collection, Iterable
from typing import NamedTuple

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stream.broker.kafka.aiokafka_compat import create_acl, read_authorized_operations
from stream.broker.kafka.broker import KafkaBroker
from stream.errors import ServerError
from stream.protocol.topics import ResourceNames, TopicSpec

# Codes of the Kafka protocol.
_RESOURCE_TYPES = {"topic": 2, "group": 3, "transactional-id": 5}
_OPERATION_CODES = {"Read": 3, "Write": 4, "Delete": 6, "DescribeConfigs": 10}
_COORDINATOR_TYPES = {"group": 0, "transactional-id": 1}


class Acl(NamedTuple):
    """Permission for `operations` on the resource `name`, or on all with that prefix."""

    resource_type: str
    name: str
    is_prefix: bool
    operations: tuple[str, ...]

    def matches_topic(self, topic: str) -> bool:
        return self.resource_type == "topic" and (
            topic.startswith(self.name) if self.is_prefix else topic == self.name
        )

    def format_command(self, principal: str) -> str:
        """Return the shell command that grants this ACL to `principal`."""
        arguments = ["--add", "--allow-principal", principal, f"--{self.resource_type}", self.name]
        if self.is_prefix:
            arguments += ["--resource-pattern-type", "prefixed"]
        for operation in self.operations:
            arguments += ["--operation", operation]
        return f"kafka-acls.sh $KAFKA {shlex.join(arguments)}"


def build_worker_acls(names: ResourceNames, input_topics: Iterable[str]) -> list[Acl]:
    """Return the ACLs that a worker needs in any generation.

    Delete is for trimming, which `funnelstream forget` also does, and DescribeConfigs for `funnelstream check`.
    """
    read_only, read_write = ("Read", "DescribeConfigs"), ("Read", "Write", "DescribeConfigs")
    read_write_delete = (*read_write, "Delete")
    trimmed_topics = set(map(names.qualify_name, ("answers", "dead-letters", "live-checks")))
    return [
        *(
            Acl("topic", name, False, (*read_only, "Delete") if name in names.default_inputs else read_only)
            for name in input_topics
        ),
        *(
            Acl("topic", topic.name, False, read_write_delete if topic.name in trimmed_topics else read_write)
            for topic in names.list_shared_topics(1)
        ),
        *(
            Acl("topic", topic.name.removesuffix("1"), True, read_write_delete)
            for topic in names.list_generation_topics(1, 1)
        ),
        Acl("group", names.client_prefix, True, ("Read",)),
        Acl("transactional-id", names.client_prefix, True, ("Write",)),
    ]


def format_topic_command(topic: TopicSpec, replication_factor: int | None) -> str:
    """Return the shell command that creates `topic`."""
    arguments = ["--create", "--if-not-exists", "--topic", topic.name]
    arguments += ["--partitions", str(topic.partition_count)]
    if replication_factor:
        arguments += ["--replication-factor", str(replication_factor)]
    for name, value in topic.build_config(replication_factor).items():
        arguments += ["--config", f"{name}={value}"]
    return f"kafka-topics.sh $KAFKA {shlex.join(arguments)}"


async def create_acls(broker: KafkaBroker, acls: Iterable[Acl], principal: str) -> None:
    """Grant `acls` to `principal`. Raise `ServerError` if Kafka rejects one."""
    async with broker.open_admin_client() as admin:
        for acl in acls:
            resource_type = _RESOURCE_TYPES[acl.resource_type]
            for operation in acl.operations:
                if error_message := await create_acl(
                    admin,
                    principal,
                    resource_type,
                    acl.name,
                    _OPERATION_CODES[operation],
                    is_prefix=acl.is_prefix,
                ):
                    raise ServerError(
                        f"cannot grant {operation} on {acl.name} to {principal}: {error_message}"
                    )


async def find_missing_permissions(
    broker: KafkaBroker, acls: Collection[Acl], topics: Collection[str]
) -> list[str]:
    """Return a description of each permission in `acls` that the current user lacks, changing nothing.

    Of the topics, only `topics` are checked, and they must exist.
    """
    descriptions = []
    async with broker.open_admin_client() as admin:
        for topic, authorized_mask in (await read_authorized_operations(admin, topics)).items():
            missing_operations = [
                operation
                for acl in acls
                if acl.matches_topic(topic)
                for operation in acl.operations
                if operation != "DescribeConfigs" and not authorized_mask >> _OPERATION_CODES[operation] & 1
            ]
            if missing_operations:
                descriptions.append(f"{' and '.join(missing_operations)} on the topic {topic}")
        for acl in (acl for acl in acls if acl.resource_type in _COORDINATOR_TYPES):
            try:
                await admin.find_coordinator(f"{acl.name}check", _COORDINATOR_TYPES[acl.resource_type])
            except errors.GroupAuthorizationFailedError, errors.TransactionalIdAuthorizationFailed:
                descriptions.append(f"{acl.operations[0]} on the {acl.resource_type} prefix {acl.name}")
            except errors.CoordinatorNotAvailableError:
                # Kafka checks authorization first, so the permission exists.
                continue
    return descriptions


async def read_topic_configs(broker: KafkaBroker, topics: Collection[str]) -> dict[str, dict[str, str]]:
    """Return the configuration of each of `topics` that the current user may describe."""
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
    async with broker.open_admin_client() as admin:
        responses = await admin.describe_configs(resources)
    return {
        topic: {name: value for name, value, *_ in entries}
        for response in responses
        for error_code, _, _, topic, entries in response.resources
        if not error_code
    }
