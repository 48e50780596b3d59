"""The `recipe run` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import JsonOption
from stream.cli.output import print_error, print_json, print_lines, print_warning
from stream.errors import FunnelstreamError

if TYPE_CHECKING:
    from stream.recipes.run_report import RecipeStepReport

recipe_app = typer.Typer(help="Run a YAML recipe of steps and checks.", no_args_is_help=True)


@recipe_app.command("run")
def run_recipe(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The recipe.")],
    only: Annotated[
        list[str] | None, typer.Option("--only", metavar="STEP", help="Run only this step. Repeatable.")
    ] = None,
    no_checks: Annotated[bool, typer.Option("--no-checks", help="Run the steps without checks.")] = False,
    checks_only: Annotated[
        bool, typer.Option("--checks-only", help="Check the existing outputs, and change none.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Also run the steps that are unchanged.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the steps whose inputs, code or arguments have changed, and write a log."""
    from stream.recipes.run_report import format_row_counts
    from stream.recipes.scheduler import RecipeRunError, pipe

    def print_step(step: RecipeStepReport) -> None:
        if not as_json:
            row_counts = format_row_counts(step.outputs)
            suffix = f": {row_counts} rows" if row_counts else ""
            print_lines([f"{step.status:<9} {step.seconds:6.2f} s  {step.name}{suffix}"])
            sys.stdout.flush()
        for message in (*step.notes, *step.format_check_messages("warned")):
            print_warning(f"{step.name}: {message}")

    try:
        run_report = pipe(
            file,
            only=only or (),
            no_checks=no_checks,
            checks_only=checks_only,
            force=force,
            on_step=print_step,
        )
    except FunnelstreamError as error:
        if as_json and isinstance(error, RecipeRunError):
            print_json(error.log)
        for line in str(error).splitlines():
            print_error(line)
        raise typer.Exit(1) from None
    for note in run_report.notes:
        print_warning(note)
    if as_json:
        print_json(run_report)
    else:
        print_lines([f"the log is {run_report.files[0]}"])
