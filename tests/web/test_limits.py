"""Requests and clients that must not produce wrong numbers or stop the server."""

import gzip
import resource
import socket
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.polling import wait_until
from tests.support.server import ServerProcess, make_event

pytestmark = pytest.mark.integration

OPEN_FILE_LIMIT = 1_024


@contextmanager
def set_open_file_limit(limit):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    environment = {"FUNNELSTREAM_REFIT_EVERY": "1s"}
    with ExitStack() as stack:
        with set_open_file_limit(OPEN_FILE_LIMIT):
            process = ServerProcess(tmp_path_factory.mktemp("limits"), "--by", "os", environment=environment)
            stack.enter_context(process)
        process.post([make_event("first", os="android")]).raise_for_status()
        process.wait_for_report(lambda report: report["as_of"])
        yield process


@contextmanager
def open_connections(server, count, request):
    with set_open_file_limit(2 * OPEN_FILE_LIMIT), ExitStack() as stack:
        connections = []
        for _ in range(count):
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)))
            connections[-1].sendall(request)
        yield connections


def assert_event_is_counted(server, user_id):
    # The client's idle connection may have been evicted.
    server.client._transport.close()
    entered_count = server.get("/api/report").json()["funnels"][0]["steps"][0]["reached"]
    assert server.post([make_event(user_id)]).status_code == 200
    assert server.get("/livez").status_code == 200
    server.wait_for_report(lambda report: report["funnels"][0]["steps"][0]["reached"] == entered_count + 1)


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("funnel?window=1s", "no parameter 'window'"),
        ("report?segment=os=android", "no parameter 'segment'"),
        ("attribution?from=2026-01-01", "no parameter 'from'; it accepts: none"),
        ("waits?segment=os=android", "it accepts: funnel"),
        ("trend?Count=users", "no parameter 'Count'"),
        ("stream?funnel=signup", "no parameter 'funnel'"),
        ("funnel?count=users&count=journeys", "several values"),
        ("funnel?segment=browser=firefox", "browser"),
    ],
)
def test_parameter_that_cannot_be_applied_is_rejected(server, path, expected_text):
    response = server.get(f"/api/{path}")
    assert response.status_code == 400
    assert expected_text in response.json()["message"]


def test_repeated_segment_and_cache_buster_are_accepted(server):
    assert server.get("/api/funnel?segment=os=android&segment=os=ios&_=1").status_code == 200


def test_stalled_gzip_uploads_hold_only_the_bytes_sent(server):
    body = gzip.compress(b" " * (32 * 2**20 - 1))[:-8]
    headers = b"POST /api/events HTTP/1.1\r\nhost: localhost\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n"
    with open_connections(server, 8, headers % (len(body) + 8) + body):
        wait_until(lambda: server.read_metric("intake_queue_bytes") == 8 * len(body), "the uploads to arrive")
        assert_event_is_counted(server, "during-uploads")


def test_event_streams_are_capped(server):
    with open_connections(
        server, 1_000, b"GET /api/stream HTTP/1.1\r\nhost: localhost\r\n\r\n"
    ) as connections:
        assert_event_is_counted(server, "during-streams")
        assert connections[0].recv(12) == b"HTTP/1.1 200"
        response = server.get("/api/stream")
        assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert "Too many open files" not in server.read_log()

    def open_stream():
        with server.client.stream("GET", "/api/stream") as response:
            return response.status_code == 200

    wait_until(open_stream, "the closed streams to be released")


def test_idle_connections_are_evicted(server):
    with open_connections(server, 1_100, b""):
        assert_event_is_counted(server, "during-idle-connections")
    assert "Too many open files" not in server.read_log()


def test_rejected_records_raise_an_alert_and_do_not_end_a_silence(tmp_path):
    def list_open_kinds():
        incidents = server.get("/api/alerts").json()["alerts"]
        return {incident["raised"]["kind"] for incident in incidents if not incident["resolved"]}

    with ServerProcess(tmp_path, environment={"FUNNELSTREAM_ALERT_SILENCE": "3s"}) as server:
        server.post([make_event("accepted")])
        server.wait_for_report(lambda report: report["as_of"])
        wait_until(lambda: list_open_kinds() == {"silence"}, "the silence alert")
        server.post([make_event("rejected", timestamp="soon")] * 20)
        wait_until(lambda: "rejects" in list_open_kinds(), "the rejects alert")
        assert list_open_kinds() == {"silence", "rejects"}
