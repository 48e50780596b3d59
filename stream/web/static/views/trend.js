// The Trend view: conversion rate, outcomes and step rates by period of entry.

import { getJson, isSavedReport } from "../api-client.js";
import { buildBandTraces, buildBarTrace, buildLineTrace, escapeLabel, renderChart, SERIES_TONES } from "../chart.js";
import { renderCard, renderCollapsedTable, renderNoEntries, renderSelect } from "../components.js";
import { h } from "../dom.js";
import { ALL_FILTERS } from "../filters.js";
import { DAY_MS, formatPercent, formatRange } from "../format.js";
import { computeRatio, findPreviousRequiredStep } from "../math.js";
import { defineCountColumns, defineExportColumn, defineNumberColumn, defineTextColumn } from "../table.js";

const PERIOD_OPTIONS = [
  ...(isSavedReport ? [] : [["hour", "Hour"]]),
  ["day", "Day"],
  ["week", "Week"],
  ["month", "Month"],
];
const TONE_BY_OUTCOME = { Converted: "accent", Pending: "pending", Lost: "lost" };
const RATE_AXIS = { tickformat: ".1~%", hoverformat: ".1%" };

export default {
  name: "trend",
  title: "Trend",
  subtitle: "Is conversion getting better or worse?",
  filters: ALL_FILTERS,
  defaultsToJourneys: true,
  renderControls: (context) => renderSelect("By", getSelectedPeriod(context), PERIOD_OPTIONS, (every) => ({ every })),
  loadData: (context) => getJson("trend", { ...context.query, every: getSelectedPeriod(context) }),

  render(trend, context) {
    if (!trend.periods.some((period) => period.entered)) return renderNoEntries(context);
    return [
      renderRateCard(trend, context, { includesTable: true }),
      h("div.columns", {}, renderEntriesCard(trend), renderStepRatesCard(trend, context)),
    ];
  },
};

const getSelectedPeriod = (context) => context.urlState.every ?? getDefaultPeriod(context);

export function getDefaultPeriod({ dateRange }) {
  return !isSavedReport && Date.parse(dateRange.to) - Date.parse(dateRange.from) < 2 * DAY_MS ? "hour" : "day";
}

// `start` is in the configured time zone. Its UTC offset is dropped, so that Plotly draws the local time.
const formatStart = (period, every) => period.start.slice(0, every === "hour" ? 16 : 10).replace("T", " ");
const listStarts = ({ periods, every }) => periods.map((period) => formatStart(period, every));

function buildTimeAxis(trend) {
  const { every, periods } = trend;
  const tickformat = { month: "%b %Y", hour: "%b %-d %H:%M" }[every] ?? (periods.length > 300 ? "%b %Y" : "%b %-d");
  return {
    type: "date",
    tickformat,
    hoverformat: every === "day" ? "%a %b %-d, %Y" : tickformat,
    ...(periods.length < 7 && { tickvals: listStarts(trend) }),
  };
}

function buildPeriodTable({ periods, every }, funnel) {
  const columns = [
    defineTextColumn("Entered in", (period) => formatStart(period, every)),
    ...defineCountColumns("Entered", "Converted", "Pending", "Lost"),
    defineNumberColumn("Rate so far", (period) => period.rate, formatPercent),
    defineNumberColumn("Expected final rate", (period) => period.final_rate?.expected, formatPercent),
    defineNumberColumn("Low", (period) => period.final_rate?.low, formatPercent),
    defineNumberColumn("High", (period) => period.final_rate?.high, formatPercent),
    ...funnel.steps.map((step, index) =>
      defineExportColumn(`Reached step ${index + 1}: ${step}`, (period) => period.reached[index]),
    ),
  ];
  return { columns, rows: periods.toReversed() };
}

function buildForecastTraces({ periods, every }) {
  const firstForecastIndex = periods.findIndex((period) => period.final_rate);
  if (firstForecastIndex < 0) return [];
  // Start at the last period with no pending entries, so that the band joins the line of observed rates.
  const forecastPeriods = periods.slice(Math.max(firstForecastIndex - 1, 0)).filter((period) => period.entered);
  const x = listStarts({ periods: forecastPeriods, every });
  const listFinalRates = (field) => forecastPeriods.map((period) => period.final_rate?.[field] ?? period.rate);
  const hoverTexts = forecastPeriods.map(({ final_rate: rate }) =>
    rate ? `${formatPercent(rate.expected)} (${formatRange(rate.low, rate.high, formatPercent)})` : "settled",
  );
  return [
    ...buildBandTraces("90% interval", x, listFinalRates("low"), listFinalRates("high"), "pending"),
    buildLineTrace("Expected final", x, listFinalRates("expected"), "pending", {
      dash: "dot",
      customdata: hoverTexts,
      hovertemplate: "%{customdata}",
    }),
  ];
}

export function renderRateCard(trend, { funnel, countUnit }, { includesTable } = {}) {
  const { periods, every } = trend;
  const observedRates = periods.map((period) => period.rate);
  const traces = [
    ...buildForecastTraces(trend),
    buildLineTrace("So far", listStarts(trend), observedRates, "accent", { connectgaps: true }),
  ];
  const title = "Conversion rate";
  const pendingNote = periods.some((period) => period.pending) ? " The latest are still converting." : "";
  const table = buildPeriodTable(trend, funnel);
  return renderCard(
    { title, note: `Of ${countUnit}, by ${every} of entry.${pendingNote}`, table },
    renderChart(`Conversion rate by ${every} of entry`, traces, {
      xaxis: buildTimeAxis(trend),
      yaxis: RATE_AXIS,
      height: includesTable ? 340 : 280,
    }),
    includesTable && renderCollapsedTable(title, table),
  );
}

function renderEntriesCard(trend) {
  const traces = Object.entries(TONE_BY_OUTCOME).map(([outcome, tone]) => {
    const counts = trend.periods.map((period) => period[outcome.toLowerCase()]);
    return buildBarTrace(outcome, listStarts(trend), counts, tone);
  });
  return renderCard(
    { title: "Entries", note: "And what has become of them so far." },
    renderChart("Entries by outcome", traces, {
      barmode: "stack",
      xaxis: buildTimeAxis(trend),
      yaxis: { hoverformat: "," },
    }),
  );
}

function renderStepRatesCard(trend, { funnel }) {
  const traces = [...funnel.steps.entries()].slice(1).map(([index, step]) => {
    const previousIndex = findPreviousRequiredStep(funnel, index);
    const rates = trend.periods.map(({ reached }) => computeRatio(reached[index], reached[previousIndex]));
    const tone = SERIES_TONES[(index - 1) % SERIES_TONES.length];
    return buildLineTrace(`to ${escapeLabel(step)}`, listStarts(trend), rates, tone, { connectgaps: true });
  });
  return renderCard(
    { title: "Step rates", note: "The share that has moved on so far, so the latest are low until they settle." },
    renderChart("Rate of each step", traces, { xaxis: buildTimeAxis(trend), yaxis: RATE_AXIS, showlegend: true }),
  );
}
