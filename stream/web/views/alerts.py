"""The alerts view: each raised alert paired with its resolution."""

from collections.abc import Iterable
from dataclasses import dataclass

from stream.config.alerts import AlertSettings
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.models.alerts import Alert, alerts_in


@dataclass(frozen=True)
class Incident:
    raised: Alert
    # None while the incident is open.
    resolved: Alert | None


@dataclass(frozen=True)
class AlertsView:
    """Open incidents first, then resolved ones, each group newest first."""

    alerts: tuple[Incident, ...]


def group_incidents(alerts: Iterable[Alert]) -> AlertsView:
    """Return the incidents in `alerts`, pairing the firing and resolved records that share an id."""
    alerts_by_key = {(alert.id, alert.status): alert for alert in alerts}
    incidents = [
        Incident(alert, alerts_by_key.get((alert.id, "resolved")))
        for alert in alerts_by_key.values()
        if alert.status == "firing"
    ]
    incidents.sort(key=lambda incident: (incident.resolved is None, incident.raised.at), reverse=True)
    return AlertsView(tuple(incidents))


def build_alerts_view(snapshot: AggregateSnapshot, settings: AlertSettings) -> AlertsView:
    """Return the incidents that a worker would have raised in the last 30 days of `snapshot`."""
    return group_incidents(alerts_in(snapshot, settings))
