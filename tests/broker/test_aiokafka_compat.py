"""The aiokafka internals that the broker depends on. After an upgrade, a failure here names what has changed."""

import ast
import asyncio
import gzip
import inspect
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import cramjam
import pytest
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka import TopicPartition as KafkaPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.producer.message_accumulator import BatchBuilder, MessageBatch
from aiokafka.protocol import fetch, metadata
from aiokafka.record.memory_records import MemoryRecords

import stream
from stream.broker.kafka import aiokafka_compat
from stream.broker.kafka.aiokafka_messages import FetchByIdRequest
from stream.broker.kafka.producer import KafkaProducer
from stream.broker.kafka.record_batch import pack_batches
from stream.columnar.string_array import StringArray
from stream.errors import ServerError
from stream.protocol.records import OutputBatch, TopicPartition

PARTITION = TopicPartition("events", 0)
PUBLIC_MODULES = {"aiokafka", "aiokafka.admin", "aiokafka.admin.config_resource", "aiokafka.errors"}


@pytest.fixture
async def transactional_producer():
    """An `AIOKafkaProducer` that is ready to begin a transaction. It is never started, so it opens no connection."""
    producer = AIOKafkaProducer(transactional_id="test")
    producer._txn_manager.set_pid_and_epoch(1, 0)
    yield producer
    await producer.stop()


def test_only_the_compat_modules_import_aiokafka_internals():
    importers = set()
    for path in Path(stream.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [alias.name for alias in node.names]
                )
                if any(module.startswith("aiokafka") and module not in PUBLIC_MODULES for module in modules):
                    importers.add(path.name)
    assert importers == {"aiokafka_compat.py", "aiokafka_messages.py"}


@pytest.mark.parametrize(
    ("name", "leading_parameters"),
    [
        ("client:AIOKafkaClient.bootstrap", "self"),
        ("client:AIOKafkaClient.close", "self"),
        ("client:AIOKafkaClient.force_metadata_update", "self"),
        ("client:AIOKafkaClient.ready", "self node_id"),
        ("client:AIOKafkaClient.send", "self node_id request"),
        ("client:AIOKafkaClient.set_topics", "self topics"),
        ("cluster:ClusterMetadata.leader_for_partition", "self partition"),
        ("conn:create_conn", "host port"),
        ("conn:get_ip_port_afi", "host_and_port_str"),
        ("admin.client:AIOKafkaAdminClient._send_request", "self request"),
        ("protocol.api:Request.build", "self request_struct_class"),
        ("protocol.fetch:FetchRequest", "max_wait_time min_bytes max_bytes isolation_level topics"),
        (
            "protocol.admin:CreateAclsRequest",
            "resource_type resource_name resource_pattern_type_filter principal host operation permission_type",
        ),
    ],
)
def test_internal_callable_has_expected_parameters(name, leading_parameters):
    parameters = list(inspect.signature(pkgutil.resolve_name(f"aiokafka.{name}")).parameters)
    expected = leading_parameters.split()
    assert parameters[: len(expected)] == expected


@pytest.mark.parametrize("version", range(4, 12))
def test_fetch_response_fields_are_at_expected_indexes(version):
    topic_schema = getattr(fetch, f"FetchResponse_v{version}").SCHEMA.fields[-1].array_of
    names = topic_schema.fields[-1].array_of.names
    assert (names[1], names[3], names[-1]) == ("error_code", "last_stable_offset", "message_set")
    assert names[-3 if version >= 11 else -2] == "aborted_transactions"


def test_aiokafka_lacks_metadata_version_8():
    """Once it has that version, its structs should replace the hand-written ones."""
    assert hasattr(metadata, "MetadataRequest_v5")
    assert not hasattr(metadata, "MetadataRequest_v8")


def test_record_codecs_and_crc_match_references():
    assert aiokafka_compat.decompress_gzip(gzip.compress(b"records")) == b"records"
    snappy_data = bytes(cramjam.snappy.compress_raw(b"records"))
    assert bytes(aiokafka_compat.decompress_snappy(snappy_data)) == b"records"
    # The standard check value of CRC-32C.
    assert aiokafka_compat.compute_crc32c(b"123456789") == 0xE3069283


