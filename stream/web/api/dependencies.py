"""The caches that the read routes of one server share, as a FastAPI dependency."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import lru_cache, partial
from itertools import compress
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response

from stream.broker.base import Broker
from stream.client.erasure_filter import ErasureFilter
from stream.client.topic_tail import read_topic_tail
from stream.common.json import to_json
from stream.protocol.alert_records import decode_alerts
from stream.web.api.live_checks import read_live_checks
from stream.web.api.pipeline_status import PipelineStatusReader
from stream.web.cache.response_cache import CachedRead, ResponseCache
from stream.web.context import ServerContext
from stream.web.erasure_monitor import ErasureMonitor
from stream.web.views.alerts import AlertsView, group_incidents

MAX_FEED_TRANSITIONS = 50
MAX_ALERT_RECORDS = 1_000
_TTL_S = 0.5
_LIVE_CHECKS_TTL_S = 1
# Reading Kafka opens several connections, so a polling client gets the previous result while the next is read.
_GRACE_S = 3


class ApiCaches:
    """`responses` caches the views of the aggregates. The other caches hold JSON that is read from the broker."""

    def __init__(self, context: ServerContext, erasure_monitor: ErasureMonitor) -> None:
        self.broker = context.broker
        self.responses = ResponseCache(context.store)
        self.pipeline = _FilteredCache(
            PipelineStatusReader(self.broker, self.responses).read_view, erasure_monitor
        )
        self.alerts = _cache_json(partial(_read_alerts, self.broker), _TTL_S)
        self.transitions = _FilteredCache(partial(_read_transitions, self.broker), erasure_monitor)
        self.live_checks = _cache_json(partial(read_live_checks, self.broker), _LIVE_CHECKS_TTL_S)

    async def render_view(self, build_view: Callable[..., object], *arguments: Any) -> Response:
        """Return a response with `build_view(snapshot, *arguments)` for the latest snapshot."""
        return build_json_response(await self.responses.get_json(build_view, *arguments))


class _FilteredCache:
    """Caches `read(erasure_filter)` as JSON. A result that predates the current filter is never returned."""

    def __init__(
        self, read: Callable[[ErasureFilter | None], Awaitable[object]], erasure_monitor: ErasureMonitor
    ) -> None:
        self._erasure_monitor = erasure_monitor
        self._get_cache = lru_cache(1)(
            lambda erasure_filter: _cache_json(partial(read, erasure_filter), _TTL_S)
        )

    async def get(self) -> bytes:
        return await self._get_cache(self._erasure_monitor.erasure_filter).get()


def build_json_response(body: bytes) -> Response:
    """Return a response with the encoded JSON `body`, which browsers and proxies must not cache."""
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


def _cache_json(read: Callable[[], Awaitable[object]], ttl_s: float) -> CachedRead[bytes]:
    async def read_json() -> bytes:
        return to_json(await read())

    return CachedRead(read_json, ttl_s, _GRACE_S)


async def _read_alerts(broker: Broker) -> AlertsView:
    tail = await read_topic_tail(broker, "alerts", MAX_ALERT_RECORDS)
    return group_incidents(decode_alerts(reversed(tail.records)))


async def _read_transitions(broker: Broker, erasure_filter: ErasureFilter | None) -> dict[str, Any]:
    tail = await read_topic_tail(broker, "transitions", MAX_FEED_TRANSITIONS)
    records = tail.records
    if erasure_filter:
        records = list(compress(records, ~await asyncio.to_thread(erasure_filter.match_transitions, records)))
    return {"transitions": [json.loads(record) for record in records[:MAX_FEED_TRANSITIONS]]}


@asynccontextmanager
async def open_api_caches(app: FastAPI) -> AsyncIterator[None]:
    """Provide `app.state.caches` for the lifespan of `app`."""
    app.state.caches = ApiCaches(app.state.context, app.state.erasure_monitor)
    # Set at shutdown, to end the server-sent event streams.
    app.state.is_stopping = False
    with closing(app.state.caches.responses):
        yield


async def _get_caches(request: Request) -> ApiCaches:
    caches: ApiCaches = request.app.state.caches
    return caches


CachesDependency = Annotated[ApiCaches, Depends(_get_caches)]
