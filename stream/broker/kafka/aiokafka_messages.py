"""The versions of Kafka's requests and responses that aiokafka lacks. Only `aiokafka_compat` imports this."""

from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactBytes,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)

NULL_UUID = (0, 0)
_STRING, _NODE_IDS = String("utf-8"), Array(Int32)


class _MetadataResponseV8(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    _PARTITIONS = Array(
        ("error_code", Int16),
        ("partition_index", Int32),
        ("leader_id", Int32),
        ("leader_epoch", Int32),
        ("replica_nodes", _NODE_IDS),
        ("isr_nodes", _NODE_IDS),
        ("offline_replicas", _NODE_IDS),
    )
    _TOPICS = Array(
        ("error_code", Int16),
        ("name", _STRING),
        ("is_internal", Boolean),
        ("partitions", _PARTITIONS),
        ("topic_authorized_operations", Int32),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING))),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("cluster_authorized_operations", Int32),
    )


class _MetadataRequestV8(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _MetadataResponseV8
    SCHEMA = Schema(
        ("topics", Array(_STRING)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
    )


class AuthorizedOperationsRequest(Request[_MetadataRequestV8]):  # type: ignore[misc]
    """Metadata version 8, the first that reports the caller's authorized operations.

    It is defined here because aiokafka stops at version 5. Its DescribeAcls request is no substitute: that
    needs a permission on the cluster which workers lack, and lists rules instead of effective permissions.
    """

    API_KEY = 3

    def __init__(self, topics: Iterable[str]) -> None:
        self._topics = list(topics)

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(self._topics, False, False, True)


_COMPACT_STRING, _COMPACT_NODE_IDS = CompactString("utf-8"), CompactArray(Int32)
_UUID = Schema(("high_bits", Int64), ("low_bits", Int64))


def _build_compact_array(*fields: tuple[str, Any]) -> Any:
    return CompactArray(Schema(*fields, tagged_fields=()))


class MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _BROKERS = _build_compact_array(
        ("node_id", Int32), ("host", _COMPACT_STRING), ("port", Int32), ("rack", _COMPACT_STRING)
    )
    _PARTITIONS = _build_compact_array(
        ("error_code", Int16),
        ("partition_index", Int32),
        ("leader_id", Int32),
        ("leader_epoch", Int32),
        ("replica_nodes", _COMPACT_NODE_IDS),
        ("isr_nodes", _COMPACT_NODE_IDS),
        ("offline_replicas", _COMPACT_NODE_IDS),
    )
    _TOPICS = _build_compact_array(
        ("error_code", Int16),
        ("name", _COMPACT_STRING),
        ("topic_id", _UUID),
        ("is_internal", Boolean),
        ("partitions", _PARTITIONS),
        ("topic_authorized_operations", Int32),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _BROKERS),
        ("cluster_id", _COMPACT_STRING),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, MetadataResponseV10
    SCHEMA = Schema(
        ("topics", _build_compact_array(("topic_id", _UUID), ("name", _COMPACT_STRING))),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class TopicIdRequest(Request[MetadataRequest_v4 | _MetadataRequestV10]):  # type: ignore[misc]
    """Metadata version 10, the first that has topic ids, or version 4 for an older broker."""

    API_KEY = 3

    def __init__(self, topics: Iterable[str]) -> None:
        self._topics = list(topics)

    def build(self, request_struct_class: Any) -> Any:
        if request_struct_class is MetadataRequest_v4:
            return request_struct_class(self._topics, False)
        return request_struct_class([(NULL_UUID, topic) for topic in self._topics], False, False, False)


class FetchResponseV13(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 1, 13
    _PARTITIONS = _build_compact_array(
        ("partition_index", Int32),
        ("error_code", Int16),
        ("high_watermark", Int64),
        ("last_stable_offset", Int64),
        ("log_start_offset", Int64),
        ("aborted_transactions", _build_compact_array(("producer_id", Int64), ("first_offset", Int64))),
        ("preferred_read_replica", Int32),
        ("records", CompactBytes),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("error_code", Int16),
        ("session_id", Int32),
        ("topics", _build_compact_array(("topic_id", _UUID), ("partitions", _PARTITIONS))),
        tagged_fields=(),
    )


class _FetchRequestV13(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 1, 13, FetchResponseV13
    _PARTITIONS = _build_compact_array(
        ("partition", Int32),
        ("current_leader_epoch", Int32),
        ("fetch_offset", Int64),
        ("last_fetched_epoch", Int32),
        ("log_start_offset", Int64),
        ("partition_max_bytes", Int32),
    )
    SCHEMA = Schema(
        ("replica_id", Int32),
        ("max_wait_ms", Int32),
        ("min_bytes", Int32),
        ("max_bytes", Int32),
        ("isolation_level", Int8),
        ("session_id", Int32),
        ("session_epoch", Int32),
        ("topics", _build_compact_array(("topic_id", _UUID), ("partitions", _PARTITIONS))),
        ("forgotten_topics", _build_compact_array(("topic_id", _UUID), ("partitions", CompactArray(Int32)))),
        ("rack_id", _COMPACT_STRING),
        tagged_fields=(),
    )


class FetchByIdRequest(Request[_FetchRequestV13]):  # type: ignore[misc]
    """Fetch version 13, which selects topics by `topic_uuids`. Without those, or before Kafka 3.1, fetch by name.

    `limits` are `max_wait_ms`, `min_bytes`, `max_bytes` and the isolation level. Each partition is its number, its
    offset and its maximum bytes.
    """

    API_KEY = 1

    def __init__(
        self,
        topic_uuids: Mapping[str, tuple[int, int]],
        limits: tuple[int, int, int, int],
        partitions_by_topic: Mapping[str, list[tuple[int, int, int]]],
    ) -> None:
        self._topic_uuids, self._limits, self._partitions_by_topic = topic_uuids, limits, partitions_by_topic

    def prepare(self, versions: Mapping[int, tuple[int, int]]) -> Any:
        min_version, max_version = versions[self.API_KEY]
        has_ids = self._partitions_by_topic.keys() <= self._topic_uuids.keys()
        if has_ids and min_version <= _FetchRequestV13.API_VERSION <= max_version:
            return self.build(_FetchRequestV13)
        return FetchRequest(*self._limits, list(self._partitions_by_topic.items())).prepare(versions)

    def build(self, request_struct_class: Any) -> Any:
        topics = [
            (
                self._topic_uuids[topic],
                [(number, -1, offset, -1, -1, max_bytes) for number, offset, max_bytes in partitions],
            )
            for topic, partitions in self._partitions_by_topic.items()
        ]
        # A consumer's fetch, with no fetch session.
        return request_struct_class(-1, *self._limits, 0, -1, topics, [], "")
