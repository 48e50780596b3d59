"""Execution of a recipe: steps run in dependency order, independent ones concurrently, and a log is written."""

import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from graphlib import TopologicalSorter
from pathlib import Path

import msgspec

from stream.common.file_system import FileLocation, write_files_atomically
from stream.common.redaction import redact_credentials
from stream.errors import FunnelstreamError, SettingError, format_suggestion
from stream.recipes.parser import CONFIG_KEYS, RecipeStep, parse_steps
from stream.recipes.run_report import (
    RecipeFileReport,
    RecipeRunReport,
    RecipeStepReport,
    redact_report,
    render_markdown,
)
from stream.recipes.step_runner import StepRunner
from stream.transforms.errors import RecipeError, RecipeStepError
from stream.transforms.recipe_sections import RecipeSections

# Each step keeps its inputs and outputs in memory, and Polars already parallelizes a single step.
_MAX_CONCURRENT_STEPS = 4


class RecipeRunError(RecipeStepError):
    """At least one step failed. `log` is the report of the whole run."""

    def __init__(self, log: RecipeRunReport) -> None:
        super().__init__(f"{log.error} (the log is {log.files[0]})")
        self.log = log


def pipe(
    path: str | os.PathLike[str],
    *,
    only: str | Collection[str] = (),
    no_checks: bool = False,
    checks_only: bool = False,
    force: bool = False,
    on_step: Callable[[RecipeStepReport], object] | None = None,
) -> RecipeRunReport:
    """Run the recipe at `path` and return its report.

    `only` selects steps by name, and `force` also runs those that are up to date. `no_checks` skips the checks;
    `checks_only` runs only them, on the existing outputs. `on_step` is called as each step finishes.

    Raise `RecipeError` before any step has run, or `RecipeRunError` after all runnable steps have finished.
    """
    if no_checks and checks_only:
        raise SettingError("--no-checks and --checks-only are mutually exclusive")
    path, start_s = Path(path), time.perf_counter()
    if not path.is_file():
        raise RecipeError(f"there is no recipe at {path}")
    report = RecipeRunReport(format=1, recipe=path.name, started=datetime.now(UTC), files=[])
    local_directory = path.parent
    urls: list[str] = []

    def notify_step_finished(step_report: RecipeStepReport) -> None:
        if on_step:
            on_step(redact_report(step_report, urls))

    try:
        sections = RecipeSections(path, CONFIG_KEYS)
        local_directory = sections.get_local_directory(sections.configs)
        steps = parse_steps(sections)
        locations = {file.location for step in steps for file in step.inputs + step.outputs}
        urls += [location.url for location in locations if "://" in location.url]
        report.steps = [_create_step_report(step) for step in steps]
        selected_steps = _select_steps(steps, [only] if isinstance(only, str) else only)
        if not checks_only:
            _validate_inputs_exist(steps, selected_steps)
        runner = StepRunner(
            local_directory / ".recipe-cache",
            runs_transforms=not checks_only,
            runs_checks=not no_checks,
            is_forced=force,
        )
        _run_steps(selected_steps, report, runner, notify_step_finished)
        _summarize_run(report, selected_steps, is_full_run=len(selected_steps) == len(steps))
    except FunnelstreamError as error:
        report.error = str(error)
        raise RecipeError(redact_credentials(str(error), urls)) from None
    except BaseException as error:
        report.error = f"stopped by {type(error).__name__}"
        raise
    finally:
        report.seconds = round(time.perf_counter() - start_s, 3)
        report = redact_report(report, urls)
        _write_report(report, local_directory / "logs" / f"{path.stem}-{report.started:%Y%m%dT%H%M%S.%f}")
    if report.error:
        raise RecipeRunError(report)
    return report


def _create_step_report(step: RecipeStep) -> RecipeStepReport:
    return RecipeStepReport(
        name=step.name,
        description=step.description,
        transform=step.transform.name,
        type=step.arity.type,
        after=list(step.dependencies),
        inputs=[RecipeFileReport(file.location.name) for file in step.inputs],
        outputs=[RecipeFileReport(file.location.name) for file in step.outputs],
    )


