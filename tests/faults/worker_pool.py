"""A pool of worker processes with failpoints. It replaces killed workers, and fails on an unexpected exit."""

import json
import re
import shutil
import signal
import time

import psutil
import pytest

from tests.support.polling import wait_until

_TIMEOUT_S = 120


class WorkerPool:
    def __init__(self, cluster, size=2, *, module="tests.faults.worker", disabled_safeguard=""):
        self.cluster = cluster
        self.size = size
        self.module = module
        self.workers = []
        self._disabled_safeguard = disabled_safeguard
        self._failpoint_directory = cluster.directory / "failpoints"
        self._failpoint_directory.mkdir(exist_ok=True)
        # Of every worker that was ever started.
        self._data_directories = {}

    def start(self):
        self._start_missing_workers()
        self.wait_for_active_workers()
        return self

    def wait_until(self, predicate, description):
        """Return the first truthy result of `predicate`. Fail at once if a worker exits before that."""

        def poll_predicate():
            # Polled first, so that a worker that satisfies `predicate` and then exits is not a failure.
            exited_workers = [worker for worker in self.workers if worker.poll() is not None]
            result = predicate()
            if exited_workers and not result:
                worker = exited_workers[0]
                pytest.fail(
                    f"a worker exited with status {worker.returncode}:\n{read_worker_log(worker)[-3000:]}"
                )
            return result or False

        return wait_until(poll_predicate, description, timeout_s=_TIMEOUT_S, poll_interval_s=0.05)

    def wait_for_active_workers(self):
        """Return the workers that have started a session, once there is one."""
        return self.wait_until(self._list_active_workers, "a worker to start a session")

    def wait_until_all_active(self):
        """Call this before an outage, because a worker exits if a server is unreachable at startup."""
        self.wait_until(
            lambda: len(self._list_active_workers()) == self.size, "every worker to start a session"
        )

    def enable_failpoint(self, failpoint, action):
        (self._failpoint_directory / f"{failpoint}.{action}").unlink(missing_ok=True)
        temporary_path = self._failpoint_directory / "temporary"
        temporary_path.write_text(action)
        temporary_path.rename(self._failpoint_directory / failpoint)

    def disable_failpoint(self, failpoint):
        (self._failpoint_directory / failpoint).unlink(missing_ok=True)

    def wait_for_trigger(self, failpoint, action):
        """Return the worker that triggers `failpoint`, and what it was about to write."""
        path = self._failpoint_directory / f"{failpoint}.{action}"
        self.wait_until(path.exists, f"a worker to reach {failpoint}")
        trigger = json.loads(path.read_text())
        path.unlink()
        return next(worker for worker in self.workers if worker.pid == trigger["pid"]), trigger[
            "pending_write"
        ]

    def wait_until_passed(self, failpoint):
        """Wait until a worker passes `failpoint`, without injecting a fault."""
        self.enable_failpoint(failpoint, "pass")
        self.wait_for_trigger(failpoint, "pass")

    def add_worker(self):
        self.size += 1
        self._start_missing_workers()

    def kill_worker(self, worker, *, wipe_disk=False):
        worker.kill()
        self.replace_killed_worker(worker, wipe_disk=wipe_disk)

    def replace_killed_worker(self, worker, *, wipe_disk=False):
        assert worker.wait(_TIMEOUT_S) == -signal.SIGKILL, read_worker_log(worker)
        self.workers.remove(worker)
        if wipe_disk:
            shutil.rmtree(self._data_directories[worker])
        self._start_missing_workers()

    def stop_worker(self, worker):
        self.cluster.stop_process(worker)
        self.workers.remove(worker)
        self.size -= 1

    def resume_after_takeover(self, suspended_worker):
        """Resume `suspended_worker` as a zombie, once the other workers own every shard."""
        time.sleep(self.cluster.settings.session_timeout.total_seconds())

        def has_taken_over():
            owned_shards = {
                shard
                for worker in self.workers
                if worker is not suspended_worker
                for shards, _ in parse_sessions(read_worker_log(worker))[-1:]
                for shard in shards
            }
            return len(owned_shards) == self.cluster.settings.shards

        self.wait_until(has_taken_over, "the other workers to own every shard")
        self.resume_worker(suspended_worker)

    def resume_worker(self, worker):
        self.wait_until(
            lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED, "the worker to be suspended"
        )
        worker.send_signal(signal.SIGCONT)

    def measure_memory_bytes(self):
        return {worker: psutil.Process(worker.pid).memory_info().rss for worker in self.workers}

    def assert_healthy(self):
        """Assert that every current worker is running, and that no worker has ever logged a traceback."""
        for worker in self.workers:
            assert worker.poll() is None, read_worker_log(worker)
        for worker in self._data_directories:
            assert "Traceback" not in read_worker_log(worker), read_worker_log(worker)

    def _list_active_workers(self):
        return [worker for worker in self.workers if parse_sessions(read_worker_log(worker))]

    def _start_missing_workers(self):
        while len(self.workers) < self.size:
            directories = {self.cluster.directory / f"disk-{index}" for index in range(self.size)}
            data_directory = min(directories - {self._data_directories[worker] for worker in self.workers})
            environment = {
                "FAILPOINT_DIRECTORY": str(self._failpoint_directory),
                "DISABLED_SAFEGUARD": self._disabled_safeguard,
                "FUNNELSTREAM_DATA_DIR": str(data_directory),
            }
            worker = self.cluster.start_worker(module=self.module, environment=environment)
            self.workers.append(worker)
            self._data_directories[worker] = data_directory


def read_worker_log(worker):
    return worker.log_path.read_text()


def parse_sessions(log_text):
    """Return, for each session in `log_text`, its shards and the number of them that it restored."""
    matches = re.findall(r"working on shards ([\d,]+) of generation \d+; restored (\d+)", log_text)
    return [(set(map(int, shards.split(","))), int(restored_count)) for shards, restored_count in matches]
