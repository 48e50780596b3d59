"""Shard acquisition and fencing on Kafka."""

import asyncio

import pytest

from stream.agents.session import WorkerSession
from stream.broker.fencing import acquire_shards
from stream.client.bootstrap import build_generation
from stream.common.async_tasks import run_in_background
from stream.errors import ServerError
from stream.protocol.generation_context import GenerationContext
from stream.protocol.records import OutputBatch, TopicPartition

GENERATION = 1


@pytest.fixture
def broker(cluster):
    asyncio.run(cluster.broker.create_topics(cluster.broker.names.list_generation_topics(GENERATION, 2)))
    return cluster.broker


@pytest.fixture
def create_session(cluster, broker):
    def create_session(ownership):
        context = GenerationContext(
            broker.names, build_generation(cluster.settings, GENERATION), True, "token"
        )
        return WorkerSession(cluster.settings, broker, None, context, (0,), ownership, [], lambda: False)

    return create_session


async def test_acquiring_one_shard_fences_every_commit_of_its_previous_owner(broker, create_session):
    async with acquire_shards(broker, GENERATION, [0, 1]) as first_ownership:
        session = create_session(first_ownership)
        await session.commit("track", [], {0: b"committed", 1: b"committed"})
        async with acquire_shards(broker, GENERATION, [0]):
            for stage in ("route", "track"):
                with pytest.raises(ServerError):
                    await session.commit(stage, [], {1: b"fenced"})
    async with acquire_shards(broker, GENERATION, [1]) as last_ownership:
        assert last_ownership.initial_states == {(1, "route"): b"", (1, "track"): b"committed"}


async def test_trim_during_open_transaction_leaves_checkpoints_readable(broker, create_session, monkeypatch):
    checkpoint_partition = TopicPartition(broker.names.get_generation_topic("checkpoints", GENERATION), 0)
    transaction_opened = asyncio.Event()

    async def block_commit():
        transaction_opened.set()
        await asyncio.Event().wait()

    async with acquire_shards(broker, GENERATION, [0]) as first_ownership:
        session = create_session(first_ownership)
        for stage in ("route", "track") * 3:
            await session.commit(stage, [], {0: b"old"})
        monkeypatch.setattr(first_ownership.producers["track"]._producer, "commit_transaction", block_commit)
        async with run_in_background(session.commit("track", [], {0: b"uncommitted"})):
            await transaction_opened.wait()
            await session.commit("route", [], {0: b"new"})
            await session.trim_topics()
    assert (await broker.get_offset_range(checkpoint_partition)).start > 0
    async with acquire_shards(broker, GENERATION, [0]) as second_ownership:
        assert second_ownership.initial_states == {(0, "route"): b"new", (0, "track"): b"old"}


async def test_commit_also_writes_a_marker_to_the_partitions_of_the_previous_commit(broker):
    topic = broker.names.get_generation_topic("shards", GENERATION)
    first, second = TopicPartition(topic, 0), TopicPartition(topic, 1)
    async with broker.open_producer(broker.names.get_client_id(GENERATION, "markers")) as producer:
        for partition in (first, second, second, second):
            await producer.commit_batches([OutputBatch(partition, [b"record"])])
    # The record, the marker of its commit, and the marker of the next commit only.
    assert await broker.get_offset_range(first) == range(3)
    assert await broker.read_records(first) == [b"record"]
