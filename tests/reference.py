"""A naive implementation of the counting rules, which property tests compare the engine with.

Events are dictionaries in the native format, with ISO 8601 timestamps that include an offset. The only input from
the engine is `tie_breaker`, the arbitrary order of events with equal timestamps.
"""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from math import nan
from unicodedata import normalize
from zoneinfo import ZoneInfo

from tests.reference_identity import group_by_person
from tests.reference_orders import get_event_time, get_lines, is_same_line, list_amounts, resolve_orders

WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


@dataclass
class Attempt:
    """The match that starts from the entry events of one instant and one held value."""

    entry: dict
    held: str | None
    # The time of each step reached, or None for a skipped optional step.
    step_times: list
    # For each step that the attempt may currently be at, the last time at which it can advance from there.
    deadlines: dict
    converted: bool = False
    exit: str | None = None
    exit_time: datetime | None = None

    @property
    def start(self):
        return self.step_times[0]

    @property
    def end(self):
        return self.step_times[-1] if self.converted else self.exit_time or max(self.deadlines.values())


@dataclass
class ReferenceEntry:
    """A journey or a user."""

    person: tuple
    entered: datetime
    segment: dict
    # "converted", "pending", "(timed out)", "(interrupted)" or the name of an exit.
    outcome: str
    # For a user, the first attempt to reach the maximum depth.
    deepest: Attempt
    # For a user, the attempt that converted or that a forecast would start from.
    attempt: Attempt | None

    @property
    def depth(self):
        return len(self.deepest.step_times)

    @property
    def skipped(self):
        return [step for step, time in enumerate(self.deepest.step_times) if time is None]

    @property
    def duration(self):
        return self.attempt.step_times[-1] - self.attempt.start


def _get_event_name(event):
    return (event["state"] if event["type"] == "signup_state" else event["type"]).strip()


def _has_name(event, name):
    return normalize("NFC", _get_event_name(event)).casefold() == normalize("NFC", name.strip()).casefold()


def _matches_any_pattern(value, patterns):
    if not value:
        return "(none)" in patterns
    return any(
        fnmatchcase(normalize("NFC", value.lower()), normalize("NFC", pattern.lower()))
        for pattern in patterns
    )


def _satisfies_condition(value, condition):
    candidates = [value, *json.loads(value)] if value and re.fullmatch(r'\[".*"\]', value) else [value]
    return (
        (condition.one_of is None or any(_matches_any_pattern(item, condition.one_of) for item in candidates))
        and not any(_matches_any_pattern(item, condition.none_of or ()) for item in candidates)
        and any(_is_within_bounds(item, condition) for item in candidates)
    )


def _is_within_bounds(value, condition):
    try:
        number = float(value)
    except TypeError, ValueError:
        number = nan
    return (
        (condition.above is None or number > condition.above)
        and (condition.at_least is None or number >= condition.at_least)
        and (condition.below is None or number < condition.below)
        and (condition.at_most is None or number <= condition.at_most)
    )


def _find_matching_steps(event, funnel, held):
    """Return the steps that `event` matches. An order matches those that any of its lines does."""
    return frozenset(
        i
        for line in get_lines(event)
        if not funnel.hold or (held is not None and line.get(funnel.hold) == held)
        for i, step in enumerate(funnel.definitions)
        if any(_has_name(line, name) for name in step.events)
        and all(_satisfies_condition(line.get(field), condition) for field, condition in step.where.items())
    )


def _find_exits(events, funnel, held):
    lines = [line for event in events for line in get_lines(event) if line.get(funnel.hold) in (None, held)]
    return [name for name in funnel.exits if any(_has_name(line, name) for line in lines)]


def _iter_next_steps(step, funnel):
    """Yield the steps that may follow `step`. The entry follows step -1."""
    for next_step in range(step + 1, len(funnel.steps)):
        yield next_step
        if not funnel.definitions[next_step].optional:
            return


def _iter_step_runs(first_steps, events, funnel):
    """Yield every run of steps that starts in `first_steps` and has a distinct event for each step.

    `events` is a multiset, in which an event is represented by the set of steps that it matches.
    """
    for step, event in product(first_steps, events):
        if step in event:
            yield (step,)
            suffixes = _iter_step_runs(_iter_next_steps(step, funnel), events - Counter([event]), funnel)
            yield from ((step, *suffix) for suffix in suffixes)


