// The Alerts view: open and resolved incidents.

import { getJson, isSavedReport } from "../api-client.js";
import { renderBadge, renderCard, renderEmptyState, renderTableCard, renderWarning } from "../components.js";
import { h } from "../dom.js";
import { DAY_MS, formatDate, formatDuration, formatKeyValues, formatTime } from "../format.js";
import { defineLongTextColumn, defineTextColumn } from "../table.js";
import { buildSegmentParameters, buildViewLink } from "../url-state.js";

const TITLE_BY_KIND = {
  drop: "Rate dropped",
  threshold: "Threshold crossed",
  silence: "Events stopped",
  rejects: "Records rejected",
};
const MAX_BANNERS = 3;
// The linked trend starts this long before the incident, to show the baseline.
const TREND_LOOKBACK_MS = 14 * DAY_MS;

export const isOpen = (incident) => !incident.resolved;

export const renderAlertBanners = (incidents) =>
  incidents
    .slice(0, MAX_BANNERS)
    .map(({ raised }) =>
      renderWarning(TITLE_BY_KIND[raised.kind], raised.text, h("a", { href: buildViewLink("alerts") }, "See alerts")),
    );

export default {
  name: "alerts",
  title: "Alerts",
  subtitle: isSavedReport ? "What went wrong in the last 30 days of these events?" : "Has anything gone wrong?",
  worksWithoutEvents: true,
  loadData: () => getJson("alerts"),

  render({ alerts: incidents }, { metadata: { zone } }) {
    if (!incidents.length) {
      return renderEmptyState(
        "No alerts",
        "One is raised when a step's rate drops, a threshold of yours is crossed, or events stop or are rejected.",
      );
    }
    const columns = [
      defineTextColumn(
        "Status",
        (incident) => (isOpen(incident) ? "Open" : "Resolved"),
        (status, incident) => renderBadge(status, isOpen(incident) ? "bad" : "good"),
      ),
      defineTextColumn("Raised", ({ raised }) => formatTime(raised.at, zone)),
      defineLongTextColumn("What happened", ({ raised }) => raised.text),
      defineTextColumn("Resolved", ({ resolved }) => resolved && formatTime(resolved.at, zone)),
      defineLongTextColumn("How it ended", ({ resolved }) => resolved?.text),
    ];
    return [
      incidents.filter(isOpen).map(({ raised }) => renderOpenAlertCard(raised, zone)),
      renderTableCard({ title: "Every alert", table: { columns, rows: incidents } }),
    ];
  },
};

function renderOpenAlertCard(alert, zone) {
  const title = [
    TITLE_BY_KIND[alert.kind],
    alert.step && `at ${alert.step}`,
    alert.segment && `(${formatKeyValues(alert.segment)})`,
  ]
    .filter(Boolean)
    .join(" ");
  const detectionDelay = formatDuration((Date.parse(alert.at) - Date.parse(alert.since)) / 1000);
  const note = `Began about ${formatTime(alert.since, zone)}, and was raised ${detectionDelay} later.`;
  return renderCard(
    { title, note, action: renderBadge("Open", "bad") },
    h("p.wrapped", {}, alert.text),
    h("p", {}, renderDetailsLink(alert, zone)),
  );
}

function renderDetailsLink({ funnel, segment, since }, zone) {
  if (!funnel) return h("a", { href: buildViewLink("pipeline") }, "Check the pipeline →");
  const from = formatDate(Date.parse(since) - TREND_LOOKBACK_MS, zone);
  // `buildViewLink` would keep the current filters, which could exclude the incident.
  const parameters = new URLSearchParams({ view: "trend", funnel, from, ...buildSegmentParameters(segment ?? {}) });
  return h("a", { href: `#${parameters}` }, "See the trend →");
}
