"""What `forget` erases from Kafka's public topics, and what a server on a cluster shows afterwards."""

import asyncio
import json
import time

import polars as pl

from stream.protocol.topics import TopicSpec
from tests.support.cluster import encode_signup_event
from tests.support.polling import wait_until
from tests.support.threaded_server import ThreadedServer

WEEK_MS = 7 * 86_400_000


def test_forget_erases_dead_letters_and_trims_only_created_inputs(cluster, tmp_path):
    archive_directory = tmp_path / "archive"
    created_topic, user_topic = map(cluster.get_topic_name, ("signup-states", "purchases"))
    # The first has the configuration of a created input, but exists before the worker. The second does not.
    shared_topic, custom_topic = map(cluster.get_topic_name, ("events", "web-events"))
    cluster.configure(
        shards=1,
        inputs=[created_topic, user_topic, shared_topic, custom_topic],
        archive=str(archive_directory),
        archive_every="1s",
    )
    asyncio.run(cluster.broker.create_topics([TopicSpec(user_topic, 1, WEEK_MS), TopicSpec(shared_topic, 1)]))
    cluster.start_worker()
    cluster.wait_until_ready()
    now_s = int(time.time())
    erased_records = [
        encode_signup_event("erased-user", "session"),
        encode_signup_event("erased-user", "session", now_s + 600),
        encode_signup_event("erased-user", "session", now_s + 86_400),
        encode_signup_event("erased-user", "session", "never", email="erased-user@example.com"),
        b'{"user_id": "erased-user", "email": "erased-user@exam',
    ]
    retained_records = [
        encode_signup_event("retained-user", "session", timestamp)
        for timestamp in (now_s, now_s + 86_400, "never")
    ]
    unlinked_record = encode_signup_event(None, "session", anonymous_id="laptop")
    cluster.produce_records([*retained_records, unlinked_record, *erased_records])
    cluster.produce_records(erased_records, "purchases")
    cluster.produce_records(erased_records[:1], "events")
    cluster.produce_records(erased_records[:1], "web-events")
    cluster.wait_until_counted()

    def read_archived_records():
        return [
            value for path in archive_directory.rglob("*.parquet") for value in pl.read_parquet(path)["value"]
        ]

    wait_until(lambda: len(read_archived_records()) == 16, "every record to be archived")
    with ThreadedServer(tmp_path / "server", **cluster.overrides) as server:
        assert "erased-user" in json.dumps(server.get_json("transitions"))
        result = json.loads(cluster.run_command("forget", "erased-user", "--json").stdout)
        responses = [server.get_json("transitions"), server.get_json("pipeline")]
        server.client.post("api/events", content=b"\n".join(erased_records)).raise_for_status()

    assert "erased-" not in json.dumps(responses)
    assert {transition["user_id"] for transition in responses[0]["transitions"]} == {"retained-user", None}
    assert len(responses[1]["rejects"]) == 2
    assert (result["dead_letters"], result["trimmed_topics"]) == (6, [created_topic, custom_topic])
    assert result["remaining_topics"] == [
        {"topic": shared_topic, "retention_ms": -1},
        {"topic": user_topic, "retention_ms": WEEK_MS},
        {"topic": cluster.get_topic_name("transitions"), "retention_ms": -1},
    ]
    assert read_archived_records() == [*retained_records, unlinked_record]
    input_records = cluster.consume_json("signup-states")
    assert [record["event"] for record in input_records] == ["(forgotten)"] * len(erased_records)
    assert len(cluster.consume_records("purchases")) == len(erased_records)
    late_link = encode_signup_event("erased-user", "lead", anonymous_id="laptop")
    cluster.produce_records([*erased_records, late_link])
    cluster.wait_until_counted()
    wait_until(lambda: read_archived_records() == retained_records, "the linked id to leave the archive")
    dead_letters = cluster.consume_json("dead-letters")
    assert "erased-" not in json.dumps(dead_letters)
    # A replay needs the receipt time of every future-dated record.
    assert sum("in the future" in dead_letter["reason"] for dead_letter in dead_letters) == 4

    cluster.run_command("replay", "--switch")
    cluster.wait_until_counted()
    assert cluster.count_entered(count="journeys") == 1
    assert len(cluster.run_command("dead-letters", "list", "--json").stdout.splitlines()) == 2
