"""Time `send`, a live worker that drains the sent events, and a replay of them, each from launch to exit.

python -m benchmarks.replay --kafka HOST:PORT --cassandra HOST:PORT [--events N]
"""

import argparse
import json
import resource
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import BenchmarkError
from benchmarks.workloads import generate_usual
from stream.traffic import encode_json_lines
from tests.support.cluster import Cluster

_WARM_UP_EVENTS = 10_000


@contextmanager
def _record_times(times_s, label):
    """Set `times_s[label]` to the block's (wall, CPU) time. Only child processes that it has reaped are counted."""
    started_s, start_cpu_s = time.monotonic(), _read_children_cpu_s()
    yield
    times_s[label] = (time.monotonic() - started_s, _read_children_cpu_s() - start_cpu_s)


def _read_children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_round(kafka, cassandra, event_count):
    times_s = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(kafka, cassandra, f"bench_{uuid.uuid4().hex[:12]}", Path(directory)) as cluster,
    ):
        cluster.configure(shards=8, by="device", refit_every="10s", session_timeout="10s")
        path = Path(directory, "events.jsonl")
        path.write_bytes(encode_json_lines(generate_usual(event_count).events))
        # Exclude table creation from the worker's time.
        cluster.store.create_missing_tables()
        with _record_times(times_s, "send"):
            cluster.run_command("send", path, timeout_s=3600)
        with _record_times(times_s, "live worker"):
            worker = cluster.start_worker()
            cluster.wait_until_counted(timeout_s=3600)
            cluster.stop_process(worker)
        with _record_times(times_s, "replay"):
            result = cluster.run_command("replay", "--json", timeout_s=3600)
        cluster.execute_cql("DROP KEYSPACE {keyspace}")
    if differences := json.loads(result.stdout)["differences"]:
        raise BenchmarkError(f"the replay differs from the live run: {differences}")
    return times_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kafka", required=True)
    parser.add_argument("--cassandra", required=True)
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    _run_round(options.kafka, options.cassandra, _WARM_UP_EVENTS)
    print(f"{options.events:,} events\n\n| Program | Wall s | CPU s |\n|---|---|---|")
    for label, (wall_s, cpu_s) in _run_round(options.kafka, options.cassandra, options.events).items():
        print(f"| {label} | {wall_s:.1f} | {cpu_s:.1f} |")


if __name__ == "__main__":
    main()
