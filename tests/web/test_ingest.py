"""HTTP ingestion as a client sees it. The tests share one server, which has both tokens and one allowed origin."""

import asyncio
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families
from segment.analytics import Client

from stream.broker import open_broker
from stream.config.loader import load_settings
from stream.protocol.records import TopicPartition
from tests.support.polling import wait_until
from tests.support.server import (
    READ_TOKEN,
    TOKEN_ENVIRONMENT,
    WRITE_KEY,
    ServerProcess,
    encode_events,
    make_event,
    run_cli,
)

pytestmark = pytest.mark.integration

ALLOWED_ORIGIN = "https://shop.example.com"
REJECTED_EVENTS_METRIC = 'intake_events_total{outcome="rejected"}'
SETTINGS_YAML = """
request_timeout: 3s
funnels:
  - {name: signup}
  - {name: shop, steps: [Pricing, Signed Up, purchase]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ingest")
    settings_path = directory / "settings.yaml"
    settings_path.write_text(SETTINGS_YAML)
    flags = ("--config", settings_path, "--write-origins", ALLOWED_ORIGIN)
    with ServerProcess(directory, *flags, environment=TOKEN_ENVIRONMENT) as server:
        yield server
        server.stop()
    assert WRITE_KEY not in server.read_log()
    assert READ_TOKEN not in server.read_log()
    assert "Traceback" not in server.read_log()


def read_topic(server, topic="signup-states"):
    broker = open_broker(load_settings(data_dir=server.data_dir))
    return asyncio.run(broker.read_records(TopicPartition(topic, 0)))


def send_raw_request(server, request):
    """Send the bytes of `request`, and return all that the server sends until it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(request)
        return connection.makefile("rb").read()


def get_rejected_indexes(response):
    return [rejection["index"] for rejection in response.json()["rejected"]]


def test_segment_library_drives_funnel_from_page_view_to_purchase(server):
    client = Client(WRITE_KEY, host=server.url)
    url = f"{ALLOWED_ORIGIN}/pricing?utm_source=news&utm_campaign=spring&utm_content=banner"
    for anonymous_id in ("visitor-1", "visitor-2"):
        client.page(anonymous_id=anonymous_id, name="Pricing", properties={"url": url})
    client.identify("ana", {"plan": "team"}, anonymous_id="visitor-1")
    client.track("ana", "Signed Up")
    products = [{"product_id": "team", "price": 19.99, "quantity": 2}]
    client.track("ana", "Order Completed", {"order_id": "order-1", "products": products})
    client.shutdown()

    report = server.wait_for_report(lambda report: report["funnels"][1]["converted"])
    assert [step["reached"] for step in report["funnels"][1]["steps"]] == [2, 1, 1]
    (row,) = [row for row in report["ads"] if row["product"] == "team"]
    assert (row["ad"], row["clicks"], row["conversions"], row["revenue"]) == ("banner", 2, 1, 39.98)


@pytest.mark.parametrize(
    "body",
    [
        json.dumps([make_event(1), make_event(2)]).encode(),
        b"\xef\xbb\xbf" + encode_events([make_event(1), make_event(2)]).replace(b"\n", b"\r\n\r\n") + b"\n",
    ],
    ids=["array", "lines"],
)
def test_arrays_and_json_lines_are_accepted_plain_or_gzipped(server, body):
    two_member_gzip = gzip.compress(body[:9]) + gzip.compress(body[9:])
    for response in (server.post(body), server.post(two_member_gzip, content_encoding="gzip")):
        assert response.json() == {"success": True, "accepted": 2, "rejected": []}


def test_single_object_may_span_lines(server):
    assert server.post(json.dumps(make_event(1), indent=2)).json()["accepted"] == 1


def test_lone_surrogate_does_not_fail_request(server):
    assert server.post([make_event(1), make_event(2, title="truncated \ud83d"), 3]).json()["accepted"] == 2
    batch = [{"type": "page", "userId": "di", "name": name} for name in ("Home", "truncated \ud83d")]
    assert server.post({"batch": batch}, "/v1/batch").json()["accepted"] == 2


