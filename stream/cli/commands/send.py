"""The `send` command."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.input_loading import open_rejects_file, show_progress_bar
from stream.cli.options import (
    CLUSTER_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    RESET_FLAGS,
    Overrides,
    RejectsOption,
    add_setting_flags,
    collect_explicit_values,
    resolve_settings,
)
from stream.cli.output import print_warning
from stream.cli.process_setup import log_to_stderr
from stream.errors import InputError, SettingError

if TYPE_CHECKING:
    from stream.events.readers.event_reader import NativeRecordChunk, RejectedRecord
    from stream.events.validation.field_errors import FieldError

_MAX_PRINTED_REJECTS = 10


@add_setting_flags(CLUSTER_FLAGS, COLUMN_FLAGS, FUNNEL_FLAGS, RESET_FLAGS)
def run_send(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="The files, as for `report`.")],
    rejects: RejectsOption = None,
    speed: Annotated[
        str | None,
        typer.Option(
            "--speed",
            metavar="60x",
            help="Play the events in order, this many times faster than they happened.",
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Post them to `serve` at this address.")
    ] = None,
    *,
    overrides: Overrides,
) -> None:
    """Publish the events of files to Kafka or to a server. Sending a file twice counts it once."""
    import asyncio

    from stream.client.producer import SendResult, send_chunks
    from stream.common.time import get_current_time_us
    from stream.config.inheritance import MAPPING_SETTINGS
    from stream.events.readers.event_reader import read_records
    from stream.events.validation.field_errors import merge_field_errors

    if collect_explicit_values(overrides).keys() & MAPPING_SETTINGS:
        # The given mapping describes these files, which need not have the shape of the input topics' records.
        overrides = overrides | {"reset": f"mapping,mappings,{overrides.get('reset', '')}"}
    settings = resolve_settings(overrides, inherits_rules=url is None)
    speed_factor = None if speed is None else _parse_speed(speed)
    log_to_stderr()
    printed_count = 0
    field_errors: list[FieldError] = []

    def collect_field_errors(chunks: Iterator[NativeRecordChunk]) -> Iterator[NativeRecordChunk]:
        for chunk in chunks:
            field_errors.extend(chunk.list_field_errors())
            yield chunk

    with (
        open_rejects_file(rejects, files) as write_reject,
        show_progress_bar("Reading" if speed_factor else "Sending") as progress,
    ):

        def on_reject(reject: RejectedRecord) -> None:
            nonlocal printed_count
            if printed_count < _MAX_PRINTED_REJECTS:
                printed_count += 1
                print_warning(f"rejected {reject.origin}: {reject.reason}")
            if write_reject:
                write_reject(reject)

        chunks = read_records(
            list(files),
            settings.rules,
            now_us=get_current_time_us(),
            progress=progress,
            encoding=settings.encoding,
        )
        chunks = collect_field_errors(chunks)

        async def send_files() -> SendResult:
            if url is None:
                return await send_chunks(settings, chunks, on_reject, speed_factor)
            from stream.client.http_producer import open_http_producer

            async with open_http_producer(url, settings.write_key) as post_records:
                return await send_chunks(settings, chunks, on_reject, speed_factor, post_records)

        result = asyncio.run(send_files())
    for error in merge_field_errors(field_errors):
        print_warning(error.format_message())
    if result.rejected > printed_count:
        print_warning(f"rejected {result.rejected - printed_count:,} more; --rejects FILE writes them all")
    if result.rejected and not result.sent:
        raise InputError("every record was rejected")
    unsent_counts = {"rejected": result.rejected, "filtered out": result.filtered}
    suffix = "".join(f", {label} {count:,}" for label, count in unsent_counts.items() if count)
    print(f"sent {result.sent:,} events{suffix}")


def _parse_speed(text: str) -> float:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)x?", text.strip().lower())
    if not match or not float(match[1]):
        raise SettingError(f"--speed {text!r} is not a factor above zero, such as 60x or 0.5x")
    return float(match[1])
