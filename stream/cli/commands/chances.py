"""The `chances` command."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from stream.cli.input_loading import open_api_arguments, validate_output_path
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    KAFKA_FLAGS,
    AsOfOption,
    ExportOption,
    FilesArgument,
    FunnelOption,
    JsonOption,
    Overrides,
    RejectsOption,
    SettingFlags,
    add_setting_flags,
)
from stream.cli.output import create_console, print_json, print_warning

if TYPE_CHECKING:
    from stream.analytics.scoring import Chances

_TRAIT_FLAGS: SettingFlags = (
    ("traits", "A,B", "Properties at entry to score people by, besides those of --by."),
)


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, _TRAIT_FLAGS, KAFKA_FLAGS, CASSANDRA_FLAGS)
def run_chances(
    files: FilesArgument = None,
    funnel: FunnelOption = None,
    output: ExportOption = None,
    as_of: AsOfOption = None,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Show each pending person's probability of converting, and the properties associated with converting."""
    from stream.analytics.export import export_table, validate_export_path
    from stream.api.chances import chances

    if output:
        validate_export_path(output)
        validate_output_path("--output", output, files or [])
    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        result = chances(funnel=funnel, **arguments)
    for note in result.notes:
        print_warning(note)
    if output:
        export_table(result.people, output)
    if as_json:
        print_json(_build_document(result))
    else:
        from stream.cli.render.chances import render_chances

        create_console().print(render_chances(result, output))


def _build_document(result: Chances) -> dict[str, Any]:
    """Return the fields of `result`, with the data frame `people` already encoded as JSON."""
    import msgspec

    document = {field.name: getattr(result, field.name) for field in fields(result)}
    return document | {"people": msgspec.Raw(result.people.write_json())}
