// The client of the read API. In a saved report it returns the responses that html_report.py embedded instead.

const RECONNECT_DELAY_MS = 2000;

const savedResponsesElement = document.getElementById("saved-responses");
const savedResponses = savedResponsesElement && JSON.parse(savedResponsesElement.textContent);

export const isSavedReport = Boolean(savedResponsesElement);

/** A failed request. `status` is the HTTP status, or 0 if the server is unreachable. */
class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return the body of `GET api/<endpoint>`. In `query`, arrays repeat a parameter and falsy values are omitted. */
export async function getJson(endpoint, query = {}) {
  const parameters = Object.entries(query).flatMap(([name, values]) =>
    [values]
      .flat()
      .filter(Boolean)
      .map((value) => [name, value]),
  );
  return isSavedReport
    ? findSavedResponse(endpoint, Object.fromEntries(parameters))
    : sendRequest(`${endpoint}?${new URLSearchParams(parameters)}`);
}

export const postJson = (endpoint, body) =>
  sendRequest(endpoint, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

// The document's base URL may contain credentials, which `fetch` rejects. `location.origin` does not.
export const buildApiUrl = (path) => new URL(`api/${path}`, location.origin + location.pathname);

async function sendRequest(path, options) {
  const response = await fetch(buildApiUrl(path), options).catch(() => {
    throw new ApiError("the server cannot be reached; this page keeps trying", 0);
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.message ?? `the server responded with status ${response.status}`, response.status);
}

/** Return the first saved response of `endpoint` whose query is a subset of `query`. */
function findSavedResponse(endpoint, query) {
  const match = savedResponses.find(
    (saved) =>
      saved.endpoint === endpoint && Object.entries(saved.query).every(([name, value]) => query[name] === value),
  );
  if (!match || match.error) throw new ApiError(match?.error ?? "this saved report does not contain that data", 404);
  return match.body;
}

/** Call `onUpdate` for each server-sent event, and `onConnectionChange(isConnected)` on connect and disconnect. */
export function subscribeToUpdates({ onUpdate, onConnectionChange }) {
  let eventSource, reconnectTimer;
  function reconnect() {
    clearTimeout(reconnectTimer);
    eventSource?.close();
    // A hidden tab stays disconnected, because a browser allows only six connections per server.
    if (document.hidden) return;
    eventSource = new EventSource(buildApiUrl("stream"));
    eventSource.addEventListener("open", () => onConnectionChange(true));
    eventSource.addEventListener("totals", onUpdate);
    eventSource.addEventListener("trouble", onUpdate);
    eventSource.addEventListener("error", () => {
      onConnectionChange(false);
      eventSource.close();
      reconnectTimer = setTimeout(reconnect, RECONNECT_DELAY_MS);
    });
  }
  document.addEventListener("visibilitychange", reconnect);
  reconnect();
}
