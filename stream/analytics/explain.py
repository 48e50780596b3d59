"""Explanation of one person's evaluated history: how each funnel counts them, and which ads get credit."""

from dataclasses import dataclass, field
from datetime import datetime

from stream.common.time import format_duration, load_time_zone, to_datetime
from stream.config.funnel import INTERRUPTED, Funnel
from stream.config.rules import Rules
from stream.engine.queries.identity_links import IdentityLink, find_roots
from stream.engine.queries.person_history import (
    FunnelEntry,
    FunnelHistory,
    HistoryEvent,
    JourneyEntry,
    PersonHistory,
    PurchaseCredit,
    RefundCredit,
)
from stream.errors import InputError
from stream.events.batch import ANONYMOUS_PREFIX


@dataclass(frozen=True)
class LinkedId:
    anonymous_id: str
    # The time of the earliest event that has both ids.
    since: datetime


@dataclass(frozen=True)
class FunnelExplanation(FunnelHistory):
    steps: tuple[str, ...]
    # Sentences for each count mode: "users" and "journeys".
    why: dict[str, list[str]]


@dataclass(frozen=True)
class Explanation:
    # For an anonymous id that is linked to a user, both ids are set and the rest describes the user.
    user_id: str | None
    anonymous_id: str | None
    as_of: datetime | None
    zone: str
    links: list[LinkedId]
    event_count: int
    events: list[HistoryEvent]
    funnels: list[FunnelExplanation]
    credits: list[PurchaseCredit]
    # A sentence for each of `credits`, and then for each of `refunds`.
    why_credited: list[str]
    # The other ids that aliases merged into `user_id`.
    aliases: list[str] = field(default_factory=list)
    refunds: tuple[RefundCredit, ...] = ()


def build_explanation(
    rules: Rules, person_id: str, links: list[IdentityLink], history: PersonHistory
) -> Explanation:
    """Return the explanation for the encoded `person_id`, or raise `InputError` if it has no events or links.

    `links` and `history` belong to the person that `person_id` resolves to.
    """
    raw_id = person_id[1:]
    is_anonymous = _is_anonymous(person_id)
    if not (links or history.event_count):
        id_kind, advice = (
            ("anonymous id", "leave out") if is_anonymous else ("user id", "for a visitor's, add")
        )
        raise InputError(
            f"there are no events of the {id_kind} {raw_id!r}: none was accepted, or they were forgotten. "
            f"Check the id, or {advice} --anonymous"
        )
    formatter = _SentenceFormatter(rules)
    (root_id,) = find_roots([links[0].user if links else person_id], links)
    aliases = sorted(link.source[1:] for link in links if not _is_anonymous(link.source))
    # An alias also links the anonymous id with the same text, which would list every aliased id twice.
    anonymous_links = [
        link
        for link in sorted(links)
        if _is_anonymous(link.source) and not (aliases and link.source[1:] == link.user[1:])
    ]
    return Explanation(
        user_id=None if _is_anonymous(root_id) else root_id[1:],
        anonymous_id=raw_id if is_anonymous else None,
        as_of=history.as_of,
        zone=rules.zone,
        links=[LinkedId(link.source[1:], to_datetime(link.time_us)) for link in anonymous_links],
        event_count=history.event_count,
        events=history.events,
        funnels=[
            FunnelExplanation(
                **vars(funnel_history),
                steps=funnel.steps,
                why=formatter.describe_funnel(funnel, funnel_history),
            )
            for funnel, funnel_history in zip(rules.funnels, history.funnels, strict=True)
        ],
        credits=history.credits,
        aliases=aliases,
        why_credited=[
            *map(formatter.describe_credit, history.credits),
            *map(formatter.describe_refund, history.refunds),
        ],
        refunds=history.refunds,
    )


def _is_anonymous(person_id: str) -> bool:
    return person_id[0] == chr(ANONYMOUS_PREFIX)


def format_local_time(time: datetime, zone: str) -> str:
    """Return `time` as local time in `zone`, with no UTC offset."""
    return time.astimezone(load_time_zone(zone)).replace(tzinfo=None).isoformat(" ").removesuffix("000")


