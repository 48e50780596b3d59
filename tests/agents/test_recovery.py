"""Counts stay exact with unusual producers, rebalances and upgrades, and lost input is always reported."""

import asyncio
import itertools
import json
import time
import zlib

from aiokafka import AIOKafkaProducer
from aiokafka.admin import NewPartitions

from stream.broker.kafka.connections import build_client_options
from stream.protocol.records import TopicPartition
from stream.protocol.topics import DEFAULT_INPUTS, TopicSpec
from stream.traffic import Traffic, encode_json_records
from tests.faults.campaign import SETTINGS
from tests.faults.load import LoadGenerator, assert_exact, generate_records, has_invalid_timestamp
from tests.faults.worker_pool import WorkerPool, parse_sessions, read_worker_log
from tests.support.cluster import SHORT_SESSION_TIMEOUT, encode_signup_event

YEAR_S = 365 * 86_400


class UnboundedTimestampTopic(TopicSpec):
    """A topic that accepts any record timestamp, which was the default before Kafka 4."""

    def build_config(self, replication):
        return super().build_config(replication) | {"message.timestamp.after.max.ms": str(2**63 - 1)}


def get_person_key(record):
    fields = json.loads(record)
    return (fields.get("user_id") or fields["anonymous_id"]).encode()


def create_input_topics(cluster, *partition_counts):
    topic_names = map(cluster.get_topic_name, DEFAULT_INPUTS)
    topics = list(map(UnboundedTimestampTopic, topic_names, partition_counts, strict=True))
    asyncio.run(cluster.broker.create_topics(topics))


def list_offset_ranges(cluster, topic_names):
    partitions = asyncio.run(cluster.broker.list_partitions(list(map(cluster.get_topic_name, topic_names))))
    return list(asyncio.run(cluster.broker.get_offset_ranges(partitions)).values())


def select_timeouts(transitions):
    return [transition for transition in transitions if transition["to"] == "(timed out)"]


def test_counts_are_independent_of_producer_type_and_partitioning(cluster):
    cluster.configure(**SETTINGS)
    create_input_topics(cluster, 1, 3, 5)
    pool, records, future_time_s = (
        WorkerPool(cluster).start(),
        generate_records(3),
        int(time.time()) + 5 * YEAR_S,
    )
    state_topic, click_topic, purchase_topic = map(cluster.get_topic_name, DEFAULT_INPUTS)

    async def send_records(producer, topic, values, *, get_key=lambda _: None, **options):
        await asyncio.gather(
            *[await producer.send(topic, value, get_key(value), **options) for value in values]
        )

    def create_producer(**options):
        return AIOKafkaProducer(**options, **build_client_options(cluster.settings))

    def partition_by_crc(key, all_partitions, _):
        return all_partitions[zlib.crc32(key) % len(all_partitions)]

    def take_records():
        return itertools.islice(records, 400)

    async def produce_with_every_producer():
        async with (
            create_producer() as default_producer,
            create_producer(partitioner=partition_by_crc) as crc_producer,
            create_producer(transactional_id=cluster.get_topic_name("fast")) as fast_producer,
            create_producer(
                transactional_id=cluster.get_topic_name("slow"), transaction_timeout_ms=600_000
            ) as slow_producer,
        ):
            await slow_producer.begin_transaction()
            await send_records(slow_producer, click_topic, take_records())
            for end_transaction in (fast_producer.commit_transaction, fast_producer.abort_transaction) * 2:
                await fast_producer.begin_transaction()
                for topic in (state_topic, click_topic):
                    await send_records(fast_producer, topic, take_records())
                await end_transaction()
                for producer in (default_producer, crc_producer):
                    await send_records(producer, purchase_topic, take_records(), get_key=get_person_key)
            future_records = [*take_records(), encode_signup_event("future-user", "session", future_time_s)]
            await send_records(
                default_producer, state_topic, future_records, timestamp_ms=1000 * future_time_s
            )
            # Every readable record is counted while the slow transaction is still open.
            await asyncio.to_thread(cluster.wait_until_counted)
            await slow_producer.commit_transaction()
        async with cluster.broker.open_admin_client() as admin:
            await admin.create_partitions({state_topic: NewPartitions(4)})

    asyncio.run(produce_with_every_producer())
    pool.wait_until(
        lambda: len(asyncio.run(cluster.broker.list_partitions([state_topic]))) == 4, "the new partitions"
    )
    cluster.produce_records(take_records(), partition=3)
    record_count = assert_exact(
        cluster, lambda record: has_invalid_timestamp(record) or b"future-user" in record
    )
    assert record_count == 15 * 400 + 1
    pool.assert_healthy()


def test_lagging_topic_delays_timeouts_so_none_is_retracted(cluster):
    cluster.configure(window="3d")
    create_input_topics(cluster, 1, 1, 1)
    traffic = Traffic(people=8_000, late_share=0, duplicate_share=0, anonymous_share=0)
    cluster.produce_records(record.encode() for record in encode_json_records(traffic.events()))
    cluster.produce_records(
        [encode_signup_event("last-user", "session", traffic.end.isoformat())], "purchases"
    )
    cluster.start_worker()
    assert_exact(cluster)
    timeouts = select_timeouts(cluster.consume_json("transitions"))
    assert len(timeouts) > 5_000
    assert not [timeout for timeout in timeouts if timeout["retracted"]]


