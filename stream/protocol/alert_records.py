"""Decode the records of the `alerts` topic."""

from collections.abc import Iterable

import msgspec

from stream.models.alerts import Alert


class AlertDecoder:
    """Decode alerts in topic order, dropping the duplicates that a zombie leader can write."""

    def __init__(self) -> None:
        self._status_by_subject: dict[str, str] = {}

    def decode_records(self, records: Iterable[bytes]) -> list[Alert]:
        """Return the alerts in `records` that change their subject's status, given all earlier records."""
        alerts = []
        for record in records:
            alert = msgspec.json.decode(record, type=Alert)
            if self._status_by_subject.get(alert.subject, "resolved") != alert.status:
                self._status_by_subject[alert.subject] = alert.status
                alerts.append(alert)
        return alerts


def decode_alerts(records: Iterable[bytes]) -> list[Alert]:
    """Return the alerts in `records`, without duplicates."""
    return AlertDecoder().decode_records(records)
