"""Every use of aiokafka's internals. The other modules use only its documented API.

The public API builds Python objects for each record, cannot create ACLs or report permissions, and can hang
on shutdown. aiokafka's version is pinned for these uses, and `test_aiokafka_compat.py` checks each of them.
"""

import asyncio
import struct
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Protocol

from aiokafka import AIOKafkaClient, errors
from aiokafka import TopicPartition as KafkaPartition
from aiokafka.codec import gzip_decode as decompress_gzip
from aiokafka.codec import snappy_decode as decompress_snappy
from aiokafka.conn import create_conn, get_ip_port_afi
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.protocol.admin import CreateAclsRequest
from aiokafka.record.util import calc_crc32c as compute_crc32c

from stream.broker.base import UNKNOWN_TOPIC_ID
from stream.broker.kafka.aiokafka_messages import (
    NULL_UUID,
    AuthorizedOperationsRequest,
    FetchByIdRequest,
    FetchResponseV13,
    MetadataResponseV10,
    TopicIdRequest,
)
from stream.errors import ServerError
from stream.protocol.records import TopicPartition

__all__ = [
    "BatchBuilderAdapter",
    "FetchClient",
    "PartitionResponse",
    "add_partition_to_transaction",
    "compute_crc32c",
    "create_acl",
    "create_sticky_assignor",
    "decode_member_assignments",
    "decompress_gzip",
    "decompress_snappy",
    "force_close_client",
    "probe_connection",
    "read_authorized_operations",
    "read_topic_ids",
    "translate_fencing_assertions",
]

# Constants of the Kafka protocol.
_READ_COMMITTED = 1
_FIRST_FETCH_VERSION_WITH_REPLICA = 11
_PATTERN_LITERAL, _PATTERN_PREFIXED = 3, 4
_PERMISSION_ALLOW = 3
_UUID_STRUCT = struct.Struct(">qq")
_UNKNOWN_TOPIC_OR_PARTITION = 3
# UNKNOWN_TOPIC_ID and INCONSISTENT_TOPIC_ID, which aiokafka does not know to be retriable.
_TOPIC_ID_ERROR_CODES = (100, 103)


class PartitionResponse(NamedTuple):
    """One partition's part of a fetch response."""

    error_code: int
    last_stable_offset: int
    # The producer id and first offset of each aborted transaction in `records`.
    aborted_transactions: list[tuple[int, int]]
    records: bytes


class FetchClient:
    """Fetches raw record batches, which aiokafka's consumer does not expose.

    A topic in `topic_ids` is fetched by that id if the broker supports it, which fails once the topic is recreated.
    """

    def __init__(self, topic_ids: Mapping[str, str], **options: Any) -> None:
        self.client = AIOKafkaClient(**options)
        self.has_fetched_by_name = False
        self._topic_uuids = {
            topic: _UUID_STRUCT.unpack(bytes.fromhex(topic_id))
            for topic, topic_id in topic_ids.items()
            if topic_id != UNKNOWN_TOPIC_ID
        }
        self._topics_by_uuid = {uuid: topic for topic, uuid in self._topic_uuids.items()}

    async def start(self) -> None:
        await self.client.bootstrap()

    async def close(self) -> None:
        await self.client.close()

    async def track_topics(self, topics: set[str]) -> None:
        """Load the metadata of `topics`, and keep it up to date."""
        await self.client.set_topics(topics)

    async def refresh_metadata(self) -> None:
        await self.client.force_metadata_update()

    def get_leader(self, partition: TopicPartition) -> int | None:
        """Return the node id of the leader of `partition`, which is None or negative if it is unknown."""
        leader: int | None = self.client.cluster.leader_for_partition(KafkaPartition(*partition))
        return leader

    async def fetch_partitions(
        self,
        leader: int,
        positions: Mapping[TopicPartition, int],
        *,
        max_wait_ms: int,
        max_bytes: int,
        max_partition_bytes: int,
    ) -> dict[TopicPartition, PartitionResponse]:
        """Send one `read_committed` fetch for `positions` to the node `leader`, and return its response."""
        requests_by_topic: dict[str, list[tuple[int, int, int]]] = {}
        for (topic, number), offset in positions.items():
            requests_by_topic.setdefault(topic, []).append((number, offset, max_partition_bytes))
        limits = (max_wait_ms, 1, max_bytes, _READ_COMMITTED)
        response = await self.client.send(
            leader, FetchByIdRequest(self._topic_uuids, limits, requests_by_topic)
        )
        if not isinstance(response, FetchResponseV13):
            self.has_fetched_by_name = True
        elif response.error_code:
            raise errors.for_code(response.error_code)
        aborted_index = -3 if response.API_VERSION >= _FIRST_FETCH_VERSION_WITH_REPLICA else -2
        return {
            TopicPartition(self._topics_by_uuid.get(topic, topic), number): PartitionResponse(
                _UNKNOWN_TOPIC_OR_PARTITION if error_code in _TOPIC_ID_ERROR_CODES else error_code,
                last_stable_offset,
                fields[aborted_index] or [],
                fields[-1] or b"",
            )
            for topic, partitions in response.topics
            for number, error_code, _, last_stable_offset, *fields in partitions
        }


