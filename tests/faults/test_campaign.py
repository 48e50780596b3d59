"""A short fault campaign, and a check that a campaign can fail."""

import asyncio
import os
import subprocess
import sys

import pytest

from stream.protocol.records import TopicPartition
from tests.faults.campaign import SETTINGS, ShortSessionKafka, run_campaign, start_dedicated_servers
from tests.faults.load import LoadGenerator, assert_exact
from tests.faults.worker import SAFEGUARDS
from tests.faults.worker_pool import WorkerPool
from tests.servers import KafkaCluster
from tests.support.cluster import PROJECT_ROOT, SHORT_SESSION_TIMEOUT, Cluster

pytestmark = pytest.mark.fault

SHORT_CAMPAIGN = (
    "kill at route.inside",
    "time out at counters.after",
    "freeze at track.before",
    "time out at route.after",
    "kill at snapshot.after",
    "restart Kafka",
    "freeze at claim.inside",
    "land late at counters.before",
    "kill and wipe the disk",
    "restart Cassandra",
    "kill at trim.after",
)


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_every_patch_target_exists(safeguard):
    result = subprocess.run(
        [sys.executable, "-m", "tests.faults.older_release", "--help"],
        capture_output=True,
        text=True,
        cwd=PROJECT_ROOT,
        env=os.environ | {"DISABLED_SAFEGUARD": safeguard},
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.usefixtures("java")
def test_counts_are_exact_after_each_kind_of_fault(tmp_path):
    with start_dedicated_servers(tmp_path) as servers:
        addresses = [server.address for server in servers.values()]
        settings = SETTINGS | {"session_timeout": ShortSessionKafka.SESSION_TIMEOUT}
        with Cluster(*addresses, "short", tmp_path, **settings) as cluster:
            _, record_count = run_campaign(cluster, SHORT_CAMPAIGN, 1, servers)
    assert record_count > 1_000


def test_campaign_detects_non_atomic_checkpoints(kafka, cassandra, namespace, tmp_path):
    with (
        Cluster(kafka, cassandra, namespace, tmp_path, **SETTINGS) as cluster,
        pytest.raises(AssertionError, match=r"after \d+ records"),
    ):
        run_campaign(cluster, ["time out at route.after"] * 3, 1, disabled_safeguard="atomic-checkpoints")


@pytest.mark.usefixtures("java")
def test_counts_are_exact_after_one_of_three_brokers_is_killed(cassandra, namespace, tmp_path):
    settings = SETTINGS | {"kafka_replication": 3, "session_timeout": SHORT_SESSION_TIMEOUT}
    with (
        KafkaCluster(tmp_path) as kafka,
        Cluster(kafka.address, cassandra, namespace, tmp_path, **settings) as cluster,
    ):
        shard_partition = TopicPartition(cluster.get_topic_name("shards.g1"), 0)

        async def find_partition_leader():
            async with cluster.broker.open_admin_client() as admin:
                (topic,) = await admin.describe_topics([shard_partition.topic])
            partitions = {partition["partition"]: partition for partition in topic["partitions"]}
            assert len(partitions[shard_partition.partition]["replicas"]) == 3
            return kafka.brokers[partitions[shard_partition.partition]["leader"]]

        pool = WorkerPool(cluster).start()
        with LoadGenerator(cluster, 2):
            # The broker is killed while a transaction is open on it.
            pool.enable_failpoint("snapshot.inside", "freeze")
            worker, _ = pool.wait_for_trigger("snapshot.inside", "freeze")
            asyncio.run(find_partition_leader()).kill()
            pool.resume_worker(worker)
            for _ in range(10):
                pool.wait_until_passed("snapshot.after")
        assert_exact(cluster)
        pool.assert_healthy()
