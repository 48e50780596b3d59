// The Live feed view: the latest records of the transitions topic.

import { getJson } from "../api-client.js";
import { renderBadge, renderEmptyState, renderLegendKey, renderTableCard } from "../components.js";
import { h } from "../dom.js";
import { formatDate, formatKeyValues, formatTime } from "../format.js";
import { defineDurationColumn, defineExportColumn, defineTextColumn } from "../table.js";
import { buildViewLink, updateUrlState } from "../url-state.js";

let lastResponse;

export default {
  name: "live",
  title: "Live feed",
  subtitle: "Who is moving through the funnel right now?",
  requiresServer: true,

  async loadData({ urlState }) {
    if (!(urlState.paused && lastResponse)) lastResponse = await getJson("transitions");
    return lastResponse;
  },

  render({ transitions }, { metadata, urlState }) {
    if (!transitions.length) {
      return renderEmptyState("No transitions yet", "Each step that anyone takes in a funnel appears here.");
    }
    const togglePause = () => updateUrlState({ paused: urlState.paused ? "" : "yes" });
    return renderTableCard({
      title: "Latest transitions",
      note: "The last counted comes first. A transition is undone when a late event or a sign-in changes the history.",
      action: h("button.secondary", { onclick: togglePause }, urlState.paused ? "Resume" : "Pause"),
      table: { columns: defineColumns(metadata), rows: transitions },
    });
  },
};

function defineColumns(metadata) {
  const today = formatDate(metadata.as_of, metadata.zone);
  return [
    defineTextColumn(
      "Time",
      (row) => formatTime(row.timestamp, metadata.zone),
      (text) => text.replace(today, ""),
    ),
    defineTextColumn("Person", (row) => row.user_id ?? row.anonymous_id, renderPersonLink),
    ...(metadata.funnels.length > 1 ? [defineTextColumn("Funnel", (row) => row.funnel)] : []),
    defineTextColumn(
      "Reached",
      (row) => row.to,
      (step, row) => [renderLegendKey(getTone(row, metadata), step), " ", row.retracted && renderBadge("undone")],
    ),
    defineTextColumn("From", (row) => row.from),
    defineDurationColumn("Wait", (row) => row.wait_s),
    ...(metadata.dimensions.length ? [defineTextColumn("Segment", (row) => formatKeyValues(row.segment))] : []),
    defineExportColumn("Retracted", (row) => row.retracted),
  ];
}

function renderPersonLink(id, transition) {
  const kind = transition.user_id == null ? "anonymous" : "";
  return h("a", { href: buildViewLink("people", { id, kind }) }, id);
}

function getTone(transition, metadata) {
  const steps = metadata.funnels.find((funnel) => funnel.name === transition.funnel)?.steps ?? [];
  if (transition.to === steps.at(-1)) return "accent";
  return steps.includes(transition.to) ? "pending" : "lost";
}
