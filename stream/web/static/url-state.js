// The current view and its filters. They are stored in the URL fragment, so that a link reproduces the page.

// A segment filter is `is.NAME=VALUE`.
export const SEGMENT_PREFIX = "is.";

const FILTER_NAMES = ["funnel", "count", "range", "from", "to"];

const isFilter = (name) => FILTER_NAMES.includes(name) || name.startsWith(SEGMENT_PREFIX);
const encodeFragment = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

export const readUrlState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Merge `changes` into the URL state. An empty value removes its parameter. */
export function updateUrlState(changes) {
  location.hash = encodeFragment({ ...readUrlState(), ...changes });
}

/** Remove the parameters whose name satisfies `predicate`. */
export function removeUrlParameters(predicate) {
  const names = Object.keys(readUrlState()).filter(predicate);
  updateUrlState(Object.fromEntries(names.map((name) => [name, ""])));
}

export function clearFilters() {
  removeUrlParameters((name) => isFilter(name) && name !== "funnel");
}

/** Return a link to the view `viewName` with the current filters and `parameters`. */
export function buildViewLink(viewName, parameters = {}) {
  const filters = Object.entries(readUrlState()).filter(([name]) => isFilter(name));
  return encodeFragment({ view: viewName, ...Object.fromEntries(filters), ...parameters });
}

/** Return the URL parameters that select `segment`, an object of values by dimension. */
export const buildSegmentParameters = (segment) =>
  Object.fromEntries(Object.entries(segment).map(([name, value]) => [SEGMENT_PREFIX + name, value]));
