"""Read the recent statistics of the live recipe's steps and checks."""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from stream.broker.base import Broker
from stream.client.topic_tail import read_topic_tail
from stream.protocol.check_reports import LiveReport, LiveStepStats, merge_step_stats

_MAX_REPORTS = 300


@dataclass(frozen=True)
class LiveChecksView:
    # None if no worker has reported.
    since: datetime | None
    steps: list[LiveStepStats]


async def read_live_checks(broker: Broker) -> LiveChecksView:
    """Return the merged statistics of the latest reports in the `live-checks` topic."""
    tail = await read_topic_tail(broker, "live-checks", _MAX_REPORTS)
    reports = [msgspec.json.decode(record, type=LiveReport) for record in reversed(tail.records)]
    return LiveChecksView(
        since=min((report.since for report in reports), default=None),
        steps=merge_step_stats(step for report in reports for step in report.steps),
    )
