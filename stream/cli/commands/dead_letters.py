"""The `dead-letters list` and `dead-letters resend` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.options import CLUSTER_FLAGS, JsonOption, Overrides, add_setting_flags, resolve_settings
from stream.cli.output import print_json, print_lines, print_warning
from stream.cli.process_setup import log_to_stderr

if TYPE_CHECKING:
    from stream.protocol.dead_letters import DeadLetter

_PREVIEW_BYTES = 200
_MAX_PRINTED_REJECTS = 10

_ReasonOption = Annotated[
    str | None, typer.Option("--reason", metavar="TEXT", help="Only those whose reason contains this text.")
]
_TopicOption = Annotated[
    str | None, typer.Option("--topic", metavar="NAME", help="Only those from this input topic.")
]
_OffsetsOption = Annotated[
    list[int] | None,
    typer.Option("--offset", metavar="N", help="Only those at this input offset. Repeatable."),
]

dead_letters_app = typer.Typer(help="List the rejected records, or send them again.", no_args_is_help=True)


@dead_letters_app.command("list")
@add_setting_flags(CLUSTER_FLAGS)
def run_list(
    reason: _ReasonOption = None,
    topic: _TopicOption = None,
    offsets: _OffsetsOption = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON Lines, with the complete records.")
    ] = False,
    *,
    overrides: Overrides,
) -> None:
    """Print each rejected record with its origin (topic:partition:offset) and the reason."""
    import asyncio

    import msgspec

    from stream.admin.dead_letters import DeadLetterFilter, format_origin, read_dead_letter_topic
    from stream.broker import open_broker
    from stream.broker.base import Broker

    async def print_dead_letters(broker: Broker) -> None:
        count = 0
        async for batch in read_dead_letter_topic(broker, DeadLetterFilter(reason, topic, offsets or ())):
            count += len(batch)
            if as_json:
                sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(batch))
                continue
            for dead_letter in batch:
                header = f"{format_origin(dead_letter)}  {dead_letter.received}  {dead_letter.reason}"
                preview = dead_letter.original_record[:_PREVIEW_BYTES].decode(errors="backslashreplace")
                ellipsis = "..." if dead_letter.size > _PREVIEW_BYTES else ""
                print_lines([header, f"    {preview}{ellipsis}"])
        sys.stdout.flush()
        print(f"{count:,} dead letter(s)", file=sys.stderr)

    log_to_stderr()
    asyncio.run(print_dead_letters(open_broker(resolve_settings(overrides))))


@dead_letters_app.command("resend")
@add_setting_flags(CLUSTER_FLAGS)
def run_resend(
    reason: _ReasonOption = None,
    topic: _TopicOption = None,
    offsets: _OffsetsOption = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="The corrected output of `list --json`.")
    ] = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Resend the records that would now be accepted. A record that is sent twice counts once."""
    import asyncio

    from stream.admin.dead_letters import (
        DeadLetterFilter,
        format_origin,
        read_dead_letter_file,
        read_dead_letter_topic,
        resend_dead_letters,
    )
    from stream.broker import open_broker

    log_to_stderr()
    settings = resolve_settings(overrides)
    broker = open_broker(settings)
    record_filter = DeadLetterFilter(reason, topic, offsets or ())
    rejected_count = 0

    def on_reject(dead_letter: DeadLetter, rejection_reason: str) -> None:
        nonlocal rejected_count
        rejected_count += 1
        if rejected_count <= _MAX_PRINTED_REJECTS:
            print_warning(f"not sent, {format_origin(dead_letter)}: {rejection_reason}")

    batches = (
        read_dead_letter_file(file, record_filter) if file else read_dead_letter_topic(broker, record_filter)
    )
    result = asyncio.run(resend_dead_letters(settings, broker, batches, on_reject))
    if as_json:
        print_json(result)
    else:
        print(
            f"sent {result.sent:,} record(s)"
            + (f"; {result.refused:,} would still be rejected" if result.refused else "")
        )
    raise typer.Exit(1 if result.refused else 0)
