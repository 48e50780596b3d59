// Format values for display. A missing value is shown as a dash, never as zero.

export const DAY_MS = 86_400_000;
// The API's placeholder for an absent name, such as a currency or an ad.
export const NO_VALUE = "(none)";

const DURATION_UNITS_S = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

const withDashIfMissing =
  (format) =>
  (value, ...options) =>
    value == null || Number.isNaN(value) ? "–" : format(value, ...options);
const formatFixed = (value, scale) =>
  value.toLocaleString("en-US", { minimumFractionDigits: scale, maximumFractionDigits: scale });

export const formatCount = withDashIfMissing((value) => formatFixed(value, 0));
export const formatDecimal = withDashIfMissing((value) => formatFixed(value, 1));
export const formatMoney = withDashIfMissing((value) => formatFixed(value, Math.abs(value) >= 1000 ? 0 : 2));
export const formatPercent = withDashIfMissing(
  (value) => `${formatFixed(100 * value, value && Math.abs(value) < 0.01 ? 2 : 1)}%`,
);
export const formatSigned = (value, format = formatCount) => (value < 0 ? "−" : "+") + format(Math.abs(value));
export const formatRange = (low, high, format = formatCount) => `${format(low)} to ${format(high)}`;
export const formatSentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const formatKeyValues = (object) =>
  Object.entries(object)
    .map(([key, value]) => `${key}: ${value}`)
    .join(", ");

export const formatDuration = withDashIfMissing((seconds) => {
  const [unit, unitSeconds] = DURATION_UNITS_S.find(([, size]) => seconds >= size) ?? DURATION_UNITS_S.at(-1);
  return `${(seconds / unitSeconds).toLocaleString("en-US", { maximumFractionDigits: 1 })} ${unit}`;
});

/** Return the amounts joined by " + ". Amounts in different currencies are never summed. */
export const formatAmounts = (amountByCurrency, format = formatMoney) =>
  Object.entries(amountByCurrency)
    .map(([currency, amount]) => format(amount) + (currency === NO_VALUE || !currency ? "" : ` ${currency}`))
    .join(" + ") || "–";

// The sv-SE locale gives ISO 8601, with a space between the date and the time.
export const formatTime = withDashIfMissing((instant, timeZone) =>
  new Date(instant).toLocaleString("sv-SE", { timeZone }),
);
export const formatDate = (instant, timeZone) => formatTime(instant, timeZone).slice(0, 10);
