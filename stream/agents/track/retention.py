"""Evict the histories of people who have been inactive for longer than `retention`, keeping their aggregates."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from stream.agents.session import WorkerSession
from stream.agents.track.erasure import commit_erasure, purge_replaced_records
from stream.agents.track.shard_processor import ShardProcessor
from stream.agents.track.stage import LoadedShards
from stream.common.throttle import Throttle
from stream.common.time import SECOND_US, to_microseconds
from stream.engine.erasure import ErasurePlan, ErasureRequest, find_inactive_people, plan_eviction
from stream.engine.state.event_history import FIRST_ROW
from stream.protocol.checkpoints import TrackState

logger = logging.getLogger(__name__)

_MAX_SCAN_INTERVAL_S = 600


class RetentionEnforcer:
    """Evict inactive people in bulk, once any of them is overdue by a tenth of the retention."""

    def __init__(self, session: WorkerSession) -> None:
        self._session = session
        self._retention_us = to_microseconds(session.settings.retention) if session.settings.retention else 0
        self._grace_period_us = self._retention_us // 10
        self._throttle = Throttle(
            min(self._grace_period_us / SECOND_US, _MAX_SCAN_INTERVAL_S), cooldown_factor=20
        )
        self._states_at_last_scan: dict[int, TrackState] = {}

    def is_due(self) -> bool:
        return bool(self._retention_us) and self._throttle.is_due()

    async def evict_inactive_people(
        self, loaded_shards: LoadedShards, applied_requests: Sequence[ErasureRequest]
    ) -> None:
        """Scan `loaded_shards`, whose long histories must be flushed, and replace those that evict people."""
        session = self._session
        with self._throttle.measure_run():
            for index in loaded_shards:
                if session.is_finished:
                    return
                if plan := await asyncio.to_thread(self._plan_overdue_eviction, loaded_shards[index]):
                    evicted_row_count = (
                        loaded_shards[index].state.end_row - FIRST_ROW - len(plan.retained_rows)
                    )
                    loaded_shards[index] = await commit_erasure(
                        session, loaded_shards[index], plan, applied_requests
                    )
                    await purge_replaced_records(session, loaded_shards[index])
                    logger.info(
                        "shard %d evicted %s rows of inactive people", index, f"{evicted_row_count:,}"
                    )
                self._states_at_last_scan[index] = replace(loaded_shards[index].state)

    def _plan_overdue_eviction(self, processor: ShardProcessor) -> ErasurePlan | None:
        state, history = processor.state, processor.shard.history
        scanned_state = self._states_at_last_scan.get(processor.shard_index)
        if scanned_state is None or scanned_state.snapshot_id != state.snapshot_id:
            return None
        # People with a row newer than the last scan are exempt: a backfill of their old events may be under way.
        cutoff_us = state.as_of_us - self._retention_us
        if not find_inactive_people(history, cutoff_us - self._grace_period_us, scanned_state.end_row).any():
            return None
        return plan_eviction(processor.shard, find_inactive_people(history, cutoff_us, scanned_state.end_row))
