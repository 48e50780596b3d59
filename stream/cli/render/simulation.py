"""Terminal rendering of a simulation."""

from collections.abc import Callable
from functools import partial

from rich.console import Group, RenderableType
from rich.text import Text

from stream.cli.output import escape_unprintable, format_seconds
from stream.cli.render.forecast import LABEL_WIDTH, MAX_DISPLAYED_CURRENCIES, render_revenue_label
from stream.cli.render.tables import (
    NumberFormatter,
    create_table,
    render_interval,
    render_model_flags,
    render_name,
    render_omitted_counts,
)
from stream.models.intervals import Interval
from stream.models.simulation.simulator import Difference, Simulation, Summary


def render_simulation(simulation: Simulation) -> RenderableType:
    """Return `simulation` laid out for a terminal."""
    baseline, difference = simulation.baseline, simulation.difference
    runs = [baseline, simulation.what_if] if simulation.what_if else [baseline]
    table = create_table([""], ["Baseline", "What if", "Difference"] if difference else ["Simulated"])
    separator = "\n" if difference else " "

    def add_metric_row(
        label: Text | str,
        get_metric: Callable[[Summary | Difference], Interval | None],
        format_number: NumberFormatter,
    ) -> None:
        cells = [render_interval(get_metric(run), format_number, separator) for run in runs]
        if difference:
            cells.append(
                render_interval(get_metric(difference), partial(_format_signed, format_number), separator)
            )
        table.add_row(label, *cells)

    table.add_row(render_name(baseline.steps[0].name, LABEL_WIDTH), *(f"{run.users:,}" for run in runs))
    for index, step in enumerate(baseline.steps[1:-1], 1):
        step_cells = (render_interval(run.steps[index], separator=separator) for run in runs)
        table.add_row(render_name(step.name, LABEL_WIDTH), *step_cells)
    add_metric_row(
        render_name(baseline.steps[-1].name, LABEL_WIDTH), lambda run: run.converted, "{:,.0f}".format
    )
    table.add_section()
    add_metric_row("Rate", lambda run: run.conversion_rate, "{:.1%}".format)
    for currency in list(baseline.revenue)[:MAX_DISPLAYED_CURRENCIES]:
        add_metric_row(render_revenue_label(currency), partial(_get_revenue, currency), "{:,.0f}".format)
    add_metric_row("Mean time", lambda run: run.mean_time_to_convert_s, format_seconds)
    table.add_row("Median time", *(format_seconds(run.time_to_convert_s["p50"]) for run in runs))
    return Group(
        Text.assemble(
            (escape_unprintable(simulation.funnel), "bold"),
            (f"  seed {simulation.seed}, with 90% intervals", "dim"),
        ),
        *render_model_flags(simulation.flags),
        table,
        *render_omitted_counts(revenues=len(baseline.revenue) - MAX_DISPLAYED_CURRENCIES),
    )


def _get_revenue(currency: str, run: Summary | Difference) -> Interval:
    return run.revenue[currency]


def _format_signed(format_number: NumberFormatter, value: float) -> str:
    return ("-" if value < 0 else "+") + format_number(abs(value))
