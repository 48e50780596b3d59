"""Send events at a steady rate, and measure the latency until each transition is committed and counted.

One process both produces and consumes, so all times come from one clock. Batches are packed before the run and
output is parsed after it, which leaves the CPU to the program under test.
"""

import argparse
import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import polars as pl

from benchmarks.bench import decode_records, open_environment
from benchmarks.measure import start_program
from benchmarks.packing import pack_record_groups
from benchmarks.programs import Funnelstream, KafkaStreams
from benchmarks.rounds import build_int_parser
from benchmarks.servers import print_progress, run_command
from benchmarks.stored import read_transition_counters
from benchmarks.workloads import generate_usual
from stream.columnar.string_array import StringArray
from stream.common.async_tasks import run_in_background
from stream.common.time import SECOND_US, to_microseconds

_TICKS_PER_S = 100
# Each query takes about 15 ms of Cassandra's CPU, which competes with the program.
_STORE_POLL_INTERVAL_S = 0.1
# Lets the program publish its final aggregates before its idle CPU is measured.
_IDLE_DELAY_S = 3
_FIRST_EVENT_US = to_microseconds(datetime(2026, 1, 1, tzinfo=UTC))


class LowLatencyKafkaStreams(KafkaStreams):
    label = f"{KafkaStreams.label}, 100 ms commits"
    commit_ms = 100
    # The default collector, which has short pauses.
    collector = "G1GC"


PROGRAMS = {"funnelstream": Funnelstream, "kafka-streams": LowLatencyKafkaStreams}


class SendSchedule:
    """The `usual` workload, batched by tick. Event time advances with the clock, so a timestamp identifies its tick."""

    def __init__(self, events_per_s, duration_s):
        self.workload = generate_usual(events_per_s * duration_s)
        events = self.workload.events.with_columns(
            offset_us=pl.row_index().cast(pl.Int64) * SECOND_US // events_per_s
        )
        ticks = events.select(tick=_to_tick(pl.col("offset_us")).cast(pl.Int32)).to_series()
        event_time = (pl.col("offset_us") + _FIRST_EVENT_US).cast(pl.Datetime("us"))
        events = events.with_columns(timestamp=event_time.dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ")).drop(
            "offset_us"
        )
        records = self.workload._replace(events=events).encode_records()
        self.batches = pack_record_groups(events, records, ticks, is_transactional=False)
        self.transition_ticks = ticks.filter(events["state"].is_not_null()).to_numpy()


