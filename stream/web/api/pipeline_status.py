"""Derive each agent's throughput and lag from the broker and the store."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from stream.broker.base import Broker
from stream.client.erasure_filter import ErasureFilter, decode_dead_letter
from stream.client.status import Status, read_status
from stream.client.topic_tail import TopicTail, read_topic_tail
from stream.common.async_tasks import run_concurrently
from stream.common.time import SECOND_US, get_current_time_us
from stream.protocol.dead_letters import DeadLetter
from stream.web.cache.response_cache import ResponseCache

_RATE_WINDOW_S = 60
_MAX_DEAD_LETTERS = 20
_MAX_PREVIEW_BYTES = 500


@dataclass(frozen=True)
class AgentStatus:
    name: str
    # Events per second, or published records for `refit` and `simulate`. None until there are two samples.
    per_s: float | None
    # If `lag_unit` is seconds, the time since the agent last published.
    lag: float | None
    lag_unit: Literal["events", "batches", "seconds"]
    # Set only for `route`.
    rejected: int | None = None


@dataclass(frozen=True)
class RejectedRecordPreview:
    reason: str
    origin: str
    # Truncated to `_MAX_PREVIEW_BYTES`.
    record: str


@dataclass(frozen=True)
class PipelineView:
    status: Status
    agents: tuple[AgentStatus, ...]
    rejects: tuple[RejectedRecordPreview, ...]


class PipelineStatusReader:
    """Each call of `read_view` takes a sample, and rates are averaged over the samples of `_RATE_WINDOW_S`."""

    def __init__(self, broker: Broker, response_cache: ResponseCache) -> None:
        self._broker = broker
        self._response_cache = response_cache
        # Each is a monotonic time and the agents' cumulative counts.
        self._samples: deque[tuple[float, list[int]]] = deque()

    async def read_view(self, erasure_filter: ErasureFilter | None) -> PipelineView:
        """Return the current view, without the rejected records that `erasure_filter` matches."""
        status = await read_status(self._broker)
        stored_count = (await self._response_cache.poll_aggregates()).snapshot.read_count
        models, forecasts, dead_letters = await run_concurrently(
            read_topic_tail(self._broker, "models", 1),
            read_topic_tail(self._broker, "forecasts", 1),
            read_topic_tail(self._broker, "dead-letters", _MAX_DEAD_LETTERS),
        )
        history_row_count = sum(shard.rows for shard in status.shards)
        route_rate, track_rate, count_rate, refit_rate, simulate_rate = self._update_rates(
            [status.read, history_row_count, stored_count, models.end_offset_sum, forecasts.end_offset_sum]
        )
        agents = (
            AgentStatus("route", route_rate, sum(status.lag.values()), "events", status.rejected),
            AgentStatus("track", track_rate, sum(shard.lag for shard in status.shards), "batches"),
            AgentStatus("count", count_rate, max(status.read - stored_count, 0), "events"),
            AgentStatus("refit", refit_rate, status.model_age_s, "seconds"),
            AgentStatus("simulate", simulate_rate, _compute_age_s(forecasts), "seconds"),
        )
        if erasure_filter:
            rejects = await asyncio.to_thread(erasure_filter.decode_dead_letters, dead_letters.records)
        else:
            rejects = list(map(decode_dead_letter, dead_letters.records))
        return PipelineView(status, agents, tuple(map(_build_preview, rejects)))

    def _update_rates(self, counts: list[int]) -> list[float | None]:
        """Add `counts` as a sample, and return the increase of each per second since the oldest sample."""
        now_s = time.monotonic()
        self._samples.append((now_s, counts))
        while now_s - self._samples[0][0] > _RATE_WINDOW_S:
            self._samples.popleft()
        start_s, start_counts = self._samples[0]
        # An erasure or a switch to another generation can decrease a count.
        return [
            max(count - start_count, 0) / (now_s - start_s) if now_s > start_s else None
            for count, start_count in zip(counts, start_counts, strict=True)
        ]


def _compute_age_s(tail: TopicTail) -> float | None:
    if tail.last_timestamp_ms is None:
        return None
    return max(get_current_time_us() - 1000 * tail.last_timestamp_ms, 0) / SECOND_US


def _build_preview(dead_letter: DeadLetter) -> RejectedRecordPreview:
    return RejectedRecordPreview(
        reason=dead_letter.reason,
        origin=f"{dead_letter.topic}:{dead_letter.partition} at {dead_letter.offset}",
        record=dead_letter.original_record[:_MAX_PREVIEW_BYTES].decode(errors="replace"),
    )
