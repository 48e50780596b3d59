"""Run `funnelstream serve` as a subprocess on a free loopback port."""

import json
import os
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from tests.support.polling import wait_until

PROJECT_ROOT = Path(__file__).resolve().parents[2]
WRITE_KEY = "write-key-0123456789"
READ_TOKEN = "read-token-0123456789"
TOKEN_ENVIRONMENT = {"FUNNELSTREAM_WRITE_KEY": WRITE_KEY, "FUNNELSTREAM_READ_TOKEN": READ_TOKEN}
# Long enough for a server to compile its kernels.
SERVER_TIMEOUT_S = 180


def make_event(user_id, state="session", minute=0, **fields):
    """Return a signup event that occurs `minute` minutes after a fixed time. `fields` override its fields."""
    timestamp = (datetime(2026, 1, 5, tzinfo=UTC) + timedelta(minutes=minute)).isoformat()
    return {"type": "signup_state", "user_id": user_id, "state": state, "timestamp": timestamp, **fields}


def encode_events(events):
    """Return `events` as JSON Lines, with no trailing newline."""
    return "\n".join(map(json.dumps, events)).encode()


def run_cli(*arguments, expect_success=True, environment=None):
    """Run the command line and return its `CompletedProcess`, asserting on its exit status."""
    result = subprocess.run(
        _build_command(arguments),
        capture_output=True,
        text=True,
        timeout=300,
        cwd=PROJECT_ROOT,
        env=os.environ | (environment or {}),
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == expect_success, result.stderr
    return result


def extract_counts(report):
    """Return the parts of `report` that are guaranteed to be exact. Forecasts are sampled, so they are omitted."""
    funnels = [
        {key: value for key, value in funnel.items() if key != "forecast"} for funnel in report["funnels"]
    ]
    return report["as_of"], funnels, report["ads"]


def _build_command(arguments):
    return [sys.executable, "-m", "stream", *map(str, arguments)]


class ServerProcess:
    """A server whose data directory and log file are in `directory`, with an HTTP client for it."""

    def __init__(self, directory, *arguments, environment=None):
        self.data_dir = directory / "data"
        self.log_path = directory / "serve.log"
        self._arguments = arguments
        self._environment = environment or {}
        self.process = self.client = self.url = self.port = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    def __exit__(self, exception_type, *_):
        self.kill()
        if exception_type:
            print(self.read_log()[-4000:])

    def start(self, *, wait_for_ready=True):
        """Start the process, and wait until it is ready or, without `wait_for_ready`, only until it listens."""
        command = _build_command(["serve", "--port", "0", "--data-dir", self.data_dir, *self._arguments])
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                command,
                stdout=log_file,
                stderr=log_file,
                cwd=PROJECT_ROOT,
                env=os.environ | self._environment,
            )
        url_pattern = rf"{'ready: open' if wait_for_ready else 'listening at'} (http://[\d.]+:(\d+))\D"

        def find_logged_url():
            # Not an assertion, which `wait_until` would retry.
            if self.process.poll() is not None:
                raise RuntimeError(
                    f"the server exited with status {self.process.returncode}:\n{self.read_log()}"
                )
            return re.findall(url_pattern, self.read_log())

        self.url, port = wait_until(find_logged_url, "the server to start", timeout_s=SERVER_TIMEOUT_S)[0]
        self.port = int(port)
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        return self

    def read_log(self):
        return self.log_path.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()
        if self.client:
            self.client.close()

    def stop(self):
        """Send SIGTERM, and assert that the server exits cleanly."""
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.read_log()

    def post(self, body, path="/api/events", **headers):
        """Post `body` with the write key. A list or dict is sent as JSON, and `_` in a header name becomes `-`."""
        if write_key := self._environment.get("FUNNELSTREAM_WRITE_KEY"):
            headers.setdefault("authorization", f"Bearer {write_key}")
        content = json.dumps(body) if isinstance(body, list | dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.client.post(path, content=content, headers=headers)

    def get(self, path):
        """Request `path` with the read token."""
        read_token = self._environment.get("FUNNELSTREAM_READ_TOKEN")
        return self.client.get(path, headers={"authorization": f"Bearer {read_token}"} if read_token else {})

    def read_metric(self, name):
        """Return the value of the sample `funnelstream_<name>`, or None if it is absent."""
        match = re.search(rf"^funnelstream_{re.escape(name)} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return float(match[1]) if match else None

    def wait_for_report(self, predicate):
        """Return the first served report that satisfies `predicate`."""

        def fetch_matching_report():
            response = self.get("/api/report")
            assert response.is_success, response.text
            assert predicate(response.json()), response.json()["events"]
            return response.json()

        return wait_until(
            fetch_matching_report, "the expected report", timeout_s=SERVER_TIMEOUT_S, poll_interval_s=0.2
        )
