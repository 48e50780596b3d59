"""Generate traffic during a fault campaign, and assert that each record was counted exactly once."""

import asyncio
import itertools
import json
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
from aiokafka import AIOKafkaProducer

from stream.analytics.loading import aggregate_files
from stream.broker.kafka.connections import build_client_options
from stream.engine.transitions import TransitionCollector
from stream.protocol.topics import DEFAULT_INPUTS
from stream.protocol.transition_json import TransitionSerializer
from stream.traffic import Traffic, encode_json_records

RULES = {"by": "device,channel", "exits": "cancelled", "window": "3d"}
_DAYS_PER_PERIOD = 20
_RECORDS_PER_BATCH = 40
_BATCH_INTERVAL_S = 0.2


def generate_records(seed):
    """Yield records without end. Some have no event id and some are invalid, so a duplicate read is visible."""
    rng = random.Random(seed)
    for period in itertools.count():
        start = datetime(2015, 1, 1, tzinfo=UTC) + timedelta(days=_DAYS_PER_PERIOD * period)
        traffic = Traffic(
            2_000, _DAYS_PER_PERIOD, start, 1_000 * seed + period, exit_state="cancelled", late_share=0.2
        )
        events = map(json.loads, encode_json_records(traffic.events()))
        for event in _add_aliases(_add_lines_and_refunds(events, rng), rng):
            sample = rng.random()
            if sample < 0.3:
                del event["event_id"]
            elif sample < 0.32:
                event["timestamp"] = "soon"
            yield json.dumps(event).encode()


def _add_lines_and_refunds(events, rng):
    """Yield `events`, with some sessions marked as visits, and more lines and refunds around some purchases."""
    for event in events:
        if event.get("state") == "session" and rng.random() < 0.2:
            event |= {"is_touch": True, "channel": "organic"}
        if event["type"] != "purchase":
            yield event
            continue
        variants = [
            {"line": 2},
            {"product": "Support", "value": 9.5},
            {"value": -5},
            {"value": -2.5, "order_id": None},
            {"is_refund": True, "product": "(none)", "value": None},
        ]
        order_events = [event]
        for i, fields in enumerate(rng.sample(variants, rng.randrange(4))):
            time = datetime.fromisoformat(event["timestamp"]) + timedelta(minutes=rng.choice([0, 1, 600]))
            order_events.append(
                event | fields | {"event_id": f"{event['event_id']}-{i}", "timestamp": time.isoformat()}
            )
        yield from rng.sample(order_events, len(order_events))


def _add_aliases(events, rng):
    """Yield `events`, with aliases that join small groups of user and anonymous ids in chains, stars and cycles."""
    group = []
    for event in events:
        # The caller modifies the event.
        yield dict(event)
        if rng.random() < 0.05:
            group = group if rng.random() < 0.8 else []
            group.append(event.get("user_id") or event["anonymous_id"])
            for i in range(rng.randint(1, 2)):
                previous_id, user_id = rng.sample([group[-1], rng.choice(group)], 2)
                yield {
                    "type": "alias",
                    "event_id": f"{event['event_id']}-alias-{i}",
                    "timestamp": event["timestamp"],
                    "previous_id": previous_id,
                    "user_id": user_id,
                }


def has_invalid_timestamp(record):
    return b'"soon"' in record


class LoadGenerator:
    """A context manager that sends records without keys to random input topics, from a thread."""

    def __init__(self, cluster, seed):
        self._cluster = cluster
        self._seed = seed
        self._is_stopped = False
        self._executor = ThreadPoolExecutor(1)

    def __enter__(self):
        self._send_future = self._executor.submit(asyncio.run, self._send_records())
        return self

    def __exit__(self, *exception_info):
        self._is_stopped = True
        self._executor.shutdown(wait=False)
        if not any(exception_info):
            self._send_future.result(120)

    async def _send_records(self):
        records, rng = generate_records(self._seed), random.Random(self._seed)
        options = {"enable_idempotence": True, "request_timeout_ms": 300_000}
        async with AIOKafkaProducer(**options, **build_client_options(self._cluster.settings)) as producer:
            while not self._is_stopped:
                deliveries = [
                    await producer.send(self._cluster.get_topic_name(rng.choice(DEFAULT_INPUTS)), record)
                    for record in itertools.islice(records, _RECORDS_PER_BATCH)
                ]
                await asyncio.gather(*deliveries, asyncio.sleep(_BATCH_INTERVAL_S))


def assert_exact(cluster, is_invalid=has_invalid_timestamp):
    """Assert that every result of `cluster` matches a file run on its input topics. Return the record count."""
    input_records = [record for name in DEFAULT_INPUTS for record in cluster.consume_records(name)]
    input_path = cluster.directory / "inputs.jsonl"
    input_path.write_bytes(b"".join(record.value + b"\n" for record in input_records))
    invalid_origins = Counter(
        (record.topic, record.partition, record.offset)
        for record in input_records
        if is_invalid(record.value)
    )
    cluster.wait_until_counted()

    event_counts = cluster.get_report()["events"]
    assert (event_counts["read"], event_counts["rejected"]) == (len(input_records), len(invalid_origins)), (
        f"{event_counts} after {len(input_records)} records, {len(invalid_origins)} of them invalid"
    )
    assert invalid_origins == Counter(
        (dead_letter["topic"], dead_letter["partition"], dead_letter["offset"])
        for dead_letter in cluster.consume_json("dead-letters")
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        cluster.assert_matches_files(input_path)
    transitions_by_id = {transition["id"]: transition for transition in cluster.read_net_transitions()}
    assert transitions_by_id == _compute_expected_transitions(input_path, cluster)
    return len(input_records)


def _compute_expected_transitions(input_path, cluster):
    rules = cluster.settings.rules
    shard = aggregate_files(input_path, rules).shard
    collector = TransitionCollector(shard)
    serializer = TransitionSerializer(rules, cluster.read_catalog().live_number)
    shard.emit_current_state(np.flatnonzero(shard.history.people["length"]), collector)
    transitions = (
        json.loads(record)
        for batch in collector.take_batches()
        for record in serializer.serialize(batch).values.to_bytes()
    )
    return {transition["id"]: transition for transition in transitions}