async def test_aiokafka_sender_serializes_adapted_batch():
    (packed,) = pack_batches(StringArray.from_bytes([b"a", b"b"]), None, 1, is_transactional=True)
    adapter = aiokafka_compat.BatchBuilderAdapter(packed)
    adapter_methods = {name for name in vars(type(adapter)) if not name.startswith("__")}
    assert adapter_methods <= set(dir(BatchBuilder))

    message_batch = MessageBatch(KafkaPartition(*PARTITION), adapter, 1, 0, metrics_collector=None)
    message_batch.set_producer_state(7, 1, 5)
    batch = MemoryRecords(message_batch.get_data_buffer()).next_batch()
    assert (batch.producer_id, batch.producer_epoch, batch.base_sequence) == (7, 1, 5)
    assert [record.value for record in batch] == [b"a", b"b"]
    assert message_batch.record_count == 2


async def test_partition_is_added_to_open_transaction(transactional_producer):
    await transactional_producer.begin_transaction()
    aiokafka_compat.add_partition_to_transaction(transactional_producer, PARTITION)
    assert transactional_producer._txn_manager.partitions_to_add() == {KafkaPartition(*PARTITION)}


async def test_commit_reports_assertion_of_fenced_producer_as_server_error(transactional_producer):
    transaction_manager = transactional_producer._txn_manager
    transaction_manager.begin_transaction()
    transaction_manager.fatal_error(RuntimeError("fenced"))
    # Retrieve the error, so that asyncio does not log it.
    transaction_manager.wait_for_transaction_end().exception()
    with pytest.raises(ServerError, match="another worker has taken over"):
        await KafkaProducer(transactional_producer, is_transactional=True).commit_batches([])


async def test_commit_propagates_assertion_from_outside_aiokafka(transactional_producer):
    def generate_outputs():
        yield OutputBatch(PARTITION, [b"record"])
        raise AssertionError("a bug in the caller")

    with pytest.raises(AssertionError, match="a bug in the caller"):
        await KafkaProducer(transactional_producer, is_transactional=True).commit_batches(generate_outputs())


@pytest.mark.parametrize(
    ("client_type", "attribute"),
    [(AIOKafkaProducer, "client"), (AIOKafkaConsumer, "_client"), (AIOKafkaAdminClient, "_client")],
)
async def test_force_close_cancels_tasks_that_use_the_network_client(client_type, attribute):
    client = client_type()
    network_client = getattr(client, attribute)
    assert isinstance(network_client, AIOKafkaClient)
    await aiokafka_compat.force_close_client(client)
    for method in (network_client.send, network_client.ready, network_client.force_metadata_update):
        with pytest.raises(asyncio.CancelledError):
            method()
    await (client.stop() if hasattr(client, "stop") else client.close())


def test_sticky_assignors_do_not_share_their_last_assignment():
    first, second = aiokafka_compat.create_sticky_assignor(), aiokafka_compat.create_sticky_assignor()
    first.on_assignment(ConsumerProtocolMemberAssignment(0, [("events", [0])], b""))
    assert first.member_assignment == [KafkaPartition("events", 0)]
    assert second.member_assignment is None


def test_member_assignments_are_decoded():
    assignment = ConsumerProtocolMemberAssignment(0, [("events", [0, 2])], b"")
    members = [("id", "client", "host", b"", data) for data in (assignment.encode(), b"")]
    response = SimpleNamespace(groups=[(0, "group", "Stable", "consumer", "sticky", members)])
    assert aiokafka_compat.decode_member_assignments(response, "group") == [(0, 2), ()]


@pytest.mark.parametrize(
    ("topic_uuids", "max_version", "expected_version"),
    [({"events": (1, 2)}, 17, 13), ({"events": (1, 2)}, 12, 11), ({}, 17, 11)],
)
def test_fetch_is_by_name_without_a_topic_id_or_broker_support(topic_uuids, max_version, expected_version):
    request = FetchByIdRequest(topic_uuids, (0, 1, 1024, 1), {"events": [(0, 5, 1024)]})
    assert expected_version == request.prepare({request.API_KEY: (4, max_version)}).API_VERSION
