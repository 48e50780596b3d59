// The Ads view: clicks, conversions and revenue. The API returns one row for each ad and product.

import { getJson } from "../api-client.js";
import {
  renderCard,
  renderEmptyState,
  renderIntervalBar,
  renderMetrics,
  renderSelect,
  renderTableCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatAmounts, formatCount, formatPercent, NO_VALUE } from "../format.js";
import { computeRatio, sumBy } from "../math.js";
import {
  defineCountColumns,
  defineDisplayColumn,
  defineExportColumn,
  defineNumberColumn,
  defineTextColumn,
  renderScrollArea,
} from "../table.js";

const MAX_HEATMAP_ADS = 25;
const MAX_HEATMAP_PRODUCTS = 12;
const HEATMAP_METRICS = {
  rate: { title: "Conversion rate", format: formatPercent },
  conversions: { title: "Conversions", format: formatCount },
  purchases: { title: "Purchases", format: formatCount },
};

export default {
  name: "ads",
  title: "Ads",
  subtitle: "Which ad sells which product?",
  filters: ["dates"],
  loadData: ({ dateRange }) => getJson("ads", dateRange),

  renderControls({ urlState }) {
    const options = Object.entries(HEATMAP_METRICS).map(([name, { title }]) => [name, title]);
    return renderSelect("Show", getSelectedMetric(urlState), options, (show) => ({ show }));
  },

  render({ ads: rows }, { urlState }) {
    if (!rows.length) {
      return renderEmptyState(
        "No ad clicks or purchases on these days",
        "This view fills in from events of the types ad_click and purchase.",
      );
    }
    const adGroups = groupBySizeDescending(rows, (row) => JSON.stringify([row.company, row.ad]), getClickCount);
    return [
      renderSummary(rows, adGroups),
      renderHeatmapCard(rows, adGroups, getSelectedMetric(urlState)),
      renderAdsCard(rows),
    ];
  },
};

const getSelectedMetric = (urlState) => (Object.hasOwn(HEATMAP_METRICS, urlState.show) ? urlState.show : "rate");
const groupBySizeDescending = (rows, getKey, getSize) =>
  [...Map.groupBy(rows, getKey).values()].sort((a, b) => getSize(b) - getSize(a));
// Every row of an ad repeats that ad's click count.
const getClickCount = (adRows) => adRows[0].clicks;
const sumPurchases = (rows) => sumBy(rows, (row) => row.purchases);

function renderSummary(rows, adGroups) {
  const revenueEntries = rows.flatMap((row) => Object.entries(row.revenue_by_currency));
  const revenueByCurrency = Object.fromEntries(
    [...Map.groupBy(revenueEntries, ([currency]) => currency)].map(([currency, entries]) => [
      currency,
      sumBy(entries, ([, amount]) => amount),
    ]),
  );
  const creditedCount = sumPurchases(rows.filter((row) => row.clicks));
  return renderMetrics(
    {
      label: "Clicks",
      value: formatCount(sumBy(adGroups, getClickCount)),
      note: `on ${formatCount(adGroups.filter(getClickCount).length)} ads`,
    },
    { label: "Purchases", value: formatCount(sumPurchases(rows)), note: "with or without an ad" },
    {
      label: "Credited to an ad",
      value: formatPercent(computeRatio(creditedCount, sumPurchases(rows))),
      note: `${formatCount(creditedCount)} purchases`,
    },
    { label: "Revenue", value: formatAmounts(revenueByCurrency), note: "of all purchases" },
  );
}

function renderHeatmapCard(rows, adGroups, metric) {
  const visibleAds = adGroups.filter(getClickCount).slice(0, MAX_HEATMAP_ADS);
  if (!visibleAds.length) return false;
  const purchaseRows = rows.filter((row) => row.purchases);
  const products = groupBySizeDescending(purchaseRows, (row) => row.product, sumPurchases).map(([row]) => row.product);
  const visibleProducts = products.slice(0, MAX_HEATMAP_PRODUCTS);
  const hasMultipleCompanies = new Set(rows.filter((row) => row.clicks).map((row) => row.company)).size > 1;
  const listValues = (adRows) =>
    visibleProducts.map((product) => adRows.find((row) => row.product === product)?.[metric] ?? 0);
  const maxValue = Math.max(0, ...visibleAds.flatMap(listValues));
  const { title: metricTitle, format } = HEATMAP_METRICS[metric];

  const renderCell = (value) =>
    h("td.cell", { style: { "--intensity": value / (maxValue || 1) } }, value ? format(value) : "–");

  function renderRow(adRows) {
    const { company, ad, clicks } = adRows[0];
    const name = hasMultipleCompanies ? `${company}: ${ad}` : ad;
    return h(
      "tr",
      {},
      h("td", { title: name }, name),
      h("td.number.muted", {}, formatCount(clicks)),
      listValues(adRows).map(renderCell),
    );
  }

  const headerRow = h(
    "tr",
    {},
    h("th", {}, "Ad"),
    h("th.number", {}, "Clicks"),
    visibleProducts.map((product) => h("th.cell", { scope: "col", title: product }, product)),
  );
  const isTruncated = adGroups.length > MAX_HEATMAP_ADS || products.length > MAX_HEATMAP_PRODUCTS;
  const truncationNote = isTruncated ? " Only the most clicked ads and the most sold products are drawn." : "";
  const title = "Ads by product";
  const note = `${metricTitle}, crediting each purchase to the last click before it.${truncationNote}`;
  const heatmap = h("table.heatmap", {}, h("thead", {}, headerRow), h("tbody", {}, visibleAds.map(renderRow)));
  return renderCard({ title, note }, renderScrollArea(title, heatmap));
}

function renderAdsCard(rows) {
  const scaleMax = rows.reduce((max, row) => Math.max(max, row.rate_high ?? 0), 0);
  const columns = [
    defineTextColumn("Company", (row) => row.company),
    defineTextColumn(
      "Ad",
      (row) => row.ad,
      (ad, row) => (row.clicks || ad !== NO_VALUE ? ad : h("span.muted", {}, "No ad")),
    ),
    defineTextColumn("Product", (row) => row.product),
    ...defineCountColumns("Clicks", "Conversions", "Purchases"),
    defineNumberColumn(
      "Revenue",
      (row) => row.revenue ?? formatAmounts(row.revenue_by_currency),
      (_, row) => formatAmounts(row.revenue_by_currency),
    ),
    defineExportColumn("Currency", (row) => Object.keys(row.revenue_by_currency).join(" ")),
    defineNumberColumn("Rate", (row) => row.rate, formatPercent),
    defineDisplayColumn(
      "90% interval",
      ({ rate, rate_low: low, rate_high: high }) => rate != null && renderIntervalBar({ rate, low, high, scaleMax }),
    ),
    defineExportColumn("Rate low", (row) => row.rate_low),
    defineExportColumn("Rate high", (row) => row.rate_high),
  ];
  return renderTableCard({
    title: "Every ad and product",
    note: "The rate is conversions per click of the ad.",
    table: { columns, rows: rows.toSorted((a, b) => b.conversions - a.conversions) },
  });
}
