"""Alerts from a worker to a webhook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.cluster import encode_signup_event
from tests.support.polling import wait_until


@pytest.fixture
def webhook():
    """An HTTP server that fails its first request. `accepted_bodies` has the bodies of the later ones."""
    request_bodies = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.accepted_bodies = request_bodies[1:]
            self.send_response(503 if len(request_bodies) == 1 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.accepted_bodies = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def wait_for_records(cluster, topic, record_count):
    wait_until(
        lambda: len(cluster.consume_records(topic)) >= record_count, f"{record_count} records in {topic}"
    )


def test_each_alert_is_posted_once_despite_a_failed_request_and_a_restart(cluster, webhook):
    cluster.configure(
        steps="<!channel>,paid",
        alert_webhook=f"http://127.0.0.1:{webhook.server_port}/secret-path",
        alert_thresholds=[{"step": "<!channel>", "of": "count", "above": 2, "over": "1h"}],
    )
    first_worker = cluster.start_worker()
    wait_for_records(cluster, "alerts-posted", 1)
    entry_events = [encode_signup_event(user, "<!channel>", "2026-01-01T00:30:00Z") for user in "abc"]
    cluster.produce_records([*entry_events, encode_signup_event("a", "paid", "2026-01-01T01:10:00Z")])
    wait_for_records(cluster, "alerts-posted", 2)
    cluster.stop_process(first_worker)
    assert "secret-path" not in first_worker.log_path.read_text()

    cluster.configure(alert_silence="3s")
    cluster.start_worker()
    wait_for_records(cluster, "alerts", 2)
    cluster.produce_records([encode_signup_event("b", "paid", "2026-01-01T02:10:00Z")])

    def assert_alerts_resolved():
        alerts = [(body["alert"]["kind"], body["alert"]["status"]) for body in webhook.accepted_bodies]
        assert [status for kind, status in alerts if kind == "threshold"] == ["firing", "resolved"]
        assert [status for kind, status in alerts if kind == "silence"][:2] == ["firing", "resolved"]

    wait_until(assert_alerts_resolved, "both alerts to be posted as resolved")
    assert [body["alert"] for body in webhook.accepted_bodies[:4]] == cluster.consume_json("alerts")[:4]
    assert webhook.accepted_bodies[0]["text"] == (
        "Alert: signup: the number reaching &lt;!channel&gt; over the last 1h is 3, above 2."
    )
