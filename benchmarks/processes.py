"""Run a program's processes, and sample their CPU and memory usage."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
_STOP_TIMEOUT_S = 30
# Listing a process's children scans the whole process table.
_CHILD_SCAN_INTERVAL_S = 2


class ProcessGroup:
    """The `launched` processes and their descendants, whose output goes to `log_path`."""

    def __init__(self, log_path):
        self.launched, self._log_path = [], log_path
        self._members, self._last_scan_s = [], 0
        self.peak_bytes = self.peak_unmapped_bytes = 0

    def sample_usage(self):
        """Update the memory peaks, and return the cumulative CPU seconds."""
        if time.monotonic() - self._last_scan_s > _CHILD_SCAN_INTERVAL_S:
            children = [child for process in self.launched for child in process.children(recursive=True)]
            self._members, self._last_scan_s = self.launched + children, time.monotonic()
        cpu_s = resident_bytes = unmapped_bytes = 0
        for process in self._members:
            with suppress(psutil.NoSuchProcess):
                times, memory = process.cpu_times(), process.memory_info()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                resident_bytes += memory.rss
                # Only Linux reports mapped memory.
                unmapped_bytes += memory.rss - getattr(memory, "shared", 0)
        self.peak_bytes = max(self.peak_bytes, resident_bytes)
        self.peak_unmapped_bytes = max(self.peak_unmapped_bytes, unmapped_bytes)
        return cpu_s

    def get_exit_statuses(self):
        return [process.returncode for process in self.launched if process.poll() is not None]

    def read_log_tail(self):
        """Return the end of the log, without Java stack frames, which would displace the error messages."""
        lines = self._log_path.read_text(errors="replace").splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("\tat "))[-3_000:]

    def stop(self, timeout_s=_STOP_TIMEOUT_S):
        """Terminate the launched processes, and kill those that are still running after `timeout_s`."""
        running = [process for process in self.launched if process.poll() is None]
        for process in running:
            process.terminate()
        for process in psutil.wait_procs(running, timeout_s)[1]:
            process.kill()
            process.wait()


@contextmanager
def run_processes(commands, variables, log_path):
    """Yield a `ProcessGroup` of `commands`, with the extra environment `variables`. Kill it on exit."""
    processes = ProcessGroup(log_path)
    try:
        with log_path.open("wb") as log_file:
            for command in commands:
                processes.launched.append(
                    psutil.Popen(
                        command, cwd=ROOT, env=os.environ | variables, stdout=log_file, stderr=log_file
                    )
                )
        yield processes
    finally:
        processes.stop(timeout_s=0)
