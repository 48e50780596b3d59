"""Alert evaluation for rate drops, thresholds and silence.

Each incident produces exactly one firing alert and, when it ends, one resolved alert.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import numpy as np
import polars as pl

from stream.common.time import HOUR_US, SECOND_US, format_duration, to_datetime, to_microseconds
from stream.common.timezones import get_time_zone_converter
from stream.config.alerts import AlertSettings, Threshold
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.measures.hourly_progression import HOURLY_PROGRESSION, LAG_BIN_ENDS
from stream.engine.queries.outlying_entries import OutlyingEntries
from stream.models.drop_detection import BASELINE_DAYS, HourlyCohorts

# After this long, a drop is resolved and the lower rate is accepted as the baseline.
_MAX_DROP_HOURS = 14 * 24
# The history of `HOURLY_PROGRESSION` that is required to evaluate one hour.
HISTORY_HOURS = _MAX_DROP_HOURS + 2 * int(LAG_BIN_ENDS[-1]) + 24 * (BASELINE_DAYS + 1)
# A silence alert requires both a minimum duration, and a minimum number of events in the same hours of the
# last week, taking the day with the least traffic for each hour.
_MIN_SILENCE_US = 600 * SECOND_US
_MIN_MISSED_EVENTS = 20
# A rate threshold is not evaluated on fewer journeys than this.
_MIN_THRESHOLD_JOURNEYS = 20
REJECTS_SUBJECT = "rejects"


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A change in an incident's status. The firing and resolved alerts of an incident have the same `id`."""

    format: Literal[1] = 1
    id: str
    kind: Literal["drop", "threshold", "silence", "rejects"]
    status: Literal["firing", "resolved"] = "firing"
    # The monitored condition. A subject has at most one firing incident at a time.
    subject: str
    at: datetime
    since: datetime
    text: str
    funnel: str | None = None
    step: str | None = None
    segment: dict[str, str] | None = None
    observed: float | None = None
    expected: float | None = None


