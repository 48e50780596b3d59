// UI components that several views share. A `tone` is the suffix of a `tone-*` class in components.css.

import { isSavedReport } from "./api-client.js";
import { downloadCsv } from "./csv.js";
import { h } from "./dom.js";
import { formatPercent, formatRange } from "./format.js";
import { renderTable } from "./table.js";
import { clearFilters, updateUrlState } from "./url-state.js";

const MODEL_FLAG_MESSAGES = {
  drift: "Conversion has been changing, so the model follows the recent past.",
  short_history: "The history is shorter than the funnel's window, so slow conversions may be missed.",
  stale_fit: "The latest fit failed its check, so an earlier one is in use.",
};

/** Return a titled card. If `table` is set, the card has a button that exports it as CSV. */
export function renderCard({ title, note, table, action }, ...children) {
  const onclick = () => downloadCsv(title, table);
  return h(
    "section.card",
    { "data-key": title, "aria-label": title },
    h(
      "header",
      {},
      h("h2", {}, title),
      action,
      table && h("button.secondary", { onclick, "aria-label": `Export CSV: ${title}` }, "Export CSV"),
      note && h("p.muted.small", {}, note),
    ),
    children,
  );
}

/** Return a card that shows `options.table`, below `options.controls` if those are set. */
export const renderTableCard = (options) =>
  renderCard(options, options.controls, renderTable(options.title, options.table));

/** Return a collapsed table: the accessible alternative to a chart. */
export const renderCollapsedTable = (name, table) =>
  h("details", {}, h("summary", {}, "Show as a table"), renderTable(name, table));

/** Return a row of headline metrics. Falsy items of `metrics` are skipped. */
export function renderMetrics(...metrics) {
  const renderMetric = ({ label, value, note, tone }) =>
    h(
      "div",
      {},
      h("dt", { class: tone && `legend-key tone-${tone}` }, label),
      h("dd.metric-value", {}, value),
      h("dd.muted.small", {}, note),
    );
  return h("dl.metrics", {}, metrics.filter(Boolean).map(renderMetric));
}

export const renderLegendKey = (tone, label) => h("span.legend-key", { class: `tone-${tone}` }, label);
export const renderBadge = (label, className) => h("span.badge", { class: className }, label);
export const renderNotice = (message) => h("p.notice.small", {}, message);
export const renderWarning = (title, message, action) =>
  h("p.notice.bad", {}, h("strong", {}, title), h("span", {}, message), action);

export const renderModelFlags = (flags) =>
  flags.length > 0 && renderNotice(flags.map((flag) => MODEL_FLAG_MESSAGES[flag] ?? flag).join(" "));

export const renderEmptyState = (title, message, ...children) =>
  h("section.card.empty-state", { "data-key": title }, h("h2", {}, title), h("p", {}, message), children);

export function renderNoEntries({ funnel, isFiltered }) {
  return isFiltered
    ? renderEmptyState(
        "Nobody matches these filters",
        "No one entered the funnel on these days and in these segments.",
        !isSavedReport && h("button", { onclick: clearFilters }, "Clear the filters"),
      )
    : renderEmptyState(
        "Nobody has entered this funnel yet",
        `Events have arrived, but none matches the first step, “${funnel.steps[0]}”. Check how the steps are spelt.`,
      );
}

export const renderField = (label, control) => h("label.field", {}, h("span", {}, label), control);

/** Return a drop-down of `options`, which are [value, text] pairs. `toUrlChanges` maps a value to URL changes. */
export function renderSelect(label, selectedValue, options, toUrlChanges) {
  const onchange = (event) => updateUrlState(toUrlChanges(event.target.value));
  const items = options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text));
  return renderField(label, h("select", { onchange, "aria-label": label }, items));
}

/** Return a bar from `low` to `high` on a scale of 0 to `scaleMax`, with markers at `rate` and `referenceRate`. */
export function renderIntervalBar({ rate, low, high, scaleMax, referenceRate }) {
  const toCssPercent = (value) => `${(100 * value) / (scaleMax || 1)}%`;
  const description = formatRange(low, high, formatPercent);
  return h(
    "div.interval-bar",
    { role: "img", "aria-label": description, title: description },
    referenceRate != null && h("i.reference", { style: { left: toCssPercent(referenceRate) } }),
    h("i.interval", { style: { left: toCssPercent(low), width: toCssPercent(high - low) } }),
    h("i.estimate", { style: { left: toCssPercent(rate) } }),
  );
}
