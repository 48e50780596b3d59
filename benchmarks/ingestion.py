"""Measure the ingestion throughput and latency of `funnelstream serve` on a data directory.

Each throughput stage sends generated traffic as fast as it is acknowledged, and is timed until the last event is
visible in the API, so a backlog does not inflate the rate. Latency is measured separately under a steady load: to
`/api/setup`, which only reads the stored aggregates, and to `/api/report`, which also computes a forecast.
"""

import argparse
import asyncio
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
import uvloop

from stream.traffic import Traffic, encode_json_records
from tests.support.server import ServerProcess

_EVENTS_PER_PERSON = 3
_POLL_INTERVAL_S = 0.05
_LATENCY_CONNECTION_COUNT = 64


class IngestRequest(NamedTuple):
    request_line: bytes
    body: bytes
    event_count: int


class HttpConnection:
    """A minimal HTTP/1.1 client. A full client would use more CPU than the server does."""

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port):
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def send_request(self, request_line, body=b""):
        """Return the response body. Retry on status 429, and exit on any other status except 200."""
        while True:
            self._writer.write(
                b"%s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s"
                % (request_line, len(body), body)
            )
            headers = await self._reader.readuntil(b"\r\n\r\n")
            content_length = int(headers.partition(b"content-length: ")[2].partition(b"\r")[0])
            status, response_body = headers[9:12], await self._reader.readexactly(content_length)
            if status == b"200":
                return response_body
            if status != b"429":
                raise SystemExit(f"the server returned status {status.decode()}: {response_body.decode()}")
            await asyncio.sleep(0.1)

    async def fetch_event_count(self, path="/api/setup"):
        """Return the number of events that `path` reports as read. Exit if any was rejected."""
        document = json.loads(await self.send_request(b"GET " + path.encode()))
        counts = document.get("events", document)
        if counts["rejected"]:
            raise SystemExit(f"the server rejected {counts['rejected']} events")
        return counts["read"]


