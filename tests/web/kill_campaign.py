"""Repeatedly kill a server with SIGKILL during ingestion: `python -m tests.web.kill_campaign --kills 50`.

Two kinds of sender run concurrently. One sends generated traffic and retries each request until it is acknowledged,
as Segment's libraries do. The others send events with no ids exactly once, so that deduplication cannot hide an event
that was counted twice.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import stream
from stream.broker import open_broker
from stream.broker.catalog_repository import read_catalog
from stream.client.progress import wait_until_stored
from stream.config.loader import load_settings
from stream.store import open_store
from stream.traffic import Traffic, encode_json_lines
from tests.support.server import ServerProcess, encode_events, extract_counts

_TRAFFIC_BATCH_SIZE = 200
_PURCHASE_BATCH_SIZE = 3
_PURCHASE_SENDER_COUNT = 3
_PURCHASE_USER_PREFIX = "once-"


def make_purchase(sequence_number):
    return {
        "type": "purchase",
        "user_id": f"{_PURCHASE_USER_PREFIX}{sequence_number}",
        "product": "once",
        "timestamp": "2026-01-02T00:00:00Z",
    }


class EventSenders:
    """The state of the senders, which persists across server restarts."""

    def __init__(self, traffic_records):
        batches = itertools.batched(traffic_records, _TRAFFIC_BATCH_SIZE, strict=False)
        self.unsent_bodies = deque(b"\n".join(batch) for batch in batches)
        # The sequence numbers of purchases. An unacknowledged purchase may or may not have been stored.
        self.acknowledged_numbers = []
        self.unacknowledged_numbers = []
        self.has_acknowledgement = threading.Event()
        self._sequence_numbers = itertools.count()

    def send_traffic(self, url, interval_s):
        """Send `unsent_bodies` until a request fails. The next call retries that request."""
        with httpx.Client(timeout=120, trust_env=False) as client:
            while self.unsent_bodies and self._try_post(client, url, self.unsent_bodies[0]):
                self.unsent_bodies.popleft()
                time.sleep(interval_s)

    def send_purchases(self, url):
        """Send new purchases until a request fails. That request is never retried."""
        with httpx.Client(timeout=120, trust_env=False) as client:
            while True:
                numbers = [next(self._sequence_numbers) for _ in range(_PURCHASE_BATCH_SIZE)]
                if not self._try_post(client, url, encode_events(map(make_purchase, numbers))):
                    self.unacknowledged_numbers += numbers
                    return
                self.acknowledged_numbers += numbers

    def _try_post(self, client, url, body):
        try:
            client.post(f"{url}/api/events", content=body).raise_for_status()
        except httpx.TransportError:
            return False
        self.has_acknowledgement.set()
        return True


async def read_input_records(settings):
    """Return all records of the input topics, once the store reflects them."""
    broker = open_broker(settings)
    generation = (await read_catalog(broker)).get_generation()
    with open_store(settings) as store:
        await asyncio.wait_for(wait_until_stored(broker, store, generation), 300)
    partitions = await broker.list_partitions(generation.inputs)
    return [record for partition in partitions for record in await broker.read_records(partition)]


def kill_during_ingestion(server, senders, delay_s):
    """Kill `server` `delay_s` after its first acknowledgement, and wait for the senders to stop."""
    senders.has_acknowledgement.clear()
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(senders.send_purchases, server.url) for _ in range(_PURCHASE_SENDER_COUNT)]
        futures.append(executor.submit(senders.send_traffic, server.url, 0.05))
        senders.has_acknowledgement.wait(120)
        time.sleep(delay_s)
        server.kill()
    for future in futures:
        future.result()


def run_kill_campaign(directory, kill_count, seed=0):
    """Assert exact counts after `kill_count` kills. Return the numbers of acknowledged purchases and traffic events."""
    rng = random.Random(seed)
    traffic_records = encode_json_lines(Traffic(people=1_000 * kill_count, seed=seed).events()).splitlines()
    senders = EventSenders(traffic_records)
    # Snapshots are frequent, so that kills interrupt them too.
    with ServerProcess(directory, environment={"FUNNELSTREAM_SNAPSHOT_EVERY": "2000"}) as server:
        for kill_index in range(kill_count):
            kill_during_ingestion(server, senders, rng.uniform(0, 2))
            if kill_index == 0:
                # The store is derived from the broker's records, so the server must rebuild it.
                (server.data_dir / "store.sqlite").unlink()
            server.start(wait_for_ready=False)
        senders.send_traffic(server.url, 0)
        input_records = asyncio.run(read_input_records(load_settings(data_dir=server.data_dir)))
        report = stream.report(data_dir=server.data_dir).to_dict()

    stored_counts = Counter(
        int(json.loads(record)["user_id"].removeprefix(_PURCHASE_USER_PREFIX))
        for record in input_records
        if f'"{_PURCHASE_USER_PREFIX}'.encode() in record
    )
    assert senders.acknowledged_numbers
    assert not senders.unsent_bodies
    assert set(stored_counts.values()) == {1}, "an event was stored twice"
    assert set(senders.acknowledged_numbers) <= stored_counts.keys(), "an acknowledged event was lost"
    assert stored_counts.keys() <= {*senders.acknowledged_numbers, *senders.unacknowledged_numbers}
    events_path = directory / "sent.jsonl"
    events_path.write_bytes(b"\n".join([*traffic_records, encode_events(map(make_purchase, stored_counts))]))
    assert extract_counts(report) == extract_counts(stream.report(events_path).to_dict())
    assert report["events"]["read"] == len(input_records)
    return len(senders.acknowledged_numbers), len(traffic_records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        purchase_count, traffic_count = run_kill_campaign(Path(directory), arguments.kills, arguments.seed)
    print(
        f"{arguments.kills} kills: {purchase_count + traffic_count:,} events acknowledged, "
        f"{purchase_count:,} with no id; the counts equal those of `report`"
    )


if __name__ == "__main__":
    main()
