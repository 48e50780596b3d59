// The Overview view: one funnel's counts, conversion rate, forecast, revenue and drop-offs.

import { getJson } from "../api-client.js";
import { buildBarTrace, renderChart, resolveColor } from "../chart.js";
import {
  renderCard,
  renderLegendKey,
  renderMetrics,
  renderModelFlags,
  renderNoEntries,
  renderTableCard,
} from "../components.js";
import { h } from "../dom.js";
import { ALL_FILTERS } from "../filters.js";
import {
  formatAmounts,
  formatCount,
  formatDecimal,
  formatDuration,
  formatMoney,
  formatPercent,
  formatRange,
  NO_VALUE,
} from "../format.js";
import { computeRatio, sumBy } from "../math.js";
import { defineCountColumns, defineNumberColumn, defineTextColumn } from "../table.js";
import { getDefaultPeriod, renderRateCard } from "./trend.js";

// The forecast chart ends once it covers both this many days and this share of the expected conversions.
const MIN_CHART_DAYS = 7;
const MIN_CHART_SHARE = 0.98;

export default {
  name: "overview",
  title: "Overview",
  subtitle: "How many convert, and how many still may?",
  filters: ALL_FILTERS,

  async loadData(context) {
    const { query } = context;
    const [funnel, trend] = await Promise.all([
      getJson("funnel", query),
      getJson("trend", { ...query, every: getDefaultPeriod(context) }),
    ]);
    return { ...funnel, trend };
  },

  render({ counts, stops, forecast, trend }, context) {
    if (!counts.steps[0].reached) return renderNoEntries(context);
    return [
      renderSummary(counts, forecast, context),
      renderStepsCard(counts, stops, context),
      h("div.columns", {}, renderRateCard(trend, context), renderForecastCard(forecast, counts, context)),
      counts.revenue.length > 0 && renderRevenueCard(counts),
      counts.drop_offs.some(({ next }) => next.length) && renderDropOffsCard(counts),
    ];
  },
};

function renderSummary(counts, forecast, { countUnit }) {
  const entered = counts.steps[0].reached;
  const formatShare = (count) => formatPercent(computeRatio(count, entered));
  const { median, p90 } = counts.time_to_convert_s;
  return renderMetrics(
    { label: "Entered", value: formatCount(entered), note: countUnit },
    {
      label: "Converted",
      tone: "accent",
      value: formatCount(counts.converted),
      note: `${formatShare(counts.converted)} so far`,
    },
    {
      label: "Pending",
      tone: "pending",
      value: formatCount(counts.pending),
      note: `${formatShare(counts.pending)} can still convert`,
    },
    {
      label: "Lost",
      tone: "lost",
      value: formatCount(counts.lost),
      note: counts.exited
        ? [`${formatCount(counts.exited)} exited`, h("br"), `${formatCount(counts.timed_out)} timed out`]
        : `${formatShare(counts.lost)} timed out`,
    },
    {
      label: "Expected final rate",
      value: forecast ? formatShare(counts.converted + forecast.expected) : "–",
      note: forecast
        ? formatRange(counts.converted + forecast.low, counts.converted + forecast.high, formatShare)
        : "no forecast",
    },
    {
      label: "Time to convert",
      value: formatDuration(median),
      note: p90 == null ? "nobody has yet" : `median; 90% in ${formatDuration(p90)}`,
    },
  );
}

function renderStepsCard(counts, stops, { funnel }) {
  const entered = counts.steps[0].reached;
  const rows = counts.steps.map((step, index) => {
    const { pending, lost } = stops[index] ?? { pending: 0, lost: 0 };
    return {
      ...step,
      pending,
      lost,
      advanced: step.reached - pending - lost,
      isLast: index === stops.length,
      isOptional: funnel.optional[index],
    };
  });
  const columns = [
    defineTextColumn("Step", (row) => row.name),
    defineNumberColumn("Reached", (row) => row.reached),
    defineNumberColumn("Moved on", (row) => (row.isLast ? null : row.advanced)),
    defineNumberColumn("Pending here", (row) => row.pending),
    defineNumberColumn("Lost here", (row) => row.lost),
  ];
  const ordering = funnel.ordering === "any" ? "any order" : "order";
  const note = `Steps taken in ${ordering}, within ${formatDuration(funnel.window_s)} of the first.`;
  const items = rows.map((row) => renderStep(row, entered));
  return renderCard(
    { title: `Funnel: ${funnel.name}`, note, table: { columns, rows } },
    h("ol.steps", {}, items),
    h(
      "p.legend",
      {},
      renderLegendKey("accent", "Moved on or converted"),
      renderLegendKey("pending", "Pending here"),
      renderLegendKey("lost", "Lost here"),
    ),
  );
}

