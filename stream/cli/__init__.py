"""The command line.

Each command imports its dependencies inside its function, so that `--help` and the other commands do not load them.
"""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from stream.cli.commands.attribute import run_attribute
from stream.cli.commands.audit import run_audit
from stream.cli.commands.backtest import run_backtest
from stream.cli.commands.chances import run_chances
from stream.cli.commands.check import run_check
from stream.cli.commands.dead_letters import dead_letters_app
from stream.cli.commands.demo import run_demo
from stream.cli.commands.explain import run_explain
from stream.cli.commands.forecast import run_forecast
from stream.cli.commands.forget import run_forget
from stream.cli.commands.generations import run_generations
from stream.cli.commands.init import run_init
from stream.cli.commands.provision import run_provision
from stream.cli.commands.recipe import recipe_app
from stream.cli.commands.replay import run_replay
from stream.cli.commands.report import run_report
from stream.cli.commands.send import run_send
from stream.cli.commands.serve import run_serve
from stream.cli.commands.simulate import run_simulate
from stream.cli.commands.status import run_status
from stream.cli.commands.waits import run_waits
from stream.cli.commands.worker import run_worker
from stream.cli.output import print_error
from stream.errors import FunnelstreamError

app = typer.Typer(
    help="Conversion analytics on files or on Kafka: exact funnels, ad credit and forecasts.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback would show local variables, including passwords.
    pretty_exceptions_enable=False,
)
app.command("demo")(run_demo)
app.command("init")(run_init)
app.command("report")(run_report)
app.command("serve")(run_serve)
app.command("worker")(run_worker)
app.command("send")(run_send)
app.command("replay")(run_replay)
app.command("generations")(run_generations)
app.command("forecast")(run_forecast)
app.command("backtest")(run_backtest)
app.command("waits")(run_waits)
app.command("simulate")(run_simulate)
app.command("attribute")(run_attribute)
app.command("chances")(run_chances)
app.command("explain")(run_explain)
app.command("forget")(run_forget)
app.command("status")(run_status)
app.command("audit")(run_audit)
app.command("check")(run_check)
app.command("provision")(run_provision)
app.add_typer(dead_letters_app, name="dead-letters")
app.add_typer(recipe_app, name="recipe")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"funnelstream {version('funnelstream')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`. A `FunnelstreamError` or `OSError` prints one line and exits with status 1."""
    # Garbage collection of the libraries' objects, during import and at exit, takes a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app()
    except BrokenPipeError:
        # Otherwise the flush of stdout at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FunnelstreamError, OSError) as error:
        print_error(str(error))
        sys.exit(1)
