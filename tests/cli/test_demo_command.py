"""The `demo` command, run as a subprocess."""

import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.polling import wait_until

pytestmark = pytest.mark.integration


def test_demo_serves_live_traffic_and_an_alert_then_removes_its_files(tmp_path):
    environment = os.environ | {
        "TMPDIR": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        # An invalid value, to show that the demo ignores settings in the environment.
        "FUNNELSTREAM_KAFKA": "?",
    }
    command = [sys.executable, "-m", "stream", "demo", "--seconds", "300"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while not (url_match := re.search(r"http://127\.0\.0\.1:\d+/", output)):
                output += next(demo.stdout)
            for expected_text in ("session", "Converted", "will convert", "timed out", "mobile", "Starter"):
                assert expected_text in output

            def get_json(endpoint):
                return httpx.get(f"{url_match[0]}api/{endpoint}", trust_env=False, timeout=60).json()

            initial_read_count = get_json("setup")["read"]
            wait_until(lambda: get_json("setup")["read"] > initial_read_count, "live traffic")
            wait_until(lambda: "mobile" in str(get_json("alerts")["alerts"]), "the alert about mobile leads")
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    assert list(tmp_path.iterdir()) == []


def test_demo_without_terminal_announces_its_duration_and_exits():
    script = (
        "import sys, stream.cli; "
        "sys.modules['stream.cli.commands.demo']._NON_INTERACTIVE_DURATION_S = 0.5; "
        "stream.cli.main()"
    )
    command = [sys.executable, "-c", script, "demo", "--people", "500"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert "It ends in 0.5 s, as the output is not a terminal" in result.stdout