def _select_steps(steps: list[RecipeStep], requested_names: Collection[str]) -> list[RecipeStep]:
    step_names = [step.name for step in steps]
    for name in requested_names:
        if name not in step_names:
            hint = format_suggestion(name, step_names) or f"; the steps are: {', '.join(step_names)}"
            raise RecipeError(f"there is no step {name!r}{hint}")
    return [step for step in steps if not requested_names or step.name in requested_names]


def _validate_inputs_exist(steps: list[RecipeStep], selected_steps: list[RecipeStep]) -> None:
    producers = {file.location: step.name for step in steps for file in step.outputs}
    selected_outputs = {file.location for step in selected_steps for file in step.outputs}
    for file in (file for step in selected_steps for file in step.inputs):
        if file.location in selected_outputs or file.location.exists():
            continue
        if file.location in producers:
            hint = f"; run the step {producers[file.location]!r} first"
        else:
            output_names = [location.name for location in producers]
            hint = f", and no step writes it{format_suggestion(file.location.name, output_names)}"
        raise file.node.create_error(f"there is no file {file.location.url}{hint}")


def _run_steps(
    steps: list[RecipeStep],
    report: RecipeRunReport,
    runner: StepRunner,
    on_step_finished: Callable[[RecipeStepReport], None],
) -> None:
    steps_by_name = {step.name: step for step in steps}
    step_reports = {step_report.name: step_report for step_report in report.steps}
    # Checks of existing outputs are independent of each other.
    dependencies = {
        step.name: steps_by_name.keys() & step.dependencies if runner.runs_transforms else set()
        for step in steps
    }
    sorter = TopologicalSorter(dependencies)
    sorter.prepare()
    running_steps: dict[Future[None], str] = {}
    executor = ThreadPoolExecutor(_MAX_CONCURRENT_STEPS, "recipe")
    try:
        while sorter.is_active():
            finished_names = []
            for name in sorter.get_ready():
                statuses = {step_reports[dependency].status for dependency in dependencies[name]}
                if statuses & {"failed", "blocked"}:
                    step_reports[name].status = "blocked"
                    finished_names.append(name)
                else:
                    running_steps[
                        executor.submit(runner.run_step, steps_by_name[name], step_reports[name])
                    ] = name
            if not finished_names:
                for future in wait(running_steps, return_when=FIRST_COMPLETED).done:
                    future.result()
                    finished_names.append(running_steps.pop(future))
            for name in finished_names:
                on_step_finished(step_reports[name])
                sorter.done(name)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _summarize_run(report: RecipeRunReport, steps: list[RecipeStep], *, is_full_run: bool) -> None:
    """Set the status and error of `report`, and note any shared check that applied to no output."""
    failures = [
        f"the step {step.name!r} ({step.node.file}, line {step.node.line}) failed: {error}"
        for step in steps
        if (error := report.get_step(step.name).error)
    ]
    report.status, report.error = ("failed", "\n".join(failures)) if failures else ("succeeded", None)
    if is_full_run and not failures:
        results_by_output = (
            output.checks for step in report.steps for output in step.outputs if output.checks
        )
        # Shared checks come first on every output, so they have the same index in each list.
        for results in zip(*results_by_output, strict=False):
            if all(result.verdict == "not applicable" for result in results):
                report.notes.append(
                    f"the check {results[0].check} applied to no output: {results[0].message}"
                )


def _write_report(report: RecipeRunReport, path_stem: Path) -> None:
    markdown_path, json_path = f"{path_stem}.md", f"{path_stem}.json"
    report.files = [markdown_path, json_path]
    contents = {
        FileLocation.resolve(markdown_path, "."): render_markdown(report).encode(),
        FileLocation.resolve(json_path, "."): msgspec.json.format(msgspec.json.encode(report)),
    }
    try:
        write_files_atomically(contents)
    except FunnelstreamError as error:
        raise RecipeStepError("\n".join(filter(None, [report.error, str(error)]))) from None
