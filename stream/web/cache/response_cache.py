"""Coalesce and cache requests, so that each response is computed once for any number of clients."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stream.common.json import to_json
from stream.store.base import Store
from stream.web.cache.aggregate_cache import AggregateCache, VersionedSnapshot
from stream.web.cache.background_refresh import BackgroundRefresher

_SNAPSHOT_TTL_S = 0.1
_MAX_CACHED_RESPONSES = 64
# Few, so that readers cannot starve the agents of CPU. More than one, so that a slow view does not block the rest.
_THREAD_COUNT = 2


class CachedRead[Result]:
    """Share one call of `read`, and its result or exception, among concurrent callers and for `ttl_s` after it.

    For a further `grace_s`, callers get the stale result immediately while the next is read in the background.
    """

    def __init__(self, read: Callable[[], Awaitable[Result]], ttl_s: float, grace_s: float = 0) -> None:
        self._read = read
        self._ttl_s = ttl_s
        self._grace_s = grace_s
        self._in_flight: asyncio.Future[Result] | None = None
        self._completed: asyncio.Future[Result] | None = None
        self._completed_s = 0.0

    async def get(self) -> Result:
        age_s = time.monotonic() - self._completed_s
        if self._completed and age_s < self._ttl_s:
            return self._completed.result()
        if self._in_flight is None:
            self._in_flight = asyncio.ensure_future(self._read())
            self._in_flight.add_done_callback(self._store_result)
        if self._completed and age_s < self._ttl_s + self._grace_s:
            return self._completed.result()
        # Cancelling one caller must not cancel the read for the others.
        return await asyncio.shield(self._in_flight)

    def _store_result(self, future: asyncio.Future[Result]) -> None:
        self._in_flight = None
        if not future.cancelled():
            # Marks an exception as retrieved, so that asyncio does not log it when no caller is waiting.
            future.exception()
            self._completed, self._completed_s = future, time.monotonic()


class ResponseCache:
    """An LRU cache of views encoded as JSON, invalidated when the aggregates in `store` change."""

    def __init__(self, store: Store) -> None:
        self._refresher = BackgroundRefresher(AggregateCache(store).poll)
        self._aggregates = CachedRead(lambda: asyncio.to_thread(self._refresher.poll), _SNAPSHOT_TTL_S)
        self._responses: OrderedDict[Hashable, tuple[str, asyncio.Future[bytes]]] = OrderedDict()
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "views")

    async def poll_aggregates(self) -> VersionedSnapshot:
        """Return the latest snapshot, reading the store at most once every `_SNAPSHOT_TTL_S`."""
        return await self._aggregates.get()

    async def get_json(self, build_view: Callable[..., object], *arguments: Any) -> bytes:
        """Return `build_view(snapshot, *arguments)` as JSON, for the latest snapshot. `arguments` must be hashable."""
        latest = await self.poll_aggregates()
        key = (build_view, arguments)
        cached_version, response = self._responses.get(key, (None, None))
        # An in-flight computation is shared even if it is outdated. Otherwise constant updates would pile up work.
        if response is None or (cached_version != latest.version and response.done()):
            response = asyncio.get_running_loop().run_in_executor(
                self._executor, lambda: to_json(build_view(latest.snapshot, *arguments))
            )
            self._responses[key] = latest.version, response
        self._responses.move_to_end(key)
        if len(self._responses) > _MAX_CACHED_RESPONSES:
            self._responses.popitem(last=False)
        return await asyncio.shield(response)

    def close(self) -> None:
        self._refresher.close()
        self._executor.shutdown(wait=False, cancel_futures=True)
