"""Time each dashboard query against an embedded server that has a large history and continues to ingest.

    python -m benchmarks.queries --events 10000000

Each round sends every query once, after the aggregates have changed, so only the queries that read the broker can
be served from a cache.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import polars as pl

from stream.traffic import Traffic, encode_json_lines

QUERIES = (
    "setup",
    "report",
    "funnel",
    "funnel?segment=device=mobile&from=2026-02-01&count=journeys",
    "trend",
    "trend?every=hour&from=2026-02-27",
    "segments?by=channel",
    "waits",
    "simulate",
    "ads",
    "attribution",
    "alerts",
    "transitions",
    "person?id=user-0-1",
    "pipeline",
)
_EVENTS_PER_PERSON = 3.18
_MAX_PEOPLE_PER_COHORT = 400_000
_BATCH_SIZE = 10_000
# This share of the events is sent during the measurement, in small batches.
_LIVE_SHARE, _LIVE_BATCH_SIZE, _LIVE_INTERVAL_S = 0.01, 20, 0.1
_TAB_COUNT = 20
_LATENCY_LABEL = "from posting an event until the API shows it"


class EventSender:
    def __init__(self, client: httpx.Client) -> None:
        self._client, self._lock, self.sent_count = client, threading.Lock(), 0

    def send_events(self, events: pl.DataFrame) -> int:
        """Post `events`, retrying on status 429, and return the total number sent."""
        body, headers = encode_json_lines(events), {"Content-Type": "application/x-ndjson"}
        with self._lock:
            while (response := self._client.post("events", content=body, headers=headers)).status_code == 429:
                time.sleep(0.2)
            response.raise_for_status()
            self.sent_count += events.height
            return self.sent_count

    def wait_until_counted(self, event_count: int) -> None:
        while self._client.get("setup").json()["read"] < event_count:
            time.sleep(0.01)


def preload_events(sender: EventSender, event_count: int) -> pl.DataFrame:
    """Send about `event_count` events, and return the withheld `_LIVE_SHARE` of each cohort in time order."""
    person_count, live_frames = event_count / _EVENTS_PER_PERSON / (1 - _LIVE_SHARE), []
    cohort_count = int(np.ceil(person_count / _MAX_PEOPLE_PER_COHORT))
    for seed in range(cohort_count):
        events = Traffic(people=round(person_count / cohort_count), seed=seed).events()
        live_count = int(events.height * _LIVE_SHARE)
        for batch in events[:-live_count].iter_slices(_BATCH_SIZE):
            sender.send_events(batch)
        live_frames.append(events[-live_count:])
    sender.wait_until_counted(sender.sent_count)
    return pl.concat(live_frames).sort("timestamp")


def measure_ms(function: Callable[[], object]) -> float:
    started_s = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - started_s)


def measure_queries(client: httpx.Client, event_count: int, repeat_count: int) -> None:
    sender, stop_event = EventSender(client), threading.Event()
    started_s = time.monotonic()
    live_events = preload_events(sender, event_count)
    print(f"{sender.sent_count:,} events loaded in {time.monotonic() - started_s:.0f} s")
    print(f"sending up to {_LIVE_BATCH_SIZE / _LIVE_INTERVAL_S:.0f} more per second", flush=True)

    def send_live_events() -> None:
        # After the last event the same ones are sent again, and count as duplicates.
        while not stop_event.is_set():
            for batch in live_events.iter_slices(_LIVE_BATCH_SIZE):
                if stop_event.wait(_LIVE_INTERVAL_S):
                    return
                sender.send_events(batch)

    def send_query(query: str) -> None:
        body = {"rate_factors": {"lead": 1.1}} if query == "simulate" else None
        client.request("POST" if body else "GET", query, json=body).raise_for_status()

    def send_event_and_wait() -> None:
        sender.wait_until_counted(sender.send_events(live_events[:1]))

    with ThreadPoolExecutor(_TAB_COUNT + 1) as executor:
        live_sending = executor.submit(send_live_events)
        try:
            operations: dict[str, Callable[[], object]] = {
                query: partial(send_query, query) for query in QUERIES
            }
            operations[f"trend by week, from {_TAB_COUNT} tabs at once"] = lambda: list(
                executor.map(send_query, ["trend?every=week"] * _TAB_COUNT)
            )
            times_ms: dict[str, list[float]] = {label: [] for label in (*operations, _LATENCY_LABEL)}
            for round_index in range(1 + repeat_count):
                times_ms[_LATENCY_LABEL].append(measure_ms(send_event_and_wait))
                # Queries share some computation, so rotate which one is first after a change.
                for label in np.roll(list(operations), -round_index):
                    times_ms[label].append(measure_ms(operations[label]))
        finally:
            stop_event.set()
        live_sending.result()
    print(f"{'ms':<62}{'first':>9}{'median':>9}{'p95':>9}{'max':>9}")
    for label, (first_ms, *later_ms) in times_ms.items():
        median_ms, p95_ms = np.percentile(later_ms, [50, 95])
        print(f"{label:<62}{first_ms:>9.0f}{median_ms:>9.0f}{p95_ms:>9.0f}{max(later_ms):>9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_directory:
        flags = ["--port", "0", "--data-dir", data_directory, "--by", "device,channel"]
        command = [sys.executable, "-m", "stream", "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(
                    match[1] for line in server.stderr if (match := re.search(r"ready: open (\S+),", line))
                )
                threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
                with httpx.Client(base_url=f"{url}/api/", trust_env=False, timeout=120) as client:
                    measure_queries(client, options.events, options.repeats)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