@pytest.mark.parametrize("path", ["/v1/import/", "/v1/batch/"])
def test_segment_batch_is_accepted_at_the_paths_of_other_libraries(server, path):
    assert server.post({"batch": [{"type": "page", "userId": "di"}]}, path).json()["accepted"] == 1


def test_rejected_events_are_reported_dead_lettered_and_counted(server):
    oversized_record = json.dumps(make_event(1, padding="x" * 9_000_000)).encode()
    records = [b"not json", encode_events([make_event(1), make_event(None)]), b"\xff", oversized_record]
    body = server.post(b"\n".join(records)).json()
    reason_by_index = {rejection["index"]: rejection["reason"] for rejection in body["rejected"]}
    assert (body["accepted"], list(reason_by_index)) == (1, [0, 2, 3, 4])
    assert "user_id" in reason_by_index[2]

    def assert_dead_lettered_and_counted():
        stored_reasons = {json.loads(record)["reason"] for record in read_topic(server, "dead-letters")}
        assert stored_reasons >= set(reason_by_index.values())
        assert server.read_metric("rejected_total") == server.read_metric(REJECTED_EVENTS_METRIC)

    wait_until(assert_dead_lettered_and_counted, "the rejections to be dead-lettered and counted")


def test_requests_in_one_group_commit_get_only_their_rejections(server):
    def post_with_invalid_event(invalid_index):
        events = [make_event(None if index == invalid_index else index) for index in range(20)]
        return get_rejected_indexes(server.post(events))

    with ThreadPoolExecutor(20) as executor:
        assert list(executor.map(post_with_invalid_event, range(20))) == [[index] for index in range(20)]


@pytest.mark.parametrize(
    ("path", "body", "encoding", "expected_status"),
    [
        ("/api/events", b"", "identity", 400),
        ("/api/events", b"[{}", "identity", 400),
        ("/api/events", b"[" * 100_000, "identity", 400),
        ("/api/events", b"{}", "gzip", 400),
        ("/api/events", gzip.compress(b"{}")[:-4], "gzip", 400),
        ("/api/events", b"{}", "br", 415),
        ("/api/events", b" " * (32 * 2**20 + 1), "identity", 413),
        ("/api/events", gzip.compress(b" " * (32 * 2**20 + 1), 1), "gzip", 413),
        ("/api/events", b"1\n" * 250_001, "identity", 413),
        ("/v1/batch", gzip.compress(b" " * (4 * 2**20 + 1), 1), "gzip", 413),
        ("/v1/batch", b"{}", "identity", 400),
        ("/v1/batch", b'{"batch": 3}', "identity", 400),
        ("/v1/track", b"[]", "identity", 400),
        ("/v1/track", b'{"writeKey": "\xff"}', "identity", 400),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, bytes) else None,
)
def test_invalid_body_stores_nothing(server, path, body, encoding, expected_status):
    initial_rejected_count = server.read_metric(REJECTED_EVENTS_METRIC)
    response = server.post(body, path, content_encoding=encoding)
    assert (response.status_code, response.json()["success"]) == (expected_status, False)
    assert server.read_metric(REJECTED_EVENTS_METRIC) == initial_rejected_count
    assert server.read_metric("intake_queue_bytes") == 0


def test_size_limit_applies_to_chunked_body(server):
    assert server.post(b" " * 2**20 for _ in range(40)).status_code == 413


def test_stalled_request_times_out(server):
    headers = b"POST /v1/track HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n"
    with ThreadPoolExecutor() as executor:
        after_no_data, after_partial_headers, after_partial_body = executor.map(
            partial(send_raw_request, server), [b"", headers, headers + b"\r\n{"]
        )
    assert after_no_data == after_partial_headers == b""
    assert after_partial_body.startswith(b"HTTP/1.1 408")
    assert server.read_metric("intake_queue_bytes") == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("track", {"userId": "bo", "event": "Viewed"}),
        ("page", {"anonymousId": "bo-1", "name": "Home"}),
        ("identify", {"userId": "bo", "anonymousId": "bo-1"}),
        ("alias", {"userId": "bo", "previousId": "bo-2"}),
        ("t", {"userId": "bo", "event": "Viewed"}),
        ("batch", {"batch": [{"type": "track", "userId": "bo", "event": "Viewed", "writeKey": WRITE_KEY}]}),
    ],
)
def test_segment_call_needs_no_timestamp_and_accepts_key_in_body(server, call, message):
    for body_key, expected_status in ((WRITE_KEY, 200), (READ_TOKEN, 401), (None, 401)):
        response = server.client.post(f"/v1/{call}", json=message | {"writeKey": body_key})
        assert response.status_code == expected_status
    assert server.client.post(f"/v1/{call}", json=message, auth=(WRITE_KEY, "")).json()["accepted"] == 1
    assert WRITE_KEY.encode() not in b"".join(read_topic(server)[-2:])


