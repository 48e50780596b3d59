"""Evaluate the alert rules against the aggregates, and write status changes to the `alerts` topic.

The topic is the only record of the open incidents, so a new leader neither repeats nor loses one.
"""

import asyncio
import logging
from collections.abc import Collection, Iterable
from dataclasses import replace

import msgspec

from stream.agents.leader.count_service import CountService
from stream.agents.session import WorkerSession
from stream.agents.supervision import SupervisedService
from stream.common.throttle import Throttle
from stream.common.time import HOUR_US, MIN_TIME_US, get_current_time_us
from stream.engine.measures.hourly_progression import HOURLY_PROGRESSION
from stream.engine.measures.outcomes import OUTCOMES
from stream.models.alerts import HISTORY_HOURS, Alert, AlertEvaluator
from stream.models.rejection_alerts import RecordCountSample, RejectionMonitor
from stream.protocol.aggregate_rows import (
    STATUS_KEY,
    ShardRows,
    decode_status,
    get_complete_as_of_us,
    sum_shards,
)
from stream.protocol.alert_records import decode_alerts
from stream.protocol.records import OutputBatch

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1
# UTC offsets are multiples of 15 minutes, so a local hour can begin at any quarter hour.
_QUARTER_HOUR_US = HOUR_US // 4


class AlertService(SupervisedService):
    """Evaluate input silence and rejections every second, and the other rules every quarter hour of event time."""

    def __init__(self, session: WorkerSession, count_service: CountService) -> None:
        super().__init__()
        self._session = session
        self._count_service = count_service

    @SupervisedService.task
    async def _evaluate_alerts(self) -> None:
        broker, row_cache = self._session.broker, self._count_service.row_cache
        partition = self._session.context.get_shared_partition("alerts")
        sent_alerts = decode_alerts(await broker.read_records(partition))
        await self._count_service.caught_up.wait()
        throttle, start_us = Throttle(0, cooldown_factor=10), get_current_time_us()
        first_sample, last_accepted_count = _sample_input(row_cache.rows_by_shard.values())
        is_enabled = self._session.settings.alert_rejects
        rejection_monitor = RejectionMonitor(first_sample, sent_alerts, is_enabled=is_enabled)
        last_input_us, evaluated_quarter_hour, evaluator = None, None, None

        async def send_alerts(alerts: list[Alert]) -> None:
            if alerts:
                await broker.send_batches(OutputBatch(partition, list(map(msgspec.json.encode, alerts))))
                sent_alerts.extend(alerts)
            for alert in alerts:
                logger.warning("alert: %s", alert.text)

        async for _ in self.itertimer(_POLL_INTERVAL_S, name="alerts"):
            shard_rows = list(row_cache.rows_by_shard.values())
            sample, accepted_count = _sample_input(shard_rows)
            if accepted_count != last_accepted_count:
                last_accepted_count, last_input_us = accepted_count, sample.time_us
            await send_alerts(rejection_monitor.evaluate_sample(sample))
            if (as_of_us := get_complete_as_of_us(shard_rows)) == MIN_TIME_US:
                continue
            alerts: list[Alert] = []
            quarter_hour = as_of_us // _QUARTER_HOUR_US
            if evaluator is None or (quarter_hour != evaluated_quarter_hour and throttle.is_due()):
                with throttle.measure_run():
                    evaluator = await asyncio.to_thread(
                        self._build_evaluator, shard_rows, as_of_us, sent_alerts
                    )
                    alerts = await asyncio.to_thread(evaluator.evaluate_hour, evaluator.current_hour)
                evaluated_quarter_hour = quarter_hour
            alerts += evaluator.evaluate_silence(last_input_us, start_us, get_current_time_us())
            await send_alerts(alerts)

    def _build_evaluator(
        self, shard_rows: Collection[ShardRows], as_of_us: int, sent_alerts: list[Alert]
    ) -> AlertEvaluator:
        first_bucket = (as_of_us // HOUR_US - HISTORY_HOURS - 24) // HOURLY_PROGRESSION.bucket_width
        recent_rows = [
            {
                key: row
                for key, row in rows.items()
                if key == STATUS_KEY
                or key.table == OUTCOMES.name
                or (key.table == HOURLY_PROGRESSION.name and key.bucket >= first_bucket)
            }
            for rows in shard_rows
        ]
        snapshot = replace(sum_shards(self._session.context.rules, recent_rows), as_of_us=as_of_us)
        return AlertEvaluator(snapshot, self._session.settings, sent_alerts)


def _sample_input(shard_rows: Iterable[ShardRows]) -> tuple[RecordCountSample, int]:
    """Return the current input counts, and the number of records that were neither rejected nor filtered."""
    statuses = list(map(decode_status, shard_rows))
    read_count = sum(status.read_count for status in statuses)
    rejected_count = sum(status.rejected_count for status in statuses)
    accepted_count = read_count - rejected_count - sum(status.filtered_count for status in statuses)
    return RecordCountSample(get_current_time_us(), read_count, rejected_count), accepted_count
