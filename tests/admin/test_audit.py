"""`funnelstream audit` on Kafka and Cassandra."""

import asyncio
import json
import threading
import time

from stream.protocol.aggregate_rows import AGGREGATE_FORMAT, STATUS_KEY, decode_row_fragments
from stream.protocol.codec import encode_record
from stream.protocol.records import OutputBatch, TopicPartition
from tests.support.cluster import encode_signup_event
from tests.support.polling import wait_until

SHARD_CONDITION = "format = 1 AND generation = 1 AND shard = {}"


def run_audit(cluster, *flags, expect_success):
    return json.loads(cluster.run_command("audit", "--json", *flags, expect_success=expect_success).stdout)


def corrupt_store(cluster, shard):
    """Damage `shard`, the next shard and a counter, with wall-clock write timestamps as cqlsh would use."""
    cluster.execute_cql(
        f"DELETE FROM {{keyspace}}.totals WHERE {SHARD_CONDITION.format(shard)} AND tally = 'outcomes'"
    )
    cluster.execute_cql(
        f"UPDATE {{keyspace}}.totals SET data = 0x00000001ff WHERE {SHARD_CONDITION.format(shard + 1)} "
        "AND tally = '(status)' AND funnel = '' AND bucket = 0 AND part = 0"
    )
    cluster.execute_cql(
        "UPDATE {keyspace}.conversion_rate SET count = count + 5 "
        f"WHERE ad = 'x' AND product = 'y' AND company = 'stray-{shard}'"
    )


def assert_corruption_repaired(result, shard):
    messages = "\n".join(
        f"{difference['where']}: {difference['what']}" for difference in result["differences"]
    )
    assert f"totals: shard {shard}: the row outcomes/signup/" in messages
    assert f"totals: shard {shard + 1}: the row (status)/0 was changed" in messages
    assert f"conversion_rate: (stray-{shard}, x, y) is 5, expected 0" in messages
    assert result["unrepaired"] == []


def read_partition(cluster, topic, partition):
    return [record.value for record in cluster.consume_records(topic) if record.partition == partition]


def append_records(cluster, topic, partition, records):
    output = OutputBatch(TopicPartition(cluster.get_topic_name(topic), partition), records)
    asyncio.run(cluster.broker.send_batches(output))


def read_latest_fragments(cluster, shard):
    records = read_partition(cluster, "tallies.g1", shard)
    return {fragment.key: fragment for record in records for fragment in decode_row_fragments(record)}


def test_corruption_is_repaired_by_a_running_worker_or_else_by_audit(cluster, traffic_file):
    first_path, second_path = traffic_file(people=300), traffic_file(people=100, seed=1)
    cluster.send_files(first_path)
    worker = cluster.start_worker()
    cluster.assert_matches_files(first_path)
    result = run_audit(cluster, "--deep", expect_success=True)
    assert (result["difference_count"], result["inputs_skipped"]) == (0, None)
    corrupt_store(cluster, 0)
    wait_until(lambda: cluster.assert_matches_files(first_path), "the worker to repair the store")
    assert run_audit(cluster, expect_success=True)["difference_count"] == 0

    cluster.stop_process(worker)
    assert "no differences" in cluster.run_command("audit").stdout
    corrupt_store(cluster, 2)
    cluster.execute_cql(
        "UPDATE {keyspace}.step_counts SET count = count - 1 WHERE funnel = 'signup' AND position = 2 AND step = 'lead'"
    )
    result = run_audit(cluster, expect_success=False)
    assert_corruption_repaired(result, 2)
    assert "step_counts" in {difference["where"] for difference in result["differences"]}
    cluster.assert_matches_files(first_path, counter_timeout_s=0)

    cluster.start_worker()
    cluster.send_files(second_path)
    cluster.assert_matches_files(first_path, second_path)


def test_deep_audit_detects_aggregates_and_histories_that_differ_from_the_inputs(cluster, traffic_file):
    path = traffic_file(people=200)
    cluster.send_files(path)
    cluster.start_worker()
    cluster.wait_until_counted()

    # Forge a publication of shard 0 that includes a row of shard 1. The `count` agent stores it.
    fragments = read_latest_fragments(cluster, 0)
    status = fragments.pop(STATUS_KEY)
    foreign = next(
        fragment for key, fragment in read_latest_fragments(cluster, 1).items() if key.table == "outcomes"
    )
    foreign = foreign._replace(key=foreign.key._replace(bucket=1), version=status.version)
    append_records(
        cluster, "tallies.g1", 0, [encode_record([*fragments.values(), foreign, status], AGGREGATE_FORMAT)]
    )
    result = run_audit(cluster, "--deep", expect_success=False)
    assert {difference["where"] for difference in result["differences"]} == {"tallies", "inputs"}
    assert result["unrepaired"] == []
    cluster.assert_matches_files(path)

    append_records(cluster, "shards.g1", 0, read_partition(cluster, "shards.g1", 1))
    cluster.wait_until_counted()
    assert "for inputs: rebuild with" in cluster.run_command("audit", "--deep", expect_success=False).stdout


def test_audit_finds_no_discrepancy_under_traffic(cluster):
    cluster.start_worker()
    cluster.wait_until_ready()
    stop_requested, sent_records = threading.Event(), []

    def send_traffic():
        while not stop_requested.wait(0.05):
            user_numbers = range(len(sent_records), len(sent_records) + 20)
            records = [
                encode_signup_event(f"user-{number}", "session", time.time()) for number in user_numbers
            ]
            cluster.produce_records(records)
            sent_records.extend(records)

    sender = threading.Thread(target=send_traffic)
    sender.start()
    try:
        assert run_audit(cluster, "--deep", expect_success=True)["difference_count"] == 0
    finally:
        stop_requested.set()
        sender.join()
    cluster.wait_until_counted()
    assert run_audit(cluster, expect_success=True)["difference_count"] == 0
    assert cluster.execute_cql("SELECT count FROM {keyspace}.step_counts") == [(len(sent_records),)]
