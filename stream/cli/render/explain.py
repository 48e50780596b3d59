"""Plain-text rendering of an explanation."""

from collections.abc import Iterator

from stream.analytics.explain import Explanation, format_local_time
from stream.engine.queries.person_history import HistoryEvent

_MAX_SECTION_LINES = 100


def format_explanation(explanation: Explanation) -> Iterator[str]:
    """Yield the lines of `explanation`. A long section keeps its last `_MAX_SECTION_LINES`."""
    user_id, anonymous_id, zone = explanation.user_id, explanation.anonymous_id, explanation.zone
    if user_id and anonymous_id:
        yield f"The anonymous id {anonymous_id} belongs to the user it was linked to earliest, and counts there."
    subject = f"User {user_id}" if user_id else f"Anonymous id {anonymous_id}, linked to no user"
    yield subject + (
        f", as of {format_local_time(explanation.as_of, zone)} {zone}" if explanation.as_of else ""
    )
    yield from _format_section("Aliases", explanation.aliases, len(explanation.aliases))
    links = [
        f"{link.anonymous_id}, since {format_local_time(link.since, zone)}" for link in explanation.links
    ]
    yield from _format_section("Anonymous ids", links, len(links))
    events = [_format_event(event, zone) for event in explanation.events]
    yield from _format_section("Events", events, explanation.event_count)
    for funnel in explanation.funnels:
        yield from _format_section(f"Funnel {funnel.name}, counting users", funnel.why["users"], 0)
        yield from _format_section(
            f"Funnel {funnel.name}, counting journeys", funnel.why["journeys"], funnel.journey_count
        )
    yield from _format_section("Ad credit", explanation.why_credited, len(explanation.why_credited))


def _format_event(event: HistoryEvent, zone: str) -> str:
    fields = dict(event.fields)
    event_type = fields.pop("type")
    tokens = [fields.pop("state") if event_type == "signup_state" else event_type]
    tokens += [f"{name}={value}" for name, value in fields.items()]
    if event.amount:
        tokens.append(f"{'cost' if event_type == 'ad_click' else 'value'}={event.amount}")
    if event.refund:
        tokens.append("(refund)")
    if event.touch:
        tokens.append("(touch)")
    if event.anonymous_id:
        tokens.append(f"(as {event.anonymous_id})")
    if event.duplicate:
        tokens.append("(duplicate, not counted)")
    return f"{format_local_time(event.timestamp, zone):23}  {' '.join(tokens)}"


def _format_section(title: str, lines: list[str], total_count: int) -> Iterator[str]:
    if lines:
        yield from ("", title)
        if total_count > _MAX_SECTION_LINES:
            yield f"  Not shown: the first {total_count - _MAX_SECTION_LINES:,}. --json lists more."
        yield from (f"  {line}" for line in lines[-_MAX_SECTION_LINES:])
