"""The `audit` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import CLUSTER_FLAGS, JsonOption, Overrides, add_setting_flags, resolve_settings
from stream.cli.output import print_json, print_lines
from stream.cli.process_setup import log_to_stderr

if TYPE_CHECKING:
    from stream.admin.audit import AuditResult
    from stream.protocol.audit import Discrepancy

_REPLAY_REMEDY = "rebuild with `funnelstream replay --switch`"
# By the location of a discrepancy. Any other location is a Cassandra table.
_REMEDIES = {"tallies": f"restart the workers; if it persists, {_REPLAY_REMEDY}", "inputs": _REPLAY_REMEDY}


@add_setting_flags(CLUSTER_FLAGS)
def run_audit(
    deep: Annotated[
        bool, typer.Option("--deep", help="Also recompute the aggregates from the topics.")
    ] = False,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Compare Cassandra's totals and counters with Kafka, and repair them. Exits with 1 if any differed."""
    import asyncio

    from stream.admin import audit
    from stream.broker import open_broker
    from stream.store import open_store

    settings = resolve_settings(overrides)
    log_to_stderr()
    broker = open_broker(settings)
    with open_store(settings) as store:
        result = asyncio.run(audit.run_audit(settings, broker, store, is_deep=deep))
    if as_json:
        print_json(result)
    else:
        print_lines(_format_audit(result, deep))
    raise typer.Exit(1 if result.difference_count else 0)


def _format_audit(result: AuditResult, is_deep: bool) -> Iterator[str]:
    yield from _format_discrepancies(result.differences, result.difference_count)
    if result.inputs_skipped:
        yield f"the inputs were not counted again: {result.inputs_skipped}"
    if not result.difference_count:
        sources = "the shards' histories" + ("" if result.inputs_skipped else " and the inputs")
        yield f"no differences: the counters and the totals agree with {sources if is_deep else 'Kafka'}"
    elif not result.unrepaired_count:
        yield f"{result.difference_count:,} difference(s), all repaired"
    else:
        yield f"{result.difference_count:,} difference(s); these could not be repaired:"
        yield from _format_discrepancies(result.unrepaired, result.unrepaired_count)
        for location in dict.fromkeys(discrepancy.location for discrepancy in result.unrepaired):
            yield f"for {location}: " + _REMEDIES.get(
                location, f"run `TRUNCATE {location}` in CQL, and audit again"
            )


def _format_discrepancies(discrepancies: list[Discrepancy], total_count: int) -> Iterator[str]:
    yield from (f"{discrepancy.location}: {discrepancy.description}" for discrepancy in discrepancies)
    if total_count > len(discrepancies):
        yield f"and {total_count - len(discrepancies):,} more"