class AlertEvaluator:
    """Evaluate alert conditions on `snapshot`, continuing the incidents in `previous_alerts`.

    Hours are local hours since the epoch. `replay_hours` is how far before `current_hour` evaluation may start.
    """

    def __init__(
        self,
        snapshot: AggregateSnapshot,
        settings: AlertSettings,
        previous_alerts: Iterable[Alert],
        replay_hours: int = 0,
    ) -> None:
        self._settings, self._funnels = settings, snapshot.rules.funnels
        self._time_zone = get_time_zone_converter(snapshot.rules.zone)
        self._latest_alerts = {alert.subject: alert for alert in previous_alerts}
        # This hour is incomplete, so its data is excluded.
        self.current_hour = self._to_local_hour(snapshot.as_of_us or 0)
        first_hour = self.current_hour - replay_hours - HISTORY_HOURS
        self._cohorts: dict[str, list[HourlyCohorts]] = {}
        for funnel in self._funnels:
            inliers = OutlyingEntries(snapshot, funnel).exclude_outliers()
            progression = inliers.aggregates.get_frame(HOURLY_PROGRESSION, funnel.name)
            self._cohorts[funnel.name] = [
                HourlyCohorts(progression.filter(pl.col("step") == step), first_hour, self.current_hour)
                for step in range(len(funnel.steps))
            ]

    def evaluate_hour(self, hour: int) -> list[Alert]:
        """Return the new drop and threshold alerts at the start of `hour`.

        Firing incidents whose subjects are no longer configured are resolved.
        """
        alerts, configured_subjects = [], {"silence", REJECTS_SUBJECT}
        for subject, alert in self._evaluate_subjects(hour):
            configured_subjects.add(subject)
            if alert:
                alerts.append(alert)
        for subject in sorted(self._latest_alerts.keys() - configured_subjects):
            if incident := self._get_firing_alert(subject):
                text = f"No longer watched: {incident.text}"
                alerts.append(build_resolved_alert(incident, self._to_start_time(hour), text))
        return self._record_alerts(alerts)

    def evaluate_silence(self, last_accepted_us: int | None, started_us: int, now_us: int) -> list[Alert]:
        """Return the new silence alert, if any, in a list. All parameters are wall-clock times.

        `last_accepted_us` is when an event was last accepted, or None if none has been since `started_us`.
        """
        now = to_datetime(now_us)
        if incident := self._get_firing_alert("silence"):
            if last_accepted_us is None or last_accepted_us <= to_microseconds(incident.at):
                return []
            return self._record_alerts([build_resolved_alert(incident, now, "Events are arriving again.")])
        since_us = started_us if last_accepted_us is None else last_accepted_us
        if not self._exceeds_silence_limit(since_us, now_us):
            return []
        minutes = (now_us - since_us) // (60 * SECOND_US)
        text = f"Events have stopped: none has been accepted for {minutes} minutes."
        alert = build_firing_alert("silence", "silence", now, to_datetime(since_us), text)
        return self._record_alerts([alert])

    def _record_alerts(self, alerts: list[Alert]) -> list[Alert]:
        self._latest_alerts |= {alert.subject: alert for alert in alerts}
        return alerts

    def _evaluate_subjects(self, hour: int) -> Iterator[tuple[str, Alert | None]]:
        for funnel in self._funnels:
            for step in range(1, len(funnel.steps)) if self._settings.alert_drops else ():
                subject = f"drop {funnel.name} {step} {funnel.steps[step]}"
                yield subject, self._evaluate_drop(subject, funnel, step, hour)
            for threshold in self._settings.alert_thresholds:
                if (step_index := threshold.find_step_index(funnel)) is not None:
                    subject = f"threshold {funnel.name} {threshold.model_dump_json(exclude_none=True)}"
                    yield subject, self._evaluate_threshold(subject, funnel, step_index, threshold, hour)

    def _evaluate_drop(self, subject: str, funnel: Funnel, step: int, hour: int) -> Alert | None:
        cohorts, alert_time = self._cohorts[funnel.name][step - 1], self._to_start_time(hour)
        metric = f"{funnel.name}: the rate from {funnel.steps[step - 1]} to {funnel.steps[step]}"
        latest = self._latest_alerts.get(subject)
        latest_hour = self._to_local_hour(to_microseconds(latest.at)) if latest else hour - HISTORY_HOURS
        if incident := self._get_firing_alert(subject):
            drop_start_hour = self._to_local_hour(to_microseconds(incident.since))
            if recovery := cohorts.detect_recovery(hour, drop_start_hour, latest_hour):
                resolved = build_resolved_alert(incident, alert_time, f"{metric} has recovered.")
                return replace(resolved, observed=recovery.observed, expected=round(recovery.expected, 1))
            if hour - latest_hour >= _MAX_DROP_HOURS:
                text = f"{metric} has stayed low for two weeks, and is now taken as usual."
                return build_resolved_alert(incident, alert_time, text)
            return None
        if not (drop := cohorts.detect_drop(hour, latest_hour)):
            return None
        segment = cohorts.find_affected_segment(drop)
        text = (
            f"{metric} is down {1 - drop.observed / drop.expected:.0%} over the last {drop.window.hours} h: "
            f"{drop.observed:,.0f} have moved on, where {drop.expected:,.0f} would be usual by now."
        ) + "".join(f" Most of it is in {name} = {value}." for name, value in (segment or {}).items())
        return build_firing_alert(
            "drop",
            subject,
            alert_time,
            self._to_start_time(hour - drop.window.hours),
            text,
            funnel=funnel.name,
            step=funnel.steps[step],
            segment=segment,
            observed=drop.observed,
            expected=round(drop.expected, 1),
        )

    def _evaluate_threshold(
        self, subject: str, funnel: Funnel, step: int, threshold: Threshold, hour: int
    ) -> Alert | None:
        cohorts, step_name = self._cohorts[funnel.name], funnel.steps[step]
        first_hour = hour - to_microseconds(threshold.over) // HOUR_US
        value = float(cohorts[step].get_arrivals(first_hour, hour).sum())
        metric, number_format = f"the number reaching {step_name}", ",.0f"
        if threshold.of == "rate":
            previous_step_count = float(cohorts[step - 1].get_arrivals(first_hour, hour).sum())
            if previous_step_count < _MIN_THRESHOLD_JOURNEYS:
                return None
            value /= previous_step_count
            metric, number_format = f"the rate from {funnel.steps[step - 1]} to {step_name}", ".1%"
        if threshold.below is None:
            limit, direction = threshold.above or 0, "above"
        else:
            limit, direction = threshold.below, "below"
        is_crossed = value > limit if direction == "above" else value < limit
        alert_time, incident = self._to_start_time(hour), self._get_firing_alert(subject)
        text = f"{funnel.name}: {metric} over the last {format_duration(threshold.over)} is {value:{number_format}}"
        condition = f"{direction} {limit:{number_format}}"
        if incident and not is_crossed:
            resolved = build_resolved_alert(incident, alert_time, f"{text}, no longer {condition}.")
            return replace(resolved, observed=value)
        if is_crossed and not incident and cohorts[0].has_history_at(first_hour):
            return build_firing_alert(
                "threshold",
                subject,
                alert_time,
                self._to_start_time(first_hour),
                f"{text}, {condition}.",
                funnel=funnel.name,
                step=step_name,
                observed=value,
                expected=limit,
            )
        return None

    def _exceeds_silence_limit(self, since_us: int, now_us: int) -> bool:
        if self._settings.alert_silence:
            return now_us - since_us >= to_microseconds(self._settings.alert_silence)
        week_arrivals = [
            cohorts.get_arrivals(self.current_hour - 7 * 24, self.current_hour)
            for funnel_cohorts in self._cohorts.values()
            for cohorts in funnel_cohorts
        ]
        arrivals_by_day = np.sum(week_arrivals, axis=0).reshape(7, 24)
        min_arrivals_by_hour = np.roll(arrivals_by_day.min(axis=0), self.current_hour % 24)
        minutes_us = np.arange(max(since_us, now_us - 7 * 24 * HOUR_US), now_us, 60 * SECOND_US)
        missed_events = min_arrivals_by_hour[self._time_zone.to_local(minutes_us) // HOUR_US % 24].sum() / 60
        return now_us - since_us >= _MIN_SILENCE_US and bool(missed_events >= _MIN_MISSED_EVENTS)

    def _get_firing_alert(self, subject: str) -> Alert | None:
        latest = self._latest_alerts.get(subject)
        return latest if latest and latest.status == "firing" else None

    def _to_local_hour(self, time_us: int) -> int:
        return int(self._time_zone.to_local(np.array([time_us]))[0]) // HOUR_US

    def _to_start_time(self, hour: int) -> datetime:
        return to_datetime(self._time_zone.to_utc(np.array([hour * HOUR_US]))[0])


def alerts_in(
    totals: AggregateSnapshot, alerting: AlertSettings | None = None, days: int = 30
) -> list[Alert]:
    """Return the alerts that a worker would have published in the last `days` of `totals`, oldest first.

    Silence and rejection alerts are omitted, because they depend on the wall clock.
    """
    replay_hours = 24 * days
    evaluator = AlertEvaluator(totals, alerting or AlertSettings(), [], replay_hours)
    hours = range(evaluator.current_hour - replay_hours + 1, evaluator.current_hour + 1)
    return [alert for hour in hours for alert in evaluator.evaluate_hour(hour)]


def build_firing_alert(
    kind: Any, subject: str, alert_time: datetime, since: datetime, text: str, **fields: Any
) -> Alert:
    """Return the alert that opens an incident of `subject`, with the optional `fields` of `Alert`."""
    incident_id = hashlib.sha256(f"{subject} {alert_time.isoformat()}".encode()).hexdigest()[:16]
    return Alert(id=incident_id, kind=kind, subject=subject, at=alert_time, since=since, text=text, **fields)


def build_resolved_alert(incident: Alert, alert_time: datetime, text: str) -> Alert:
    """Return the alert that closes `incident` at `alert_time`."""
    return replace(incident, status="resolved", at=alert_time, text=text)
