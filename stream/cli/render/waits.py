"""Rendering of step durations and their fit check, for a terminal and as SVG. Both plots have a log time axis."""

from collections.abc import Iterator

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from stream.analytics.duration_plot import SERIES_COLORS, DurationPanel, render_duration_svg
from stream.analytics.step_durations import FitCheck, StepEstimate, StepWaits, Waits
from stream.cli.output import escape_unprintable, format_seconds
from stream.cli.render.tables import (
    MAX_ROWS,
    create_table,
    render_interval,
    render_model_flags,
    render_name,
    render_omitted_counts,
)
from stream.columnar.jit import Floats
from stream.models.numeric import compute_prefix_sums

_BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"
_PERCENTILES = ("p10", "p50", "p90")
# In terminal columns.
_LABEL_WIDTH, _MAX_HISTOGRAM_WIDTH, _TICK_SPACING, _NUMBERS_WIDTH = 10, 90, 14, 62
_MAX_SVG_BINS, _SVG_TICK_COUNT = 150, 6


def render_waits(waits: Waits, width: int) -> RenderableType:
    """Return `waits` laid out for a terminal of `width` columns."""
    blocks: list[RenderableType] = [
        Text(escape_unprintable(waits.funnel), "bold"),
        *render_model_flags(waits.flags),
    ]
    for step in waits.steps:
        blocks += ["", *_render_step(step, width)]
    return Group(*blocks)


def render_waits_svg(waits: Waits) -> str:
    """Return an SVG document with the observed, fitted and sampled durations of each step."""
    return render_duration_svg([_build_panel(step) for step in waits.steps])


def _render_step(step: StepWaits, width: int) -> Iterator[RenderableType]:
    decay = f"half-life {format_seconds(step.half_life_s)}" + (", drifting" if step.is_drifting else "")
    yield Text.assemble(
        (_format_title(step), "bold"), (f"  {step.moves:,} of {step.waits:,} so far, {decay}", "dim")
    )
    if not step.moves:
        return
    has_exits = step.exit_rate.expected > 0
    table = create_table([""], ["Move on (90%)", *["Exit"] * has_exits, *_PERCENTILES])
    segment_rows: list[tuple[str, StepEstimate]] = [
        (" / ".join(segment.values.values()), segment) for segment in step.segments[:MAX_ROWS]
    ]
    for name, estimate in [("All", step), *segment_rows]:
        table.add_row(
            render_name(name, max(width - _NUMBERS_WIDTH, 8)),
            render_interval(estimate.rate, "{:.1%}".format),
            *[f"{estimate.exit_rate.expected:.1%}"] * has_exits,
            *(format_seconds(estimate.wait_s[percentile]) for percentile in _PERCENTILES),
        )
    yield table
    yield from render_omitted_counts(segments=len(step.segments) - MAX_ROWS)
    yield ""
    if step.check.edges_s:
        yield from _render_histograms(step.check, width)
    yield Text(_format_fit_check(step.check), "dim" if step.check.passes else "red")


def _render_histograms(check: FitCheck, width: int) -> Iterator[Text]:
    bin_count = min(max(width - _LABEL_WIDTH, _TICK_SPACING), _MAX_HISTOGRAM_WIDTH)
    for name, heights in _resample_series(check, bin_count).items():
        bars = "".join(_BAR_CHARACTERS[round(height * (len(_BAR_CHARACTERS) - 1))] for height in heights)
        yield Text.assemble(name.ljust(_LABEL_WIDTH), (bars, SERIES_COLORS[name]))
    ticks = range(0, bin_count - _TICK_SPACING + 1, _TICK_SPACING)
    labels = "".join(f"|{_format_tick(check, tick / bin_count)}".ljust(_TICK_SPACING) for tick in ticks)
    yield Text(" " * _LABEL_WIDTH + labels.rstrip(), "dim")


def _build_panel(step: StepWaits) -> DurationPanel:
    check = step.check
    caption = _format_fit_check(check) if step.moves else "Nobody has moved on yet"
    if not check.edges_s:
        return DurationPanel(_format_title(step), caption, series={}, ticks=())
    series = _resample_series(check, min(len(check.observed), _MAX_SVG_BINS))
    ticks = [(position, _format_tick(check, position)) for position in np.linspace(0, 1, _SVG_TICK_COUNT)]
    return DurationPanel(_format_title(step), caption, series, ticks)


def _resample_series(check: FitCheck, bin_count: int) -> dict[str, Floats]:
    """Return each series of `check` in `bin_count` equal bins, scaled so that the overall maximum is 1."""
    cdfs = compute_prefix_sums(np.array([getattr(check, name) for name in SERIES_COLORS]))
    edges = np.linspace(0, len(check.observed), bin_count + 1)
    heights = np.diff([np.interp(edges, np.arange(len(cdf)), cdf) for cdf in cdfs])
    return dict(zip(SERIES_COLORS, heights / heights.max(), strict=True))


def _format_tick(check: FitCheck, position: float) -> str:
    """Return the duration at `position`, from 0 to 1, on the log axis."""
    return format_seconds(check.edges_s[0] * (check.edges_s[-1] / check.edges_s[0]) ** position)


def _format_title(step: StepWaits) -> str:
    return f"{escape_unprintable(step.step)} → {escape_unprintable(step.to)}"


def _format_fit_check(check: FitCheck) -> str:
    zero_note = f"; {check.zero_share:.0%} take no time" if check.zero_share else ""
    return (
        f"Fit check {'passed' if check.passes else 'FAILED'}: distance {check.distance:.3f} "
        f"(limit {check.limit:.3f}), sampled {check.sampled_distance:.3f}{zero_note}"
    )
