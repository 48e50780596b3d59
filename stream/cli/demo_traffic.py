"""The demo's synthetic traffic: weeks of history that end in a conversion drop, followed by live events."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from math import ceil

import numpy as np
import polars as pl

from stream.broker.catalog_repository import read_catalog
from stream.client.progress import wait_until_stored
from stream.common.time import SECOND_US, get_current_time_us, to_microseconds
from stream.traffic import Ad, Drop, Traffic, encode_json_lines
from stream.web.context import PublishEvents, ServerContext

DEMO_SETTINGS = {"by": "device,channel", "exits": "declined", "window": "14d"}
PLAYBACK_SPEED = 60

# The history ends in the afternoon, when traffic peaks.
_HISTORY_DAYS, _LIVE_DAYS = 42.6, 10
# Live traffic starts this far in the past, so that fast playback produces no future timestamps.
_LIVE_OFFSET_DAYS = 3
_DROP = Drop("lead", day=_HISTORY_DAYS - 1.5, factor=0.4, device="mobile")
_ADS = (
    Ad("Acme", "brand-search", "always-on", "search", 2.85, 0.26, pull=1.5, lead=0.3),
    Ad("Acme", "compare-plans", "always-on", "search", 4.40, 0.12, pull=1.2, lead=0.8),
    Ad("Acme", "launch-video", "launch", "social", 1.90, 0.24, pull=0.8, lead=3),
    Ad("Acme", "launch-banner", "launch", "display", 0.95, 0.18, pull=0.4, lead=4),
    Ad("Acme", "partner-review", "partners", "affiliate", 3.10, 0.08, pull=1.3, lead=1.5),
    Ad("Acme", "monthly-digest", "newsletter", "email", 0.40, 0.12, pull=1.9, lead=0.15),
)
_MAX_BATCH_EVENTS = 20_000
_PUBLISH_INTERVAL_S = 0.25


class DemoTraffic:
    """Generate and publish the demo's events. About `person_count` people enter during the history."""

    def __init__(self, person_count: int, seed: int) -> None:
        today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        start = today - timedelta(days=ceil(_HISTORY_DAYS) + _LIVE_OFFSET_DAYS)
        total_days = _HISTORY_DAYS + _LIVE_DAYS
        self._events = Traffic(
            people=ceil(person_count * total_days / _HISTORY_DAYS),
            days=total_days,
            start=start,
            seed=seed,
            exit_state="declined",
            ads=_ADS,
            lateness=timedelta(minutes=20),
            drop=_DROP,
        ).events()
        times = self._events["timestamp"].str.to_datetime(time_unit="us", time_zone="UTC")
        self._arrival_times_us = times.cast(pl.Int64).cum_max().to_numpy()
        self._live_start_us = to_microseconds(start + timedelta(days=_HISTORY_DAYS))
        self._published_count = 0

    async def ingest_history(self, context: ServerContext, publish: PublishEvents) -> None:
        """Publish the history, and wait until its aggregates are stored."""
        await self._publish_until(self._live_start_us, publish)
        catalog = await read_catalog(context.broker)
        await wait_until_stored(context.broker, context.store, catalog.get_generation())

    async def publish_live_events(self, publish: PublishEvents) -> None:
        """Publish the remaining events: at `PLAYBACK_SPEED` up to the current time, and then in real time."""
        start_s = time.monotonic()
        while self._published_count < self._events.height:
            elapsed_us = round((time.monotonic() - start_s) * PLAYBACK_SPEED * SECOND_US)
            await self._publish_until(min(self._live_start_us + elapsed_us, get_current_time_us()), publish)
            await asyncio.sleep(_PUBLISH_INTERVAL_S)

    async def _publish_until(self, time_us: int, publish: PublishEvents) -> None:
        end_row = int(np.searchsorted(self._arrival_times_us, time_us))
        for batch in self._events[self._published_count : end_row].iter_slices(_MAX_BATCH_EVENTS):
            await publish(encode_json_lines(batch))
        self._published_count = end_row
