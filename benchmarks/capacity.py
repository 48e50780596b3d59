"""Measure a worker's recovery time, memory and long-run stability as its history grows.

recovery: send events, let one worker count them, kill it, and start another on an empty disk.
soak:     send events at a steady rate from a fixed population, and sample the worker every 30 seconds.
"""

import argparse
import asyncio
import itertools
import re
import shutil
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.servers import ensure_server, print_progress
from stream.columnar.string_array import StringArray
from stream.protocol.records import OutputBatch
from stream.traffic import Traffic, encode_json_records
from tests.servers import Cassandra, Kafka, clear_product_environment
from tests.support.cluster import Cluster
from tests.support.polling import wait_until

COHORT_SIZE = 250_000
SAMPLE_INTERVAL_S = 30
_NEW_USER_EVENT = b'{"type":"signup_state","user_id":"new","state":"session","timestamp":"2006-01-01"}'


def read_unmapped_mb(process):
    """Return the resident memory of `process`, excluding memory-mapped files."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


@contextmanager
def sample_memory(worker):
    """Yield a list to which a thread appends the unmapped memory of `worker`, in MB."""
    samples_mb, process, stop_event = [], psutil.Process(worker.pid), threading.Event()

    def collect_samples():
        while not stop_event.wait(0.1):
            samples_mb.append(read_unmapped_mb(process))

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples_mb
    finally:
        stop_event.set()
        thread.join()


def generate_returning_traffic(event_count, person_count):
    """Yield blocks of JSON records. Each cohort repeats one week of traffic every month, up to `event_count`."""
    cohort_count = -(-person_count // COHORT_SIZE)
    week = encode_json_records(Traffic(people=person_count // cohort_count, days=7).events())
    remaining_count = event_count
    for month, cohort in itertools.product(range(240), range(cohort_count)):
        replacements = {
            "user-0-": f"user-{cohort}-",
            "anon-0-": f"anon-{cohort}-",
            "event-0-": f"event-{cohort}.{month}-",
            '"2026-01-': f'"{2006 + month // 12}-{month % 12 + 1:02}-',
        }
        yield week.head(remaining_count).str.replace_many(replacements)
        remaining_count -= len(week)
        if remaining_count <= 0:
            return


async def publish_blocks(cluster, blocks):
    """Send the records of `blocks` to the input topic, round-robin over its partitions."""
    partitions = await cluster.broker.list_partitions([cluster.get_topic_name("signup-states")])
    async with cluster.broker.open_producer() as producer:
        for block in blocks:
            records = StringArray.from_series(block)
            await producer.send_batches(
                OutputBatch(partition, records.take(np.arange(index, records.size, len(partitions))))
                for index, partition in enumerate(partitions)
            )


def get_entry_count(report):
    return report["funnels"][0]["steps"][0]["reached"]


def format_memory(samples_mb):
    return f"unmapped memory peaked at {max(samples_mb):,.0f} MB and ended at {samples_mb[-1]:,.0f} MB"


def measure_recovery(cluster, options):
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    with sample_memory(worker) as samples_mb:
        asyncio.run(publish_blocks(cluster, generate_returning_traffic(options.events, options.people)))
        cluster.wait_until_counted(timeout_s=1800)
    report = cluster.get_report()
    print(f"{report['events']['read']:,} events from {get_entry_count(report):,} people")
    print(f"first worker: {format_memory(samples_mb)}")
    worker.kill()
    worker.wait()
    shutil.rmtree(cluster.directory / "data")

    cluster.produce_records([_NEW_USER_EVENT])
    replacement, started_s = cluster.start_worker(), time.monotonic()

    def find_restore_times():
        return re.findall(r"restored .* in ([\d.]+) s", replacement.log_path.read_text())

    with sample_memory(replacement) as samples_mb:
        restore_s = float(wait_until(find_restore_times, timeout_s=600)[0])
        print(f"replacement: processing {restore_s:.1f} s after acquiring its shards")
        cluster.wait_until_counted(timeout_s=600)
    print(f"  a new event was in Cassandra {time.monotonic() - started_s:.1f} s after launch")
    print(f"  {format_memory(samples_mb)}")
    expected, actual = get_entry_count(report) + 1, get_entry_count(cluster.get_report())
    if actual != expected:
        raise SystemExit(f"the replacement worker counted {actual:,} people; expected {expected:,}")


def run_soak_test(cluster, options):
    cluster.configure(window="2m", lookback="2m")
    process = psutil.Process(cluster.start_worker().pid)
    cluster.wait_until_ready()
    events, samples = Traffic(people=100_000).events(), []

    def generate_blocks():
        started_s = time.monotonic()
        for second in range(60 * options.minutes + 1):
            time.sleep(max(0, started_s + second - time.monotonic()))
            if second % SAMPLE_INTERVAL_S == 0:
                samples.append((second, read_unmapped_mb(process), process.num_fds(), process.num_threads()))
                print_progress("{:5} s {:6.0f} MB {:4} open files {:3} threads".format(*samples[-1]))
            block = events.slice(second * options.rate % (events.height - options.rate), options.rate)
            yield encode_json_records(
                block.with_columns(pl.col("event_id") + f".{second}", timestamp=time.time())
            )

    asyncio.run(publish_blocks(cluster, generate_blocks()))
    cluster.wait_until_counted()
    print(f"{cluster.get_report()['events']['read']:,} events in {options.minutes} minutes")
    for label, third in zip(("first", "middle", "last"), np.array_split(np.array(samples), 3), strict=True):
        _, memory_mb, file_count, thread_count = np.median(third, axis=0)
        print(
            f"{label} third: {memory_mb:.0f} MB unmapped, {file_count:.0f} open files, {thread_count:.0f} threads"
        )


SCENARIOS = {"recovery": measure_recovery, "soak": run_soak_test}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--people", type=int, default=2_000_000)
    parser.add_argument("--minutes", type=int, default=15)
    parser.add_argument("--rate", type=int, default=5_000, help="events per second in the soak test")
    options = parser.parse_args()
    clear_product_environment()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="funnelstream-bench-")))
        kafka, cassandra = (
            ensure_server(server_class, directory, stack) for server_class in (Kafka, Cassandra)
        )
        settings = {"by": "device", "shards": 8, "refit_every": "10s", "session_timeout": "10s"}
        cluster = Cluster(kafka, cassandra, f"bench_{uuid.uuid4().hex[:12]}", directory, **settings)
        SCENARIOS[options.scenario](stack.enter_context(cluster), options)


if __name__ == "__main__":
    main()
