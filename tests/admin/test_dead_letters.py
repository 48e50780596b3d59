"""`funnelstream dead-letters` and `funnelstream status` on Kafka and Cassandra."""

import json

from tests.support.cluster import encode_signup_event


def test_resent_dead_letters_count_once_and_status_reflects_them(cluster, tmp_path):
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    invalid_time = encode_signup_event("ana", "session", timestamp="soon", event_id=None)
    oversized = encode_signup_event("cy", "lead", x="x" * 1_100_000)
    cluster.produce_records(
        [invalid_time, invalid_time.replace(b"ana", b"bo"), b"\xff", oversized], partition=0
    )
    # The producer's clock is far behind, so this event is rejected as being in the future.
    cluster.produce_records(
        [encode_signup_event("di", "session")], partition=0, timestamp_ms=1_000_000_000_000
    )
    cluster.wait_until_counted()
    assert cluster.run_command("dead-letters", "list", "--offset", 2).stdout.splitlines()[1] == "    \\xff"

    listing = cluster.run_command("dead-letters", "list", "--reason", "NOT A TIME", "--json").stdout
    corrected_path = tmp_path / "corrected.jsonl"
    corrected_path.write_text(listing.replace('\\"soon\\"', "1767225600"))
    for _ in range(2):
        assert "sent 2 " in cluster.run_command("dead-letters", "resend", "--file", corrected_path).stdout
        result = cluster.run_command("dead-letters", "resend", "--json", expect_success=False)
        assert json.loads(result.stdout) == {"sent": 1, "refused": 4}
    assert "only the first 64 KB" in result.stderr
    cluster.wait_until_counted()
    report = cluster.get_report()
    assert report["events"] == {"read": 11, "duplicate": 3, "rejected": 5, "filtered": 0}
    assert report["funnels"][0]["steps"][0]["reached"] == 3

    status = json.loads(cluster.run_command("status", "--json").stdout)
    assert (status["workers"], status["rejected"], status["as_of"]) == (1, 5, report["as_of"])
    assert all(shard["alive"] and shard["owner"].endswith(f":{worker.pid}") for shard in status["shards"])
    cluster.stop_process(worker)
    cluster.produce_records([encode_signup_event("ed", "session")] * 3)
    output = cluster.run_command("status").stdout
    assert "none is running" in output
    assert "lag        3 (" in output
    assert output.count("(not working on it)") == 4
