"""The `status` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stream.cli.options import CLUSTER_FLAGS, JsonOption, Overrides, add_setting_flags, resolve_settings
from stream.cli.output import format_seconds, print_json, print_lines
from stream.cli.process_setup import log_to_stderr

if TYPE_CHECKING:
    from stream.client.status import Status


@add_setting_flags(CLUSTER_FLAGS)
def run_status(as_json: JsonOption = False, *, overrides: Overrides) -> None:
    """Show lag, the shards' owners, rejects, the age of the model and the generations."""
    import asyncio

    from stream.broker import open_broker
    from stream.client.status import read_status

    log_to_stderr()
    status = asyncio.run(read_status(open_broker(resolve_settings(overrides))))
    if as_json:
        print_json(status)
    else:
        print_lines(_format_status(status))


def _format_status(status: Status) -> Iterator[str]:
    topic_lags = ", ".join(f"{topic} {lag:,}" for topic, lag in status.lag.items())
    yield f"workers    {status.workers or 'none is running'}"
    yield f"as of      {f'{status.as_of:%Y-%m-%d %H:%M:%S} UTC' if status.as_of else 'no event yet'}"
    yield f"records    {status.read:,} read, {status.rejected:,} rejected"
    yield from (f"           {error.format_message()}" for error in status.field_errors)
    yield f"lag        {sum(status.lag.values()):,} ({topic_lags})"
    yield f"model      {'none' if status.model_age_s is None else f'{format_seconds(status.model_age_s)} old'}"
    if status.forgetting:
        yield f"forgetting {status.forgetting:,} request(s) not finished"
    yield from ("", f"shard {'rows':>13} {'lag':>8}  owner")
    for shard in status.shards:
        owner = (
            "none yet"
            if shard.owner is None
            else shard.owner + ("" if shard.alive else " (not working on it)")
        )
        yield f"{shard.shard:5} {shard.rows:13,} {shard.lag:8,}  {owner}"
    yield ""
    for generation in status.generations:
        yield (
            f"generation {generation.number}: {'live' if generation.live else 'not live'}, "
            f"made {generation.created:%Y-%m-%d %H:%M} UTC, {generation.workers} worker(s)"
        )
