"""The behaviour that the SQLite broker and the Kafka broker must share."""

import asyncio
import time

import pytest

from stream.broker import open_broker
from stream.broker.base import OffsetOutOfRangeError
from stream.common.async_tasks import run_in_background
from stream.config.loader import load_settings
from stream.errors import ServerError
from stream.protocol.records import OutputBatch
from stream.protocol.topics import TopicSpec
from tests.support.data_directory import create_data_directory
from tests.support.polling import wait_until


@pytest.fixture(params=["sqlite", pytest.param("kafka", marks=pytest.mark.integration)])
def broker(request, tmp_path):
    if request.param == "sqlite":
        return open_broker(create_data_directory(tmp_path))
    return open_broker(load_settings(kafka=request.getfixturevalue("kafka")))


@pytest.fixture
async def partitions(broker, namespace):
    """The two partitions of a new topic named `namespace`."""
    await broker.create_topics([TopicSpec(namespace, 2)])
    yield await broker.list_partitions([namespace])
    await broker.delete_topics([namespace])


async def test_create_topics_leaves_existing_topic_unchanged(broker, partitions, namespace):
    first, second = partitions
    await broker.send_batches(OutputBatch(first, [b"a"]))
    await broker.create_topics([TopicSpec(namespace, 5)])
    assert await broker.get_partition_counts([namespace, "absent"]) == {namespace: 2}
    assert await broker.get_offset_ranges(partitions) == {first: range(1), second: range(0)}
    with pytest.raises(ServerError, match="'absent' does not exist"):
        await broker.list_partitions(["absent"])


async def test_records_are_read_in_order_from_any_offset(broker, partitions):
    first, second = partitions
    records = [b"", b"\xff\x00", b"x" * 2**21, *(b"%d" % number * 100 for number in range(9_000))]
    start_offsets = await broker.send_batches(
        OutputBatch(first, records[:2]), OutputBatch(second, [b"other"])
    )
    assert start_offsets == {first: 0, second: 0}
    assert await broker.send_batches(OutputBatch(first, records[2:]), OutputBatch(second, [])) == {first: 2}
    assert await broker.read_records(first) == records
    assert await broker.read_records(first, range(4_000, 4_003)) == records[4_000:4_003]


async def test_consumer_waits_for_records_and_skips_paused_partitions(broker, partitions):
    active, paused = partitions
    async with broker.open_consumer({active: 0, paused: 0}) as consumer:
        assert consumer.has_lag(active)
        consumer.pause_partition(paused)
        assert await consumer.fetch_batches(30) == []
        assert not consumer.has_lag(active)
        async with run_in_background(
            broker.send_batches(OutputBatch(paused, [b"new"]), OutputBatch(active, [b"new"]))
        ):
            while not (batches := await consumer.fetch_batches(30)):
                pass
    assert [(batch.topic_partition, batch.values.to_bytes()) for batch in batches] == [(active, [b"new"])]
    assert consumer.positions == {active: 1, paused: 0}


async def test_reading_trimmed_offsets_raises_out_of_range(broker, partitions):
    partition = partitions[0]
    await broker.send_batches(OutputBatch(partition, [b"a", b"b", b"c"]))
    await broker.trim_partitions({partition: 2})
    assert await broker.get_offset_ranges([partition]) == {partition: range(2, 3)}
    assert await broker.read_records(partition) == [b"c"]
    with pytest.raises(OffsetOutOfRangeError):
        await broker.read_records(partition, range(1, 3))


async def test_find_offsets_by_time_returns_first_later_record(broker, partitions):
    first, second = partitions
    await broker.send_batches(OutputBatch(first, [b"a", b"b"]), OutputBatch(second, [b"a"]))
    await asyncio.sleep(0.01)
    timestamp_ms = time.time_ns() // 1_000_000
    await broker.send_batches(OutputBatch(first, [b"c"]))
    assert await broker.find_offsets_by_time(partitions, timestamp_ms) == {first: 2}


async def test_fenced_producer_commits_nothing(broker, partitions, namespace):
    first, second = partitions
    async with broker.open_producer(namespace) as old_producer:
        await old_producer.commit_batches([OutputBatch(first, [b"before"])])
        async with broker.open_producer(namespace) as new_producer:
            with pytest.raises(ServerError):
                await old_producer.commit_batches(
                    OutputBatch(partition, [b"zombie"]) for partition in partitions
                )
            await new_producer.commit_batches([OutputBatch(first, [b"after"])])
    offset_ranges = await broker.get_offset_ranges(partitions, read_committed=False)
    assert await broker.read_records(first, offset_ranges[first]) == [b"before", b"after"]
    assert await broker.read_records(second, offset_ranges[second]) == []


async def test_every_shard_has_one_owner_as_members_join_and_leave(broker, partitions, namespace):
    async def wait_for_rebalance(*members):
        def has_one_owner_per_shard():
            return sorted(shard for member in members for shard in member.shards or ()) == [0, 1]

        # On a thread, because the members need the event loop to rebalance.
        await asyncio.to_thread(wait_until, has_one_owner_per_shard, "the group to rebalance")

    assert await broker.get_group_assignments(namespace) == []
    async with broker.join_group(namespace, namespace, 6) as remaining_member:
        async with (
            broker.join_group(namespace, namespace, 6) as leaving_member,
            run_in_background(leaving_member.maintain_membership()),
        ):
            await wait_for_rebalance(leaving_member, remaining_member)
        async with run_in_background(remaining_member.maintain_membership()):
            await wait_for_rebalance(remaining_member)
            assert await broker.get_group_assignments(namespace) == [(0, 1)]
