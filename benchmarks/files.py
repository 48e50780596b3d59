"""Time `funnelstream report FILE --by device` against ClickHouse's `windowFunnel`, each as a whole process.

    python -m benchmarks.files [--events N] [--rounds N] [--formats csv,jsonl,parquet] [--directory DIR]

The programs alternate on the same files, and must agree on how many people of each device reached each step.
ClickHouse computes only that. funnelstream also validates every event, deduplicates, credits ads and forecasts.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import polars as pl

from benchmarks.processes import ROOT
from benchmarks.programs import install_peer
from benchmarks.workloads import generate_usual
from stream.traffic import encode_json_lines

FORMATS = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}
SMALL_EVENT_COUNT = 1_000
_EXECUTABLE = Path(sys.executable).with_name("funnelstream")
_CLICKHOUSE_REQUIREMENTS = ("chdb==4.6.0",)
_CLICKHOUSE_SCRIPT = ROOT / "benchmarks" / "peers" / "clickhouse_funnel.py"
_STARTUP_ROUNDS = 5


class ProcessResult(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_bytes: int
    output: bytes


def run_process(*command, **variables):
    """Run `command` with the extra environment `variables`, and return its usage. Exit if it fails."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        started_s = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=os.environ | variables)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = time.perf_counter() - started_s, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command} exited with status {process.returncode}:\n{stderr.read().decode()}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return ProcessResult(wall_s, usage.ru_utime + usage.ru_stime, peak_bytes, stdout.read())


def run_report(path, **variables):
    return run_process(_EXECUTABLE, "report", path, "--by", "device", "--json", **variables)


def parse_step_counts(report_json, event_count):
    """Return the step counts by device in `report_json`. Exit unless exactly `event_count` events were accepted."""
    report = json.loads(report_json)
    if report["events"]["read"] != event_count or report["events"]["rejected"]:
        sys.exit(
            f"expected funnelstream to accept {event_count:,} events, but it reported {report['events']}"
        )
    segments = report["funnels"][0]["segments"]
    return {
        segment["values"]["device"]: [step["reached"] for step in segment["steps"]] for segment in segments
    }


def get_input_path(directory, event_count, file_format):
    return directory / f"usual-{event_count}.{file_format}"


def write_files(directory, event_count, formats):
    """Write the input files that `directory` lacks. Each is renamed into place once it is complete."""
    missing_formats = [name for name in formats if not get_input_path(directory, event_count, name).exists()]
    if not missing_formats:
        return
    events, temporary_path = generate_usual(event_count).events, directory / "input.tmp"
    for file_format in missing_formats:
        with temporary_path.open("wb") as file:
            if file_format == "csv":
                events.write_csv(file)
            elif file_format == "jsonl":
                file.writelines(map(encode_json_lines, events.iter_slices(100_000)))
            else:
                timestamps = pl.col("timestamp").str.to_datetime("%+", time_unit="ms")
                events.with_columns(timestamps).write_parquet(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(get_input_path(directory, event_count, file_format))


def format_wall_times(results):
    times_s = sorted(result.wall_s for result in results)
    return f"{median(times_s):.2f} ({times_s[0]:.2f} to {times_s[-1]:.2f})"


def compute_median(results, field="wall_s"):
    return median(getattr(result, field) for result in results)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*column_names):
    print()
    print_row(*column_names)
    print("|---" * len(column_names) + "|")


def measure_startup(small_path):
    print_header("Command", "Seconds")
    with tempfile.TemporaryDirectory() as empty_cache_directory:
        cold_result = run_report(small_path, NUMBA_CACHE_DIR=empty_cache_directory)
    help_results = [run_process(_EXECUTABLE, "--help") for _ in range(_STARTUP_ROUNDS)]
    report_results = [run_report(small_path) for _ in range(1 + _STARTUP_ROUNDS)][1:]
    print_row("`--help`", format_wall_times(help_results))
    print_row(f"`report`, {SMALL_EVENT_COUNT:,} events", format_wall_times(report_results))
    print_row(
        "The first run after installing, extra", f"{cold_result.wall_s - compute_median(report_results):.1f}"
    )


