"""An SVG plot of step-duration distributions, with one panel per step and no scripts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from stream.columnar.jit import Floats

SERIES_COLORS = {"observed": "#9aa5b1", "fitted": "#0b69c7", "sampled": "#d9730d"}

# In pixels.
_IMAGE_WIDTH, _PANEL_HEIGHT, _MARGIN = 760, 230, 40
_PLOT_WIDTH, _PLOT_HEIGHT, _AXIS_Y = _IMAGE_WIDTH - 2 * _MARGIN, 140, 196
_LEGEND_X, _LEGEND_ITEM_WIDTH = _PLOT_WIDTH - 190, 70
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class DurationPanel:
    """The distributions of one step's duration."""

    title: str
    caption: str
    # For some of the names in `SERIES_COLORS`, the heights of equal-width bins, from 0 to 1.
    series: Mapping[str, Floats]
    # Each tick's position on the x axis, from 0 to 1, and its label.
    ticks: Sequence[tuple[float, str]]


def render_duration_svg(panels: Sequence[DurationPanel]) -> str:
    """Return an SVG document with `panels` stacked vertically."""
    height = _PANEL_HEIGHT * len(panels)
    groups = "".join(
        f'<g transform="translate({_MARGIN} {_PANEL_HEIGHT * index})">{"".join(_render_panel(panel))}</g>\n'
        for index, panel in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_IMAGE_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_IMAGE_WIDTH} {height}" font-family="sans-serif" font-size="12">\n'
        f'<rect width="100%" height="100%" fill="white"/>\n{groups}</svg>\n'
    )


def _render_panel(panel: DurationPanel) -> Iterator[str]:
    yield f'<text y="24" font-size="14" font-weight="bold">{_escape_text(panel.title)}</text>'
    yield f'<text y="42">{_escape_text(panel.caption)}</text>'
    for index, (name, heights) in enumerate(panel.series.items()):
        color = SERIES_COLORS[name]
        fill = color if name == "observed" else "none"
        dash_array = "4 3" if name == "sampled" else "none"
        yield (
            f'<polyline points="{_format_points(heights)}" fill="{fill}" fill-opacity="0.4" stroke="{color}" '
            f'stroke-width="1.5" stroke-dasharray="{dash_array}"/>'
            f'<text x="{_LEGEND_X + _LEGEND_ITEM_WIDTH * index}" y="42" fill="{color}">{name}</text>'
        )
    for position, label in panel.ticks:
        x = position * _PLOT_WIDTH
        yield (
            f'<path d="M{x:.1f} {_AXIS_Y}v5" stroke="black"/>'
            f'<text x="{x:.1f}" y="{_AXIS_Y + 18}" text-anchor="middle">{_escape_text(label)}</text>'
        )


def _format_points(heights: Floats) -> str:
    """Return a polyline through the bin centers that starts and ends on the axis."""
    xs = np.r_[0, (np.arange(len(heights)) + 0.5) * _PLOT_WIDTH / len(heights), _PLOT_WIDTH]
    ys = _AXIS_Y - np.r_[0, heights, 0] * _PLOT_HEIGHT
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _escape_text(text: str) -> str:
    return escape(_INVALID_XML_CHARACTERS.sub(" ", text))
