// Entry point: load the view named in the URL, and reload it when the server reports a change.

import { buildApiUrl, getJson, isSavedReport, subscribeToUpdates } from "./api-client.js";
import { drawCharts } from "./chart.js";
import { renderEmptyState, renderWarning } from "./components.js";
import { h, patchNode } from "./dom.js";
import { buildViewContext } from "./filters.js";
import { formatSentence } from "./format.js";
import { renderLayout } from "./layout.js";
import { clearFilters, readUrlState } from "./url-state.js";
import ads from "./views/ads.js";
import alerts, { isOpen, renderAlertBanners } from "./views/alerts.js";
import attribution from "./views/attribution.js";
import live from "./views/live.js";
import overview from "./views/overview.js";
import people from "./views/people.js";
import pipeline from "./views/pipeline.js";
import segments from "./views/segments.js";
import trend from "./views/trend.js";
import waits from "./views/waits.js";
import whatIf from "./views/what-if.js";

const MIN_REFRESH_INTERVAL_MS = 1000;
// Alerts, lag and errors can change while the aggregates do not, so the page also refreshes without a notification.
const MAX_REFRESH_INTERVAL_MS = 5000;
const REFRESH_CHECK_INTERVAL_MS = 100;

/**
 * The default export of each module in `views/`.
 *
 * @typedef {object} View
 * @property {string} name The value of `view` in the URL.
 * @property {string} title
 * @property {string} subtitle
 * @property {(context: object) => Promise<object>} loadData
 * @property {(data: object, context: object) => *} render
 * @property {string[]} [filters] The names of the shared filters to show; see `ALL_FILTERS`.
 * @property {(context: object) => *} [renderControls] Returns additional controls for the filter bar.
 * @property {boolean} [requiresServer] Omit the view from saved reports.
 * @property {boolean} [worksWithoutEvents] Load the view even if no event has been accepted.
 * @property {boolean} [skipsAutoRefresh] Call `loadData` only after a user action.
 * @property {boolean} [defaultsToJourneys] Count journeys unless the URL sets `count`.
 */

/** @type {(View & {group: string})[]} */
const views = Object.entries({
  Conversion: [overview, trend, segments, waits, whatIf],
  Marketing: [ads, attribution],
  Monitoring: [alerts, live, people, pipeline],
})
  .flatMap(([group, members]) => members.map((view) => ({ ...view, group })))
  .filter((view) => !(isSavedReport && view.requiresServer));

const container = document.getElementById("app").appendChild(h("div"));
const state = {
  views,
  view: null,
  // The filter controls follow `context`, which changes immediately. `data` is rendered with `dataContext`,
  // the context that it was loaded with, until the next response arrives.
  context: null,
  dataContext: null,
  data: null,
  error: null,
  openAlerts: [],
  isConnected: false,
  isLoading: true,
};
let latestLoadId = 0;
let activeLoadCount = 0;
let lastLoadEndMs = 0;
let hasPendingUpdate = false;

async function loadView({ isUserAction }) {
  const loadId = ++latestLoadId;
  const urlState = readUrlState();
  const view = views.find(({ name }) => name === urlState.view) ?? views[0];
  if (isUserAction) {
    Object.assign(state, { isLoading: true }, view !== state.view && { view, data: null, error: null });
    if (state.context) state.context = buildViewContext(state.context.metadata, urlState, view);
    renderPage();
    document.querySelector("nav [aria-current]").scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  const changes = { error: null, isLoading: false };
  activeLoadCount++;
  hasPendingUpdate = false;
  try {
    const context = (changes.context = buildViewContext(await getJson("setup"), urlState, view));
    const reusesData = view.skipsAutoRefresh && !isUserAction && state.data;
    const openAlertsRequest = getJson("alerts").then(
      (response) => response.alerts.filter(isOpen),
      () => state.openAlerts,
    );
    if (reusesData) changes.data = state.data;
    else changes.data = isWaitingForEvents(view, context) ? null : await view.loadData(context);
    changes.dataContext = context;
    changes.openAlerts = await openAlertsRequest;
  } catch (error) {
    // After a failed refresh the stale data stays visible under a warning. After a user action it belongs to
    // other filters, so it is discarded.
    Object.assign(changes, { error }, isUserAction && { data: null });
  }
  activeLoadCount--;
  lastLoadEndMs = performance.now();
  if (loadId !== latestLoadId) return;
  Object.assign(state, changes);
  renderPage();
}

const isWaitingForEvents = (view, { metadata }) => !metadata.as_of && !view.worksWithoutEvents;

function renderContent({ view, context, dataContext, data, error, openAlerts }) {
  if (data) {
    const warnings = [
      error && renderWarning("Not up to date", formatSentence(error.message)),
      view.name === "overview" && renderAlertBanners(openAlerts),
      ["overview", "trend"].includes(view.name) &&
        dataContext.metadata.warnings.map((text) => renderWarning("Outlying timestamps", formatSentence(text))),
    ]
      .flat()
      .filter(Boolean);
    return [h("div.view", { hidden: !warnings.length, role: "alert" }, warnings), view.render(data, dataContext)];
  }
  if (error) {
    const action =
      error.status === 400 && context?.isFiltered
        ? h("button", { onclick: clearFilters }, "Clear the filters")
        : !isSavedReport && h("button", { onclick: () => loadView({ isUserAction: true }) }, "Try again");
    const message = formatSentence(error.message);
    return h("div", { role: "alert" }, renderEmptyState("This cannot be shown", message, action));
  }
  return context && isWaitingForEvents(view, context) ? renderNoEvents(context) : renderEmptyState("Loading…", "");
}

function renderNoEvents({ metadata, funnel }) {
  if (isSavedReport) return renderEmptyState("No events", "There were no events to count.");
  const exampleEvent = {
    type: "signup_state",
    user_id: "ana",
    state: funnel.steps[0],
    timestamp: new Date().toISOString().slice(0, 16) + ":00Z",
  };
  // An apostrophe in a step name would end the shell's quoted argument.
  const json = JSON.stringify([exampleEvent]).replaceAll("'", "\\u0027");
  return renderEmptyState(
    "Waiting for the first event",
    metadata.rejected
      ? "Every event so far was rejected; the response to each request gives the reason."
      : "This page fills in as soon as one arrives. To send one:",
    h("pre", {}, `curl ${buildApiUrl("events")} \\\n  -H 'Content-Type: application/json' \\\n  -d '${json}'`),
  );
}

function renderPage() {
  const alertPrefix = state.openAlerts.length ? `(${state.openAlerts.length}) ` : "";
  document.title = `${alertPrefix}${state.view.title} · funnelstream`;
  patchNode(container.firstChild ?? container.appendChild(h("div")), renderLayout(state, renderContent(state)));
  drawCharts();
}

function refreshIfDue() {
  const intervalMs = hasPendingUpdate ? MIN_REFRESH_INTERVAL_MS : MAX_REFRESH_INTERVAL_MS;
  const isDue = performance.now() - lastLoadEndMs >= intervalMs;
  if (isDue && !activeLoadCount && !document.hidden) loadView({ isUserAction: false });
}

addEventListener("hashchange", () => loadView({ isUserAction: true }));
addEventListener("rerender", renderPage);
addEventListener("resize", drawCharts);
loadView({ isUserAction: true });

if (!isSavedReport) {
  subscribeToUpdates({
    onUpdate: () => (hasPendingUpdate = true),
    onConnectionChange(isConnected) {
      state.isConnected = isConnected;
      renderPage();
    },
  });
  setInterval(refreshIfDue, REFRESH_CHECK_INTERVAL_MS);
}
