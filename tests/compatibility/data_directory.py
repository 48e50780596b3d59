"""The data directory in `v1/`, and a client that uses only the public interfaces.

Release c16c75c wrote the directory: `serve` with `settings.yaml` took `events.jsonl`, and then forgot one user with
`--keep-counts` and one without. `report.json` is its `report --json`, and `report-continued.json` the same after
it also took `more-events.jsonl`. Half of the events have no `event_id`, so reading an input twice changes the counts.
"""

import json
import re
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import httpx

V1_DIRECTORY = Path(__file__).parent / "v1"
SETTINGS_PATH = V1_DIRECTORY / "settings.yaml"


def extract_data_directory(parent_directory):
    with tarfile.open(V1_DIRECTORY / "data.tar.xz") as archive:
        archive.extractall(parent_directory)
    return parent_directory / "data"


def run_json_command(*arguments):
    """Return the JSON documents that the command prints."""
    command = [sys.executable, "-m", "stream", *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout, process.stderr
    if process.stdout.startswith(("{\n", "[\n")):
        return [json.loads(process.stdout)]
    return [json.loads(line) for line in process.stdout.splitlines()]


@contextmanager
def run_server(data_directory):
    """Yield an HTTP client of `serve` on `data_directory`."""
    command = [sys.executable, "-m", "stream", "serve", "--port", "0", "--config", SETTINGS_PATH]
    with subprocess.Popen(
        [*command, "--data-dir", data_directory], stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = ""
            while not (match := re.search(r"ready: open (http://[\d.]+:\d+)", output)):
                line = process.stdout.readline()
                assert line, output
                output += line
            with httpx.Client(base_url=match[1], timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.communicate()
