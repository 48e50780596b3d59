// The People view: one person's events, funnel outcomes and ad credit.

import { getJson } from "../api-client.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderField,
  renderLegendKey,
  renderSelect,
  renderTableCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatKeyValues, formatMoney, formatTime } from "../format.js";
import { defineExportColumn, defineLongTextColumn, defineNumberColumn, defineTextColumn } from "../table.js";
import { buildViewLink, updateUrlState } from "../url-state.js";

const TONE_BY_OUTCOME = { converted: "accent", pending: "pending" };
const ID_KIND_OPTIONS = [
  ["", "User id"],
  ["anonymous", "Anonymous id"],
];

export default {
  name: "people",
  title: "People",
  subtitle: "Why does this person count as they do?",
  requiresServer: true,
  // Each lookup runs a query on a worker.
  skipsAutoRefresh: true,

  renderControls({ urlState }) {
    const onsubmit = (event) => {
      event.preventDefault();
      // The timestamp changes the URL, so that submitting the same id again reloads it.
      updateUrlState({ id: new FormData(event.target).get("person").trim(), submitted: Date.now() });
    };
    return h(
      "form.filters",
      { onsubmit, role: "search" },
      renderSelect("Kind of id", urlState.kind ?? "", ID_KIND_OPTIONS, (kind) => ({ kind })),
      renderField(
        "Id",
        h("input", { name: "person", type: "search", value: urlState.id ?? "", required: true, autocomplete: "off" }),
      ),
      h("button.primary", {}, "Look up"),
    );
  },

  async loadData({ urlState }) {
    if (!urlState.id) return {};
    return getJson("person", { id: urlState.id, anonymous: urlState.kind && "true" }).catch((error) => {
      if (error.status !== 404) throw error;
      return { isNotFound: true };
    });
  },

  render(person, { urlState }) {
    if (person.isNotFound) {
      return renderEmptyState(
        "Nobody has this id",
        `No accepted event has the id “${urlState.id}”, or the person was forgotten. Check the kind of id, too.`,
      );
    }
    if (!person.funnels) {
      return renderEmptyState("Look someone up", [
        "Enter an id to see their events, journeys and ad credit, or pick someone from the ",
        h("a", { href: buildViewLink("live") }, "live feed"),
        ".",
      ]);
    }
    const linkedIds = person.links.map((link) => link.anonymous_id).join(", ");
    return [
      renderCard(
        {
          title: person.user_id ?? person.anonymous_id,
          note: `${formatCount(person.event_count)} events${linkedIds && `. Also seen as ${linkedIds}`}.`,
        },
        person.why_credited.length > 0 && renderExplanation(person.why_credited),
      ),
      person.funnels.map(renderFunnelCard),
      renderEventsCard(person),
    ];
  },
};

function renderExplanation(sentences) {
  const items = sentences.map((sentence) => h("li", {}, sentence));
  return h("ul.explanation", {}, items);
}

function renderFunnelCard({ name, user, why: explanations }) {
  const action = user && renderLegendKey(TONE_BY_OUTCOME[user.outcome] ?? "lost", user.outcome);
  return renderCard(
    { title: `Funnel: ${name}`, action },
    renderExplanation(explanations.users),
    user && [h("p.muted.small", {}, "Journeys"), renderExplanation(explanations.journeys)],
  );
}

function renderEventsCard({ events, links, zone }) {
  const columns = [
    defineTextColumn("Time", (event) => formatTime(event.timestamp, zone)),
    defineTextColumn(
      "Event",
      ({ fields }) => fields.state ?? fields.type,
      (name, event) => [name, " ", event.duplicate && renderBadge("duplicate")],
    ),
    defineLongTextColumn("Details", ({ fields: { type, state, ...details } }) => formatKeyValues(details)),
    defineNumberColumn("Amount", (event) => event.amount || null, formatMoney),
    ...(links.length ? [defineTextColumn("Anonymous id", (event) => event.anonymous_id)] : []),
    defineExportColumn("Duplicate", (event) => event.duplicate),
  ];
  return renderTableCard({
    title: "Events",
    note: "The latest first.",
    table: { columns, rows: events.toSorted((a, b) => Date.parse(b.timestamp) - Date.parse(a.timestamp)) },
  });
}
