"""Notify clients when the aggregates change. Each client then requests the views that it displays."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from stream.common.time import to_datetime
from stream.errors import FunnelstreamError
from stream.web.api.dependencies import CachesDependency
from stream.web.api.error_handlers import ErrorHandlingRoute
from stream.web.asgi_responses import HttpError
from stream.web.cache.response_cache import ResponseCache
from stream.web.http_limits import get_max_connections

_POLL_INTERVAL_S = 0.25
_MAX_STREAMS = 1_000


class _CappedRoute(ErrorHandlingRoute):
    """A route that rejects a request while too many of its responses are open."""

    _open_count = 0

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A stream is never evicted, so half of the connections are left to other requests.
        max_streams = min(get_max_connections() // 2, _MAX_STREAMS)
        if self._open_count >= max_streams:
            message = f"{max_streams:,} event streams are open, which is the limit; retry later"
            error = HttpError(503, message, (b"retry-after", b"5"), (b"connection", b"close"))
            return await error.send_response(send)
        self._open_count += 1
        try:
            await super().handle(scope, receive, send)
        finally:
            self._open_count -= 1


router = APIRouter(prefix="/api", tags=["read"], route_class=_CappedRoute)


@router.get("/stream", operation_id="stream", response_class=EventSourceResponse)
async def stream_updates(request: Request, caches: CachesDependency) -> AsyncIterator[ServerSentEvent]:
    """Send a `totals` event immediately and after each change, or a `trouble` event if the store is unreadable."""
    last_event = None
    while not request.app.state.is_stopping:
        event = await _build_status_event(caches.responses)
        if event != last_event:
            last_event = event
            yield event
        await asyncio.sleep(_POLL_INTERVAL_S)


async def _build_status_event(response_cache: ResponseCache) -> ServerSentEvent:
    try:
        latest = await response_cache.poll_aggregates()
    except FunnelstreamError as error:
        return ServerSentEvent(event="trouble", data={"message": str(error)})
    snapshot = latest.snapshot
    data = {
        "version": latest.version,
        "as_of": None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us),
        "read": snapshot.read_count,
        "rejected": snapshot.rejected_count,
    }
    return ServerSentEvent(event="totals", data=data)
