"""Stale-while-revalidate for large aggregates that keep changing, so that requests do not wait for a refit.

While they change, the high-priority tables are current, and the other tables and the models come from a stale
snapshot. Its successor is decoded and fitted on a throttled thread. Once the aggregates have been unchanged for
`QUIET_PERIOD_S`, everything is current.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

from stream.common.throttle import Throttle
from stream.engine.aggregates.table_schema import TableSchema
from stream.web.cache.aggregate_cache import LazyAggregates, VersionedSnapshot, replace_aggregates
from stream.web.cache.model_cache import prefit_models

QUIET_PERIOD_S = 1
# With fewer events, computing everything for each request is fast enough.
MIN_EVENT_COUNT = 100_000


class BackgroundRefresher:
    """Wraps `poll_latest`, which must return the same object for as long as the aggregates are unchanged."""

    def __init__(
        self, poll_latest: Callable[[], VersionedSnapshot], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._poll_latest = poll_latest
        self._clock = clock
        self._latest: VersionedSnapshot | None = None
        self._stale: VersionedSnapshot | None = None
        self._refresh: Future[VersionedSnapshot] | None = None
        self._last_poll_s = -math.inf
        self._last_change_s = -math.inf
        self._throttle = Throttle(1, cooldown_factor=10)
        self._executor = ThreadPoolExecutor(1, "refresh")

    def poll(self) -> VersionedSnapshot:
        """Return the snapshot to serve. It blocks, and is not thread-safe."""
        now_s, latest = self._clock(), self._poll_latest()
        if latest is not self._latest:
            # The change happened at some time since the last poll. Assume the earliest.
            self._last_change_s = self._last_poll_s
        self._latest, self._last_poll_s = latest, now_s
        if (
            self._stale is None
            or self._stale.generation.number != latest.generation.number
            or latest.snapshot.read_count < MIN_EVENT_COUNT
            or now_s - self._last_change_s >= QUIET_PERIOD_S
        ):
            self._stale, self._refresh = latest, None
        elif self._refresh and self._refresh.done():
            finished_refresh, self._refresh = self._refresh, None
            self._stale = finished_refresh.result()
        elif not self._refresh and self._stale is not latest and self._throttle.is_due():
            self._refresh = self._executor.submit(self._warm_caches, latest, self._stale)
        return latest if self._stale is latest else _combine_snapshots(latest, self._stale)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _warm_caches(self, latest: VersionedSnapshot, stale: VersionedSnapshot) -> VersionedSnapshot:
        """Decode and fit for `latest` whatever was requested of `stale`, and return `latest`."""
        with self._throttle.measure_run():
            for table, funnel in list(stale.snapshot.aggregates.loaded_frames):
                if not table.is_high_priority:
                    latest.snapshot.aggregates.get_frame(table, funnel)
            prefit_models(latest.snapshot, stale.snapshot)
        return latest


def _combine_snapshots(latest: VersionedSnapshot, stale: VersionedSnapshot) -> VersionedSnapshot:
    """Return the high-priority tables of `latest` with the other tables and the models of `stale`."""

    def load_frame(table: TableSchema, funnel: str) -> pl.DataFrame:
        source = latest if table.is_high_priority else stale
        return source.snapshot.aggregates.get_frame(table, funnel)

    snapshot = replace_aggregates(latest.snapshot, LazyAggregates(load_frame, stale.snapshot))
    return latest._replace(version=f"{latest.version}-{stale.version}", snapshot=snapshot)
