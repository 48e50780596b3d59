// The filter controls above a view, and the API query that they select.

import { isSavedReport } from "./api-client.js";
import { renderField, renderSelect } from "./components.js";
import { h } from "./dom.js";
import { DAY_MS, formatDate } from "./format.js";
import { SEGMENT_PREFIX, updateUrlState } from "./url-state.js";

// A longer `range` is ignored, so that its first day is always a valid date.
const MAX_RANGE_DAYS = 100_000;
const DATE_RANGE_OPTIONS = [
  ["", "All time"],
  ["1", "Today"],
  ["7", "Last 7 days"],
  ["30", "Last 30 days"],
  ["90", "Last 90 days"],
  ["custom", "Custom"],
];
const COUNT_MODE_OPTIONS = [
  ["users", "People"],
  ["journeys", "Journeys"],
];

/** Return the context that `view` loads and renders with. `metadata` is the response of `api/setup`. */
export function buildViewContext(metadata, urlState, view) {
  const funnel = metadata.funnels.find(({ name }) => name === urlState.funnel) ?? metadata.funnels[0];
  const dateRange = isSavedReport
    ? { from: metadata.from_day, to: metadata.to_day }
    : resolveDateRange(metadata, urlState);
  const hasDateRange = Boolean(dateRange.from || dateRange.to);
  const defaultsToJourneys = view.defaultsToJourneys || (hasDateRange && !isSavedReport);
  const countMode = urlState.count ?? (defaultsToJourneys ? "journeys" : funnel.count);
  const segmentFilters = Object.entries(urlState)
    .filter(([name]) => name.startsWith(SEGMENT_PREFIX) && !isSavedReport)
    .map(([name, value]) => `${name.slice(SEGMENT_PREFIX.length)}=${value}`);
  return {
    metadata,
    urlState,
    funnel,
    dateRange,
    query: { funnel: funnel.name, count: countMode, ...dateRange, segment: segmentFilters },
    countUnit: countMode === "users" ? "people" : "journeys",
    isFiltered: hasDateRange || segmentFilters.length > 0,
  };
}

function resolveDateRange(metadata, { range, from, to }) {
  const dayCount = Number(range);
  if (!(dayCount > 0 && dayCount < MAX_RANGE_DAYS && metadata.as_of)) return { from, to };
  const today = formatDate(metadata.as_of, metadata.zone);
  return { from: new Date(Date.parse(today) - (dayCount - 1) * DAY_MS).toISOString().slice(0, 10), to: today };
}

function renderFunnelFilter({ metadata, funnel }) {
  const options = metadata.funnels.map(({ name }) => [name, name]);
  return options.length > 1 && renderSelect("Funnel", funnel.name, options, (name) => ({ funnel: name }));
}

function renderDateFilter({ urlState, dateRange }) {
  if (isSavedReport) return null;
  const selectedRange = urlState.range ?? (urlState.from || urlState.to ? "custom" : "");
  const toUrlChanges = (range) => ({ range, from: "", to: "", ...(range === "custom" && dateRange) });
  function renderDateInput(label, bound) {
    const onchange = (event) => updateUrlState({ [bound]: event.target.value });
    return renderField(label, h("input", { type: "date", value: dateRange[bound] ?? "", onchange }));
  }
  return [
    renderSelect("Dates", selectedRange, DATE_RANGE_OPTIONS, toUrlChanges),
    selectedRange === "custom" && [renderDateInput("From", "from"), renderDateInput("To", "to")],
  ];
}

function renderCountFilter({ query }) {
  return renderSelect("Count", query.count, COUNT_MODE_OPTIONS, (count) => ({ count }));
}

function renderSegmentFilters({ metadata, urlState }) {
  if (isSavedReport) return null;
  return metadata.dimensions.map(({ name, values }) => {
    const parameter = SEGMENT_PREFIX + name;
    const selectedValue = urlState[parameter] ?? "";
    const options = [...new Set(["", ...values, selectedValue])].map((value) => [value, value || "All"]);
    return renderSelect(name, selectedValue, options, (value) => ({ [parameter]: value }));
  });
}

const FILTER_RENDERERS = {
  funnel: renderFunnelFilter,
  dates: renderDateFilter,
  count: renderCountFilter,
  segment: renderSegmentFilters,
};

export const ALL_FILTERS = Object.keys(FILTER_RENDERERS);

export function renderFilters(view, context) {
  const sharedControls = (view.filters ?? []).map((name) => FILTER_RENDERERS[name](context));
  const controls = [sharedControls, view.renderControls?.(context)].flat(Infinity).filter(Boolean);
  return h("div.filters", { hidden: !controls.length, role: "group", "aria-label": "Filters" }, controls);
}
