// Export a table as CSV, escaped against spreadsheet formula injection.

// A spreadsheet evaluates a field with one of these prefixes as a formula.
const FORMULA_PREFIX = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/;
// Excel needs it to detect UTF-8.
const BYTE_ORDER_MARK = "\ufeff";

function formatField(value) {
  if (value == null || typeof value === "number") return value ?? "";
  return `"${String(value).replace(FORMULA_PREFIX, "'$1").replaceAll('"', '""')}"`;
}

/** Download all `rows` of the `columns` that have `getValue`, as a file named after `title`. */
export function downloadCsv(title, { columns, rows }) {
  const exportedColumns = columns.filter((column) => column.getValue);
  const records = [
    exportedColumns.map((column) => column.title),
    ...rows.map((row) => exportedColumns.map((column) => column.getValue(row))),
  ];
  const text = BYTE_ORDER_MARK + records.map((record) => `${record.map(formatField).join(",")}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `${title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")}.csv`;
  link.click();
  URL.revokeObjectURL(link.href);
}
