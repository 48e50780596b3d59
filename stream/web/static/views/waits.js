// The Waits view: the fitted duration distribution of each step, and its goodness of fit.

import { getJson } from "../api-client.js";
import { buildLineTrace, renderChart, resolveColor } from "../chart.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderLegendKey,
  renderModelFlags,
  renderTableCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatDuration, formatKeyValues, formatPercent, formatRange } from "../format.js";
import { sumBy } from "../math.js";
import {
  defineDisplayColumn,
  defineDurationColumn,
  defineExportColumn,
  defineNumberColumn,
  defineTextColumn,
} from "../table.js";

const TICKS_S = [0.001, 0.1, 1, 10, 60, 600, 3600, 21600, 86400, 604800, 2592000, 31536000];
// The model's bins are narrow, so they are merged to reduce the noise in the observed histogram.
const BINS_PER_POINT = 4;

export default {
  name: "waits",
  title: "Waits",
  subtitle: "How long does each step take, and does the model fit?",
  filters: ["funnel"],
  loadData: ({ funnel }) => getJson("waits", { funnel: funnel.name }),

  render({ steps, flags }) {
    if (!steps.some((step) => step.moves)) {
      return renderEmptyState(
        "Nobody has taken a second step yet",
        "Waits appear once people move through the funnel.",
      );
    }
    const segmentRows = steps.flatMap((step) => step.segments.map((segment) => ({ ...step, ...segment })));
    const segmentColumn = defineTextColumn("Segment", (row) => formatKeyValues(row.values));
    const note = "The chance of moving on allows for people who are still waiting. Waits are of those who move on.";
    return [
      renderModelFlags(flags),
      h("div.columns", {}, steps.map(renderDistributionCard)),
      renderTableCard({ title: "Each step", note, table: { columns: defineColumns(), rows: steps } }),
      segmentRows.length > 0 &&
        renderTableCard({
          title: "Each step by segment",
          table: { columns: defineColumns(segmentColumn), rows: segmentRows },
        }),
    ];
  },
};

const formatTransition = ({ step, to }) => `${step} → ${to}`;

function defineColumns(...extraColumns) {
  return [
    defineTextColumn("Step", formatTransition),
    ...extraColumns,
    defineNumberColumn("Chance of moving on", (row) => row.rate.expected, formatPercent),
    defineDisplayColumn("90% interval", ({ rate }) =>
      h("span.muted", {}, formatRange(rate.low, rate.high, formatPercent)),
    ),
    defineExportColumn("Low", (row) => row.rate.low),
    defineExportColumn("High", (row) => row.rate.high),
    defineDurationColumn("Quickest 10%", (row) => row.wait_s.p10),
    defineDurationColumn("Median wait", (row) => row.wait_s.p50),
    defineDurationColumn("Slowest 10%", (row) => row.wait_s.p90),
  ];
}

function renderDistributionCard(step) {
  const { check: fitCheck, moves: transitionCount } = step;
  const title = formatTransition(step);
  if (!fitCheck.edges_s.length) {
    const message = transitionCount ? "Everyone who moves on does so at once." : "Nobody has taken this step yet.";
    return renderCard({ title }, h("p.muted", {}, message));
  }
  const xaxis = {
    type: "log",
    tickvals: TICKS_S,
    ticktext: TICKS_S.map((seconds) => (seconds < 1 ? `${1000 * seconds} ms` : formatDuration(seconds))),
    unifiedhovertitle: { text: " " },
  };
  const fitNote =
    `The fit is at most ${formatPercent(fitCheck.distance)} from the observed waits; ` +
    `the limit is ${formatPercent(fitCheck.limit)}.`;
  const zeroDurationNote = fitCheck.zero_share
    ? ` ${formatPercent(fitCheck.zero_share)} move on at once and are not drawn.`
    : "";
  return renderCard(
    {
      title,
      note: `Median ${formatDuration(step.wait_s.p50)}, from ${formatCount(transitionCount)} transitions.`,
      action: fitCheck.passes ? renderBadge("Fits", "good") : renderBadge("Poor fit", "bad"),
    },
    renderChart(`Waits from ${title}: observed, fitted and simulated`, buildDistributionTraces(fitCheck), {
      height: 200,
      showlegend: false,
      xaxis,
      yaxis: { tickformat: ".1~%" },
    }),
    h(
      "p.legend",
      {},
      renderLegendKey("lost", "Observed"),
      renderLegendKey("accent", "Fitted"),
      renderLegendKey("pending", "Simulated"),
    ),
    h("p.muted.small", {}, fitNote + zeroDurationNote),
  );
}

function buildDistributionTraces({ edges_s: edges, observed, fitted, sampled }) {
  const startIndexes = [...observed.keys()].filter((index) => index % BINS_PER_POINT === 0);
  const mergeBins = (shares) => startIndexes.map((index) => sumBy(shares.slice(index, index + BINS_PER_POINT), Number));
  // The edges are a geometric sequence, so each point is at the geometric center of its bins.
  const edgeRatio = edges.at(-1) / edges.at(-2);
  const x = startIndexes.map((index) => edges[index] * edgeRatio ** (BINS_PER_POINT / 2));
  const hover = {
    customdata: x.map((seconds) => formatDuration(seconds)),
    hovertemplate: "%{y:.1%} wait about %{customdata}",
  };
  return [
    {
      name: "Observed",
      x,
      y: mergeBins(observed),
      mode: "lines",
      line: { shape: "hvh", width: 0 },
      fill: "tozeroy",
      fillcolor: resolveColor("lost", 0.7),
      ...hover,
    },
    buildLineTrace("Fitted", x, mergeBins(fitted), "accent", hover),
    buildLineTrace("Simulated", x, mergeBins(sampled), "pending", { dash: "dot", ...hover }),
  ];
}
