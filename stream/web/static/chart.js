// Plotly charts in the colors of the current theme. A `tone` is the name of a color variable in page.css.

import { h } from "./dom.js";

export const SERIES_TONES = ["accent", "pending", "teal", "plum", "lost", "rose", "muted"];

const MAX_POINTS_WITH_MARKERS = 7;
const TICK_SPACING_PX = 80;
// A hovered chart is not redrawn for this long after the mouse last moved. The limit keeps an idle pointer from
// blocking updates.
const HOVER_TIMEOUT_MS = 8000;
const PLOTLY_CONFIG = { displayModeBar: false, typesetMath: false };

/** Return `name` truncated and escaped. Plotly parses markup in labels, so every name from an event needs this. */
export function escapeLabel(name, maxLength = 28) {
  const characters = [...String(name)];
  const text = characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : characters.join("");
  return text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** Return the `rgba()` value of the CSS variable `--<tone>` in the current theme. */
export function resolveColor(tone, opacity = 1) {
  const probe = document.body.appendChild(h("i", { style: { color: `var(--${tone})` } }));
  const channels = getComputedStyle(probe).color.match(/\d+/g).slice(0, 3);
  probe.remove();
  return `rgba(${channels},${opacity})`;
}

export function buildLineTrace(name, x, y, tone, { dash, ...overrides } = {}) {
  const mode = x.length > MAX_POINTS_WITH_MARKERS ? "lines" : "lines+markers";
  return { name, x, y, mode, line: { color: resolveColor(tone), width: 2, dash }, ...overrides };
}

export function buildBandTraces(name, x, low, high, tone) {
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [
    { ...edge, y: low, showlegend: false },
    { ...edge, y: high, name, fill: "tonexty", fillcolor: resolveColor(tone, 0.2) },
  ];
}

export function buildBarTrace(name, x, y, tone, overrides) {
  return { type: "bar", name, x, y, marker: { color: resolveColor(tone) }, ...overrides };
}

/** Return a placeholder element, which `drawCharts` fills once it is in the document. */
export function renderChart(description, traces, layoutOverrides = {}) {
  const layout = buildLayout(layoutOverrides);
  return h("div.chart", {
    figureJson: JSON.stringify({ data: traces.flat().filter(Boolean), layout }),
    style: { height: `${layout.height}px` },
    role: "img",
    "aria-label": description,
    "data-key": `${description} ${layout.height}`,
  });
}

function buildLayout({ xaxis, yaxis, ...overrides }) {
  const axisDefaults = {
    fixedrange: true,
    automargin: true,
    zeroline: false,
    gridcolor: resolveColor("border"),
    ticklabelstandoff: 6,
  };
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: resolveColor("muted") };
  return {
    height: 280,
    margin: { t: 8, r: 8, b: 8, l: 8 },
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    dragmode: false,
    hovermode: "x unified",
    hoverlabel: {
      bgcolor: resolveColor("card-background"),
      bordercolor: resolveColor("border"),
      font: { ...font, color: resolveColor("text") },
    },
    legend: {
      orientation: "h",
      x: 0,
      y: 1.02,
      yanchor: "bottom",
      traceorder: "normal",
      itemclick: false,
      itemdoubleclick: false,
    },
    xaxis: {
      ...axisDefaults,
      showgrid: false,
      linecolor: resolveColor("border"),
      spikecolor: resolveColor("muted"),
      spikethickness: -1,
      ...xaxis,
    },
    yaxis: { ...axisDefaults, rangemode: "tozero", nticks: 6, ...yaxis },
    ...overrides,
  };
}

// The width and figure that each chart element was last drawn with.
const drawnStates = new Map();
let lastMouseMoveMs = -Infinity;
addEventListener("pointermove", (event) => {
  if (event.pointerType === "mouse") lastMouseMoveMs = performance.now();
});
const isHovered = (element) => element.matches(":hover") && performance.now() - lastMouseMoveMs < HOVER_TIMEOUT_MS;

/** Draw the charts that are new or have changed, and release those that were removed from the document. */
export function drawCharts() {
  for (const element of drawnStates.keys()) {
    if (!element.isConnected) {
      Plotly.purge(element);
      drawnStates.delete(element);
    }
  }
  for (const element of document.querySelectorAll(".chart")) {
    const state = `${element.clientWidth} ${element.figureJson}`;
    // Redrawing a hovered chart would close its tooltip.
    if (drawnStates.get(element) === state || (drawnStates.has(element) && isHovered(element))) continue;
    drawnStates.set(element, state);
    const { data, layout } = JSON.parse(element.figureJson);
    layout.xaxis.nticks = Math.floor(element.clientWidth / TICK_SPACING_PX);
    Plotly.react(element, data, { ...layout, width: element.clientWidth }, PLOTLY_CONFIG);
    element.onmouseleave = () => setTimeout(drawCharts);
  }
}