def test_batch_context_and_clock_skew_apply_to_each_message(server):
    now = datetime.now(UTC)
    client_now = now + timedelta(days=2)
    message = {
        "type": "track",
        "userId": "cy",
        "event": "Viewed",
        "context": {"locale": "fr"},
        "timestamp": (client_now - timedelta(hours=1)).isoformat(),
    }
    body = {
        "batch": [message, 7, {"type": "track", "event": "Viewed"}],
        "sentAt": client_now.isoformat(),
        "context": {"locale": "en", "device": "tv"},
    }
    assert get_rejected_indexes(server.post(body, "/v1/batch")) == [1, 2]
    stored_message = json.loads(read_topic(server)[-3])
    assert stored_message["context"] == {"locale": "fr", "device": "tv"}
    timestamp_error = datetime.fromisoformat(stored_message["timestamp"]) - (now - timedelta(hours=1))
    assert timedelta(0) <= timestamp_error < timedelta(minutes=5)


@pytest.mark.parametrize("path", ["/", "/api/report", "/metrics", "/openapi.json"])
def test_reading_requires_read_token(server, path):
    response = server.client.get(path)
    assert (response.status_code, response.headers["www-authenticate"][:5]) == (401, "Basic")
    assert server.client.get(path, auth=(WRITE_KEY, WRITE_KEY)).status_code == 401
    assert server.client.get(path, headers={"authorization": "Basic ?"}).status_code == 401
    assert server.client.get(path, auth=("anyone", READ_TOKEN)).status_code == 200
    assert "default-src 'none'" in server.get(path).headers["content-security-policy"]


def test_read_token_cannot_write(server):
    assert server.post([make_event(1)], authorization=f"Bearer {READ_TOKEN}").status_code == 401


def test_write_origin_may_post_but_not_read(server):
    preflight_headers = {"origin": ALLOWED_ORIGIN, "access-control-request-method": "POST"}
    for response in (
        server.client.options("/v1/batch", headers=preflight_headers),
        server.post([], origin=ALLOWED_ORIGIN),
        server.post(b"", origin=ALLOWED_ORIGIN),
    ):
        assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
    assert server.post([make_event(1)], origin=f"{ALLOWED_ORIGIN}.example.net").status_code == 403
    response = server.client.get("/api/report", headers={"origin": ALLOWED_ORIGIN}, auth=("", READ_TOKEN))
    assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/livez"])
def test_health_checks_need_no_token(server, path):
    assert server.client.get(path).status_code == 200


def test_metrics_cover_every_agent(server):
    families = {family.name: family for family in text_string_to_metric_families(server.get("/metrics").text)}
    agents = [sample.labels["agent"] for sample in families["funnelstream_agent_work"].samples]
    assert agents == ["route", "track", "count", "refit", "simulate"]


def test_openapi_document_includes_ingestion_routes(server):
    assert {"/api/events", "/v1/batch"} <= server.get("/openapi.json").json()["paths"].keys()


def test_send_command_names_missing_write_key(server, tmp_path):
    events_path = tmp_path / "events.jsonl"
    events_path.write_bytes(encode_events([make_event(1)]))
    arguments = ("send", events_path, "--url", server.url)
    assert "FUNNELSTREAM_WRITE_KEY" in run_cli(*arguments, expect_success=False).stderr
    assert run_cli(*arguments, environment=TOKEN_ENVIRONMENT).stdout == "sent 1 events\n"
