"""`funnelstream check` on Kafka and Cassandra."""

import asyncio
import json

from stream.protocol.topics import TopicSpec
from tests.support.cluster import encode_signup_event

WEEK_MS = 7 * 86_400_000


def run_check(cluster, *, expect_success):
    """Return the findings as "level message" lines, and the samples."""
    result = json.loads(cluster.run_command("check", "--json", expect_success=expect_success).stdout)
    findings = "\n".join(f"{finding['level']} {finding['message']}" for finding in result["findings"])
    return findings, result["samples"]


def test_check_creates_nothing_and_reports_retention_and_input_samples(cluster):
    findings, _ = run_check(cluster, expect_success=True)
    assert "are missing" in findings
    assert cluster.list_topics() == []
    assert cluster.store.find_missing_tables()

    input_topic, shard_topic = cluster.get_topic_name("signup-states"), cluster.get_topic_name("shards.g1")
    asyncio.run(
        cluster.broker.create_topics([TopicSpec(input_topic, 1, WEEK_MS), TopicSpec(shard_topic, 4, WEEK_MS)])
    )
    cluster.run_command("provision")
    valid_event = encode_signup_event("ana", "session")
    cluster.produce_records([valid_event, encode_signup_event("bo", "lead", timestamp="soon")])
    findings, (sample,) = run_check(cluster, expect_success=False)
    assert f"warning {input_topic} retains records for 7d, and no archive" in findings
    assert f"failed {shard_topic} retains records for 7d" in findings
    assert "ok connected; may read and write every table" in findings
    assert sample["events"] == [json.loads(valid_event)]
    assert "'soon' is not a time" in next(iter(sample["reasons"]))
    assert "pass --shards 4" in cluster.run_command("worker", "--shards", 2, expect_success=False).stderr
