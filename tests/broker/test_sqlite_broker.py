"""Behaviour that only the SQLite broker has, or that only it can reproduce."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from stream.broker import open_broker
from stream.broker.fencing import acquire_shards, read_checkpoints
from stream.client.bootstrap import bootstrap_pipeline
from stream.config.loader import load_settings
from stream.errors import StateError
from stream.protocol.checkpoints import STAGES
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from stream.store import open_store
from tests.support.data_directory import create_data_directory


@pytest.fixture
def settings(tmp_path):
    return create_data_directory(tmp_path)


async def test_erase_records_preserves_other_offsets(settings):
    broker, partition = open_broker(settings), TopicPartition("topic", 0)
    await broker.create_topics([TopicSpec("topic", 1)])
    for records in ([b"a", b"b", b"c"], [b"d"], [b"e", b"f"]):
        await broker.send_batches(OutputBatch(partition, records))
    await broker.erase_records(partition, [1, 3, 5])
    batches = [
        (batch.offsets.tolist(), batch.values.to_bytes()) async for batch in broker.read_batches(partition)
    ]
    assert batches == [([0, 2, 4], [b"a", b"c", b"e"])]


async def test_trim_deletes_only_records_past_their_retention(settings):
    broker = open_broker(settings)
    await broker.create_topics(
        [TopicSpec("one-ms", 1, 1), TopicSpec("one-hour", 1, 3_600_000), TopicSpec("unlimited", 1)]
    )
    partitions = await broker.list_partitions(["one-ms", "one-hour", "unlimited"])
    await broker.send_batches(*(OutputBatch(partition, [b"a"]) for partition in partitions))
    await asyncio.sleep(0.01)
    await broker.trim_partitions({})
    remaining_records = {partition.topic: await broker.read_records(partition) for partition in partitions}
    assert remaining_records == {"one-ms": [], "one-hour": [b"a"], "unlimited": [b"a"]}


async def test_read_checkpoints_survives_concurrent_trim(settings, monkeypatch):
    broker = open_broker(settings)
    with open_store(settings) as store:
        await bootstrap_pipeline(broker, store, settings)
    async with acquire_shards(broker, 1, (0,)) as ownership:
        start_offsets = await ownership.producers["track"].commit_batches(
            ownership.build_checkpoint(0, stage, b"new") for stage in STAGES
        )
    get_offset_ranges = broker.get_offset_ranges

    async def get_offset_ranges_then_trim(*arguments, **options):
        offset_ranges = await get_offset_ranges(*arguments, **options)
        await broker.trim_partitions(start_offsets)
        return offset_ranges

    monkeypatch.setattr(broker, "get_offset_ranges", get_offset_ranges_then_trim)
    assert (await read_checkpoints(broker, 1, 0))["track"].state == b"new"


def test_open_broker_rejects_unknown_file_format(settings, tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StateError, match="has format 99"):
        open_broker(settings)


@pytest.mark.parametrize("open_storage", [open_broker, open_store])
def test_missing_data_directory_is_not_created(tmp_path, open_storage):
    with pytest.raises(StateError, match="check --data-dir"):
        open_storage(load_settings(data_dir=tmp_path / "typo"))
    assert not list(tmp_path.iterdir())
