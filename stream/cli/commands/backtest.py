"""The `backtest` command."""

from typing import Annotated

import typer

from stream.cli.input_loading import open_api_arguments
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    AsOfOption,
    FilesArgument,
    FunnelOption,
    JsonOption,
    Overrides,
    RejectsOption,
    add_setting_flags,
)
from stream.cli.output import create_console, print_json

_CutsOption = Annotated[
    int, typer.Option("--cuts", metavar="N", min=1, help="The number of latest forecast origins to test.")
]


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS)
def run_backtest(
    files: FilesArgument = None,
    funnel: FunnelOption = None,
    cuts: _CutsOption = 26,
    as_of: AsOfOption = None,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Show the accuracy of past forecasts, compared with converted / entered and Kaplan-Meier."""
    from stream.api.forecast import backtest
    from stream.cli.render.forecast import render_backtest

    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        result = backtest(funnel=funnel, cuts=cuts, **arguments)
    if as_json:
        print_json(result)
    else:
        create_console().print(render_backtest(result))