class _SentenceFormatter:
    """Describe funnel entries and purchase credits in English, with times in the zone of `rules`."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def describe_funnel(self, funnel: Funnel, history: FunnelHistory) -> dict[str, list[str]]:
        if history.user is None:
            entry_step = "any step" if funnel.ordering == "any" else f"the first step, {funnel.steps[0]}"
            hold_clause = f" with a {funnel.hold}" if funnel.hold else ""
            sentences = [f"Not counted: no event of theirs{hold_clause} matches {entry_step}."]
            return {"users": sentences, "journeys": sentences}
        first_number = history.journey_count - len(history.journeys) + 1
        return {
            "users": self._describe_user(funnel, history.user, history.journeys),
            "journeys": [
                self._describe_journey(funnel, number, journey)
                for number, journey in enumerate(history.journeys, first_number)
            ],
        }

    def describe_credit(self, credit: PurchaseCredit) -> str:
        subject = f"The purchase of {credit.product} at {self._format_time(credit.purchased)}"
        lookback = format_duration(self._rules.lookback)
        if credit.clicked is None:
            return f"{subject} has no ad: no click in the {lookback} before it fits its company."
        effect = (
            "is a conversion" if credit.conversion else "adds revenue, but that click had already converted"
        )
        return (
            f"{subject} goes to {credit.ad}, clicked at {self._format_time(credit.clicked)}: the last click in the "
            f"{lookback} before it that fits its company. It {effect}."
        )

    def describe_refund(self, refund: RefundCredit) -> str:
        subject = f"The refund at {self._format_time(refund.refunded)}"
        amount = f"{-refund.value} {refund.currency or ''}".strip()
        if refund.purchased is None:
            effect = f"takes {amount} from the revenue with no ad" if refund.value else "has no amount"
            return f"{subject} matches no order, so it {effect}."
        return (
            f"{subject} takes {amount} from the order at {self._format_time(refund.purchased)}, "
            f"and so from the revenue {f'of {refund.ad}' if refund.ad else 'with no ad'}."
        )

    def _describe_user(self, funnel: Funnel, user: FunnelEntry, journeys: list[JourneyEntry]) -> list[str]:
        entry_step = "step" if funnel.ordering == "any" else funnel.steps[0]
        options = f" ({'; '.join(funnel.option_descriptions)})" if funnel.option_descriptions else ""
        sentences = [
            f"Counted once, at {_format_step(funnel, user.depth)}: the deepest reached within "
            f"{format_duration(funnel.window)} of any {entry_step} of theirs{options}.",
            f"They belong to the day{' and segment' if user.segment else ''} of their first entry, "
            f"{self._format_time(user.entered)}{_format_segment(user)}.",
        ]
        if user.started and user.moved and user.outcome == "converted":
            sentences.append(
                f"Converted at {self._format_time(user.moved)}, {user.moved - user.started} after starting at "
                f"{self._format_time(user.started)}."
            )
        elif user.started:
            sentences.append(
                f"Pending: the attempt from {self._format_time(user.started)} {self._describe_deadline(user)}."
            )
        elif user.exit:
            sentences.append(f"Lost: {_describe_exit(user)} ended their last attempt.")
        else:
            sentences.append("Lost: every window of theirs has run out.")
        if user.depth > max(journey.depth for journey in journeys):
            sentences.append(
                f"No journey gets as far: they got there from a {entry_step} that came while one was open."
            )
        if user.held:
            sentences.append(f"They got furthest with the {funnel.hold} {user.held}.")
        return sentences + _describe_details(funnel, user)

    def _describe_journey(self, funnel: Funnel, number: int, journey: JourneyEntry) -> str:
        path = ", ".join(
            f"{step} at {self._format_time(time)}"
            for step, time in zip(funnel.steps, journey.step_times, strict=False)
            if time
        )
        if journey.lost is None:
            is_converted = journey.outcome == "converted"
            outcome = "Converted" if is_converted else f"Pending: it {self._describe_deadline(journey)}"
        elif journey.exit:
            outcome = f"Lost: {_describe_exit(journey)} ended it at {self._format_time(journey.lost)}"
        else:
            is_step_timeout = journey.lost < journey.entered + funnel.window
            limit = "the time between steps" if is_step_timeout else "its window"
            next_step = _describe_next_required_step(funnel, journey)
            outcome = f"Lost: {limit} ran out at {self._format_time(journey.lost)} with no {next_step}"
        hold_clause = f", for the {funnel.hold} {journey.held}" if journey.held else ""
        summary = f"Journey {number}{_format_segment(journey)}{hold_clause}: {path}. {outcome}."
        return " ".join([summary, *_describe_details(funnel, journey)])

    def _describe_deadline(self, entry: FunnelEntry) -> str:
        assert entry.open_until
        return f"is open until {self._format_time(entry.open_until)}"

    def _format_time(self, time: datetime) -> str:
        return format_local_time(time, self._rules.zone)


def _format_step(funnel: Funnel, position: int) -> str:
    name = funnel.steps[position - 1]
    return name if funnel.ordering == "any" else f"{name} (step {position} of {len(funnel.steps)})"


def _format_segment(entry: FunnelEntry) -> str:
    values = ", ".join(f"{name}={value}" for name, value in entry.segment.items())
    return f" ({values})" if values else ""


def _describe_exit(entry: FunnelEntry) -> str | None:
    return "an event that was not the next step" if entry.exit == INTERRUPTED else entry.exit


def _describe_next_required_step(funnel: Funnel, journey: JourneyEntry) -> str:
    if funnel.ordering == "any":
        return "further step"
    return next(step.label for step in funnel.definitions[journey.depth :] if not step.optional)


def _describe_details(funnel: Funnel, entry: FunnelEntry) -> list[str]:
    """Return sentences about the skipped steps, the purchases and the next event of `entry`."""
    sentences = [f"They passed over {funnel.steps[position - 1]}." for position in entry.skipped]
    for purchase in entry.revenue:
        amount = f"{purchase.value} {purchase.currency or ''}".strip()
        sentences.append(
            f"A purchase adds {amount} to the revenue of {_format_step(funnel, purchase.position)}."
        )
    if entry.next_event:
        sentences.append(f"What they did next: {entry.next_event}.")
    return sentences
