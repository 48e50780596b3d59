"""The `generations` command."""

from typing import Annotated

import typer

from stream.cli.options import CLUSTER_FLAGS, JsonOption, Overrides, add_setting_flags, resolve_settings
from stream.cli.output import create_console, escape_unprintable, print_json
from stream.cli.process_setup import log_to_stderr

_DropOption = Annotated[
    int | None, typer.Option("--drop", metavar="N", help="Delete this generation's topics and aggregates.")
]


@add_setting_flags(CLUSTER_FLAGS)
def run_generations(drop: _DropOption = None, as_json: JsonOption = False, *, overrides: Overrides) -> None:
    """List the generations that replays have created, or drop one."""
    import asyncio

    from stream.admin.generations import drop_generation, list_generations
    from stream.broker import open_broker
    from stream.cli.render.tables import create_table
    from stream.store import open_store

    settings = resolve_settings(overrides)
    log_to_stderr()
    broker = open_broker(settings)
    if drop is not None:
        with open_store(settings) as store:
            asyncio.run(drop_generation(broker, store, drop))
    generations = asyncio.run(list_generations(broker))
    if as_json:
        print_json({"generations": generations})
        return
    table = create_table(["Generation", "State", "Created (UTC)", "Unlike the live one"], [])
    for generation in generations:
        differences = escape_unprintable(
            "; ".join(filter(None, [generation.bounds, *generation.differences]))
        )
        table.add_row(
            str(generation.number), generation.state, f"{generation.created:%Y-%m-%d %H:%M}", differences
        )
    create_console().print(table)
