"""`stream.attribute`: each channel's share of conversions and revenue."""

from typing import Any

from stream.analytics.attribution.builder import AttributionData, build_attribution_data
from stream.analytics.attribution.path_table_reader import read_path_table
from stream.analytics.attribution.schema import Attribution
from stream.analytics.attribution.summary import parse_model
from stream.analytics.loading import Sources
from stream.api.inputs import WarningCallback, load_input
from stream.config.loader import load_settings
from stream.errors import SettingError
from stream.events.readers.event_reader import ProgressCallback
from stream.events.readers.format_detection import EventSource


def attribute(
    source: Sources = None,
    *,
    paths: EventSource | None = None,
    model: str = "markov",
    order: int | None = None,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Attribution:
    """Return the attribution under `model` of the events in `source`, the path table `paths`, or stored aggregates.

    `order` is the order of the Markov chain. `settings` are those of the command line, such as `lookback`,
    `attribute_by` and `cassandra`. `stream.api` describes `source` and the callbacks.

    >>> import polars as pl
    >>> table = pl.DataFrame({"path": ["search > email", "email"], "conversions": [2, 1]})
    >>> [(row.channel, row.conversions) for row in attribute(paths=table, model="linear").channels]
    [('email', 2.0), ('search', 1.0)]
    """
    model, order = parse_model(model, order)
    if paths is None:
        data = build_attribution_data(
            load_input(source, settings, progress, on_warning, check_funnels=False).snapshot
        )
    else:
        encoding = load_settings(encoding=settings.pop("encoding", None)).encoding
        validate_path_table_arguments([*settings] if source is None else ["events", *settings])
        data = AttributionData(read_path_table(paths, encoding))
    return data.build_attribution(model, order)


def validate_path_table_arguments(event_arguments: list[str]) -> None:
    """Raise `SettingError` naming `event_arguments`, if there are any: they do not apply to a path table."""
    if event_arguments:
        raise SettingError(f"a table of paths is already aggregated; leave out: {', '.join(event_arguments)}")