class LatencyRun:
    def __init__(self, schedule, monitor):
        self._schedule, self._monitor, self._environment = schedule, monitor, monitor.program.environment
        self._has_store = isinstance(monitor.program, Funnelstream)
        self._due_times_s = np.zeros(len(schedule.batches))
        # (time, records) for each batch consumed from the sink, and (time, total count) for each poll of the store.
        self._sink_batches, self._store_samples = [], []
        self._sink_record_count = 0

    async def measure_metrics(self, warm_up_s, idle_s):
        """Send the schedule, verify the transitions, and return the latency and CPU metrics."""
        first_tick, end_tick = warm_up_s * _TICKS_PER_S, len(self._due_times_s)
        observers = [self._consume_sink(), *([self._poll_store()] if self._has_store else [])]
        async with self._environment.create_producer() as producer, run_in_background(*observers):
            # Wait for the output of the first second before sending more, so that startup leaves no backlog.
            await self._send_ticks(producer, range(_TICKS_PER_S))
            await self._wait_for_transitions(_TICKS_PER_S)
            await self._send_ticks(producer, range(_TICKS_PER_S, first_tick))
            busy_share = await self._measure_core_share(
                self._send_ticks(producer, range(first_tick, end_tick))
            )
            await self._wait_for_transitions(end_tick)
        await asyncio.sleep(_IDLE_DELAY_S)
        idle_share = await self._measure_core_share(asyncio.sleep(idle_s))
        if (
            await self._environment.count_net_transitions()
            != self._schedule.workload.expected_result.transitions
        ):
            raise self._monitor.build_error("wrote incorrect transitions")
        return {
            "committed_ms": self._compute_quantiles_ms(*self._get_commit_times(), first_tick),
            "stored_ms": self._compute_quantiles_ms(*self._get_store_times(), first_tick)
            if self._has_store
            else None,
            "busy_core_share": busy_share,
            "idle_core_share": idle_share,
        }

    async def _send_ticks(self, producer, ticks):
        # Latency is measured from each tick's scheduled time, which avoids coordinated omission.
        self._due_times_s[ticks] = time.monotonic() + np.arange(1, len(ticks) + 1) / _TICKS_PER_S
        deliveries = []
        for tick in ticks:
            await asyncio.sleep(self._due_times_s[tick] - time.monotonic())
            deliveries.append(await self._environment.send_batches(producer, self._schedule.batches[tick]))
        await asyncio.gather(*deliveries[-1:])

    async def _consume_sink(self):
        start_offsets = dict.fromkeys(self._environment.sink_partitions, 0)
        async with self._environment.broker.open_consumer(start_offsets) as consumer:
            while True:
                for batch in await consumer.fetch_batches(1):
                    self._sink_batches.append((time.monotonic(), batch.values))
                    self._sink_record_count += batch.values.size

    async def _poll_store(self):
        while True:
            counters = await asyncio.to_thread(read_transition_counters, self._monitor.program.store)
            self._store_samples.append((time.monotonic(), sum(counters.values())))
            await asyncio.sleep(_STORE_POLL_INTERVAL_S)

    async def _wait_for_transitions(self, end_tick):
        expected_count = self._schedule.transition_ticks.searchsorted(end_tick)

        async def has_all_transitions():
            is_stored = not self._has_store or any(
                count >= expected_count for _, count in self._store_samples[-1:]
            )
            return self._sink_record_count >= expected_count and is_stored

        await self._monitor.wait_until(has_all_transitions, "write every transition")

    async def _measure_core_share(self, awaitable):
        start_cpu_s, started_s = self._monitor.processes.sample_usage(), time.monotonic()
        await awaitable
        return (self._monitor.processes.sample_usage() - start_cpu_s) / (time.monotonic() - started_s)

    def _get_commit_times(self):
        """Return each transition's tick, and the time at which it was consumed."""
        times_s, record_arrays = zip(*self._sink_batches, strict=True)
        transitions = decode_records(StringArray.concat(record_arrays), {"timestamp": pl.String})
        offset_us = pl.col("timestamp").str.to_datetime("%+").dt.epoch("us") - _FIRST_EVENT_US
        ticks = transitions.select(_to_tick(offset_us)).to_series().to_numpy()
        return ticks, np.repeat(times_s, [records.size for records in record_arrays])

    def _get_store_times(self):
        """Return each transition's tick and store time. The nth is stored once the counters sum to n."""
        times_s, counts = np.array(self._store_samples).T
        ticks = self._schedule.transition_ticks
        return ticks, times_s[np.maximum.accumulate(counts).searchsorted(np.arange(1, len(ticks) + 1))]

    def _compute_quantiles_ms(self, ticks, times_s, first_tick):
        latencies_ms = 1_000 * (times_s - self._due_times_s[ticks])[ticks >= first_tick]
        return dict(zip(("median", "p99"), np.quantile(latencies_ms, [0.5, 0.99]).tolist(), strict=True))


def _to_tick(offset_us):
    return offset_us * _TICKS_PER_S // SECOND_US


async def compare_programs(options, servers):
    rows = []
    for program_class in (PROGRAMS[name] for name in options.programs):
        print_progress(program_class.label)
        schedule = SendSchedule(options.rate, options.warm_up_s + options.seconds)
        async with open_environment(servers) as environment:
            with closing(program_class(environment)) as program:
                async with start_program(program) as monitor:
                    metrics = await LatencyRun(schedule, monitor).measure_metrics(
                        options.warm_up_s, options.idle_s
                    )
        rows.append({"label": program_class.label, **metrics})
    return f"{options.rate:,} events per second for {options.seconds} s", rows


def _build_latency_formatter(metric, quantile):
    return lambda row: f"{row[metric][quantile]:,.0f}" if row[metric] else "-"


COLUMNS = {
    "Program": lambda row: row["label"],
    "Committed, median ms": _build_latency_formatter("committed_ms", "median"),
    "Committed, p99 ms": _build_latency_formatter("committed_ms", "p99"),
    "In Cassandra, median ms": _build_latency_formatter("stored_ms", "median"),
    "In Cassandra, p99 ms": _build_latency_formatter("stored_ms", "p99"),
    "Share of a core": lambda row: f"{row['busy_core_share']:.0%}",
    "When idle": lambda row: f"{row['idle_core_share']:.1%}",
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rate", type=build_int_parser(1_000), default=10_000, help="events per second")
    parser.add_argument("--seconds", type=build_int_parser(1), default=30, help="seconds of measured load")
    parser.add_argument("--warm-up-s", type=build_int_parser(2), default=15, help="seconds of warm-up load")
    parser.add_argument(
        "--idle-s", type=build_int_parser(1), default=20, help="seconds with no load, at the end"
    )
    parser.add_argument(
        "--programs", choices=PROGRAMS, nargs="+", default=list(PROGRAMS), help="programs to run"
    )
    run_command(parser, compare_programs, COLUMNS)


if __name__ == "__main__":
    main()
