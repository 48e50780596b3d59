"""`funnelstream send`, observed through the input topics."""

import json

import pytest

from tests.support.cluster import encode_signup_event


def test_each_type_goes_to_its_topic_and_each_person_to_one_partition(cluster, traffic_file):
    path = traffic_file(people=500)
    cluster.send_files(path)
    types_by_topic = {
        "signup-states": {"signup_state", "identify"},
        "ad-clicks": {"ad_click"},
        "purchases": {"purchase"},
    }
    record_count = 0
    for topic, expected_types in types_by_topic.items():
        records = cluster.consume_records(topic)
        assert {json.loads(record.value)["type"] for record in records} == expected_types
        keys = {record.key for record in records}
        assert len({(record.key, record.partition) for record in records}) == len(keys)
        record_count += len(records)
    assert record_count == len(path.read_bytes().splitlines())


def test_speed_sends_events_in_timestamp_order_with_timestamps_unchanged(cluster, tmp_path):
    cluster.configure(shards=1)
    timestamps = [f"2026-01-01T00:{minute:02}:00Z" for minute in (20, 0, 10, 10)]
    events = [
        encode_signup_event(f"user-{index}", "session", timestamp)
        for index, timestamp in enumerate(timestamps)
    ]
    path = tmp_path / "shuffled.jsonl"
    path.write_bytes(b"\n".join(events))
    assert "sent 4 events" in cluster.run_command("send", path, "--speed", "1200x").stdout
    records = cluster.consume_records("signup-states")
    assert [json.loads(record.value)["timestamp"] for record in records] == sorted(timestamps)
    # 20 minutes at 1200x take one second. A slow machine can only lengthen that.
    assert records[-1].timestamp - records[0].timestamp >= 1000


@pytest.mark.parametrize("speed", ["0x", "fast", "-2"])
def test_invalid_speed_is_rejected(cluster, speed):
    assert (
        "such as 60x" in cluster.run_command("send", "any.csv", "--speed", speed, expect_success=False).stderr
    )
