"""The `attribute` command."""

from typing import Annotated

import typer

from stream.cli.input_loading import open_api_arguments
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    GENERATION_FLAGS,
    AsOfOption,
    FilesArgument,
    JsonOption,
    Overrides,
    RejectsOption,
    SettingFlags,
    add_setting_flags,
    format_flag,
)
from stream.cli.output import create_console, print_json, print_warning

_ATTRIBUTION_FLAGS: SettingFlags = (
    *(flag for flag in FUNNEL_FLAGS if flag[0] == "lookback"),
    (
        "attribute_by",
        "COL",
        "The field of a click that earns credit: channel (default), campaign, ad or another.",
    ),
    ("half_life", "DURATION", "The age at which a click has half the weight, for time-decay (default 7d)."),
    ("landing_page", "COL", "The field of a click that holds its page (default landing_page)."),
)

_PathsOption = Annotated[
    str | None,
    typer.Option(
        "--paths", metavar="FILE", help="A table of paths with their conversions, instead of events."
    ),
]
_ModelOption = Annotated[
    str,
    typer.Option(
        "--model", metavar="NAME", help="first, last, linear, position, time-decay, shapley or markov."
    ),
]
_OrderOption = Annotated[
    int | None, typer.Option("--order", metavar="N", help="The Markov chain's order, 1 (default) to 4.")
]


@add_setting_flags(COLUMN_FLAGS, _ATTRIBUTION_FLAGS, CASSANDRA_FLAGS, GENERATION_FLAGS)
def run_attribute(
    files: FilesArgument = None,
    paths: _PathsOption = None,
    model: _ModelOption = "markov",
    order: _OrderOption = None,
    as_of: AsOfOption = None,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Attribute purchases and revenue to channels, from files, a table of paths or a cluster."""
    from stream.api.attribute import attribute, validate_path_table_arguments

    if paths is None:
        with open_api_arguments(files, overrides, as_of, rejects) as arguments:
            attribution = attribute(model=model, order=order, **arguments)
    else:
        encoding = overrides.pop("encoding", None)
        # Validated here so that the message names the flags as they were typed.
        event_options = {"as_of": as_of, "rejects": rejects, **overrides}
        event_flags = [format_flag(name) for name, value in event_options.items() if value]
        validate_path_table_arguments([*(files or ()), *event_flags])
        attribution = attribute(paths=paths, model=model, order=order, encoding=encoding)
    for note in attribution.notes:
        print_warning(note)
    if as_json:
        print_json(attribution)
    else:
        from stream.cli.render.attribution import render_attribution

        create_console().print(render_attribution(attribution))
