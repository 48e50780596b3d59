"""The `demo` command."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.commands.report import print_report
from stream.cli.options import JsonOption
from stream.cli.process_setup import log_to_stderr

if TYPE_CHECKING:
    from stream.web.context import PublishEvents, ServerContext

_NON_INTERACTIVE_DURATION_S = 10


def run_demo(
    seconds: Annotated[
        float | None,
        typer.Option(
            "--seconds", metavar="N", min=0, help="End after this much live traffic.", show_default=False
        ),
    ] = None,
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65_535, help="0 selects any free port.")
    ] = 0,
    people: Annotated[
        int,
        typer.Option("--people", metavar="N", min=1, max=5_000_000, help="The number of people to generate."),
    ] = 40_000,
    seed: Annotated[
        int, typer.Option("--seed", metavar="N", min=0, help="The seed of the generated traffic.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Serve the dashboard over six weeks of synthetic history and live traffic. No data is kept."""
    # Printed before the slow imports, so that the user sees a response at once.
    print("Counting six weeks of synthetic traffic.", file=sys.stderr)
    import asyncio
    import logging
    import signal
    import tempfile
    from contextlib import suppress

    from stream.analytics.report.builder import build_report
    from stream.cli.demo_traffic import DEMO_SETTINGS, PLAYBACK_SPEED, DemoTraffic
    from stream.config.loader import parse_settings
    from stream.store.aggregate_reader import read_aggregates
    from stream.web.server import run_server

    stop_message = "Press Ctrl-C to stop." if seconds is None else f"It ends in {seconds:g} s."
    if seconds is None and not sys.stdout.isatty():
        seconds = _NON_INTERACTIVE_DURATION_S
        stop_message = (
            f"It ends in {seconds} s, as the output is not a terminal; --seconds N keeps it longer."
        )
    traffic = DemoTraffic(people, seed)

    async def play_traffic(context: ServerContext, publish: PublishEvents) -> None:
        await traffic.ingest_history(context, publish)
        print_report(await asyncio.to_thread(lambda: build_report(read_aggregates(context.store))), as_json)
        print(
            f"\nThe dashboard is at http://{context.settings.host}:{context.settings.port}/\n"
            f"Traffic continues at {PLAYBACK_SPEED} times its real speed, and mobile leads have just dropped.\n"
            f"{stop_message}",
            file=sys.stderr if as_json else sys.stdout,
            flush=True,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await traffic.publish_live_events(publish)

    log_to_stderr(logging.WARNING)
    # Closing the terminal must also remove the temporary directory.
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGINT))
    with tempfile.TemporaryDirectory(prefix="funnelstream-demo-") as data_directory:
        # The environment is ignored: it may name a real cluster, which must never receive this traffic.
        settings = parse_settings(DEMO_SETTINGS | {"data_dir": data_directory, "port": port})
        asyncio.run(run_server(settings, play_traffic))
