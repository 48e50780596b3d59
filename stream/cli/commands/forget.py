"""The `forget` command."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from stream.cli.options import CLUSTER_FLAGS, JsonOption, Overrides, add_setting_flags, resolve_settings
from stream.cli.output import print_json
from stream.cli.process_setup import log_to_stderr
from stream.errors import InputError, SettingError


@add_setting_flags(CLUSTER_FLAGS)
def run_forget(
    people: Annotated[list[str] | None, typer.Argument(metavar="USER", help="User ids.")] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="More ids, one per line.")
    ] = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="The ids are anonymous ids.")] = False,
    keep_counts: Annotated[
        bool, typer.Option("--keep-counts", help="Keep these people in the counts.")
    ] = False,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Erase people's events received or dated up to now, including linked anonymous events, and wait for completion."""
    import asyncio

    from stream.admin.erasure.coordinator import erase_people
    from stream.broker import open_broker
    from stream.events.models import encode_person_id
    from stream.store import open_store

    raw_ids = [*(people or ()), *(_read_ids(file) if file else ())]
    person_ids = {encode_person_id(raw_id, is_anonymous=anonymous) for raw_id in raw_ids}
    if not person_ids:
        raise SettingError("no ids to forget; give ids, or --file FILE with one per line")
    settings = resolve_settings(overrides)
    log_to_stderr()
    broker = open_broker(settings)
    with open_store(settings) as store:
        result = asyncio.run(erase_people(settings, broker, store, person_ids, keeps_counts=keep_counts))
    if as_json:
        print_json(result)
        return
    print(
        f"done: forgot {result.user_ids:,} user id(s) and {result.anonymous_ids:,} anonymous id(s) in "
        f"{len(result.generations)} generation(s), and {'kept' if keep_counts else 'removed'} their counts"
    )
    if result.archived_records is not None:
        print(f"erased {result.archived_records:,} record(s) from the archive")
    if result.dead_letters is not None:
        print(f"erased {result.dead_letters:,} dead letter(s)")
    if result.trimmed_topics:
        print(f"trimmed the archived records from {', '.join(result.trimmed_topics)}")
    if result.remaining_topics:
        print("these topics can still hold their records, since Kafka cannot delete single records:")
    for remaining in result.remaining_topics:
        print(f"  {remaining.topic}: {_format_retention(remaining.retention_ms)}")


def _format_retention(retention_ms: int | None) -> str:
    from stream.common.time import format_duration

    if retention_ms is None:
        return "retention unknown, since this user lacks DescribeConfigs"
    if not 0 <= retention_ms < timedelta.max // timedelta(milliseconds=1):
        return "retention unlimited"
    return f"retention {format_duration(timedelta(milliseconds=retention_ms))}"


def _read_ids(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, with one id per line") from None
