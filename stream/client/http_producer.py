"""Post records to a server's ingestion route, for `send --url`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import pairwise

import httpx
import numpy as np
from pydantic import SecretStr

from stream.columnar.string_array import StringArray
from stream.common.backoff import ExponentialBackoff
from stream.errors import ServerError, SettingError

logger = logging.getLogger(__name__)

# Below the 1 MB that proxies allow by default.
_TARGET_BODY_BYTES = 900_000
_TIMEOUT_S = 60
_MAX_ATTEMPTS = 8
_OVERLOAD_DELAY_S = 1


@asynccontextmanager
async def open_http_producer(
    url: str, write_key: SecretStr | None
) -> AsyncIterator[Callable[[StringArray], Awaitable[list[str]]]]:
    """Yield a function that posts records to the server at `url` and returns the reason for each rejection.

    The records must have event ids, because a request whose outcome is unknown is retried.
    """
    events_url = _build_events_url(url)
    headers = {"content-type": "application/x-ndjson"}
    if write_key:
        headers["authorization"] = f"Bearer {write_key.get_secret_value()}"
    async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT_S) as client:
        yield _HttpProducer(client, events_url).post_records


class _HttpProducer:
    def __init__(self, client: httpx.AsyncClient, events_url: httpx.URL) -> None:
        self._client = client
        self._events_url = events_url
        self._has_connected = False

    async def post_records(self, records: StringArray) -> list[str]:
        body_numbers = np.cumsum(records.lengths + 1) // _TARGET_BODY_BYTES
        split_indexes = np.flatnonzero(np.diff(body_numbers)) + 1
        rejection_reasons: list[str] = []
        for start, stop in pairwise([0, *split_indexes.tolist(), records.size]):
            if start < stop:
                body = b"\n".join(records.take(slice(start, stop)).to_bytes())
                rejection_reasons += await self._post_body(body)
        return rejection_reasons

    async def _post_body(self, body: bytes) -> list[str]:
        """Return the rejection reasons for `body`, retrying after overload, server errors and transport errors."""
        backoff = ExponentialBackoff(initial_delay_s=1, max_delay_s=10)
        while True:
            try:
                response = await self._client.post(self._events_url, content=body)
            except httpx.TransportError as error:
                message = (
                    f"cannot reach {_redact_url(self._events_url)}: {str(error) or type(error).__name__}"
                )
                # If the server has never responded, the URL is probably wrong.
                if not self._has_connected:
                    raise ServerError(message) from None
            else:
                self._has_connected = True
                if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                    await asyncio.sleep(_OVERLOAD_DELAY_S)
                    continue
                if response.status_code < httpx.codes.INTERNAL_SERVER_ERROR:
                    return _parse_rejection_reasons(response)
                message = _describe_error_response(response)
            delay_s = backoff.record_failure()
            if backoff.failure_count == _MAX_ATTEMPTS:
                raise ServerError(f"{message}. It is safe to send the same files again: nothing counts twice")
            logger.warning("%s; retrying in %.0f s", message, delay_s)
            await asyncio.sleep(delay_s)


def _build_events_url(url: str) -> httpx.URL:
    try:
        parsed_url = httpx.URL(url)
    except httpx.InvalidURL:
        parsed_url = httpx.URL()
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise SettingError("--url must be the server's address, such as http://localhost:8000")
    return parsed_url.copy_with(path=parsed_url.path.rstrip("/").removesuffix("/api/events") + "/api/events")


def _parse_rejection_reasons(response: httpx.Response) -> list[str]:
    try:
        return [rejection["reason"] for rejection in response.json()["rejected"]]
    except ValueError, LookupError, TypeError:
        raise ServerError(_describe_error_response(response)) from None


def _describe_error_response(response: httpx.Response) -> str:
    try:
        message = response.json()["message"]
    except ValueError, LookupError, TypeError:
        message = "this is not a funnelstream response; check --url"
    hint = "; set FUNNELSTREAM_WRITE_KEY" if response.status_code == httpx.codes.UNAUTHORIZED else ""
    return f"{_redact_url(response.url)} returned status {response.status_code}: {message}{hint}"


def _redact_url(url: httpx.URL) -> httpx.URL:
    return url.copy_with(userinfo=b"", query=None)