def compare_programs(directory, event_count, formats, round_count):
    """Print both programs' results for each of `formats`, and return funnelstream's by format."""
    peer_command = install_peer("clickhouse", _CLICKHOUSE_REQUIREMENTS), _CLICKHOUSE_SCRIPT
    print_header("Format", "Program", "Seconds", "Events/s", "CPU s", "Peak MB", "Bytes/event", "Speed")
    results_by_format = {}
    for file_format in formats:
        path = get_input_path(directory, event_count, file_format)
        small_path = get_input_path(directory, SMALL_EVENT_COUNT, file_format)
        # Warm the JIT cache and the page cache, so that the program that runs first is not penalized.
        run_report(small_path)
        run_process(*peer_command, small_path)
        with path.open("rb") as file:
            while file.read(1 << 22):
                pass
        rounds = [(run_report(path), run_process(*peer_command, path)) for _ in range(round_count)]
        for result, peer_result in rounds:
            counts, peer_counts = (
                parse_step_counts(result.output, event_count),
                json.loads(peer_result.output),
            )
            if counts != peer_counts:
                sys.exit(f"step counts differ on {path}: funnelstream {counts}, ClickHouse {peer_counts}")
        results_by_format[file_format], peer_results = zip(*rounds, strict=True)
        for label, results in (
            ("funnelstream", results_by_format[file_format]),
            ("ClickHouse", peer_results),
        ):
            wall_s, peak_bytes = compute_median(results), compute_median(results, "peak_bytes")
            print_row(
                FORMATS[file_format],
                label,
                format_wall_times(results),
                f"{event_count / wall_s:,.0f}",
                f"{compute_median(results, 'cpu_s'):.1f}",
                f"{peak_bytes / 1e6:,.0f}",
                f"{peak_bytes / event_count:.0f}",
                f"{compute_median(peer_results) / wall_s:.2f}x",
            )
    return results_by_format


def measure_scaling(directory, event_count, results_by_format):
    """Compare with a tenth of `event_count`. Marginal memory excludes the interpreter's and libraries' fixed use."""
    tenth_count = event_count // 10
    print_header(
        "Format", f"Seconds for {tenth_count:,}", "Time ratio at 10x the events", "Marginal bytes/event"
    )
    for file_format, full_results in results_by_format.items():
        tenth_results = [
            run_report(get_input_path(directory, tenth_count, file_format)) for _ in full_results
        ]
        extra_bytes = compute_median(full_results, "peak_bytes") - compute_median(tenth_results, "peak_bytes")
        print_row(
            FORMATS[file_format],
            format_wall_times(tenth_results),
            f"{compute_median(full_results) / compute_median(tenth_results):.1f}x",
            f"{extra_bytes / (event_count - tenth_count):.0f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", type=lambda text: text.split(","), default=list(FORMATS))
    parser.add_argument("--directory", type=Path, help="keep the input files here, and reuse existing ones")
    options = parser.parse_args()
    if unknown_formats := set(options.formats) - set(FORMATS):
        parser.error(f"--formats accepts {', '.join(FORMATS)}, not {', '.join(unknown_formats)}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = options.directory or Path(scratch_directory)
        directory.mkdir(parents=True, exist_ok=True)
        # A child process inherits its parent's peak RSS, so generate the events in a separate process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            for event_count in (SMALL_EVENT_COUNT, options.events // 10, options.events):
                executor.submit(write_files, directory, event_count, options.formats).result()
        print(f"{options.events:,} events on {os.cpu_count()} cores. Medians, with the minimum and maximum.")
        measure_startup(get_input_path(directory, SMALL_EVENT_COUNT, options.formats[0]))
        results_by_format = compare_programs(directory, options.events, options.formats, options.rounds)
        measure_scaling(directory, options.events, results_by_format)


if __name__ == "__main__":
    main()
