"""Drain the same Kafka records with funnelstream and with each peer, and compare their throughput."""

from benchmarks.backlog import Backlog
from benchmarks.programs import PROGRAMS, Funnelstream
from benchmarks.rounds import (
    COST_COLUMNS,
    build_int_parser,
    build_parser,
    build_range_formatter,
    run_once,
    run_smoke_tests,
    summarize_runs,
)
from benchmarks.servers import print_progress, run_command

COLUMNS = {
    "Program": lambda row: row["label"],
    "Guarantee": lambda row: row["guarantee"],
    "Events/s": build_range_formatter("events_per_s"),
    "First row's speedup": lambda row: f"{row['speedup']:.2f}",
    **COST_COLUMNS,
    "Events timed": lambda row: f"{row['timed_events']['median']:,.0f}",
    "Runs": lambda row: str(row["runs"]),
}


async def compare_programs(options, servers):
    runs_by_program = {PROGRAMS[name]: [] for name in options.programs}
    funnelstream_programs = [program for program in runs_by_program if issubclass(program, Funnelstream)]
    slow_programs = [program for program in runs_by_program if program.is_slow]
    for failed_program in await run_smoke_tests([*funnelstream_programs[-1:], *slow_programs], servers):
        del runs_by_program[failed_program]
    backlog = Backlog("usual", options.events)
    for round_index in range(max(options.repeats, options.slow_repeats)):
        print_progress(f"Round {round_index + 1}")
        for program, runs in runs_by_program.items():
            if all(runs) and round_index < (options.slow_repeats if program.is_slow else options.repeats):
                runs.append(
                    await run_once(program, backlog, servers, options.cap_s if program.is_slow else None)
                )

    rows = [
        {
            "label": program.label,
            "guarantee": program.guarantee,
            "is_peer": program not in funnelstream_programs,
            **summarize_runs(runs),
        }
        for program, runs in runs_by_program.items()
        if all(runs)
    ]
    for row in rows:
        row["speedup"] = rows[0]["events_per_s"]["median"] / max(row["events_per_s"]["median"], 1)
    person_count = backlog.workload.events["user_id"].n_unique()
    return (
        f"{backlog.event_count:,} records of {backlog.record_bytes:.0f} bytes from {person_count:,} people",
        rows,
    )


def main():
    parser = build_parser(__doc__, default_events=5_000_000, default_repeats=3)
    parser.add_argument(
        "--programs", choices=PROGRAMS, nargs="+", default=list(PROGRAMS), help="programs to run"
    )
    parser.add_argument("--slow-repeats", type=build_int_parser(1), default=1, help="runs of each slow peer")
    parser.add_argument(
        "--cap-s", type=build_int_parser(1), default=15, help="seconds to time each slow peer"
    )
    run_command(parser, compare_programs, COLUMNS)


if __name__ == "__main__":
    main()