function renderStep({ name, reached, advanced, pending, lost, isLast, isOptional }, entered) {
  const barSections = Object.entries({ accent: advanced, pending, lost })
    .filter(([, count]) => count > 0)
    .map(([tone, count]) => h("i", { class: `tone-${tone}`, style: { flex: `${count} 0 0` } }));
  const caption = isLast
    ? [h("b", {}, formatPercent(computeRatio(reached, entered))), " of all who entered"]
    : [
        h("b", {}, formatPercent(computeRatio(advanced, reached))),
        " moved on",
        h("br"),
        h("span.muted", {}, `${formatCount(pending)} pending, ${formatCount(lost)} lost`),
      ];
  const label = h("span", {}, name, isOptional && h("span.muted", {}, " (optional)"));
  return h(
    "li",
    {},
    h("div", {}, label, h("b", {}, formatCount(reached))),
    h("div.step-bar", { style: { width: `${(100 * reached) / entered}%` } }, barSections),
    h("div.small", {}, caption),
  );
}

function renderRevenueCard(counts) {
  const currencies = new Set(counts.revenue.flatMap((step) => Object.keys(step.revenue_by_currency)));
  const columns = [
    defineTextColumn("Step", (row) => row.step),
    defineNumberColumn("Purchases", (row) => row.purchases),
    ...[...currencies].map((currency) =>
      defineNumberColumn(
        currency === NO_VALUE ? "Revenue" : `Revenue (${currency})`,
        (row) => row.revenue_by_currency[currency],
        formatMoney,
      ),
    ),
  ];
  const note = "Of the purchases that took each step.";
  return renderTableCard({ title: "Revenue by step", note, table: { columns, rows: counts.revenue } });
}

function renderDropOffsCard(counts) {
  const rows = counts.drop_offs.flatMap(({ step, lost, next: nextEvents, nothing: inactiveCount }) =>
    [...nextEvents, { name: "(nothing)", count: inactiveCount }]
      .filter((event) => event.count > 0)
      .map((event) => ({ ...event, step, lost })),
  );
  const columns = [
    defineTextColumn("Lost after", (row) => row.step),
    defineTextColumn("Did next", (row) => row.name),
    defineNumberColumn("Lost", (row) => row.count),
    defineNumberColumn("Share", (row) => computeRatio(row.count, row.lost), formatPercent),
  ];
  const note = "Their first event after the last step that they took.";
  return renderTableCard({ title: "What the lost did next", note, table: { columns, rows } });
}

function renderForecastCard(forecast, counts, { funnel }) {
  const title = "Conversions still to come";
  const renderPlaceholder = (message) => renderCard({ title }, h("p.muted", {}, message));
  if (funnel.unmodelled) return renderPlaceholder(`A funnel with ${funnel.unmodelled} has no forecast.`);
  if (!counts.pending) return renderPlaceholder("Nobody is pending.");
  if (!forecast) return renderPlaceholder("A forecast appears once every step has been taken a few times.");
  const columns = [defineTextColumn("Day", (row) => row.day), ...defineCountColumns("Expected", "Low", "High")];
  const revenueText = Object.keys(forecast.revenue).length
    ? `, worth ${formatAmounts(forecast.revenue, (interval) => formatCount(interval.expected))}`
    : "";
  const note = `About ${formatCount(forecast.expected)} (${formatRange(forecast.low, forecast.high)})${revenueText}.`;
  return renderCard(
    { title, note, table: { columns, rows: forecast.days } },
    renderChart("Expected conversions by day, with 90% intervals", [buildForecastTrace(forecast)], {
      xaxis: { type: "date", tickformat: "%b %-d" },
    }),
    renderModelFlags(forecast.flags),
  );
}

function buildForecastTrace({ days, expected }) {
  const sumExpectedBefore = (index) => sumBy(days.slice(0, index), (row) => row.expected);
  const rows = days.filter(
    (_, index) => index < MIN_CHART_DAYS || sumExpectedBefore(index) < MIN_CHART_SHARE * expected,
  );
  const x = rows.map((row) => row.day);
  const y = rows.map((row) => row.expected);
  return buildBarTrace("Expected", x, y, "pending", {
    error_y: {
      array: rows.map((row) => row.high - row.expected),
      arrayminus: rows.map((row) => row.expected - row.low),
      color: resolveColor("muted"),
      thickness: 1,
      width: 0,
    },
    customdata: rows.map((row) => `${formatDecimal(row.expected)} (${formatRange(row.low, row.high)})`),
    hovertemplate: "%{customdata}",
  });
}