def _count_fillable_steps(steps, events):
    """Return the maximum number of `steps` that `events` can fill in any order."""
    if not steps:
        return 0
    counts_with_first_step = (
        1 + _count_fillable_steps(steps[1:], events - Counter([event]))
        for event in events
        if steps[0] in event
    )
    return max([_count_fillable_steps(steps[1:], events), *counts_with_first_step])


def _match_attempt(entry, history, funnel):
    start, held, all_steps = get_event_time(entry), entry.get(funnel.hold), range(len(funnel.steps))
    attempt, window_end = Attempt(entry, held, [], {-1: start}), start + funnel.window
    # A state is a step that the attempt may be at, with a time at which it may have taken that step.
    states, all_matches = {(-1, start)}, Counter()

    def get_deadline(step, previous_step_time):
        return min(window_end, previous_step_time + (funnel.definitions[step].within or funnel.window))

    for now in sorted({get_event_time(event) for event in history if start <= get_event_time(event)}):
        if now > attempt.end:
            break
        events, depth = [event for event in history if get_event_time(event) == now], len(attempt.step_times)
        matches = Counter(_find_matching_steps(event, funnel, held) for event in events)
        if funnel.ordering == "any":
            all_matches += matches
            runs = [range(_count_fillable_steps(all_steps, all_matches))]
        else:
            first_steps = {
                next_step
                for step, step_time in states
                for next_step in _iter_next_steps(step, funnel)
                if now <= get_deadline(next_step, step_time)
            }
            runs = list(_iter_step_runs(first_steps, matches, funnel))
        best_run = max(
            runs, key=lambda run: (run[-1], [step in run for step in all_steps[depth:]]), default=[-1]
        )
        attempt.step_times += [now if step in best_run else None for step in range(depth, best_run[-1] + 1)]
        if len(attempt.step_times) == len(funnel.steps):
            attempt.converted = True
            break
        if funnel.ordering == "strict":
            states = {(run[-1], now) for run in runs if now == start or len(run) == len(events)}
        else:
            states = {state for state in states if state[0] >= 0} | {(run[-1], now) for run in runs}
        if exits := _find_exits(events, funnel, held) + ["(interrupted)"] * (not states):
            attempt.exit, attempt.exit_time = exits[0], now
            break
        attempt.deadlines = {
            step: max(get_deadline(next_step, step_time) for next_step in _iter_next_steps(step, funnel))
            for step, step_time in sorted(states)
        }
    return attempt


def _list_attempts(history, funnel):
    entries = {}
    for event in (line for item in history for line in get_lines(item)):
        steps = _find_matching_steps(event, funnel, event.get(funnel.hold))
        if 0 in steps or (steps and funnel.ordering == "any"):
            entries.setdefault((get_event_time(event), event.get(funnel.hold)), event)
    return [_match_attempt(entry, history, funnel) for entry in entries.values()]


def _is_duplicate(event, other):
    if event.get("event_id") and event["event_id"] == other.get("event_id"):
        return True
    return is_same_line(event, other)


def _list_visits(history):
    """Return the states with `is_touch`, except those that repeat a referrer of their session."""
    states = [event for event in history if event["type"] == "signup_state"]
    visits, session_referrers, previous = [], set(), None
    for state in sorted(states, key=lambda state: (get_event_time(state), bool(state.get("is_touch")))):
        if previous and get_event_time(state) - get_event_time(previous) > timedelta(minutes=30):
            session_referrers = set()
        if state.get("is_touch") and state.get("referrer_host") not in session_referrers - {None}:
            visits.append(state)
        session_referrers.add(state.get("referrer_host"))
        previous = state
    return visits


def list_touches(history):
    """Return the clicks and visits of `history` in time order. At one instant, the clicks are last."""
    touches = [event for event in history if event["type"] == "ad_click"] + _list_visits(history)
    return sorted(touches, key=lambda touch: (get_event_time(touch), touch["type"] == "ad_click"))


def _get_fields(event, *names):
    return tuple(event.get(name, "") for name in names)


