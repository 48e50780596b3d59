"""`explain` describes one person's events consistently with the report."""

import json
import subprocess
import sys
from collections import Counter

import pytest

import stream
from stream.errors import InputError, SettingError
from stream.traffic import Traffic


def make_event(event_type, hour, **fields):
    return {"type": event_type, "timestamp": f"2026-01-01T{hour:02}:00:00Z", **fields}


def make_state(state, hour, **fields):
    return make_event("signup_state", hour, state=state, **fields)


EVENTS = [
    make_state("lead", 5, user_id="ana", event_id="e1"),
    make_state("lead", 4, user_id="ana", event_id="e1"),
    make_state("session", 1, anonymous_id="phone", device="mobile"),
    make_event("identify", 9, user_id="bo", anonymous_id="phone"),
    make_event("identify", 2, user_id="ana", anonymous_id="phone"),
    make_state("session", 3, user_id="ana"),
    make_state("complete", 7, user_id="ana"),
    make_event("ad_click", 0, ad="banner", anonymous_id="phone"),
    make_event("purchase", 8, product="pen", value=2.5, user_id="ana"),
    make_event("purchase", 9, product="pen", user_id="ana"),
    make_event("purchase", 9, product="red\x1b[31mink", user_id="bo"),
    make_state("session", 8, anonymous_id="stranger"),
    make_state("session", 8, user_id=7),
    make_state("declined", 9, user_id=7),
]
RULES = {"steps": "session,lead,complete", "exits": "declined", "window": "4h", "by": "device"}


@pytest.fixture
def events_path(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text("".join(json.dumps(event) + "\n" for event in EVENTS))
    return path


def test_events_are_sorted_and_marked_with_source_and_duplicate_flag(events_path):
    explanation = stream.explain("ana", events_path, **RULES)
    assert [(event.timestamp.hour, event.anonymous_id, event.duplicate) for event in explanation.events] == [
        (0, "phone", False),
        (1, "phone", False),
        *((hour, None, hour == 5) for hour in (3, 4, 5, 7, 8, 9)),
    ]
    assert [(link.anonymous_id, link.since.hour) for link in explanation.links] == [("phone", 2)]


def test_explanation_states_why_counting_modes_differ(events_path):
    (funnel,) = stream.explain("ana", events_path, **RULES).funnels
    assert (funnel.user.outcome, funnel.user.segment) == ("converted", {"device": "mobile"})
    assert "4:00:00 after starting at 2026-01-01 03:00:00" in funnel.why["users"][2]
    assert "No journey gets as far" in funnel.why["users"][3]
    (journey,) = funnel.why["journeys"]
    assert journey.endswith(
        "its window ran out at 2026-01-01 05:00:00 with no complete. What they did next: complete."
    )


def test_purchases_list_credited_click_and_conversion_flag(events_path):
    credits = stream.explain("ana", events_path, **RULES).credits
    assert [(credit.ad, float(credit.value), credit.conversion) for credit in credits] == [
        ("banner", 2.5, True),
        ("banner", 0, False),
    ]


def test_anonymous_id_resolves_to_linked_user(events_path):
    linked = stream.explain("phone", events_path, anonymous=True, **RULES)
    assert (linked.user_id, linked.anonymous_id, linked.event_count) == ("ana", "phone", 8)
    later_user = stream.explain("bo", events_path, **RULES)
    assert (later_user.links, later_user.event_count, later_user.funnels[0].user) == ([], 1, None)
    unlinked = stream.explain("stranger", events_path, anonymous=True, **RULES)
    assert unlinked.user_id is None
    assert unlinked.funnels[0].why["users"][2].endswith("is open until 2026-01-01 12:00:00.")


def test_id_is_normalized_and_validated_like_event_field(events_path):
    assert stream.explain(7, events_path, **RULES).funnels[0].user.exit == "declined"
    with pytest.raises(InputError, match="--anonymous"):
        stream.explain("stranger", events_path, **RULES)
    with pytest.raises(SettingError, match="placeholder"):
        stream.explain("null", events_path)


def test_explanations_sum_to_report():
    events = Traffic(people=25, seed=2).events()
    explanations = {}
    for column in ("user_id", "anonymous_id"):
        for person_id in events[column].drop_nulls().unique():
            explanation = stream.explain(person_id, events, anonymous=column == "anonymous_id", window="5d")
            explanations[explanation.user_id or (explanation.anonymous_id,)] = explanation
    report = stream.report(events, window="5d")
    (funnel,) = report.funnels
    users = [explanation.funnels[0].user for explanation in explanations.values()]
    expected = Counter({"converted": funnel.converted, "pending": funnel.pending, "timed out": funnel.lost})
    assert Counter(user.outcome for user in users if user) == expected
    duplicate_count = sum(
        event.duplicate for explanation in explanations.values() for event in explanation.events
    )
    assert duplicate_count == report.events.duplicate


@pytest.mark.slow
def test_command_escapes_control_characters(events_path):
    command = [sys.executable, "-m", "stream", "explain", "bo", str(events_path)]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "The purchase of red\\x1b[31mink at 2026-01-01 09:00:00 has no ad" in stdout
    assert "Not counted: no event of theirs matches the first step, session." in stdout
