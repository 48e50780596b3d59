"""Run throughput measurements repeatedly, and summarize their metrics."""

import argparse
from contextlib import closing
from statistics import median

from benchmarks.backlog import Backlog
from benchmarks.bench import open_environment
from benchmarks.measure import BenchmarkError, measure_throughput
from benchmarks.servers import print_progress

SMOKE_TEST_EVENTS = 20_000


def build_parser(description, default_events, default_repeats):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--events", type=build_int_parser(SMOKE_TEST_EVENTS), default=default_events, help="records to drain"
    )
    parser.add_argument("--repeats", type=build_int_parser(1), default=default_repeats, help="runs per row")
    return parser


def build_int_parser(minimum):
    """Return an argparse type for integers of at least `minimum`."""

    # argparse puts this function's name in its error message.
    def integer(text):
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return integer


async def run_once(program_class, backlog, servers, cap_s=None):
    """Return the metrics of one run. If it fails, append to `servers.failures` and return None."""
    try:
        async with open_environment(servers) as environment:
            with closing(program_class(environment, backlog)) as program:
                metrics = await measure_throughput(program, cap_s)
    except BenchmarkError as error:
        print_progress(error)
        servers.failures.append(f"{backlog.name}: {str(error).splitlines()[0]}")
        return None
    print_progress(
        f"  {program_class.label}: {metrics['timed_events']:,} events in {metrics['seconds']:.1f} s, "
        f"{metrics['events_per_s']:,.0f}/s, {metrics['cpu_us_per_event']:.1f} us/event, {metrics['peak_mb']:,.0f} MB"
    )
    return metrics


async def run_smoke_tests(program_classes, servers):
    """Return those of `program_classes` that fail a short run, which verifies slow peers and warms the JIT cache."""
    print_progress("Smoke test")
    backlog = Backlog("usual", SMOKE_TEST_EVENTS)
    return [
        program_class
        for program_class in program_classes
        if not await run_once(program_class, backlog, servers)
    ]


def summarize_runs(runs):
    """Return the number of `runs`, and the median, minimum and maximum of each metric."""
    summary = {"runs": len(runs)}
    for metric in runs[0]:
        values = [run[metric] for run in runs]
        summary[metric] = {"median": median(values), "min": min(values), "max": max(values)}
    return summary


def build_range_formatter(metric, format_spec=",.0f"):
    """Return a function that formats a summary row's `metric` as its median and range."""

    def format_range(row):
        median_text, min_text, max_text = (
            format(row[metric][key], format_spec) for key in ("median", "min", "max")
        )
        return median_text if min_text == max_text else f"{median_text} ({min_text} to {max_text})"

    return format_range


COST_COLUMNS = {
    "CPU us/event": build_range_formatter("cpu_us_per_event", ".1f"),
    "Peak MB": build_range_formatter("peak_mb"),
    "Unmapped MB": build_range_formatter("peak_unmapped_mb"),
}
