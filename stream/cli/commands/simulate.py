"""The `simulate` command."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from stream.cli.input_loading import open_api_arguments, validate_output_path
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    AsOfOption,
    ExportOption,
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


def _create_what_if_option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel="What if")


_UsersOption = Annotated[int, typer.Option("--users", metavar="N", help="The number of users who enter.")]
_WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="COL=VALUE", help="Simulate only such users. Repeat it for more values."),
]
_RateOption = Annotated[
    list[str] | None,
    _create_what_if_option(
        "--rate", "STEP=RATE", "The probability of reaching a step: 60%, or a change such as +10%."
    ),
]
_SpeedOption = Annotated[
    list[str] | None, _create_what_if_option("--speed", "STEP=FACTOR", "2 halves the time to reach a step.")
]
_TrafficOption = Annotated[
    str,
    _create_what_if_option(
        "--traffic", "FACTOR", "Multiplies the number who enter, or a change such as +20%."
    ),
]
_MixOption = Annotated[
    list[str] | None,
    _create_what_if_option("--mix", "COL=VALUE:SHARE", "A new share, such as device=mobile:30%."),
]


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS)
def run_simulate(
    files: FilesArgument = None,
    funnel: FunnelOption = None,
    users: _UsersOption = 100_000,
    seed: SeedOption = 0,
    where: _WhereOption = None,
    rate: _RateOption = None,
    speed: _SpeedOption = None,
    traffic: _TrafficOption = "1",
    mix: _MixOption = None,
    output: ExportOption = None,
    as_of: AsOfOption = None,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Simulate hypothetical users in the funnel, and estimate the effect of a change."""
    from stream.api.simulate import simulate
    from stream.cli.render.simulation import render_simulation

    scenario: dict[str, Any] = defaultdict(dict, funnel=funnel, users=users, seed=seed)
    scenario["traffic"] = _parse_factor("--traffic", traffic)
    for dimension, value in _parse_assignments("--where", where, "device=mobile"):
        scenario["where"].setdefault(dimension, []).append(value)
    for step, amount in _parse_assignments("--rate", rate, "lead=+10%"):
        field = "rate_factors" if amount.startswith(("+", "-", "x")) else "rates"
        scenario[field][step] = _parse_factor("--rate", amount)
    for step, amount in _parse_assignments("--speed", speed, "lead=2"):
        scenario["speeds"][step] = _parse_factor("--speed", amount)
    for dimension, value_and_share in _parse_assignments("--mix", mix, "device=mobile:30%"):
        value, _, share = value_and_share.rpartition(":")
        scenario["mix"].setdefault(dimension, {})[value] = _parse_factor("--mix", share)
    if output:
        validate_output_path("--output", output, files or [])
    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        simulation = simulate(output=output, **scenario, **arguments)
    if as_json:
        print_json(simulation)
    else:
        create_console().print(render_simulation(simulation))


def _parse_assignments(flag: str, assignments: list[str] | None, example: str) -> Iterator[tuple[str, str]]:
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not separator:
            raise SettingError(f"{flag} {assignment!r} has no '='; write it as {flag} {example}")
        yield name.strip(), value.strip()


def _parse_factor(flag: str, text: str) -> float:
    """Return the number, percentage, relative change or multiplier in `text` as a factor.

    >>> [_parse_factor("--rate", text) for text in ("0.6", "60%", "+25%", "-50%", "x2")]
    [0.6, 0.6, 1.25, 0.5, 2.0]
    """
    match = re.fullmatch(r"(?:x|([+-])(?=.*%))?(\d+\.?\d*|\.\d+)(%?)", text.strip())
    if not match:
        raise SettingError(f"{flag}: {text!r} is not an amount; write 0.6, 60%, +10%, -10% or x1.5")
    sign, number, percent = match.groups()
    amount = float(number) / (100 if percent else 1)
    return {"+": 1 + amount, "-": 1 - amount}.get(sign, amount)
