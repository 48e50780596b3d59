"""Render the events per second in a benchmark's JSON results as an SVG bar chart."""

import argparse
import json
from html import escape
from pathlib import Path

_WIDTH, _BARS_LEFT, _MAX_BAR_WIDTH = 760, 235, 440
_BARS_TOP, _ROW_HEIGHT, _BAR_HEIGHT = 58, 28, 18
# The chart has an opaque background, because the page's theme may differ from the browser's preferred scheme.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328; dominant-baseline: central }
.title { font-size: 15px; font-weight: 600 }
.background { fill: #ffffff } .funnelstream { fill: #2f7de1 } .peer { fill: #8c959f } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) { .background { fill: #0d1117 } text { fill: #e6edf3 } line { stroke: #e6edf3 } }
"""


def render_chart(results):
    """Return the SVG text for `results`, with the rows in descending order of median throughput."""
    rows = sorted(results["rows"], key=lambda row: -row["events_per_s"]["median"])
    scale = _MAX_BAR_WIDTH / max(row["events_per_s"]["max"] for row in rows)
    height = _BARS_TOP + _ROW_HEIGHT * len(rows) + 8
    size = f'width="{_WIDTH}" height="{height}"'
    title = "Events per second: the median, with a line from the slowest run to the fastest"
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect class="background" {size} rx="6"/>',
        f'<text class="title" x="12" y="18">{title}</text>',
        f'<text x="12" y="39">{escape(results["title"])}</text>',
        *(
            _render_bar(row, _BARS_TOP + _ROW_HEIGHT * index + _ROW_HEIGHT // 2, scale)
            for index, row in enumerate(rows)
        ),
        "</svg>",
    ]
    return "\n".join(elements) + "\n"


def _render_bar(row, y, scale):
    rate, css_class = row["events_per_s"], "peer" if row.get("is_peer") else "funnelstream"
    min_x, max_x = (_BARS_LEFT + rate[statistic] * scale for statistic in ("min", "max"))
    size = f'width="{rate["median"] * scale:.1f}" height="{_BAR_HEIGHT}"'
    return (
        f'<text x="{_BARS_LEFT - 8}" y="{y}" text-anchor="end">{escape(row["label"])}</text>'
        f'<rect class="{css_class}" x="{_BARS_LEFT}" y="{y - _BAR_HEIGHT // 2}" {size}/>'
        f'<line x1="{min_x:.1f}" x2="{max_x:.1f}" y1="{y}" y2="{y}"/>'
        f'<text x="{max_x + 6:.1f}" y="{y}">{float(format(rate["median"], ".3g")):,.0f}</text>'
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file from a benchmark's --output")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    options.chart.write_text(render_chart(json.loads(options.results.read_text())))


if __name__ == "__main__":
    main()
