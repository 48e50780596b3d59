// Sortable tables. A table is `{ columns, rows }`, and a column has:
//
//   title                   The column name in CSV, and on the page unless `headerText` is set.
//   getValue(row)           The value to sort by and to export. Without it, the column is only displayed.
//   renderCell(value, row)  The content of a cell. Without it, the column is only exported.
//   className               The CSS class of its cells.

import { h, requestRender } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";

const INITIAL_ROW_LIMIT = 25;
const ROW_LIMIT_INCREMENT = 200;
// Longer text may be truncated by the style sheet, so it gets a tooltip.
const MAX_LENGTH_WITHOUT_TOOLTIP = 20;

// Keyed by table name, so that both survive a refresh.
const sortOrders = new Map();
const rowLimits = new Map();

const renderText = (value) => value ?? "–";

export const defineTextColumn = (title, getValue, renderCell = renderText) => ({ title, getValue, renderCell });
export const defineExportColumn = (title, getValue) => ({ title, getValue });
export const defineDisplayColumn = (title, renderRow) => ({ title, renderCell: (_, row) => renderRow(row) });

export function defineLongTextColumn(title, getValue) {
  return { ...defineTextColumn(title, getValue), className: "long-text" };
}

export function defineNumberColumn(title, getValue, renderCell = formatCount) {
  return { title, getValue, renderCell, className: "number" };
}

/** Return a column that is displayed in a convenient unit and exported in seconds. */
export function defineDurationColumn(headerText, getSeconds) {
  return { ...defineNumberColumn(`${headerText} (s)`, getSeconds, formatDuration), headerText };
}

/** Return a number column for each of `titles`, which reads the row's field of that name in lower case. */
export function defineCountColumns(...titles) {
  return titles.map((title) => defineNumberColumn(title, (row) => row[title.toLowerCase()]));
}

export function renderTable(name, { columns, rows }) {
  const visibleColumns = columns.filter((column) => column.renderCell);
  const sortOrder = sortOrders.get(name);
  const sortColumn = visibleColumns.find((column) => column.title === sortOrder?.title && column.getValue);
  const sortedRows = sortColumn
    ? rows.toSorted((a, b) => sortOrder.sign * compareValues(sortColumn.getValue(a), sortColumn.getValue(b)))
    : rows;

  function renderHeaderCell(column) {
    const initialSign = column.className === "number" ? -1 : 1;
    const nextSign = column === sortColumn ? -sortOrder.sign : initialSign;
    const onclick = () => {
      sortOrders.set(name, { title: column.title, sign: nextSign });
      requestRender();
    };
    const direction = column === sortColumn && (sortOrder.sign > 0 ? "ascending" : "descending");
    const label = column.getValue ? h("button", { onclick }, column.headerText ?? column.title) : column.title;
    return h("th", { scope: "col", class: column.className, "aria-sort": direction }, label);
  }

  function renderRow(row) {
    const cells = visibleColumns.map((column) => renderDataCell(column, row));
    return h("tr", {}, cells);
  }

  const rowLimit = rowLimits.get(name) ?? INITIAL_ROW_LIMIT;
  const showMoreRows = () => {
    rowLimits.set(name, rowLimit + ROW_LIMIT_INCREMENT);
    requestRender();
  };
  const head = h("thead", {}, h("tr", {}, visibleColumns.map(renderHeaderCell)));
  const body = h("tbody", {}, sortedRows.slice(0, rowLimit).map(renderRow));
  return [
    renderScrollArea(name, h("table", {}, head, body)),
    rows.length > rowLimit &&
      h("button.secondary.show-more", { onclick: showMoreRows }, `Show more of the ${formatCount(rows.length)} rows`),
  ];
}

export const renderScrollArea = (name, child) =>
  h("div.scroll", { tabindex: 0, role: "group", "aria-label": name }, child);

function renderDataCell(column, row) {
  const value = column.getValue?.(row);
  const tooltip = !column.className && value?.length > MAX_LENGTH_WITHOUT_TOOLTIP && value;
  return h("td", { class: column.className, title: tooltip }, column.renderCell(value, row));
}

function compareValues(a, b) {
  if (a == null || b == null) return (a != null) - (b != null);
  return typeof a === "number" ? a - b : String(a).localeCompare(b);
}
