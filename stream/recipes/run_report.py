"""The report of a recipe run, and its Markdown rendering. The field names are the public JSON keys."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

import msgspec

from stream.common.redaction import redact_credentials
from stream.transforms.checks import CheckVerdict, DataCheckResult, format_check_result

# "blocked" means that a dependency failed. "not run" means excluded by `--only`, or interrupted.
RecipeStepStatus = Literal["ran", "unchanged", "checked", "failed", "blocked", "not run"]

# Characters that could start an HTML tag, a link, emphasis, code, math, a table cell or a block element.
_MARKUP_PATTERN = re.compile(
    r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\."
)
_WHITESPACE_OR_CONTROL_PATTERN = re.compile("[\\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")
# Generated values that must stay exact, even if a short password occurs in them.
_UNREDACTED_FIELDS = ("status", "verdict", "type", "files")


class RecipeFileReport(msgspec.Struct):
    file: str
    rows: int | None = None
    checks: list[DataCheckResult] = []


class RecipeStepReport(msgspec.Struct):
    name: str
    description: str
    transform: str
    type: str
    # The names of the steps that write this step's inputs.
    after: list[str]
    inputs: list[RecipeFileReport]
    outputs: list[RecipeFileReport]
    status: RecipeStepStatus = "not run"
    seconds: float = 0.0
    notes: list[str] = []
    error: str | None = None

    def format_check_messages(self, verdict: CheckVerdict) -> list[str]:
        """Return a message for each check result that has `verdict`."""
        return [
            f"the check {result.check} {verdict} on {output.file}: {result.message}"
            for output in self.outputs
            for result in output.checks
            if result.verdict == verdict
        ]


class RecipeRunReport(msgspec.Struct):
    format: Literal[1]
    recipe: str
    started: datetime
    # The paths of this report's Markdown and JSON files.
    files: list[str]
    status: Literal["succeeded", "failed"] = "failed"
    seconds: float = 0.0
    error: str | None = None
    notes: list[str] = []
    steps: list[RecipeStepReport] = []

    def get_step(self, name: str) -> RecipeStepReport:
        """Return the report of the step `name`. Raise `KeyError` if there is none."""
        return {step.name: step for step in self.steps}[name]


def redact_report[Report: msgspec.Struct](report: Report, urls: list[str]) -> Report:
    """Return a deep copy of `report` without URL credentials or the secrets of `urls`."""
    names = (name for name in report.__struct_fields__ if name not in _UNREDACTED_FIELDS)
    changes = {name: _redact_value(getattr(report, name), urls) for name in names}
    return msgspec.structs.replace(report, **changes)


def _redact_value(value: Any, urls: list[str]) -> Any:
    if isinstance(value, msgspec.Struct):
        return redact_report(value, urls)
    if isinstance(value, dict):
        return {_redact_value(key, urls): _redact_value(item, urls) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, urls) for item in value]
    if isinstance(value, str):
        return redact_credentials(value.encode(errors="replace").decode(), urls)
    return value


def escape_markdown(text: str) -> str:
    r"""Return Markdown that renders `text` literally, on one line.

    >>> print(escape_markdown("<b>user_id</b> | *x*"))
    \<b\>user_id\</b\> \| \*x\*
    """
    return _MARKUP_PATTERN.sub(r"\\\g<0>", _WHITESPACE_OR_CONTROL_PATTERN.sub(" ", text).strip())


def render_markdown(report: RecipeRunReport) -> str:
    """Return `report` as a Markdown document."""
    blocks = [
        f"# Recipe {escape_markdown(report.recipe)}",
        f"Started {report.started:%Y-%m-%d %H:%M:%S} UTC, and {report.status} after {report.seconds:.2f} s.",
        *(f"**Error:** {escape_markdown(line)}" for line in (report.error or "").splitlines()),
        *(f"**Note:** {escape_markdown(note)}" for note in report.notes),
    ]
    if report.steps:
        rows = (
            [
                step.name,
                step.status,
                ", ".join(step.after),
                format_row_counts(step.outputs),
                f"{step.seconds:.2f}",
            ]
            for step in report.steps
        )
        blocks.append("\n".join(_render_dependency_graph(report.steps)))
        blocks.append(_render_table(["Step", "Status", "After", "Rows", "Seconds"], rows))
    for step in report.steps:
        blocks += _render_step_section(step)
    return "\n\n".join(filter(None, blocks)) + "\n"


def format_row_counts(files: Iterable[RecipeFileReport]) -> str:
    """Return the known row counts of `files`, as in "1,200 + 35"."""
    return " + ".join(f"{file.rows:,}" for file in files if file.rows is not None)


def _render_dependency_graph(steps: list[RecipeStepReport]) -> Iterator[str]:
    node_ids = {step.name: f"s{number}" for number, step in enumerate(steps, 1)}
    yield "```mermaid\nflowchart TD"
    for step in steps:
        label = _WHITESPACE_OR_CONTROL_PATTERN.sub(" ", step.name)
        escaped_label = re.sub(r"[^\w -]", lambda match: f"#{ord(match[0])};", label)
        yield f'    {node_ids[step.name]}["{escaped_label}"]'
        yield from (f"    {node_ids[name]} --> {node_ids[step.name]}" for name in step.after)
    yield "```"


def _render_step_section(step: RecipeStepReport) -> Iterator[str]:
    yield f"## {escape_markdown(step.name)}"
    yield escape_markdown(step.description)
    yield f"Transform {escape_markdown(step.transform)} ({step.type}): {step.status}, {step.seconds:.2f} s."
    if step.error:
        yield f"**Error:** {escape_markdown(step.error)}"
    yield from (f"**Note:** {escape_markdown(note)}" for note in step.notes)
    file_rows = (
        [file.file, direction, format_row_counts([file])]
        for direction, files in (("in", step.inputs), ("out", step.outputs))
        for file in files
    )
    yield _render_table(["File", "Side", "Rows"], file_rows)
    check_rows = [
        [output.file, result.check, result.verdict, format_check_result(result)]
        for output in step.outputs
        for result in output.checks
        if result.verdict != "not applicable"
    ]
    if check_rows:
        yield _render_table(["Output", "Check", "Verdict", "Result"], check_rows)


def _render_table(column_names: list[str], rows: Iterable[list[str]]) -> str:
    lines = [column_names, ["---"] * len(column_names), *(list(map(escape_markdown, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
