"""Operate a cluster through its commands, and read its results through ordinary Kafka and CQL clients."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import yaml
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka import TopicPartition as KafkaPartition

import stream
from stream.broker import open_broker
from stream.broker.catalog_repository import find_catalog
from stream.broker.kafka.connections import build_client_options
from stream.client.progress import wait_until_stored
from stream.config.loader import load_settings
from stream.errors import FunnelstreamError
from stream.store import open_store
from stream.transforms.live_recipe import attach_live_recipe
from tests.support.polling import wait_until

PROJECT_ROOT = Path(__file__).resolve().parents[2]
# For a test that kills a worker, and so has to wait for the group to expire it.
SHORT_SESSION_TIMEOUT = "6s"

# The session timeout is long enough that a CPU stall on a busy machine does not cause a rebalance.
_DEFAULT_SETTINGS = {"shards": 4, "refit_every": "1s", "session_timeout": "30s"}
_MAX_MESSAGE_BYTES = 2**23
# Each of these polls opens connections to Kafka.
_POLL_INTERVAL_S = 0.25


class Cluster:
    """One namespace on the test servers. `settings` go in a configuration file that every command receives."""

    def __init__(self, kafka, cassandra, namespace, directory, **settings):
        self.namespace = namespace
        self.directory = directory
        self.processes = []
        self._file_numbers = itertools.count()
        self.overrides = {"kafka": kafka, "cassandra": cassandra, "namespace": namespace}
        self.configure(**_DEFAULT_SETTINGS | settings)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for process in self.processes:
            process.kill()
            process.wait()
            if any(exception_info):
                print(f"--- {process.log_path.name}\n{process.log_path.read_text()[-4000:]}")
        with suppress(FunnelstreamError):
            asyncio.run(self.broker.delete_topics(self.list_topics()))
        if "store" in vars(self):
            self.store.__exit__()

    def configure(self, **settings):
        """Add `settings` for later commands. Running processes keep their configuration file."""
        self.overrides |= settings
        self.config = self.directory / f"settings-{next(self._file_numbers)}.yaml"
        self.config.write_text(yaml.safe_dump(json.loads(json.dumps(self.overrides, default=str))))
        self.settings = attach_live_recipe(load_settings(self.config))
        self.broker = open_broker(self.settings)

    @cached_property
    def store(self):
        return open_store(self.settings)

    def get_topic_name(self, name):
        return f"{self.namespace}.{name}"

    def run_command(self, *arguments, expect_success=True, timeout_s=180):
        """Run `funnelstream` with `arguments`, assert its exit status, and return the completed process."""
        result = subprocess.run(
            self._build_command("stream", arguments),
            capture_output=True,
            text=True,
            timeout=timeout_s,
            env=self._build_environment(),
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == expect_success, result.stderr
        return result

    def start_command(self, *arguments, module="stream", environment=None):
        """Start a long-running command, and return its process. Its output goes to `process.log_path`."""
        return self.start_process(arguments[0], self._build_command(module, arguments), environment)

    def start_process(self, name, command, environment=None):
        """Start `command`, log its output under `name`, and kill it when the cluster's block exits."""
        log_path = self.directory / f"{name}-{next(self._file_numbers)}.log"
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                command,
                stdout=log_file,
                stderr=log_file,
                cwd=PROJECT_ROOT,
                env=self._build_environment() | (environment or {}),
            )
        process.log_path = log_path
        self.processes.append(process)
        return process

    def start_worker(self, **options):
        return self.start_command("worker", **options)

    def stop_process(self, process):
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0, process.log_path.read_text()

    def send_files(self, *files):
        return self.run_command("send", *files)

    def run_replay(self, *arguments):
        """Run `funnelstream replay` with `arguments`, and return its JSON result."""
        return json.loads(self.run_command("replay", "--json", *arguments).stdout)

    def produce_records(self, records, topic="signup-states", **send_options):
        """Send the raw `records` to `topic`, without keys."""
        topic_name = self.get_topic_name(topic)

        async def send_records():
            client_options = build_client_options(self.settings)
            async with AIOKafkaProducer(max_request_size=_MAX_MESSAGE_BYTES, **client_options) as producer:
                await asyncio.gather(
                    *[await producer.send(topic_name, record, **send_options) for record in records]
                )

        asyncio.run(send_records())

    def read_catalog(self):
        return asyncio.run(find_catalog(self.broker))

    def list_topics(self):
        """Return the qualified names of the topics in the cluster's namespace."""

        async def list_all_topics():
            async with self.broker.open_admin_client() as admin:
                return await admin.list_topics()

        return [name for name in asyncio.run(list_all_topics()) if name.startswith(f"{self.namespace}.")]

    def list_input_offset_ranges(self):
        """Return the retained offsets of every partition of the default input topics."""
        partitions = asyncio.run(self.broker.list_partitions(self.broker.names.default_inputs))
        return asyncio.run(self.broker.get_offset_ranges(partitions))

    def wait_until_ready(self):
        wait_until(
            lambda: self.read_catalog() is not None,
            "a worker to create the topics",
            poll_interval_s=_POLL_INTERVAL_S,
        )

    def wait_until_counted(self, timeout_s=120):
        """Wait until the store's totals include every record sent so far."""

        async def wait_for_store():
            async with asyncio.timeout(timeout_s):
                generation = (await find_catalog(self.broker)).get_generation()
                await wait_until_stored(self.broker, self.store, generation)

        self.wait_until_ready()
        wait_until(
            lambda: asyncio.run(wait_for_store()),
            "the store to include all input",
            timeout_s=timeout_s,
            poll_interval_s=_POLL_INTERVAL_S,
        )

    def get_report(self, *files, **settings):
        """Return the cluster's report, or the report of `files` under the same settings."""
        return stream.report(list(files) or None, config=self.config, **settings).to_dict()

    def count_entered(self, **settings):
        """Return how many people reached the first step of the first funnel."""
        return self.get_report(**settings)["funnels"][0]["steps"][0]["reached"]

    def consume_records(self, name):
        """Return the committed records of the topic `name`, in order within each partition."""

        async def read_topic():
            options = {"isolation_level": "read_committed", **build_client_options(self.settings)}
            async with AIOKafkaConsumer(max_partition_fetch_bytes=_MAX_MESSAGE_BYTES, **options) as consumer:
                partitions = [
                    KafkaPartition(*partition)
                    for partition in await self.broker.list_partitions([self.get_topic_name(name)])
                ]
                consumer.assign(partitions)
                await consumer.seek_to_beginning()
                records = []
                for partition, end_offset in (await consumer.end_offsets(partitions)).items():
                    while await consumer.position(partition) < end_offset:
                        records += itertools.chain(*(await consumer.getmany(timeout_ms=50)).values())
                return records

        return asyncio.run(read_topic())

    def consume_json(self, name):
        return [json.loads(record.value) for record in self.consume_records(name)]

    def read_net_transitions(self):
        """Return the unretracted transitions. Assert that none is duplicated or retracted before it is sent."""
        transitions_by_id = {}
        for transition in self.consume_json("transitions"):
            if transition["retracted"]:
                assert transitions_by_id.pop(transition["id"], None), f"{transition} retracts nothing"
            else:
                assert transition["id"] not in transitions_by_id, f"{transition} was sent twice"
                transitions_by_id[transition["id"]] = transition
        return list(transitions_by_id.values())

    def execute_cql(self, query):
        """Return the rows of `query`, in which `{keyspace}` is replaced by the cluster's keyspace."""
        return list(self.store._session.execute(query.format(keyspace=self.store.keyspace)))

    def assert_matches_files(self, *files, counter_timeout_s=40, **file_settings):
        """Assert that the totals, the net transitions and the counter tables match the report of `files`."""
        self.wait_until_counted()
        for count_mode in ("users", "journeys"):
            expected = self.get_report(*files, count=count_mode, **file_settings)
            assert get_comparable_counts(self.get_report(count=count_mode)) == get_comparable_counts(expected)
        transition_counts = Counter(
            (transition["funnel"], transition["from"] or "(entry)", transition["to"])
            for transition in self.read_net_transitions()
        )
        assert count_transition_arrivals(transition_counts) == count_report_arrivals(expected)
        step_counts = {
            (funnel["name"], position, step["name"]): step["reached"]
            for funnel in expected["funnels"]
            for position, step in enumerate(funnel["steps"], 1)
            if step["reached"]
        }

        def assert_counters_match():
            assert self._read_counters("transition_counts", "funnel, from_step, to_step") == transition_counts
            assert self._read_counters("step_counts", "funnel, position, step") == step_counts
            assert self._read_counters("conversion_rate", "company, ad, product") == build_ad_matrix(expected)

        wait_until(
            assert_counters_match, "the counter tables to match the report", timeout_s=counter_timeout_s
        )

    def _read_counters(self, table, key_columns):
        rows = self.execute_cql(f"SELECT {key_columns}, count FROM {{keyspace}}.{table}")
        return {row[:-1]: row[-1] for row in rows if row[-1]}

    def _build_command(self, module, arguments):
        return [sys.executable, "-m", module, *map(str, arguments), "--config", str(self.config)]

    def _build_environment(self):
        return os.environ | {"FUNNELSTREAM_DATA_DIR": str(self.directory / "data")}


