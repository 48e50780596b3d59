// The Segments view: conversion and step rates by segment.

import { getJson, isSavedReport } from "../api-client.js";
import { renderEmptyState, renderIntervalBar, renderNoEntries, renderSelect, renderTableCard } from "../components.js";
import { h } from "../dom.js";
import { ALL_FILTERS } from "../filters.js";
import { formatPercent, formatRange } from "../format.js";
import { computeRatio, findPreviousRequiredStep } from "../math.js";
import {
  defineCountColumns,
  defineDisplayColumn,
  defineDurationColumn,
  defineExportColumn,
  defineNumberColumn,
  defineTextColumn,
} from "../table.js";
import { buildSegmentParameters, buildViewLink } from "../url-state.js";

// A sentinel for the URL parameter `by`. It is not a valid dimension name.
const ALL_DIMENSIONS = " ";
const ARROWS = { good: "▲ ", bad: "▼ " };

export default {
  name: "segments",
  title: "Segments",
  subtitle: "Who converts better, and by more than chance?",
  filters: ALL_FILTERS,
  loadData: (context) => getJson("segments", { ...context.query, by: getSelectedDimension(context).trim() }),

  renderControls(context) {
    const { dimensions } = context.metadata;
    if (dimensions.length <= 1) return false;
    const options = [...dimensions.map(({ name }) => [name, name]), [ALL_DIMENSIONS, "All combined"]];
    return renderSelect("Compare by", getSelectedDimension(context), options, (by) => ({ by }));
  },

  render(response, context) {
    if (!response.by.length) {
      return renderEmptyState(
        "No segments are set up",
        "Name the properties to compare, such as device or campaign. A server that already holds events needs a replay.",
        h("pre", {}, "--by device --by campaign"),
      );
    }
    if (!response.segments.length) return renderNoEntries(context);
    return [renderRatesCard(response), renderStepRatesCard(response, context)];
  },
};

const getSelectedDimension = ({ urlState, metadata }) => urlState.by ?? metadata.dimensions[0]?.name ?? ALL_DIMENSIONS;

function renderSegmentLink(text, { values }) {
  if (isSavedReport || Object.values(values).includes("(other)")) return text;
  return h("a", { href: buildViewLink("overview", buildSegmentParameters(values)) }, text);
}

const defineDimensionColumns = (dimensions) =>
  dimensions.map((name) => defineTextColumn(name, (segment) => segment.values[name], renderSegmentLink));

function renderRatesCard({ by: dimensions, rate: overallRate, segments }) {
  const scaleMax = segments.reduce((max, segment) => Math.max(max, segment.rate_high), 0);
  function renderRate(rate, { rate_low: low, rate_high: high }) {
    const className = low > overallRate ? "good" : high < overallRate ? "bad" : null;
    return h("b", { class: className }, ARROWS[className], formatPercent(rate));
  }
  const columns = [
    ...defineDimensionColumns(dimensions),
    defineNumberColumn("Rate", (segment) => segment.rate, renderRate),
    defineDisplayColumn("90% interval", ({ rate, rate_low: low, rate_high: high }) =>
      renderIntervalBar({ rate, low, high, scaleMax, referenceRate: overallRate }),
    ),
    defineDisplayColumn("Range", (segment) =>
      h("span.muted", {}, formatRange(segment.rate_low, segment.rate_high, formatPercent)),
    ),
    defineExportColumn("Rate low", (segment) => segment.rate_low),
    defineExportColumn("Rate high", (segment) => segment.rate_high),
    defineNumberColumn("Entered", (segment) => segment.steps[0].reached),
    ...defineCountColumns("Converted", "Pending", "Lost"),
  ];
  const note =
    `The share converted so far. An arrow marks an interval that is clear of everyone's ${formatPercent(overallRate)}, ` +
    "the dashed line. A segment with more pending has more to gain.";
  return renderTableCard({ title: "Conversion by segment", note, table: { columns, rows: segments } });
}

function renderStepRatesCard({ by: dimensions, segments }, { funnel }) {
  const rateColumns = [...funnel.steps.entries()].slice(1).map(([index, step]) => {
    const previousIndex = findPreviousRequiredStep(funnel, index);
    return defineNumberColumn(
      `${funnel.steps[previousIndex]} → ${step}`,
      ({ steps }) => computeRatio(steps[index].reached, steps[previousIndex].reached),
      formatPercent,
    );
  });
  const columns = [
    ...defineDimensionColumns(dimensions),
    ...rateColumns,
    defineDurationColumn("Median time to convert", (segment) => segment.time_to_convert_s.median),
  ];
  const note = "The share that has moved on from each step.";
  return renderTableCard({ title: "Where they differ", note, table: { columns, rows: segments } });
}