def test_workers_keep_loaded_shards_across_rebalances_and_trim_internal_topics(cluster):
    # A stopped worker that failed to leave the group would keep its shards for longer than this test waits.
    cluster.configure(**SETTINGS | {"shards": 6, "session_timeout": "5m"})
    pool = WorkerPool(cluster).start()

    def wait_for_assignment(shards_per_worker):
        def find_balanced_sessions():
            latest_sessions = {
                worker: sessions[-1]
                for worker in pool.workers
                if (sessions := parse_sessions(read_worker_log(worker)))
            }
            shard_counts = [len(shards) for shards, _ in latest_sessions.values()]
            return shard_counts == [shards_per_worker] * pool.size and latest_sessions

        return pool.wait_until(find_balanced_sessions, f"each worker to own {shards_per_worker} shards")

    def is_mostly_trimmed():
        offset_ranges = list_offset_ranges(cluster, ["shards.g1", "checkpoints.g1", "tallies.g1"])
        return all(len(offsets) < offsets.start for offsets in offset_ranges)

    with LoadGenerator(cluster, 4):
        initial_sessions = wait_for_assignment(3)
        for _ in range(10):
            pool.wait_until_passed("snapshot.after")
        pool.add_worker()
        scaled_sessions = wait_for_assignment(2)
        for worker, (initial_shards, _) in initial_sessions.items():
            shards, restored_count = scaled_sessions[worker]
            assert shards < initial_shards
            assert restored_count == 0

        pool.stop_worker(pool.workers[0])
        for worker, (shards, restored_count) in wait_for_assignment(3).items():
            assert scaled_sessions[worker][0] < shards
            assert restored_count == 1

        pool.wait_until(is_mostly_trimmed, "most records of the internal topics to be trimmed")
    assert_exact(cluster)
    pool.assert_healthy()


def test_fold_upgrade_migrates_every_transition_despite_a_kill(cluster):
    cluster.configure(**SETTINGS, session_timeout=SHORT_SESSION_TIMEOUT)
    pool, records = WorkerPool(cluster, 1, module="tests.faults.older_release").start(), generate_records(5)
    cluster.produce_records(itertools.islice(records, 3_000))
    cluster.wait_until_counted()
    old_ids = {transition["id"] for transition in cluster.read_net_transitions()}
    pool.stop_worker(pool.workers[0])

    pool.module = "tests.faults.worker"
    pool.enable_failpoint("migration.after", "kill")
    pool.add_worker()
    pool.replace_killed_worker(pool.wait_for_trigger("migration.after", "kill")[0])
    pool.wait_for_active_workers()
    assert_exact(cluster)
    new_ids = {transition["id"] for transition in cluster.read_net_transitions()}
    assert min(len(old_ids - new_ids), len(new_ids - old_ids), len(old_ids & new_ids)) > 100

    cluster.produce_records(itertools.islice(records, 1_000))
    assert_exact(cluster)


def test_fold_upgrade_keeps_the_transitions_of_evicted_people(cluster):
    cluster.configure(window="3d", shards=1)
    pool = WorkerPool(cluster, 1, module="tests.faults.older_release").start()
    cluster.produce_records(encode_signup_event(user, "session", 1_600_000_000) for user in ("ana", "bo"))
    cluster.produce_records([encode_signup_event("cy", "session", 1_700_000_000)])
    cluster.wait_until_counted()
    cluster.run_command("forget", "ana", "--keep-counts")
    pool.stop_worker(pool.workers[0])

    pool.module = "tests.faults.worker"
    pool.add_worker()
    pool.wait_for_active_workers()
    cluster.wait_until_counted()
    timeouts = select_timeouts(cluster.read_net_transitions())
    assert {timeout["user_id"]: timeout["wait_s"] / 86_400 for timeout in timeouts} == {"ana": 1, "bo": 3}
    assert cluster.get_report()["funnels"][0]["timed_out"] == 2


def test_long_history_is_exact_after_a_failed_commit_between_its_refolds(cluster):
    cluster.configure(snapshot_every=5_000, window="1m", exits="cancelled")
    pool = WorkerPool(cluster, 1).start()
    steps = itertools.cycle(("session", "lead", "session", "opportunity", "complete", "lead", "cancelled"))
    history = [encode_signup_event("bot", next(steps), 1_600_000_000 + 13 * index) for index in range(24_000)]
    # The events of each batch are interleaved in time with those of the earlier batches.
    for batch_index in range(3):
        pool.enable_failpoint("track.inside", "time out")
        cluster.produce_records(history[batch_index::3])
        pool.wait_for_trigger("track.inside", "time out")
        pool.wait_until_passed("track.after")
    assert_exact(cluster)
    assert any(restored_count for _, restored_count in parse_sessions(read_worker_log(pool.workers[0]))[1:])


def test_expired_unread_input_stops_the_worker_unless_skipping_is_enabled(cluster):
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    cluster.produce_records([encode_signup_event("ana", "session", 1_600_000_000)], partition=0)
    cluster.wait_until_counted()
    cluster.stop_process(worker)
    unread_records = [encode_signup_event(user, "session", 1_600_000_000) for user in ("bo", "cy", "di")]
    cluster.produce_records(unread_records, partition=0)
    asyncio.run(
        cluster.broker.trim_partitions({TopicPartition(cluster.get_topic_name("signup-states"), 0): 3})
    )

    message = cluster.run_command("worker", expect_success=False).stderr.splitlines()[-1]
    assert cluster.get_topic_name("signup-states") in message
    assert "FUNNELSTREAM_SKIP_EXPIRED=true" in message
    assert cluster.get_report()["events"]["read"] == 1

    worker = cluster.start_worker(environment={"FUNNELSTREAM_SKIP_EXPIRED": "true"})
    cluster.wait_until_counted()
    assert cluster.get_report()["events"]["read"] == 2
    assert "offsets 1 to 2" in read_worker_log(worker)
