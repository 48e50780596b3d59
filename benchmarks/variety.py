"""Drain every workload with funnelstream, and compare its throughput with that of the `usual` workload."""

from benchmarks.backlog import Backlog
from benchmarks.programs import PROGRAMS
from benchmarks.rounds import (
    COST_COLUMNS,
    build_parser,
    build_range_formatter,
    run_once,
    run_smoke_tests,
    summarize_runs,
)
from benchmarks.servers import print_progress, run_command
from benchmarks.workloads import WORKLOADS

COLUMNS = {
    "Workload": lambda row: row["label"],
    "Bytes": lambda row: f"{row['record_bytes']:,.0f}",
    "Events/s": build_range_formatter("events_per_s"),
    "MB/s": build_range_formatter("mb_per_s"),
    **COST_COLUMNS,
    "Slowdown per byte": lambda row: f"{row['slowdown']:.2f}",
}


async def compare_workloads(options, servers):
    program_class, rows = PROGRAMS[options.program], []
    await run_smoke_tests([program_class], servers)
    for name in dict.fromkeys(["usual", *options.workloads]):
        print_progress(name)
        backlog = Backlog(name, options.events)
        runs = [await run_once(program_class, backlog, servers) for _ in range(options.repeats)]
        if not all(runs):
            # Every slowdown is relative to the `usual` workload.
            if name == "usual":
                break
            continue
        for run in runs:
            run["mb_per_s"] = run["events_per_s"] * backlog.record_bytes / 1e6
        rows.append({"label": name, "record_bytes": backlog.record_bytes, **summarize_runs(runs)})
        rows[-1]["slowdown"] = rows[0]["mb_per_s"]["median"] / rows[-1]["mb_per_s"]["median"]
    return f"{program_class.label}: {options.events:,} records per workload", rows


def main():
    parser = build_parser(__doc__, default_events=2_000_000, default_repeats=1)
    parser.add_argument(
        "--workloads", choices=WORKLOADS, nargs="+", default=list(WORKLOADS), help="workloads to run"
    )
    programs = [name for name in PROGRAMS if name.startswith("funnelstream")]
    parser.add_argument("--program", choices=programs, default=programs[0], help="two workers or one")
    run_command(parser, compare_workloads, COLUMNS)


if __name__ == "__main__":
    main()
