"""Terminal rendering of forecasts and backtests."""

from rich.console import Group, RenderableType
from rich.text import Text

from stream.analytics.backtest import Backtest
from stream.cli.output import escape_unprintable
from stream.cli.render.tables import (
    MAX_ROWS,
    create_table,
    render_interval,
    render_model_flags,
    render_name,
    render_omitted_counts,
)
from stream.config.rules import MISSING_VALUE
from stream.models.forecast.conversions import Forecast
from stream.models.funnel_model import MIN_TRANSITIONS

MAX_DISPLAYED_CURRENCIES = 3
LABEL_WIDTH = 24


def render_revenue_label(currency: str) -> Text:
    return render_name("Revenue" if currency == MISSING_VALUE else f"Revenue, {currency}", LABEL_WIDTH)


def render_forecast(forecast: Forecast | None) -> RenderableType:
    """Return `forecast` laid out for a terminal."""
    if forecast is None:
        return Text(
            f"Too little data for a forecast: every step must have been taken {MIN_TRANSITIONS} times."
        )
    headline = Text.assemble(
        (escape_unprintable(forecast.funnel), "bold"),
        f"  of {forecast.pending:,} pending {forecast.count}, ",
        render_interval(forecast),
        " will convert",
    )
    currencies = list(forecast.revenue)[:MAX_DISPLAYED_CURRENCIES]
    table = create_table(["Day"], ["Conversions", *map(render_revenue_label, currencies)])
    for day in forecast.days[:MAX_ROWS]:
        revenues = (render_interval(day.revenue[currency]) for currency in currencies)
        table.add_row(f"{day.day:%a %Y-%m-%d}", render_interval(day, "{:,.1f}".format), *revenues)
    table.add_section()
    total_revenues = (render_interval(forecast.revenue[currency]) for currency in currencies)
    table.add_row("All", render_interval(forecast), *total_revenues)
    return Group(
        headline,
        Text(f"As of {forecast.as_of:%Y-%m-%d %H:%M:%S} UTC, with 90% intervals", "dim"),
        *render_model_flags(forecast.flags),
        "",
        table,
        *render_omitted_counts(
            days=len(forecast.days) - MAX_ROWS, revenues=len(forecast.revenue) - len(currencies)
        ),
    )


def render_backtest(backtest: Backtest) -> RenderableType:
    """Return `backtest` laid out for a terminal."""
    if not backtest.cuts:
        return Text(
            "Too little history for a backtest: it needs enough data to forecast, and then a full window."
        )
    table = create_table(["Cut (UTC)"], ["Pending", "Actual", "Model (90%)", "Kaplan-Meier", "Conv./entered"])
    for fold in backtest.cuts:
        table.add_row(
            f"{fold.at:%Y-%m-%d}",
            f"{fold.pending:,}",
            f"{fold.actual:,}",
            render_interval(fold.model),
            "-" if fold.kaplan_meier is None else f"{fold.kaplan_meier:,.0f}",
            f"{fold.converted_over_entered:,.0f}",
        )
    table.add_section()
    table.add_row(
        "Error", "", "", *("-" if error is None else f"{error:.1%}" for error in backtest.errors.values())
    )
    return Group(
        Text.assemble(
            (escape_unprintable(backtest.funnel), "bold"), "  how many pending journeys went on to convert"
        ),
        table,
        f"The model's interval held at {backtest.held} of {len(backtest.cuts)} cuts.",
    )
