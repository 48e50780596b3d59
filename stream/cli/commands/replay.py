"""The `replay` command."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import (
    CLUSTER_FLAGS,
    FUNNEL_FLAGS,
    MAPPING_FLAGS,
    WORKER_FLAGS,
    JsonOption,
    Overrides,
    add_setting_flags,
    resolve_settings,
)
from stream.cli.output import create_console, escape_unprintable, format_seconds, print_json, print_warning
from stream.cli.process_setup import log_to_stderr, tune_for_batches

if TYPE_CHECKING:
    from stream.admin.replay.runner import ReplayResult
    from stream.client.progress import GenerationProgress

_PROGRESS_LINE_INTERVAL_S = 5
_MAX_PRINTED_DIFFERENCES = 30

_BOUND_HELP = "a Kafka record time, an offset, or TOPIC:PARTITION=OFFSET. Repeatable."
_StartOption = Annotated[
    list[str] | None, typer.Option("--from", metavar="WHERE", help=f"Start at {_BOUND_HELP}")
]
_EndOption = Annotated[
    list[str] | None, typer.Option("--to", metavar="WHERE", help=f"Stop before {_BOUND_HELP}")
]
_SwitchOption = Annotated[bool, typer.Option("--switch", help="Then make the new generation the live one.")]
_AllowGapsOption = Annotated[
    bool, typer.Option("--allow-gaps", help="Continue even if some input has expired.")
]
_ForceOption = Annotated[
    bool,
    typer.Option(
        "--force", help="Switch without waiting for the live generation. Transitions may be missed."
    ),
]
_DropRetainedCountsOption = Annotated[
    bool,
    typer.Option(
        "--drop-retained-counts", help="Switch even if that drops counts that were kept without their events."
    ),
]


@add_setting_flags(CLUSTER_FLAGS, MAPPING_FLAGS, FUNNEL_FLAGS, WORKER_FLAGS)
def run_replay(
    start: _StartOption = None,
    end: _EndOption = None,
    switch: _SwitchOption = False,
    allow_gaps: _AllowGapsOption = False,
    force: _ForceOption = False,
    drop_retained_counts: _DropRetainedCountsOption = False,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Reprocess the inputs into a new generation, changing only the given settings. Run it again to resume."""
    import asyncio
    import logging

    from stream.admin.replay import runner
    from stream.admin.replay.offset_bounds import ReplayBound
    from stream.broker import open_broker
    from stream.store import open_store

    settings = resolve_settings(overrides)
    start_bound = ReplayBound.parse_flag("--from", start or (), settings.zone)
    end_bound = ReplayBound.parse_flag("--to", end or (), settings.zone)
    request = runner.ReplayRequest(start_bound, end_bound, switch, allow_gaps, force, drop_retained_counts)
    broker = open_broker(settings)
    with open_store(settings) as store, _show_progress() as on_progress:
        # Configured after the bar has started, so that log lines appear above it.
        log_to_stderr()
        logging.getLogger("stream.agents").setLevel(logging.WARNING)
        tune_for_batches()
        result = asyncio.run(runner.run_replay(settings, broker, store, request, on_progress))
    if result.exact_seam is False:
        print_warning(
            f"generation {result.compared_with} did not reach the cutover offsets, "
            "so `transitions` may lack some records"
        )
    if as_json:
        print_json(result)
    else:
        _print_result(result)


class _ProgressEstimator:
    """Describe a generation's progress, with an ETA based on its mean throughput."""

    def __init__(self) -> None:
        # By generation number: the time and the record count from which throughput is measured.
        self._baselines: dict[int, tuple[float, int]] = {}

    def describe_progress(self, progress: GenerationProgress) -> tuple[float, str]:
        """Return the completed fraction and a status line."""
        generation, now_s = progress.generation, time.monotonic()
        read_count = sum(
            offset - generation.start_offsets.get(partition.topic, {}).get(partition.partition, 0)
            for partition, offset in progress.positions.items()
        )
        total_count = read_count + progress.input_lag
        baseline_s, baseline_count = self._baselines.setdefault(generation.number, (now_s, read_count))
        line = f"generation {generation.number}: {read_count:,} of {total_count:,} records"
        if not progress.input_lag:
            line += ", done" if progress.is_drained else ", counting the last"
        elif read_count > baseline_count:
            records_per_s = (read_count - baseline_count) / (now_s - baseline_s)
            eta = format_seconds(round(progress.input_lag / records_per_s))
            line += f", {records_per_s:,.0f} a second, ETA {eta}"
        else:
            # Start-up time must not lower the measured throughput.
            self._baselines[generation.number] = (now_s, read_count)
        return read_count / total_count if total_count else 1, line


@contextmanager
def _show_progress() -> Iterator[Callable[[GenerationProgress], None]]:
    """Yield a callback that updates a bar on a terminal, and otherwise prints a line periodically."""
    estimator, last_printed_s = _ProgressEstimator(), -float("inf")
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(20), TextColumn("{task.description}")
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("starting", total=1)

            def update_bar(progress: GenerationProgress) -> None:
                fraction, line = estimator.describe_progress(progress)
                bar.update(task, completed=fraction, description=line)

            yield update_bar
        return

    def print_progress(progress: GenerationProgress) -> None:
        nonlocal last_printed_s
        _, line = estimator.describe_progress(progress)
        if time.monotonic() - last_printed_s >= _PROGRESS_LINE_INTERVAL_S:
            last_printed_s = time.monotonic()
            print(line, file=sys.stderr)

    yield print_progress


def _print_result(result: ReplayResult) -> None:
    from stream.cli.render.tables import create_table, render_omitted_counts

    console = create_console()
    old_label, new_label = f"generation {result.compared_with}", f"generation {result.generation}"
    if result.differences:
        table = create_table(["Figure"], [old_label.capitalize(), new_label.capitalize()])
        for difference in result.differences[:_MAX_PRINTED_DIFFERENCES]:
            metric = escape_unprintable(" / ".join(difference.figure))
            table.add_row(metric, _format_metric(difference.live), _format_metric(difference.replayed))
        omitted = render_omitted_counts(differences=len(result.differences) - _MAX_PRINTED_DIFFERENCES)
        console.print(table, *omitted, sep="\n")
    elif result.differences is not None:
        print(f"No figure differs between {old_label} and {new_label}.")
    if result.switched:
        print(
            f"{new_label.capitalize()} is live. Running workers follow it; update any rules that their settings name."
        )
        print(f"To free the old one's space: funnelstream generations --drop {result.compared_with}")
    else:
        print(f"{old_label.capitalize()} is still live.")
        print(f"To see the new one: funnelstream report --generation {result.generation}")


def _format_metric(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
