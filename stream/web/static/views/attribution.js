// The Attribution view: each channel's credit under every model, its return on spend, and landing pages.

import { getJson } from "../api-client.js";
import { renderEmptyState, renderIntervalBar, renderNotice, renderSelect, renderTableCard } from "../components.js";
import { h } from "../dom.js";
import { formatAmounts, formatDecimal, formatMoney, formatPercent, formatSentence } from "../format.js";
import { defineCountColumns, defineDisplayColumn, defineNumberColumn, defineTextColumn } from "../table.js";

const UNATTRIBUTED = "(unattributed)";
const MODEL_TITLES = {
  first: "First touch",
  last: "Last touch",
  linear: "Linear",
  position: "Position",
  "time-decay": "Time decay",
  shapley: "Shapley",
  markov: "Markov",
};

export default {
  name: "attribution",
  title: "Attribution",
  subtitle: "Which channels earn the purchases, over all time?",
  loadData: () => getJson("attribution"),

  render({ models: creditsByModel, landings, notes, conversions }, { urlState }) {
    const models = Object.keys(creditsByModel);
    if (!conversions || !models.length) {
      return renderEmptyState("Nothing to attribute", notes.map(formatSentence).join(" "));
    }
    const selectedModel = models.includes(urlState.model) ? urlState.model : models.at(-1);
    return [
      notes.map((note) => renderNotice(formatSentence(note))),
      renderComparisonCard(creditsByModel),
      renderReturnsCard(creditsByModel, selectedModel),
      landings.length > 0 && renderLandingPagesCard(landings),
    ];
  },
};

const getModelTitle = (model) => MODEL_TITLES[model] ?? model;

function renderComparisonCard(creditsByModel) {
  const models = Object.keys(creditsByModel);
  const allChannels = Object.values(creditsByModel).flatMap((credits) => credits.map((credit) => credit.channel));
  const channels = [...new Set(allChannels)].filter((channel) => channel !== UNATTRIBUTED);
  if (!channels.length) return false;
  const getCredit = (model, channel) => creditsByModel[model].find((credit) => credit.channel === channel)?.conversions;
  const maxCredit = Math.max(...models.flatMap((model) => channels.map((channel) => getCredit(model, channel) ?? 0)));
  const renderBar = (credit) =>
    h(
      "div.credit-bar",
      {},
      formatDecimal(credit),
      h("i", { style: { width: `${(100 * credit) / (maxCredit || 1)}%` } }),
    );
  const defineModelColumn = (model) => ({
    ...defineTextColumn(getModelTitle(model), (channel) => getCredit(model, channel), renderBar),
    className: "bar-column",
  });
  const columns = [defineTextColumn("Channel", (channel) => channel), ...models.map(defineModelColumn)];
  const note =
    "Purchases credited to each channel. One that does better on first touch opens journeys; " +
    "on last touch, it closes them.";
  return renderTableCard({ title: "Models compared", note, table: { columns, rows: channels } });
}

/** Return a column for `field`, which is null where the amounts are in several currencies. */
function defineAmountColumn(title, field) {
  const getAmounts = (credit) => credit[`${field}_by_currency`];
  return defineNumberColumn(
    title,
    (credit) => credit[field] ?? (Object.keys(getAmounts(credit)).length ? formatAmounts(getAmounts(credit)) : null),
    (_, credit) => formatAmounts(getAmounts(credit)),
  );
}

function renderReturnsCard(creditsByModel, selectedModel) {
  const columns = [
    defineTextColumn("Channel", (credit) => credit.channel),
    defineNumberColumn("Purchases", (credit) => credit.conversions, formatDecimal),
    defineAmountColumn("Revenue", "value"),
    defineAmountColumn("Cost", "cost"),
    defineNumberColumn("Cost per purchase", (credit) => credit.cost_per_conversion, formatMoney),
    defineNumberColumn(
      "Return on spend",
      (credit) => credit.return_on_spend,
      (value) => (value == null ? "–" : `${formatDecimal(value)}×`),
    ),
  ];
  if (selectedModel === "markov") {
    columns.push(defineNumberColumn("Lost without it", (credit) => credit.removal_effect, formatPercent));
  }
  const options = Object.keys(creditsByModel).map((model) => [model, getModelTitle(model)]);
  const modelSelect = renderSelect("Model", selectedModel, options, (model) => ({ model }));
  return renderTableCard({
    title: "Return by channel",
    controls: h("div.filters", {}, modelSelect),
    table: { columns, rows: creditsByModel[selectedModel] },
  });
}

function renderLandingPagesCard(landings) {
  const scaleMax = Math.max(...landings.map((row) => row.rate_high));
  const columns = [
    defineTextColumn("Landing page", (row) => row.landing_page),
    defineTextColumn("Channel", (row) => row.channel),
    ...defineCountColumns("Clicks", "Conversions"),
    defineNumberColumn("Rate", (row) => row.rate, formatPercent),
    defineDisplayColumn("90% interval", ({ rate, rate_low: low, rate_high: high }) =>
      renderIntervalBar({ rate, low, high, scaleMax }),
    ),
  ];
  return renderTableCard({ title: "Landing pages", table: { columns, rows: landings } });
}