class HttpLoadGenerator:
    def __init__(self, server):
        self._port = server.port
        self._process = psutil.Process(server.process.pid)
        self._seeds = itertools.count()
        self._sent_count = 0

    def build_requests(self, event_count, batch_size, *, is_segment=False):
        """Return requests for about `event_count` new events, in the native format or in Segment's."""
        events = Traffic(people=event_count // _EVENTS_PER_PERSON + 1, seed=next(self._seeds)).events()
        records = _encode_segment_messages(events) if is_segment else encode_json_records(events)
        batches = itertools.batched(records.cast(pl.Binary).to_list(), batch_size, strict=False)
        if is_segment:
            return [
                IngestRequest(b"POST /v1/batch", b'{"batch":[%s]}' % b",".join(batch), len(batch))
                for batch in batches
            ]
        return [IngestRequest(b"POST /api/events", b"\n".join(batch), len(batch)) for batch in batches]

    async def measure_throughput(self, requests, connection_count):
        """Send `requests` at the maximum rate, and return a line that describes the throughput."""
        unsent_requests, event_count = iter(requests), sum(request.event_count for request in requests)

        async def send_requests(connection):
            for request in unsent_requests:
                await connection.send_request(request.request_line, request.body)

        connections = [await HttpConnection.open(self._port) for _ in range(connection_count)]
        started_s, start_cpu_s = time.monotonic(), self._read_cpu_s()
        await asyncio.gather(*map(send_requests, connections))
        acknowledged_s = time.monotonic() - started_s
        self._sent_count += event_count
        while await connections[0].fetch_event_count() < self._sent_count:  # noqa: ASYNC110
            await asyncio.sleep(4 * _POLL_INTERVAL_S)
        counted_s, cpu_s = time.monotonic() - started_s, self._read_cpu_s() - start_cpu_s
        return (
            f"{event_count:,} events, {event_count / acknowledged_s:,.0f}/s acknowledged, "
            f"{event_count / counted_s:,.0f}/s counted, {1e6 * cpu_s / event_count:.1f} us of server CPU per event"
        )

    async def measure_latency(self, requests, events_per_s, path):
        """Return a line that describes the time from a request's scheduled send until `path` includes its events."""
        poller, *senders = [
            await HttpConnection.open(self._port) for _ in range(1 + _LATENCY_CONNECTION_COUNT)
        ]
        cumulative_counts = self._sent_count + np.cumsum([request.event_count for request in requests])
        due_times_s = time.monotonic() + (cumulative_counts - cumulative_counts[0]) / events_per_s
        schedule = zip(requests, due_times_s, strict=True)

        async def send_requests(connection):
            for request, due_s in schedule:
                await asyncio.sleep(due_s - time.monotonic())
                await connection.send_request(request.request_line, request.body)

        async def poll_event_counts():
            samples = []
            while not samples or samples[-1][0] < cumulative_counts[-1]:
                await asyncio.sleep(_POLL_INTERVAL_S)
                samples.append((await poller.fetch_event_count(path), time.monotonic()))
            return np.array(samples).T

        (polled_counts, poll_times_s), *_ = await asyncio.gather(
            poll_event_counts(), *map(send_requests, senders)
        )
        self._sent_count = cumulative_counts[-1]
        latencies_s = poll_times_s[polled_counts.searchsorted(cumulative_counts)] - due_times_s
        median_s, p99_s = np.quantile(latencies_s, [0.5, 0.99])
        return f"at {events_per_s:,} events/s, median {median_s:.2f} s, p99 {p99_s:.2f} s"

    def _read_cpu_s(self):
        return sum(self._process.cpu_times()[:2])


def _encode_segment_messages(events):
    event_name = pl.coalesce(
        "state", pl.when(pl.col("type") == "purchase").then(pl.lit("Order Completed")), "type"
    )
    message = pl.struct(
        type=pl.lit("track"),
        event=event_name,
        messageId="event_id",
        userId="user_id",
        anonymousId="anonymous_id",
        timestamp="timestamp",
        properties=pl.struct("device", "product", "value", "order_id"),
    )
    return events.select(message.struct.json_encode()).to_series()


async def measure_server(server, options):
    load = HttpLoadGenerator(server)
    # The first events load or compile the kernels.
    warm_up_requests = load.build_requests(20_000, 1_000) + load.build_requests(2_000, 1_000, is_segment=True)
    await load.measure_throughput(warm_up_requests, 2)
    for path in ("/api/setup", "/api/report"):
        requests = load.build_requests(options.rate * options.seconds, max(1, options.rate // 100))
        print(f"latency to {path}:", await load.measure_latency(requests, options.rate, path), flush=True)
    requests = load.build_requests(options.singles, 1)
    print("single events, 64 connections:", await load.measure_throughput(requests, 64), flush=True)
    requests = load.build_requests(options.events, 1_000)
    print("batches of 1,000:", await load.measure_throughput(requests, 8), flush=True)
    requests = load.build_requests(options.events // 3, 1_000, is_segment=True)
    print("Segment batches of 1,000:", await load.measure_throughput(requests, 8), flush=True)
    size_bytes = sum(path.stat().st_size for path in server.data_dir.glob("*.sqlite"))
    print(f"data directory: {size_bytes / 2**20:,.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000, help="events to send in batches")
    parser.add_argument("--singles", type=int, default=60_000, help="events to send one per request")
    parser.add_argument(
        "--rate", type=int, default=10_000, help="events per second while latency is measured"
    )
    parser.add_argument("--seconds", type=int, default=15, help="duration of each latency measurement")
    parser.add_argument(
        "--directory", help="a directory on the disk to test (default: the temporary directory)"
    )
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        ServerProcess(Path(directory)) as server,
    ):
        uvloop.run(measure_server(server, options))


if __name__ == "__main__":
    main()
