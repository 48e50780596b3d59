"""The `waits` command."""

from pathlib import Path
from typing import Annotated

import typer

from stream.cli.input_loading import open_api_arguments, validate_output_path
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
    SeedOption,
    add_setting_flags,
)
from stream.cli.output import create_console, print_json
from stream.errors import SettingError

_PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE.svg", help="Plot the fit check as an image.")
]


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS)
def run_waits(
    files: FilesArgument = None,
    funnel: FunnelOption = None,
    plot: _PlotOption = None,
    as_of: AsOfOption = None,
    seed: SeedOption = 0,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Show each step's rate and duration by segment, and check the fit against the observed durations."""
    from stream.api.waits import waits
    from stream.cli.render.waits import render_waits, render_waits_svg

    if plot:
        if plot.suffix.lower() != ".svg":
            raise SettingError(f"--plot {plot} would be an SVG image, so end its name with .svg")
        validate_output_path("--plot", plot, files or [])
    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        result = waits(funnel=funnel, seed=seed, **arguments)
    if plot:
        plot.write_text(render_waits_svg(result), encoding="utf-8")
    if as_json:
        print_json(result)
    else:
        console = create_console()
        console.print(render_waits(result, console.width))