class _SerializableBatch(Protocol):
    record_count: int
    size_bytes: int

    def serialize(self, producer_id: int, producer_epoch: int, first_sequence: int) -> bytes: ...


class BatchBuilderAdapter:
    """Presents an encoded `batch` to `send_batch` as a `BatchBuilder`. aiokafka dictates the method names."""

    def __init__(self, batch: _SerializableBatch) -> None:
        self._batch = batch
        self._producer_state = (-1, -1, -1)

    def record_count(self) -> int:
        return self._batch.record_count

    def size(self) -> int:
        return self._batch.size_bytes

    def close(self) -> None:
        pass

    def closed(self) -> bool:
        return True

    def _set_producer_state(self, producer_id: int, producer_epoch: int, first_sequence: int) -> None:
        self._producer_state = (producer_id, producer_epoch, first_sequence)

    def _build(self) -> bytes:
        return self._batch.serialize(*self._producer_state)


def add_partition_to_transaction(producer: Any, partition: TopicPartition) -> None:
    """Make the open transaction of `producer` write a marker to `partition`, even with no records there."""
    producer._txn_manager.maybe_add_partition_to_txn(KafkaPartition(*partition))


@contextmanager
def translate_fencing_assertions() -> Iterator[None]:
    """Raise `ConnectionAbortedError` for the `AssertionError` with which a fenced producer fails every call.

    Only an assertion inside aiokafka is translated. Any other is a bug, and propagates unchanged.
    """
    try:
        yield
    except AssertionError as error:
        *_, (raising_frame, _) = traceback.walk_tb(error.__traceback__)
        if not raising_frame.f_globals["__name__"].startswith("aiokafka."):
            raise
        raise ConnectionAbortedError("the producer was fenced: another worker has taken over") from error


async def force_close_client(client: Any) -> None:
    """Close the connections of a `client` that did not stop, and end its background tasks.

    The tasks would otherwise reconnect and retry forever, which leaks them and leaves a zombie group member.
    """
    network_client = getattr(client, "client", None) or client._client
    network_client.send = network_client.ready = network_client.force_metadata_update = _cancel_caller
    await network_client.close()


def _cancel_caller(*_: object, **__: object) -> NoReturn:
    raise asyncio.CancelledError


async def probe_connection(bootstrap_servers: list[str], **options: Any) -> None:
    """Connect once to the first of `bootstrap_servers`, and raise the cause if that fails.

    A client only logs why it could not connect, such as a wrong password.
    """
    host, port, _ = get_ip_port_afi(bootstrap_servers[0])
    try:
        (await create_conn(host, port, **options)).close()
    except OSError as error:
        raise ConnectionError(error.strerror or str(error)) from error


def create_sticky_assignor() -> type:
    """Return a new assignor class for one group member, since the assignor keeps its state in its class."""
    return type("Sticky", (StickyPartitionAssignor,), {})


def decode_member_assignments(response: Any, group: str) -> list[tuple[int, ...]]:
    """Return the partition numbers of each member in the DescribeGroups `response` for `group`."""
    error_code, *_, members = response.groups[0][:6]
    if error_code:
        raise errors.for_code(error_code)(group)
    assignments = (member[4] for member in members)
    return [
        tuple(number for _, number in ConsumerProtocolMemberAssignment.decode(assignment).partitions())
        if assignment
        else ()
        for assignment in assignments
    ]


async def create_acl(
    admin: Any, principal: str, resource_type: int, name: str, operation: int, *, is_prefix: bool
) -> str | None:
    """Allow `principal` the `operation` on the resource `name`. Return the error message, or None on success."""
    pattern = _PATTERN_PREFIXED if is_prefix else _PATTERN_LITERAL
    request = CreateAclsRequest(resource_type, name, pattern, principal, "*", operation, _PERMISSION_ALLOW)
    ((error_code, error_message),) = (await admin._send_request(request)).creation_responses
    return (error_message or errors.for_code(error_code).__name__) if error_code else None


async def read_authorized_operations(admin: Any, topics: Iterable[str]) -> dict[str, int]:
    """Return, for each of `topics`, the bitmask of the operations that the user of `admin` may perform."""
    response = await admin._send_request(AuthorizedOperationsRequest(topics))
    return {topic: operations for _, topic, *_, operations in response.topics}


async def read_topic_ids(admin: Any, topics: Iterable[str]) -> dict[str, str]:
    """Return the id of each of `topics`, which is `UNKNOWN_TOPIC_ID` before Kafka 2.8. No topic is auto-created."""
    response = await admin._send_request(TopicIdRequest(topics))
    has_ids, topic_ids = isinstance(response, MetadataResponseV10), {}
    for error_code, topic, topic_id, *_ in response.topics:
        if error_code:
            raise ServerError(f"cannot describe topic {topic!r}: {errors.for_code(error_code).__name__}")
        is_known = has_ids and topic_id != NULL_UUID
        topic_ids[topic] = _UUID_STRUCT.pack(*topic_id).hex() if is_known else UNKNOWN_TOPIC_ID
    return topic_ids
