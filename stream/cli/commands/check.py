"""The `check` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from stream.cli.commands.provision import require_server_address
from stream.cli.options import (
    CLUSTER_FLAGS,
    FUNNEL_FLAGS,
    MAPPING_FLAGS,
    PARTITIONING_FLAGS,
    JsonOption,
    Overrides,
    add_setting_flags,
    resolve_settings,
)
from stream.cli.output import print_json, print_lines
from stream.cli.process_setup import log_to_stderr
from stream.errors import ServerError, StateError

if TYPE_CHECKING:
    from stream.admin.preflight import PreflightResult


@add_setting_flags(CLUSTER_FLAGS, MAPPING_FLAGS, FUNNEL_FLAGS, PARTITIONING_FLAGS)
def run_check(as_json: JsonOption = False, *, overrides: Overrides) -> None:
    """Test connections, permissions and retention, and show how the inputs would be read. It changes nothing."""
    import asyncio

    from stream.admin.preflight import run_preflight

    try:
        settings = resolve_settings(overrides)
    except ServerError, StateError:
        # The preflight reports why the catalog cannot be read, among its other findings.
        settings = resolve_settings(overrides, inherits_rules=False)
    log_to_stderr()
    require_server_address(settings)
    result = asyncio.run(run_preflight(settings))
    if as_json:
        print_json(result)
    else:
        print_lines(_format_preflight(result))
    raise typer.Exit(1 if result.has_failed else 0)


def _format_preflight(result: PreflightResult) -> Iterator[str]:
    yield from (f"{finding.level:8} {finding.about:10} {finding.message}" for finding in result.findings)
    for sample in result.samples:
        yield from ("", sample.topic)
        for event in sample.events:
            yield "  read as  " + ", ".join(f"{name}={value}" for name, value in event.items())
        yield from (f"  rejected {count:,} x {reason}" for reason, count in sample.reasons.items())
        yield from (f"  {error.format_message()}" for error in sample.field_errors)
