import pytest

from stream.common.time import SECOND_US
from stream.models.rejection_alerts import RecordCountSample, RejectionMonitor

HEALTHY = [(1_000, 3)] * 120
IDLE = [(0, 0)]


def evaluate(seconds, previous_alerts=(), is_enabled=True):
    """Return the alerts for `seconds`, each of which is the number of records read and rejected in it."""
    sample = RecordCountSample(0, 0, 0)
    monitor, alerts = RejectionMonitor(sample, previous_alerts, is_enabled=is_enabled), []
    for read_count, rejected_count in seconds:
        sample = RecordCountSample(
            sample.time_us + SECOND_US, sample.read_count + read_count, sample.rejected_count + rejected_count
        )
        alerts += monitor.evaluate_sample(sample)
    return alerts


@pytest.mark.parametrize(
    "minute",
    [[(1_000, 1_000)] * 60, [(1, 1)] * 60, ([(1, 1)] + IDLE * 9) * 6, [(1_000, 300)] * 60],
    ids=["full_rate", "one_a_second", "one_in_ten_seconds", "one_producer_of_three"],
)
@pytest.mark.parametrize("before", [[], HEALTHY], ids=["from_start", "after_healthy_traffic"])
def test_a_minute_of_rejections_fires_once_and_resolves_once(before, minute):
    assert [alert.status for alert in evaluate(before + minute + IDLE * 600)] == ["firing"]
    firing, resolved = evaluate(before + minute + HEALTHY)
    assert (firing.kind, resolved.status, resolved.id) == ("rejects", "resolved", firing.id)


def test_occasional_rejections_do_not_fire():
    assert evaluate(HEALTHY + IDLE * 60 + [(2, 2)] + IDLE * 60 + HEALTHY) == []


def test_setting_disables_the_alert():
    assert evaluate([(10, 10)] * 60, is_enabled=False) == []


def test_new_leader_continues_the_open_incident():
    (firing,) = evaluate([(10, 10)] * 5)
    assert evaluate([(10, 10)] * 5, [firing]) == []
    assert [alert.id for alert in evaluate(HEALTHY, [firing])] == [firing.id]
