"""Terminal rendering of an attribution. Long lists are truncated to their largest rows."""

from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from stream.analytics.attribution.schema import (
    CONVERSION,
    NO_CONVERSION,
    START,
    UNATTRIBUTED,
    Attribution,
    ChannelCredit,
)
from stream.cli.output import escape_unprintable, format_share
from stream.cli.render.tables import MAX_ROWS, create_table, render_name, render_omitted_counts
from stream.config.rules import MISSING_VALUE

_NAME_WIDTH = 28
_MAX_MATRIX_CHANNELS = 5


def render_attribution(attribution: Attribution) -> RenderableType:
    """Return `attribution` laid out for a terminal."""
    model = f"markov, order {attribution.order}" if attribution.order else attribution.model
    summary = f"{attribution.conversions:,.0f} conversions"
    if any(attribution.value_by_currency.values()):
        summary += f" worth {_format_amounts(attribution.value_by_currency, ' and ')}"
    summary += f", {attribution.non_converting_paths:,.0f} paths without one"
    blocks: list[RenderableType] = [
        Text.assemble((model, "bold"), (f"  {summary}", "dim")),
        *_render_channels(attribution),
    ]
    if attribution.transitions:
        blocks += ["", *_render_transition_matrix(attribution)]
    if attribution.landings:
        blocks += ["", *_render_landings(attribution)]
    return Group(*blocks)


def _render_channels(attribution: Attribution) -> Iterator[RenderableType]:
    has_value = any(attribution.value_by_currency.values())
    formatters: dict[str, Callable[[ChannelCredit], str]] = {
        "Conversions": lambda row: f"{row.conversions:,.1f}",
        "Share": lambda row: format_share(row.conversions, attribution.conversions),
        "Value": lambda row: _format_amounts(row.value_by_currency) if has_value else "",
        "Cost": lambda row: _format_amounts(row.cost_by_currency),
        "Cost each": lambda row: "" if row.cost_per_conversion is None else f"{row.cost_per_conversion:,.2f}",
        "Return": lambda row: _format_amounts(row.return_on_spend_by_currency, unit="x"),
        "Removal": lambda row: "" if row.removal_effect is None else f"{row.removal_effect:.1%}",
    }
    rows = [
        row
        for index, row in enumerate(attribution.channels)
        if index < MAX_ROWS or row.channel == UNATTRIBUTED
    ]
    nonempty_columns = {
        header: formatter for header, formatter in formatters.items() if any(map(formatter, rows))
    }
    table = create_table(["Channel"], list(nonempty_columns))
    for row in rows:
        cells = (formatter(row) or "-" for formatter in nonempty_columns.values())
        table.add_row(render_name(row.channel, _NAME_WIDTH), *cells)
    yield table
    yield from render_omitted_counts(channels=len(attribution.channels) - len(rows))


def _render_transition_matrix(attribution: Attribution) -> Iterator[RenderableType]:
    channels = [row.channel for row in attribution.channels if row.channel != UNATTRIBUTED]
    top_channels = channels[:_MAX_MATRIX_CHANNELS]
    shares = {(edge.source, edge.target): edge.share for edge in attribution.transitions}
    table = create_table(
        ["From, to"], [*(render_name(name, 9) for name in top_channels), "converts", "stops"]
    )
    for source in (START, *top_channels):
        row_shares = (shares.get((source, target)) for target in (*top_channels, CONVERSION, NO_CONVERSION))
        table.add_row(
            render_name(source, 12), *("-" if share is None else f"{share:.1%}" for share in row_shares)
        )
    yield table
    yield from render_omitted_counts(channels=len(channels) - len(top_channels))


def _render_landings(attribution: Attribution) -> Iterator[RenderableType]:
    table = create_table(["Landing page", "Channel"], ["Clicks", "Converted", "Rate", "90% interval"])
    for row in attribution.landings[:MAX_ROWS]:
        table.add_row(
            render_name(row.landing_page, _NAME_WIDTH),
            render_name(row.channel, _NAME_WIDTH),
            f"{row.clicks:,}",
            f"{row.conversions:,}",
            f"{row.rate:.1%}",
            f"{row.rate_low:.1%} to {row.rate_high:.1%}",
        )
    yield table
    yield from render_omitted_counts(rows=len(attribution.landings) - MAX_ROWS)


def _format_amounts(amounts: dict[str, float], separator: str = "\n", unit: str = "") -> str:
    return separator.join(
        f"{amount:,.2f}{unit}" + ("" if currency == MISSING_VALUE else f" {escape_unprintable(currency)}")
        for currency, amount in amounts.items()
    )
