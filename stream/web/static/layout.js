// The page layout around every view: navigation, header, status bar and theme switch.

import { isSavedReport } from "./api-client.js";
import { renderBadge, renderLegendKey } from "./components.js";
import { h, requestRender } from "./dom.js";
import { renderFilters } from "./filters.js";
import { formatTime } from "./format.js";
import { buildViewLink } from "./url-state.js";

const root = document.documentElement;
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
const isDarkTheme = () => (root.dataset.theme ? root.dataset.theme === "dark" : darkSchemeQuery.matches);

// A saved report may be opened where accessing localStorage throws, such as in a sandboxed iframe.
const storage = isSavedReport ? {} : localStorage;
if (storage.theme) root.dataset.theme = storage.theme;
darkSchemeQuery.addEventListener("change", requestRender);

function toggleTheme() {
  storage.theme = root.dataset.theme = isDarkTheme() ? "light" : "dark";
  requestRender();
}

export function renderLayout({ views, view, context, openAlerts, isConnected, isLoading }, content) {
  const focusMain = () => document.querySelector("main").focus();
  const skipLink = h("button.skip-link", { onclick: focusMain }, "Skip to the content");
  const brand = h("div.brand", {}, h("span.logo", {}, h("i"), h("i"), h("i")), "funnelstream");
  return h(
    "div.shell",
    {},
    h("div.sidebar", {}, h("div", {}, skipLink, brand, renderNavigation(views, view, openAlerts.length))),
    h(
      "main",
      { tabindex: -1 },
      h(
        "header.page-header",
        {},
        h("div", {}, h("h1", {}, view.title), h("p.muted", {}, view.subtitle)),
        renderStatusBar(context, isConnected),
      ),
      context ? renderFilters(view, context) : h("div", { hidden: true }),
      h("div.view", { "data-key": view.name, "aria-busy": String(isLoading) }, content),
    ),
  );
}

function renderNavigation(views, currentView, openAlertCount) {
  const links = views.map((view, index) => [
    view.group !== views[index - 1]?.group && h("p", {}, view.group),
    h(
      "a",
      { href: buildViewLink(view.name), "aria-current": view === currentView && "page" },
      view.title,
      view.name === "alerts" && openAlertCount > 0 && renderBadge(openAlertCount, "bad"),
    ),
  ]);
  return h("nav", { "aria-label": "Views" }, links);
}

function renderStatusBar(context, isConnected) {
  const { as_of: asOf, zone, from_day: fromDay, to_day: toDay } = context?.metadata ?? {};
  const connection = isConnected ? renderLegendKey("good", "Live") : renderLegendKey("pending", "Connecting");
  return h(
    "div.status-bar",
    {},
    h("span", { role: "status" }, isSavedReport ? "Saved report" : connection),
    h("span", { hidden: !(fromDay || toDay) }, `Entries from ${fromDay ?? "the start"} to ${toDay ?? "the end"}`),
    h("span", { hidden: !asOf }, `As of ${formatTime(asOf, zone)} ${zone}`),
    h("button.secondary", { onclick: toggleTheme }, isDarkTheme() ? "Light theme" : "Dark theme"),
  );
}
