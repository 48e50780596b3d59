"""The `funnelstream` command, patched with a failpoint around each commit and write. The product has no hooks.

A failpoint, such as `track.inside`, is enabled by a file of that name in FAILPOINT_DIRECTORY. The first worker to
reach it renames the file and performs the action that the file contains. DISABLED_SAFEGUARD names a safeguard to
patch out.
"""

import json
import os
import signal
from contextvars import ContextVar
from pathlib import Path

from aiokafka import AIOKafkaProducer

from stream.agents import session
from stream.agents.leader.counter_reconciler import CounterReconciler
from stream.agents.session import WorkerSession
from stream.agents.track import aggregate_publisher
from stream.agents.track import service as track_service
from stream.broker import fencing
from stream.broker.kafka.broker import KafkaBroker
from stream.cli import main
from stream.errors import ServerError
from stream.store.cassandra import CassandraStore

# The prefixes of the failpoints that the current task's transaction passes.
_transaction_kinds = ContextVar("transaction_kinds", default=("claim",))
_unpatched_commit = WorkerSession.commit


def patch_attribute(target, name, value):
    """Set an existing attribute. After a rename, a plain assignment would succeed and have no effect."""
    if not hasattr(target, name):
        raise AttributeError(f"cannot patch {name!r}: {target!r} has no such attribute")
    setattr(target, name, value)


def wrap_function(target, name):
    """Return a decorator that replaces `target.name` with a wrapper, whose first argument is the original."""

    def install_wrapper(wrapper):
        original = getattr(target, name)
        patch_attribute(target, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install_wrapper


def trigger_failpoint(failpoint, pending_write=None):
    """Return the action of `failpoint`, or None if it is disabled. "kill" and "freeze" signal this process."""
    path = Path(os.environ["FAILPOINT_DIRECTORY"]) / failpoint
    claimed_path = path.with_name(f"claimed-{os.getpid()}-{failpoint}")
    try:
        path.rename(claimed_path)
    except FileNotFoundError:
        return None
    action = claimed_path.read_text()
    claimed_path.write_text(json.dumps({"pid": os.getpid(), "pending_write": pending_write}))
    claimed_path.rename(path.with_name(f"{failpoint}.{action}"))
    if action in ("kill", "freeze"):
        signal.raise_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    return action


def trigger_transaction_failpoints(phase):
    if "time out" in [trigger_failpoint(f"{kind}.{phase}") for kind in _transaction_kinds.get()]:
        raise TimeoutError


def install_failpoints():
    @wrap_function(WorkerSession, "commit")
    async def _(commit, self, stage, outputs, *args):
        outputs = list(outputs)
        snapshot_topic = self.context.get_internal_partition("snapshots", 0).topic
        has_snapshot = any(output.topic_partition.topic == snapshot_topic for output in outputs)
        _transaction_kinds.set((stage, "snapshot") if has_snapshot else (stage,))
        return await commit(self, stage, outputs, *args)

    @wrap_function(track_service, "migrate_transitions")
    async def _(migrate_transitions, *args):
        _transaction_kinds.set(("migration",))
        await migrate_transitions(*args)

    @wrap_function(AIOKafkaProducer, "begin_transaction")
    async def _(begin_transaction, self):
        trigger_transaction_failpoints("before")
        await begin_transaction(self)

    @wrap_function(AIOKafkaProducer, "commit_transaction")
    async def _(commit_transaction, self):
        trigger_transaction_failpoints("inside")
        await commit_transaction(self)
        trigger_transaction_failpoints("after")

    @wrap_function(fencing, "fence_session")
    async def _(fence_session, *args):
        trigger_failpoint("fence.before")
        await fence_session(*args)
        trigger_failpoint("fence.after")

    @wrap_function(KafkaBroker, "trim_partitions")
    async def _(trim_partitions, self, start_offsets):
        if start_offsets:
            trigger_failpoint("trim.before")
            await trim_partitions(self, start_offsets)
            trigger_failpoint("trim.after")

    @wrap_function(CassandraStore, "write_rows")
    def _(write_rows, *args, **kwargs):
        trigger_failpoint("rows.before")
        write_rows(*args, **kwargs)
        trigger_failpoint("rows.after")

    @wrap_function(CassandraStore, "increment_counters")
    def _(increment_counters, self, increments):
        if not increments:
            return
        # The campaign sends the late increment, because this worker may have exited by then.
        if trigger_failpoint("counters.before", list(increments.items())) in ("time out", "land late"):
            raise ServerError("cannot write to Cassandra: timed out")
        increment_counters(self, increments)
        if trigger_failpoint("counters.after") == "time out":
            raise ServerError("cannot write to Cassandra: timed out")


def disable_fencing():
    @wrap_function(fencing, "fence_session")
    async def _(*_):
        pass


def disable_atomic_checkpoints():
    """Commit outputs and checkpoints separately. Only the first has failpoints, so `after` is between them."""

    @wrap_function(WorkerSession, "commit")
    async def _(commit, self, stage, outputs, *args):
        outputs = list(outputs)
        first_offsets = await commit(self, stage, outputs, {}) if outputs else {}
        _transaction_kinds.set(())
        return first_offsets | await _unpatched_commit(self, stage, [], *args)


def disable_counter_checks():
    """Resend an increment that timed out, and never verify the result."""
    patch_attribute(CounterReconciler, "_verify_recent_partitions", lambda self: None)

    @wrap_function(CassandraStore, "increment_counters")
    def _(increment_counters, self, increments):
        try:
            increment_counters(self, increments)
        except ServerError:
            increment_counters(self, increments)


SAFEGUARDS = {
    "fencing": disable_fencing,
    "atomic-checkpoints": disable_atomic_checkpoints,
    "counter-checks": disable_counter_checks,
}


def run_patched_worker():
    # With the default values, few sessions of a campaign would last until their first trim.
    patch_attribute(session, "_TRIM_INTERVAL_S", 1)
    patch_attribute(aggregate_publisher, "_MIN_BUDGET_BYTES", 0)
    install_failpoints()
    if safeguard := os.environ.get("DISABLED_SAFEGUARD"):
        SAFEGUARDS[safeguard]()
    main()


if __name__ == "__main__":
    run_patched_worker()
