"""An input topic that is deleted and created again."""

import asyncio

import pytest
from msgspec.structs import replace

from stream.admin.erasure.coordinator import erase_people
from stream.admin.replay.runner import ReplayRequest, run_replay
from stream.broker import open_broker
from stream.broker.catalog_repository import read_catalog, try_update_catalog
from stream.broker.topic_epochs import register_topic_ids
from stream.errors import ServerError, StateError
from stream.protocol.catalog import Catalog
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from tests.support.cluster import encode_signup_event
from tests.support.data_directory import create_data_directory
from tests.support.polling import wait_until


def produce_users(cluster, prefix, user_count):
    """Send one event for each new user to partition 0. They have no event id, so reading one twice would show."""
    records = [encode_signup_event(f"{prefix}-{number}", "session") for number in range(user_count)]
    cluster.produce_records(records, partition=0)


def recreate_topic(cluster, partition_count):
    topic = cluster.get_topic_name("signup-states")
    asyncio.run(cluster.broker.delete_topics([topic]))
    wait_until(lambda: topic not in cluster.list_topics(), "the topic to be deleted")
    asyncio.run(cluster.broker.create_topics([TopicSpec(topic, partition_count)]))


def switch_generation(cluster, *, allows_gaps):
    request = ReplayRequest(should_switch=True, allows_gaps=allows_gaps)
    return asyncio.run(run_replay(cluster.settings, cluster.broker, cluster.store, request, lambda _: None))


def wait_for_record_count(cluster, expected_count):
    wait_until(lambda: cluster.get_report()["events"]["read"] == expected_count, f"{expected_count} records")
    assert cluster.count_entered() == expected_count


def test_recreated_topic_stops_the_worker_or_is_read_from_its_start(cluster, tmp_path):
    archive_path = tmp_path / "archive"
    cluster.configure(shards=2, archive=archive_path, archive_every="1s", data_dir=tmp_path / "data")
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    produce_users(cluster, "first", 100)
    wait_for_record_count(cluster, 100)
    wait_until(lambda: list(archive_path.glob("*/*.signup-states/0/*100.parquet")), "the first archive file")
    cluster.stop_process(worker)

    recreate_topic(cluster, partition_count=2)
    produce_users(cluster, "second", 150)
    message = cluster.run_command("worker", expect_success=False).stderr
    assert f"{cluster.get_topic_name('signup-states')} was deleted and created again" in message
    assert "FUNNELSTREAM_SKIP_EXPIRED=true" in message
    cluster.start_worker(environment={"FUNNELSTREAM_SKIP_EXPIRED": "true"})
    wait_for_record_count(cluster, 250)
    wait_until(
        lambda: list(archive_path.glob("*/*.signup-states@1/0/*150.parquet")), "the second archive file"
    )

    recreate_topic(cluster, partition_count=1)
    produce_users(cluster, "third", 20)
    wait_for_record_count(cluster, 270)

    erasure = erase_people(
        cluster.settings, cluster.broker, cluster.store, {"ufirst-1", "usecond-1"}, keeps_counts=False
    )
    assert asyncio.run(erasure).archived_records == 2
    with pytest.raises(StateError, match=r"created again.*--allow-gaps"):
        switch_generation(cluster, allows_gaps=False)
    assert switch_generation(cluster, allows_gaps=True).exact_seam
    assert cluster.count_entered() == 20


@pytest.mark.parametrize(
    ("known_ids", "topic_id", "is_rewound", "expected_epoch"),
    [
        (None, "a", False, 0),
        (None, "a", True, 1),
        (None, "", True, 1),
        (("a",), "b", False, 1),
        # The same topic has lost records. Reading it again would count the others twice.
        (("a",), "a", True, 0),
        (("a",), "", False, 0),
        (("a", "b"), "a", False, None),
    ],
)
async def test_epoch_advances_for_a_new_id_or_a_rewind_without_ids(
    tmp_path, known_ids, topic_id, is_rewound, expected_epoch
):
    broker = open_broker(create_data_directory(tmp_path))
    await broker.create_topics([TopicSpec("catalog", 1)])
    await try_update_catalog(
        broker, replace(Catalog(0, "token", 1, {}, 1), topic_ids={"events": known_ids} if known_ids else {})
    )
    arguments = broker, await read_catalog(broker), {"events": topic_id}, ["events"] if is_rewound else []
    if expected_epoch is None:
        with pytest.raises(ServerError, match="deleted topic"):
            await register_topic_ids(*arguments)
        return
    # The second call is that of another worker, which started from the same catalog.
    for _ in range(2):
        assert (await register_topic_ids(*arguments)).get_epoch("events") == expected_epoch


async def test_consumer_with_topic_ids_reads_nothing_from_a_recreated_topic(cluster):
    broker, topic = cluster.broker, cluster.get_topic_name("signup-states")
    partition = TopicPartition(topic, 0)

    async def fetch_values(consumer):
        return [
            value
            for _ in range(4)
            for batch in await consumer.fetch_batches(0.3)
            for value in batch.values.to_bytes()
        ]

    await broker.create_topics([TopicSpec(topic, 1)])
    await broker.send_batches(OutputBatch(partition, [b"first"]))
    async with broker.open_topic_id_reader([topic]) as read_topic_ids:
        topic_ids = await read_topic_ids()
    async with broker.open_consumer({partition: 0}, topic_ids=topic_ids) as consumer:
        assert (await consumer.fetch_batches(30))[0].values.to_bytes() == [b"first"]
        assert consumer.verifies_topic_ids

    await asyncio.to_thread(recreate_topic, cluster, 1)
    await broker.send_batches(OutputBatch(partition, [b"second"]))
    async with broker.open_consumer({partition: 0}, topic_ids=topic_ids) as consumer:
        assert await fetch_values(consumer) == []
    async with broker.open_consumer({partition: 0}) as consumer:
        assert (await consumer.fetch_batches(30))[0].values.to_bytes() == [b"second"]
        assert not consumer.verifies_topic_ids