class Reference:
    """The expected results for `events` under `rules` at the time `as_of`."""

    def __init__(self, events, rules, as_of, tie_breaker):
        self.rules, self.as_of, self.zone = rules, as_of, ZoneInfo(rules.zone)
        self.histories, self.unmatched_refunds, self.duplicate_count = {}, [], 0
        self.get_entries = cache(self._list_entries)
        for person, person_events in group_by_person(events).items():
            ordered = sorted(person_events, key=lambda event: (get_event_time(event), tie_breaker(event)))
            counted = [
                event
                for i, event in enumerate(ordered)
                if not any(_is_duplicate(event, earlier) for earlier in ordered[:i])
            ]
            self.duplicate_count += len(ordered) - len(counted)
            self.histories[person], unmatched_refunds = resolve_orders(counted)
            self.unmatched_refunds += unmatched_refunds

    def get_local_date(self, time):
        return time.astimezone(self.zone).date()

    def find_next_event(self, entry, funnel):
        """Return the name of the first event after the last step of `entry` if it is lost, or None."""
        last_step_time = entry.deepest.step_times[-1]
        later_events = [
            event
            for event in self.histories[entry.person]
            if last_step_time < get_event_time(event) <= last_step_time + funnel.window
        ]
        is_lost = entry.outcome not in ("converted", "pending")
        return _get_event_name(later_events[0]) if later_events and is_lost else None

    def find_step_purchases(self, entry, funnel):
        """Yield `(step, lines)` for each order that filled a step of `entry`, with the lines that match it."""
        for order in (event for event in self.histories[entry.person] if event["type"] == "purchase"):
            lines_by_step = defaultdict(list)
            for line in order["lines"]:
                matches = _find_matching_steps(line, funnel, entry.deepest.held)
                steps = [
                    step
                    for step, time in enumerate(entry.deepest.step_times)
                    if time == get_event_time(line)
                    and (step in matches or (matches and funnel.ordering == "any"))
                ]
                if steps:
                    lines_by_step[steps[0]].append(line)
            yield from lines_by_step.items()

    def sum_conversion_values(self, funnel):
        """Return the net value of the orders of converted journeys, by currency."""
        journeys, values = self.get_entries(funnel, "journeys"), Counter()
        for person, history in self.histories.items():
            for line in (line for event in history for line in event.get("lines", ())):
                time = get_event_time(line)
                opened = [entry for entry in journeys if entry.person == person and entry.entered <= time]
                if (
                    opened
                    and opened[-1].outcome == "converted"
                    and time <= opened[-1].attempt.end + timedelta(days=1)
                ):
                    for currency, amount in list_amounts(line):
                        values[currency] += amount
        return values

    def list_transitions(self, funnel):
        for journey in self.get_entries(funnel, "journeys"):
            step_times = zip(funnel.steps, journey.attempt.step_times, strict=False)
            targets = [(step, time) for step, time in step_times if time]
            if journey.outcome not in ("converted", "pending"):
                targets.append((journey.outcome, journey.attempt.end))
            source = source_time = None
            for target, time in targets:
                yield {
                    "funnel": funnel.name,
                    "user_id": journey.person[0],
                    "anonymous_id": journey.person[1],
                    "from": source,
                    "to": target,
                    "timestamp": time,
                    "wait_s": source_time and (time - source_time).total_seconds(),
                    "segment": journey.segment,
                    **({"held": {funnel.hold: journey.attempt.held}} if funnel.hold else {}),
                }
                source, source_time = target, time

    def aggregate_clicks(self):
        """Return sums by day, company, ad and currency. A missing value is the empty string."""
        groups = defaultdict(Counter)
        for history in self.histories.values():
            for click in history:
                if click["type"] == "ad_click":
                    day = self.get_local_date(get_event_time(click))
                    groups[day, *_get_fields(click, "company", "ad", "currency")].update(
                        clicks=1, amount=Decimal(click.get("cost", 0))
                    )
        return groups

    def aggregate_sales(self):
        """Return sums by day, company, ad, product and currency."""
        groups = defaultdict(Counter)
        for person, history in self.histories.items():
            conversions = set()
            for purchase in [line for event in history for line in event.get("lines", ())]:
                clicks = [
                    click
                    for click in self._find_clicks_in_lookback(person, purchase)
                    if len({click.get("company"), purchase.get("company")} - {None}) < 2
                ]
                click = clicks[-1] if clicks else purchase | {"ad": ""}
                day = self.get_local_date(get_event_time(click))
                key = (day, *_get_fields(click, "company", "ad"), purchase["product"])
                is_conversion = bool(clicks) and (id(click), purchase["product"]) not in conversions
                if clicks:
                    conversions.add((id(click), purchase["product"]))
                groups[*key, purchase.get("currency", "")].update(purchases=1, conversions=int(is_conversion))
                for currency, amount in list_amounts(purchase):
                    groups[*key, currency].update(amount=amount)
        for refund in self.unmatched_refunds:
            day, fields = self.get_local_date(get_event_time(refund)), refund | {"ad": ""}
            groups[day, *_get_fields(fields, "company", "ad", "product", "currency")].update(
                amount=refund["value"]
            )
        return groups

    def _list_entries(self, funnel, mode):
        entries = []
        for person, history in self.histories.items():
            if not (attempts := _list_attempts(history, funnel)):
                continue
            if mode == "journeys":
                entries += self._iter_journeys(person, attempts)
            else:
                entries.append(self._build_user(person, attempts, funnel))
        return entries

    def _iter_journeys(self, person, attempts):
        last_journey_by_held = {}
        for attempt in attempts:
            previous = last_journey_by_held.get(attempt.held)
            interrupted_previous = (
                previous
                and previous.exit == "(interrupted)"
                and previous.step_times[-1] < previous.end == attempt.start
            )
            if previous is None or attempt.start > previous.end or interrupted_previous:
                last_journey_by_held[attempt.held] = attempt
                outcome = attempt.exit or ("pending" if self.as_of <= attempt.end else "(timed out)")
                outcome = "converted" if attempt.converted else outcome
                segment = self._resolve_segment(person, attempt.entry)
                yield ReferenceEntry(person, attempt.start, segment, outcome, attempt, attempt)

    def _build_user(self, person, attempts, funnel):
        deepest = min(attempts, key=lambda attempt: (-len(attempt.step_times), attempt.step_times[-1]))
        open_attempts = [
            (step, i)
            for i, attempt in enumerate(attempts)
            for step, deadline in attempt.deadlines.items()
            if self.as_of <= deadline and not self._is_ended_by_event(person, attempt, funnel)
        ]
        if deepest.converted:
            outcome, attempt = "converted", deepest
        elif open_attempts:
            outcome, attempt = "pending", attempts[max(open_attempts)[1]]
        else:
            outcome, attempt = attempts[-1].exit or "(timed out)", None
        segment = self._resolve_segment(person, attempts[0].entry)
        return ReferenceEntry(person, attempts[0].start, segment, outcome, deepest, attempt)

    def _is_ended_by_event(self, person, attempt, funnel):
        """Return whether an event ends `attempt`. It may be after the window: a shard's rows can lead its clock."""
        later_events = [event for event in self.histories[person] if get_event_time(event) >= attempt.start]
        is_interrupted = funnel.ordering == "strict" and get_event_time(later_events[-1]) > attempt.end
        return attempt.exit or is_interrupted or _find_exits(later_events, funnel, attempt.held)

    def _find_touches_in_lookback(self, person, event):
        return [
            touch
            for touch in list_touches(self.histories[person])
            if timedelta() <= get_event_time(event) - get_event_time(touch) <= self.rules.lookback
        ]

    def _find_clicks_in_lookback(self, person, event):
        return [
            touch for touch in self._find_touches_in_lookback(person, event) if touch["type"] == "ad_click"
        ]

    def _resolve_segment(self, person, entry):
        local_time = get_event_time(entry).astimezone(self.zone)
        values = entry | {"weekday": WEEKDAYS[local_time.weekday()], "hour": str(local_time.hour)}
        for click in self._find_clicks_in_lookback(person, entry)[-1:]:
            values |= {name: entry.get(name) or click.get(name) for name in ("campaign", "ad")}
        if entry.get("is_touch") and not any(
            entry is visit for visit in _list_visits(self.histories[person])
        ):
            values["channel"] = None
        for touch in self._find_touches_in_lookback(person, entry)[-1:]:
            values["channel"] = values.get("channel") or touch.get("channel")
        return {name: values.get(name) or "(none)" for name in self.rules.by}
