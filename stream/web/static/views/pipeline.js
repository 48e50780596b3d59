// The Pipeline view: throughput and lag of each agent, shard ownership and rejected events.

import { getJson } from "../api-client.js";
import { renderBadge, renderCard, renderMetrics, renderTableCard, renderWarning } from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatDecimal, formatDuration, formatPercent } from "../format.js";
import { computeRatio, sumBy } from "../math.js";
import { defineLongTextColumn, defineNumberColumn, defineTextColumn } from "../table.js";
import { loadLiveChecks, renderLiveChecks } from "./live-checks.js";

const AGENT_DESCRIPTIONS = {
  route: "Checks events and sorts them by person",
  track: "Keeps histories and follows journeys",
  count: "Writes totals and counters",
  refit: "Fits the waits",
  simulate: "Forecasts the pending",
};

export default {
  name: "pipeline",
  title: "Pipeline",
  subtitle: "Is everything being counted, and how quickly?",
  requiresServer: true,
  worksWithoutEvents: true,

  async loadData() {
    const [pipeline, liveChecks] = await Promise.all([getJson("pipeline"), loadLiveChecks()]);
    return { ...pipeline, liveChecks };
  },

  render({ status, agents, rejects, liveChecks }) {
    const unownedCount = status.shards.filter((shard) => !shard.alive).length;
    return [
      unownedCount > 0 &&
        renderWarning(
          "Not counting",
          `${unownedCount} of ${status.shards.length} shards have no worker. ` +
            "Events wait in the log until one is started.",
        ),
      renderSummary(status),
      renderCard(
        {
          title: "Agents",
          note: "Events flow through them in this order. Rates are over the last minute that this was watched.",
        },
        h("ol.agent-list", {}, agents.map(renderAgent)),
      ),
      h("div.columns", {}, renderShardsCard(status), renderInputsCard(status)),
      renderLiveChecks(liveChecks),
      rejects.length > 0 && renderRejectedCard(rejects),
    ];
  },
};

function renderSummary(status) {
  return renderMetrics(
    { label: "Events read", value: formatCount(status.read), note: "in all" },
    {
      label: "Waiting to be read",
      value: formatCount(sumBy(Object.values(status.lag), Number)),
      note: "in the input topics",
    },
    {
      label: "Rejected",
      value: formatCount(status.rejected),
      note: `${formatPercent(computeRatio(status.rejected, status.read))} of those read`,
    },
    {
      label: "Workers",
      value: formatCount(status.workers),
      note: `on generation ${status.generations.find((generation) => generation.live).number}`,
    },
    { label: "Model age", value: formatDuration(status.model_age_s), note: "since the last refit" },
  );
}

function formatAgentRate(ratePerSecond, isPeriodic) {
  if (ratePerSecond == null) return "–";
  if (isPeriodic) return `${formatDecimal(60 * ratePerSecond)} a minute`;
  return `${ratePerSecond < 100 ? formatDecimal(ratePerSecond) : formatCount(ratePerSecond)} events/s`;
}

function renderAgent({ name, per_s: ratePerSecond, lag, lag_unit: lagUnit, rejected }) {
  const isPeriodic = lagUnit === "seconds";
  const statistics = [
    ["Rate", formatAgentRate(ratePerSecond, isPeriodic)],
    isPeriodic
      ? ["Last ran", lag == null ? "–" : `${formatDuration(lag)} ago`]
      : ["Lag", `${formatCount(lag)} ${lagUnit}`],
    ...(rejected == null ? [] : [["Rejected", formatCount(rejected)]]),
  ];
  const items = statistics.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]);
  return h("li", {}, h("b", {}, name), h("p.muted.small", {}, AGENT_DESCRIPTIONS[name]), h("dl", {}, items));
}

function renderShardsCard({ shards }) {
  const columns = [
    defineTextColumn("Shard", (row) => row.shard),
    defineTextColumn(
      "Worker",
      (row) => (row.alive ? row.owner : null),
      (owner) => owner ?? renderBadge("none", "bad"),
    ),
    defineNumberColumn("History rows", (row) => row.rows),
    defineNumberColumn("Lag", (row) => row.lag),
  ];
  return renderTableCard({ title: "Shards", table: { columns, rows: shards } });
}

function renderInputsCard({ lag: lagByTopic }) {
  const columns = [defineTextColumn("Topic", ([topic]) => topic), defineNumberColumn("Lag", ([, lag]) => lag)];
  return renderTableCard({ title: "Inputs", table: { columns, rows: Object.entries(lagByTopic) } });
}

function renderRejectedCard(rows) {
  const columns = [
    defineLongTextColumn("Reason", (row) => row.reason),
    defineTextColumn("Origin", (row) => row.origin),
    defineTextColumn(
      "Record",
      (row) => row.record,
      (record) => h("code", {}, record),
    ),
  ];
  return renderTableCard({
    title: "Latest rejected events",
    note: "The dead-letters topic keeps them all.",
    table: { columns, rows },
  });
}
