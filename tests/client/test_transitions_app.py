"""A user's Faust agent on the `transitions` topic."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing, suppress

import msgspec

import stream
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from tests.support.cluster import PROJECT_ROOT, SHORT_SESSION_TIMEOUT
from tests.support.polling import wait_until

TRANSITION_FIELDS = {
    "funnel": "signup",
    "from": None,
    "to": "session",
    "user_id": "ana",
    "anonymous_id": None,
    "timestamp": "2026-01-01T00:00:00Z",
    "wait_s": None,
    "segment": {},
    "generation": 1,
    "retracted": False,
}


def test_example_agent_stores_the_net_transitions_despite_a_kill(cluster, traffic_file, tmp_path):
    path, partial_path, database_path = (
        traffic_file(people=300),
        tmp_path / "partial.jsonl",
        tmp_path / "transitions.db",
    )
    partial_path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))

    def run_example_until_current():
        command = [sys.executable, PROJECT_ROOT / "examples" / "transitions_agent.py", database_path]
        environment = {"FUNNELSTREAM_CONFIG": str(cluster.config)}
        process = cluster.start_process("example", command, environment)
        wait_until(assert_table_is_current, "the example's table to match the net transitions")
        return process

    def assert_table_is_current():
        stored_ids = []
        with closing(sqlite3.connect(database_path)) as connection, suppress(sqlite3.OperationalError):
            stored_ids = [row[0] for row in connection.execute("SELECT id FROM transitions ORDER BY id")]
        assert stored_ids == sorted(transition["id"] for transition in cluster.read_net_transitions())

    cluster.send_files(partial_path)
    cluster.start_worker()
    cluster.wait_until_counted()
    cluster.configure(session_timeout=SHORT_SESSION_TIMEOUT)
    run_example_until_current().kill()
    cluster.send_files(path)
    cluster.wait_until_counted()
    cluster.stop_process(run_example_until_current())

    transitions = cluster.consume_json("transitions")
    assert any(transition["retracted"] for transition in transitions)
    schema = json.loads((PROJECT_ROOT / "schemas" / "transition.json").read_text())
    assert set(transitions[0]) == set(schema["required"])


async def test_agent_receives_each_committed_record_despite_a_failure_and_a_restart(cluster):
    partition = TopicPartition(cluster.get_topic_name("transitions"), 0)
    received_ids, has_failed = [], asyncio.Event()
    await cluster.broker.create_topics([TopicSpec(partition.topic, 1)])

    def build_outputs(*transition_ids):
        records = [
            msgspec.json.encode(TRANSITION_FIELDS | {"id": transition_id}) for transition_id in transition_ids
        ]
        return [OutputBatch(partition, records)]

    async def consume_through(last_id):
        app = stream.TransitionsApp("test-group", config=cluster.config)

        @app.agent
        async def collect_ids(batches):
            async for transitions in batches:
                if not has_failed.is_set():
                    has_failed.set()
                    raise ConnectionError("the agent's database is unavailable")
                received_ids.extend(transition.id for transition in transitions)
                if last_id in received_ids:
                    app.stop()

        await asyncio.wait_for(app.run(), 60)

    async with cluster.broker.open_producer(cluster.get_topic_name("producer")) as producer:
        await producer.commit_batches(build_outputs("a", "b"))
        await producer._producer.begin_transaction()
        await producer.send_batches(build_outputs("aborted"))
        await producer._producer.abort_transaction()
        await producer.commit_batches(build_outputs("c"))
        await consume_through("c")
        await producer.commit_batches(build_outputs("d"))
        await consume_through("d")
    assert received_ids == ["a", "b", "c", "d"]