def get_comparable_counts(report):
    """Return the sections of `report` that are guaranteed to be equal for a cluster and for files."""
    return {name: section for name, section in report.items() if name != "events"}


def count_transition_arrivals(transition_counts):
    """Return `transition_counts` summed by funnel and target."""
    arrivals = Counter()
    for (funnel, _, target), count in transition_counts.items():
        arrivals[funnel, target] += count
    return arrivals


def count_report_arrivals(report):
    """Return the nonzero counts of `report` by funnel and step, exit or timeout."""
    arrivals = Counter()
    for funnel in report["funnels"]:
        for step in funnel["steps"]:
            arrivals[funnel["name"], step["name"]] += step["reached"]
        for name, count in {"(timed out)": funnel["timed_out"], **funnel["exits"]}.items():
            arrivals[funnel["name"], name] += count
    return +arrivals


def build_ad_matrix(report):
    """Return the nonzero counters that `report` implies for the table `conversion_rate`."""
    counts = {(ad["company"], ad["ad"], "NO_PRODUCT"): ad["clicks"] for ad in report["ads"]}
    counts |= {(ad["company"], ad["ad"], ad["product"]): ad["conversions"] for ad in report["ads"]}
    return {key: count for key, count in counts.items() if count}


def encode_signup_event(user, state, timestamp="2026-01-01T00:00:00Z", **extra_fields):
    fields = {"type": "signup_state", "user_id": user, "state": state, "timestamp": timestamp}
    return json.dumps(fields | extra_fields).encode()
