"""The `report` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream.cli.input_loading import open_api_arguments, validate_output_path
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    GENERATION_FLAGS,
    AsOfOption,
    FilesArgument,
    FromDayOption,
    JsonOption,
    Overrides,
    RejectsOption,
    ToDayOption,
    add_setting_flags,
    resolve_settings,
)
from stream.cli.output import create_console, print_json

if TYPE_CHECKING:
    from stream.analytics.report.schema import Report

_TrendOption = Annotated[
    str | None,
    typer.Option(
        "--trend", metavar="hour|day|week|month", help="Add a trend, of journeys unless --count is given."
    ),
]
_HtmlOption = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Also write the dashboard's views to one self-contained page."
    ),
]


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS, GENERATION_FLAGS)
def run_report(
    files: FilesArgument = None,
    as_of: AsOfOption = None,
    from_day: FromDayOption = None,
    to_day: ToDayOption = None,
    trend: _TrendOption = None,
    rejects: RejectsOption = None,
    html: _HtmlOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Show funnels, forecasts and ads, from files or from a cluster."""
    from stream.api.report import load_report

    if html:
        validate_output_path("--html", html, files or [])
    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        report, snapshot = load_report(
            from_day=from_day, to_day=to_day, trend=trend, include_all_tables=html is not None, **arguments
        )
    if html:
        from stream.analytics.date_range import DateRange
        from stream.web.html_report import render_html_report

        date_range = DateRange(report.from_day, report.to_day)
        html.write_bytes(
            render_html_report(
                snapshot, date_range, resolve_settings(overrides, inherits_rules=False)
            ).encode()
        )
    print_report(report, as_json)


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        from stream.cli.render.report import render_report

        console = create_console()
        console.print(render_report(report, console.width))
