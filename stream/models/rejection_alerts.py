"""The alert on the share of input records that are rejected."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from stream.common.time import SECOND_US, to_datetime
from stream.models.alerts import REJECTS_SUBJECT, Alert, build_firing_alert, build_resolved_alert

# The share is taken over the latest interval that is this long and has this many records.
_MIN_INTERVAL_US = 30 * SECOND_US
_MIN_RECORDS = 5
# The gap between the two keeps a share near the limit from flapping.
_FIRING_SHARE, _RESOLVING_SHARE = 0.2, 0.1


class RecordCountSample(NamedTuple):
    """Cumulative record counts at a wall-clock time."""

    time_us: int
    read_count: int
    rejected_count: int


class RejectionMonitor:
    """Evaluate the samples that follow `first_sample`, continuing an open incident in `previous_alerts`."""

    def __init__(
        self, first_sample: RecordCountSample, previous_alerts: Iterable[Alert], *, is_enabled: bool
    ) -> None:
        self._is_enabled = is_enabled
        self._samples = deque([first_sample])
        alerts = [alert for alert in previous_alerts if alert.subject == REJECTS_SUBJECT]
        self._incident = alerts[-1] if alerts and alerts[-1].status == "firing" else None

    def evaluate_sample(self, sample: RecordCountSample) -> list[Alert]:
        """Return the alert that `sample` raises or resolves, if any, in a list."""
        start = self._add_sample(sample)
        read_count = sample.read_count - start.read_count
        rejected_count = sample.rejected_count - start.rejected_count
        if read_count < _MIN_RECORDS:
            return []
        share, now = rejected_count / read_count, to_datetime(sample.time_us)
        if self._incident and share < _RESOLVING_SHARE:
            resolved = build_resolved_alert(self._incident, now, "Records are being accepted again.")
            self._incident = None
            return [replace(resolved, observed=share)]
        if (
            self._is_enabled
            and not self._incident
            and share >= _FIRING_SHARE
            and rejected_count >= _MIN_RECORDS
        ):
            # No reason is quoted: it could name a person, and alerts are not erased.
            text = (
                f"Records are being rejected: {rejected_count:,} of the last {read_count:,}. "
                "`funnelstream dead-letters list` gives the reasons."
            )
            since = to_datetime(start.time_us)
            self._incident = build_firing_alert(
                "rejects", REJECTS_SUBJECT, now, since, text, observed=share, expected=_FIRING_SHARE
            )
            return [self._incident]
        return []

    def _add_sample(self, sample: RecordCountSample) -> RecordCountSample:
        """Store `sample`, and return the sample at the start of the interval that ends with it."""
        samples = self._samples
        # Only the last of equal counts is needed, which bounds the memory of an idle stream.
        if samples[-1].read_count == sample.read_count:
            samples.pop()
        samples.append(sample)
        while (
            len(samples) > 1
            and sample.time_us - samples[1].time_us >= _MIN_INTERVAL_US
            and sample.read_count - samples[1].read_count >= _MIN_RECORDS
        ):
            samples.popleft()
        return samples[0]
