"""A server process on a data directory and on a cluster: crashes, failures, and commands that run next to it."""

import asyncio
import json
import random
import resource
import shlex
import sqlite3
import sys
from contextlib import closing

import cramjam
import pytest

import stream
from stream.broker import open_broker
from stream.client.progress import wait_until_stored
from stream.config.settings import ConnectionSettings
from stream.store import open_store
from stream.traffic import Traffic, encode_json_lines
from tests.support.cluster import Cluster
from tests.support.polling import wait_until
from tests.support.server import SERVER_TIMEOUT_S, ServerProcess, extract_counts, make_event, run_cli
from tests.web.kill_campaign import run_kill_campaign

pytestmark = pytest.mark.integration


def get_step_counts(report):
    return [step["reached"] for step in report["funnels"][0]["steps"]]


def find_chunks_containing(server, *person_ids):
    """Return the compressed chunks of the server's broker file that contain one of `person_ids`, once per id."""
    with closing(sqlite3.connect(server.data_dir / "log.sqlite")) as connection:
        chunks = [data for (data,) in connection.execute("SELECT data FROM chunks")]
    return [
        chunk
        for person_id in person_ids
        for chunk in chunks
        if person_id.encode() in bytes(cramjam.zstd.decompress(chunk))
    ]


@pytest.fixture
def traffic_path(tmp_path):
    path = tmp_path / "traffic.jsonl"
    path.write_bytes(encode_json_lines(Traffic(people=500).events()))
    return path


@pytest.mark.fault
def test_kills_neither_lose_nor_duplicate_acknowledged_events(tmp_path):
    run_kill_campaign(tmp_path, kill_count=2)


def test_commands_work_on_data_directory_with_and_without_server(tmp_path, traffic_path):
    with ServerProcess(tmp_path) as server:
        data_flags = ("--data-dir", server.data_dir)
        run_cli("send", traffic_path, "--url", server.url)
        expected = stream.report(traffic_path).to_dict()
        served = server.wait_for_report(lambda report: extract_counts(report) == extract_counts(expected))
        assert served["events"] == expected["events"]
        printed = json.loads(run_cli("report", "--json", *data_flags).stdout)
        assert extract_counts(printed) == extract_counts(expected)
        lock_error = run_cli("serve", "--port", 0, *data_flags, expect_success=False).stderr
        assert f"process {server.process.pid}" in lock_error
        assert json.loads(run_cli("status", "--json", *data_flags).stdout)["workers"] == 1
        server.post([make_event("ana"), make_event("ana", "lead", 1)])
        server.wait_for_report(lambda report: get_step_counts(report)[1] == get_step_counts(expected)[1] + 1)
        # Low-priority aggregates are published later, and `audit` reports those that the store lacks.
        settings = ConnectionSettings(data_dir=server.data_dir)
        with open_store(settings) as store:
            asyncio.run(
                wait_until_stored(open_broker(settings), store, store.read_catalog().get_generation())
            )
        server.stop()
    assert json.loads(run_cli("explain", "ana", "--json", *data_flags).stdout)["event_count"] == 2
    assert "no differences" in run_cli("audit", "--deep", *data_flags).stdout

    steps = "lead,complete"
    rules_error = run_cli("serve", "--port", 0, "--steps", steps, *data_flags, expect_success=False).stderr
    run_cli(*shlex.split(rules_error.partition("rebuild with: funnelstream ")[2]))
    replayed_counts = get_step_counts(stream.report(data_dir=server.data_dir).to_dict())
    assert replayed_counts[0] == get_step_counts(stream.report(traffic_path, steps=steps).to_dict())[0] + 1


def test_forget_removes_person_from_all_files(tmp_path):
    user_id, anonymous_id = "ana-8c1f0e77d2", "visitor-53b9a6e410"
    with ServerProcess(tmp_path) as server:
        data_flags = ("--data-dir", server.data_dir)
        server.post(
            [
                make_event(None, anonymous_id=anonymous_id),
                make_event("bo"),
                make_event(user_id, "lead", 1, anonymous_id=anonymous_id),
            ]
        )
        server.post([make_event(user_id, timestamp="never"), {"type": "unknown", "user_id": "bo"}])
        server.post({"userId": user_id, "traits": {"name": "Ana"}}, "/v1/identify")
        server.wait_for_report(lambda report: report["events"]["read"] == 6)
        run_cli("explain", user_id, *data_flags)
        original_chunks = find_chunks_containing(server, user_id, anonymous_id)
        assert len(original_chunks) > 5

        run_cli("forget", user_id, *data_flags)

        file_contents = b"".join(path.read_bytes() for path in server.data_dir.rglob("*") if path.is_file())
        erased_values = (*original_chunks, user_id.encode(), anonymous_id.encode())
        assert not [value for value in erased_values if value in file_contents]
        assert not find_chunks_containing(server, user_id, anonymous_id)
        report = server.wait_for_report(lambda report: get_step_counts(report)[0] < 2)
        assert get_step_counts(report) == [1, 0, 0, 0]
        (dead_letter,) = run_cli("dead-letters", "list", "--json", *data_flags).stdout.splitlines()
        assert "unknown" in dead_letter


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is available only on Linux")
def test_full_disk_returns_503_and_server_recovers(tmp_path):
    incompressible_text = random.Random(0).randbytes(400_000).hex()
    with ServerProcess(tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (3 * 2**20, resource.RLIM_INFINITY))
        responses = []

        def post_large_event_fails():
            responses.append(server.post([make_event(len(responses), padding=incompressible_text)]))
            return responses[-1].is_error

        wait_until(post_large_event_fails, "a write to reach the file size limit", timeout_s=SERVER_TIMEOUT_S)
        assert (responses[-1].status_code, responses[-1].headers["retry-after"]) == (503, "5")
        statuses = {path: server.get(path).status_code for path in ("/healthz", "/livez", "/api/report")}
        assert statuses == {"/healthz": 503, "/livez": 200, "/api/report": 200}
        assert "log.sqlite" in server.read_log()

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert server.post([make_event(0, "lead", 1)]).status_code == 200
        report = server.wait_for_report(lambda report: get_step_counts(report)[1])
        assert get_step_counts(report) == [len(responses) - 1, 1, 0, 0]
        assert server.get("/healthz").status_code == 200


def test_server_on_cluster_writes_to_kafka_and_limits_lag(
    kafka, cassandra, namespace, tmp_path, traffic_path
):
    with Cluster(kafka, cassandra, namespace, tmp_path, shards=2, steps="session,complete") as cluster:
        worker = cluster.start_worker()
        cluster.wait_until_ready()
        cluster_flags = ("--kafka", kafka, "--cassandra", cassandra, "--namespace", namespace)
        with ServerProcess(tmp_path, *cluster_flags, environment={"FUNNELSTREAM_MAX_LAG": "100"}) as server:
            cluster.stop_process(worker)
            assert server.post(traffic_path.read_bytes()).json()["rejected"] == []
            wait_until(lambda: server.post([]).status_code == 429, "backpressure")
            assert server.post([]).headers["retry-after"] == "1"

            cluster.start_worker()
            expected = cluster.get_report(traffic_path)
            served = server.wait_for_report(lambda report: extract_counts(report) == extract_counts(expected))
            assert served["events"] == expected["events"]
            wait_until(lambda: server.post([]).is_success, "backpressure to end")
            assert not list(tmp_path.rglob("*.sqlite"))
