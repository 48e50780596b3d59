"""The faults, and a campaign that injects them under load. Each fault returns only once it has taken effect."""

import itertools
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tests.faults.load import RULES, LoadGenerator, assert_exact
from tests.faults.worker_pool import WorkerPool, read_worker_log
from tests.servers import Cassandra, Kafka
from tests.support.polling import wait_until

SETTINGS = {**RULES, "snapshot_every": 50, "refit_every": "1h"}
# Without rate limiting, the client libraries log thousands of lines in the shortest outage.
_MAX_OUTAGE_LOG_LINES = 500
_MAX_OUTAGE_MEMORY_GROWTH_BYTES = 150 * 2**20


class ShortSessionKafka(Kafka):
    """A broker that allows a short session timeout, since a campaign spends most of its time waiting for it."""

    SESSION_TIMEOUT = "3s"

    def _build_settings(self):
        return super()._build_settings() | {"group.min.session.timeout.ms": 1_000}


@contextmanager
def start_dedicated_servers(directory):
    """Yield a Kafka and a Cassandra server, by name, that a campaign may kill."""
    servers = {
        "Kafka": ShortSessionKafka(directory / "kafka"),
        "Cassandra": Cassandra(directory / "cassandra"),
    }
    with ExitStack() as stack:
        for server in servers.values():
            stack.callback(server.kill)
            server.launch()
        yield {name: server.wait_until_ready() for name, server in servers.items()}


@dataclass
class FaultContext:
    pool: WorkerPool
    servers: dict
    rng: random.Random
    max_outage_s: float

    def choose_worker(self):
        """Return a random active worker, after a random delay."""
        time.sleep(self.rng.random())
        return self.rng.choice(self.pool.wait_for_active_workers())


def inject_at_failpoint(failpoint, action, context):
    pool = context.pool
    pool.wait_for_active_workers()
    pool.enable_failpoint(failpoint, action)
    if failpoint.startswith(("claim", "fence")):
        # A failed commit makes its worker acquire its shards again.
        pool.enable_failpoint("route.before", "time out")
    worker, pending_write = pool.wait_for_trigger(failpoint, action)
    pool.disable_failpoint("route.before")
    if action == "kill":
        pool.replace_killed_worker(worker)
    elif action == "freeze":
        pool.resume_after_takeover(worker)
    elif action == "land late":
        # By then the worker has reread the counters and compensated for the missing increment.
        time.sleep(context.rng.uniform(3, 4))
        pool.cluster.store.increment_counters({tuple(key): amount for key, amount in pending_write})


def kill_worker(context, *, wipe_disk=False):
    context.pool.kill_worker(context.choose_worker(), wipe_disk=wipe_disk)


def suspend_worker(context):
    worker = context.choose_worker()
    worker.send_signal(signal.SIGSTOP)
    context.pool.resume_after_takeover(worker)


def add_and_stop_worker(context):
    context.pool.add_worker()
    context.pool.wait_until_all_active()
    context.pool.stop_worker(context.choose_worker())


def stop_worker_during_kafka_outage(context):
    pool, kafka = context.pool, context.servers["Kafka"]
    worker = context.choose_worker()
    pool.wait_until_all_active()
    kafka.suspend()
    pool.stop_worker(worker)
    kafka.resume()
    # A broker that has missed its heartbeats is fenced when it resumes, and briefly lists no brokers.
    time.sleep(1)
    wait_until(lambda: pool.cluster.read_catalog() is not None, "Kafka to serve the catalog again")
    pool.add_worker()


def inject_outage(server_name, begin_outage, end_outage, context):
    """Keep `server_name` down until a worker has logged a warning about it, and for a random time after that."""
    pool, server = context.pool, context.servers[server_name]
    pool.wait_until_all_active()
    log_lengths = {worker: len(read_worker_log(worker)) for worker in pool.workers}
    initial_memory_bytes = pool.measure_memory_bytes()

    def read_new_lines():
        return [read_worker_log(worker)[length:].splitlines() for worker, length in log_lengths.items()]

    begin_outage(server)
    pool.wait_until(
        lambda: any(
            "WARNING stream" in line and server_name in line for line in itertools.chain(*read_new_lines())
        ),
        f"a warning about {server_name}",
    )
    time.sleep(context.rng.uniform(0.5, 1) * context.max_outage_s)
    end_outage(server)
    for lines in read_new_lines():
        assert len(lines) < _MAX_OUTAGE_LOG_LINES, "\n".join(lines)
    for worker, memory_bytes in pool.measure_memory_bytes().items():
        assert memory_bytes < initial_memory_bytes[worker] + _MAX_OUTAGE_MEMORY_GROWTH_BYTES
    pool.wait_until_passed("rows.after")
    wait_until(
        lambda: not pool.cluster.store.find_missing_tables(), "the test's Cassandra client to reconnect"
    )


_TRANSACTION_FAILPOINTS = itertools.product(
    ("claim", "route", "track", "snapshot"), ("before", "inside", "after")
)
_WRITE_FAILPOINTS = itertools.product(("fence", "trim", "rows", "counters"), ("before", "after"))
_FAILPOINTS_BY_ACTION = {
    "kill": [".".join(failpoint) for failpoint in (*_TRANSACTION_FAILPOINTS, *_WRITE_FAILPOINTS)],
    "freeze": [
        *("fence.before", "claim.before", "claim.inside", "route.before", "route.inside"),
        *("track.before", "track.inside", "trim.before", "counters.before"),
    ],
    "time out": [
        *("claim.after", "route.inside", "route.after", "track.inside", "track.after", "snapshot.after"),
        *("counters.before", "counters.after"),
    ],
    "land late": ["counters.before"],
}
FAULTS = {
    **{
        f"{action} at {failpoint}": partial(inject_at_failpoint, failpoint, action)
        for action, failpoints in _FAILPOINTS_BY_ACTION.items()
        for failpoint in failpoints
    },
    "kill at random": kill_worker,
    "kill and wipe the disk": partial(kill_worker, wipe_disk=True),
    "freeze at random": suspend_worker,
    "add a worker and stop one": add_and_stop_worker,
    "stop a worker while Kafka is frozen": stop_worker_during_kafka_outage,
    "restart Kafka": partial(inject_outage, "Kafka", Kafka.kill, Kafka.start),
    "freeze Kafka": partial(inject_outage, "Kafka", Kafka.suspend, Kafka.resume),
    "restart Cassandra": partial(inject_outage, "Cassandra", Cassandra.kill, Cassandra.start),
    "freeze Cassandra": partial(inject_outage, "Cassandra", Cassandra.suspend, Cassandra.resume),
}


def generate_fault_sequence(rng):
    """Yield random permutations of all fault names, without end."""
    while True:
        yield from rng.sample(list(FAULTS), len(FAULTS))


def run_campaign(
    cluster,
    fault_names,
    seed,
    servers=None,
    *,
    disabled_safeguard="",
    max_outage_s=3,
    on_fault=lambda name: None,
):
    """Inject `fault_names` in order under load, and assert that every result is exact.

    Return the number of injections of each fault, and the number of records sent.
    """
    pool = WorkerPool(cluster, disabled_safeguard=disabled_safeguard).start()
    context, fault_counts = FaultContext(pool, servers, random.Random(seed), max_outage_s), Counter()
    with LoadGenerator(cluster, seed):
        # Before the first snapshot, a fault has little state to corrupt.
        pool.wait_until_passed("snapshot.after")
        for name in fault_names:
            FAULTS[name](context)
            fault_counts[name] += 1
            on_fault(name)
    record_count = assert_exact(cluster)
    pool.assert_healthy()
    return fault_counts, record_count
