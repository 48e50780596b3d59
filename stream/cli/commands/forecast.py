"""The `forecast` command."""

from stream.cli.input_loading import open_api_arguments
from stream.cli.options import (
    CASSANDRA_FLAGS,
    COLUMN_FLAGS,
    FUNNEL_FLAGS,
    AsOfOption,
    FilesArgument,
    FromDayOption,
    FunnelOption,
    JsonOption,
    Overrides,
    RejectsOption,
    SeedOption,
    ToDayOption,
    add_setting_flags,
)
from stream.cli.output import create_console, print_json


@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS)
def run_forecast(
    files: FilesArgument = None,
    funnel: FunnelOption = None,
    as_of: AsOfOption = None,
    from_day: FromDayOption = None,
    to_day: ToDayOption = None,
    seed: SeedOption = 0,
    rejects: RejectsOption = None,
    as_json: JsonOption = False,
    *,
    overrides: Overrides,
) -> None:
    """Forecast how many pending entries will convert, on which days and for how much revenue."""
    from stream.api.forecast import forecast
    from stream.cli.render.forecast import render_forecast

    with open_api_arguments(files, overrides, as_of, rejects) as arguments:
        result = forecast(funnel=funnel, from_day=from_day, to_day=to_day, seed=seed, **arguments)
    if as_json:
        print_json(result)
    else:
        create_console().print(render_forecast(result))
