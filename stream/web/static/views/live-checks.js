// The cards of the Pipeline view that show the steps and checks of a live recipe.

import { getJson } from "../api-client.js";
import { renderBadge, renderTableCard } from "../components.js";
import { defineLongTextColumn, defineNumberColumn, defineTextColumn } from "../table.js";

const BADGE_CLASS_BY_VERDICT = { passed: "good", warned: "bad", failed: "bad" };

const STEP_COLUMNS = [
  defineTextColumn("Step", (row) => row.step),
  defineLongTextColumn("Description", (row) => row.description || null),
  defineNumberColumn("Events in", (row) => row.rows_in),
  defineNumberColumn("Events out", (row) => row.rows_out),
  defineNumberColumn("Rejected", (row) => row.refused),
  defineLongTextColumn("Last error", (row) => row.last_error),
];

const CHECK_COLUMNS = [
  defineTextColumn("Step", (row) => row.step),
  defineTextColumn("Check", (row) => row.check),
  defineTextColumn(
    "Last batch",
    (row) => row.verdict,
    (verdict) => renderBadge(verdict, BADGE_CLASS_BY_VERDICT[verdict]),
  ),
  defineLongTextColumn("Result", (row) => row.result || null),
  defineNumberColumn("Batches", (row) => row.batches),
  defineNumberColumn("Breached", (row) => row.breaches),
  defineLongTextColumn("Last breach", (row) => row.last_breach),
];

/** Return the response of `api/live-checks`, or null on failure, so that the rest of the view still renders. */
export const loadLiveChecks = () => getJson("live-checks").catch(() => null);

export function renderLiveChecks(response) {
  if (!response?.steps.length) return false;
  const note = `From the live recipe, since ${new Date(response.since).toLocaleString()}.`;
  const checkRows = response.steps.flatMap(({ step, checks }) => checks.map((check) => ({ step, ...check })));
  return [
    renderTableCard({ title: "Live steps", note, table: { columns: STEP_COLUMNS, rows: response.steps } }),
    checkRows.length > 0 &&
      renderTableCard({ title: "Live checks", note, table: { columns: CHECK_COLUMNS, rows: checkRows } }),
  ];
}
