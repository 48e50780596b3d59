"""The `explain` command."""

from typing import Annotated

import typer

from stream.cli.input_loading import open_api_arguments
from stream.cli.options import (
    CLUSTER_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    AsOfOption,
    FilesArgument,
    JsonOption,
    Overrides,
    add_setting_flags,
)
from stream.cli.output import print_json, print_lines
from stream.cli.process_setup import log_to_stderr


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CLUSTER_FLAGS)
def run_explain(
    person: Annotated[str, typer.Argument(metavar="USER", help="A user id.", show_default=False)],
    files: FilesArgument = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="USER is an anonymous id.")] = False,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Show one person's events, links, journeys and ad credit, and explain how they are counted."""
    from stream.api.explain import explain
    from stream.cli.render.explain import format_explanation

    if not files:
        log_to_stderr()
    with open_api_arguments(files, overrides, as_of) as arguments:
        explanation = explain(person, anonymous=anonymous, **arguments)
    if as_json:
        print_json(explanation)
    else:
        print_lines(format_explanation(explanation))
