"""Measure one program's throughput externally, while it drains a backlog.

The input is staged in two open transactions. The first, a tenth of the input, is committed once the program's
partitions are assigned, and serves as its warm-up. Timing starts when the second is committed. Startup and
rebalancing are therefore excluded, and no stage of a program can read ahead before timing starts.
"""

import asyncio
import time
from contextlib import asynccontextmanager
from typing import NamedTuple

from benchmarks.processes import run_processes

_POLL_INTERVAL_S = 0.05
_TIMEOUT_S = 180
# A slow peer's warm-up ends this long after its first output.
_SLOW_WARM_UP_S = 5
# Lets a program initialize its partitions, or finish the records in flight.
_STABILIZATION_DELAY_S = 1


class BenchmarkError(Exception):
    """A program crashed, timed out or produced an incorrect result, so its measurement is invalid."""


class ProgressSample(NamedTuple):
    event_count: float
    wall_s: float
    cpu_s: float

    def subtract(self, earlier):
        return ProgressSample(*(end - start for end, start in zip(self, earlier, strict=True)))


class ProgramMonitor:
    """Polls a running `program`, whose process group is `processes`."""

    def __init__(self, program, processes):
        self.program, self.processes = program, processes

    def build_error(self, reason):
        return BenchmarkError(
            f"{self.program.label} {reason}\nIts output ends with:\n{self.processes.read_log_tail()}"
        )

    async def poll_usage(self, goal, interval_s=_POLL_INTERVAL_S):
        """Yield (time, CPU seconds) every `interval_s`.

        Raise `BenchmarkError` if a process exits, or with `goal` in the message after `_TIMEOUT_S`.
        """
        deadline_s = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline_s:
            if statuses := self.processes.get_exit_statuses():
                raise self.build_error(f"exited with status {statuses[0]}")
            yield time.monotonic(), self.processes.sample_usage()
            await asyncio.sleep(interval_s)
        raise self.build_error(f"did not {goal} within {_TIMEOUT_S} s")

    async def wait_until(self, predicate, goal):
        async for _ in self.poll_usage(goal, interval_s=0.25):
            if await predicate():
                return


@asynccontextmanager
async def start_program(program):
    """Start `program`, and yield its monitor once it is ready."""
    log_path = program.environment.directory / "output.log"
    with run_processes(program.build_commands(), program.variables, log_path) as processes:
        monitor = ProgramMonitor(program, processes)
        await monitor.wait_until(program.is_ready, "start")
        await asyncio.sleep(_STABILIZATION_DELAY_S)
        yield monitor


async def measure_throughput(program, cap_s=None):
    """Return the metrics of one run of `program`. Its result is verified, unless the run is stopped at `cap_s`."""
    backlog, environment = program.backlog, program.environment
    async with (
        environment.stage_batches(backlog.warm_up_batches) as commit_warm_up,
        environment.stage_batches(backlog.timed_batches) as commit_timed,
        start_program(program) as monitor,
    ):
        await commit_warm_up()
        await _wait_for_warm_up(monitor, _SLOW_WARM_UP_S if cap_s else None)
        start = ProgressSample(
            await program.read_progress(), time.monotonic(), monitor.processes.sample_usage()
        )
        await commit_timed()
        async for now_s, cpu_s in monitor.poll_usage("drain the backlog"):
            end = ProgressSample(await program.read_progress(), now_s, cpu_s)
            is_finished = program.is_finished(end.event_count)
            if is_finished or (cap_s and now_s - start.wall_s > cap_s):
                break
        if is_finished:
            await monitor.wait_until(program.has_committed, "commit")
            monitor.processes.stop()
            if (result := await program.read_result()) != program.expected_result:
                raise monitor.build_error(
                    f"produced\n{result!s:.2000}\ninstead of\n{program.expected_result!s:.2000}"
                )
    return compute_metrics(end.subtract(start), monitor.processes)


def compute_metrics(interval, processes):
    return {
        "timed_events": round(interval.event_count),
        "seconds": interval.wall_s,
        "events_per_s": interval.event_count / interval.wall_s,
        "cpu_us_per_event": interval.cpu_s / max(interval.event_count, 1) * 1e6,
        "peak_mb": processes.peak_bytes / 1e6,
        "peak_unmapped_mb": processes.peak_unmapped_bytes / 1e6,
    }


async def _wait_for_warm_up(monitor, cap_s):
    first_output_s = None
    async for now_s, _ in monitor.poll_usage("warm up"):
        event_count = await monitor.program.read_progress()
        if event_count and first_output_s is None:
            first_output_s = now_s
        if monitor.program.is_warm(event_count) or (
            cap_s and first_output_s and now_s - first_output_s > cap_s
        ):
            break
    await asyncio.sleep(_STABILIZATION_DELAY_S)
