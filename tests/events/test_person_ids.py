"""Placeholders name nobody, and a UUID is one id in either letter case."""

import pytest

from stream.columnar.string_array import StringArray
from stream.events.models import encode_person_id
from stream.events.person_ids import to_uppercase_uuids
from tests.support.event_builders import get_reached_counts, make_state, run_funnel_report, run_report

UUID = "6f9619ff-8b86-4011-b42d-00c04fc964ff"
PLACEHOLDERS = ["None", "nil", "NaN", "N/A", "\\N", "(not set)", "anonymous", "guest", "null", "undefined"]


@pytest.mark.parametrize("placeholder", [*PLACEHOLDERS, "00000000-0000-0000-0000-000000000000"])
def test_placeholder_in_any_case_is_a_missing_id(placeholder):
    case_variants = [placeholder, placeholder.upper(), f" {placeholder.lower()} "]
    events = [
        make_state(case_variant, state, hour, anonymous_id=f"{state}{i}")
        for i, case_variant in enumerate(case_variants)
        for hour, state in enumerate("ab")
    ]
    events += [
        make_state("ann", "a", 0, anonymous_id=placeholder),
        make_state(None, "b", 1, anonymous_id=placeholder),
    ]
    report = run_report(events)
    assert (get_reached_counts(report.funnels[0]), report.events.rejected) == ([4, 0, 0], 1)


@pytest.mark.parametrize(
    ("first_id", "second_id", "is_same_person"),
    [
        (UUID, UUID.upper(), True),
        (UUID[:-1] + "F", f" {UUID.title()}", True),
        ("00000000-0000-0000-0000-00000000000A", "00000000-0000-0000-0000-00000000000a", True),
        (UUID[:-1] + "g", UUID[:-1] + "G", False),
        (UUID.replace("-", "a"), UUID.replace("-", "A"), False),
        ("Ann", "ann", False),
        ("0", "0", True),
        ("guest1", "guest1", True),
    ],
)
def test_only_uuids_ignore_letter_case(first_id, second_id, is_same_person):
    events = [make_state(first_id, "a", 0), make_state(second_id, "b", 1)]
    assert get_reached_counts(run_funnel_report(events)) == [1, is_same_person, 0]
    first, second = (encode_person_id(value, is_anonymous=False) for value in (first_id, second_id))
    assert (first == second) == is_same_person


def test_to_uppercase_uuids_keeps_prefixes_and_other_ids():
    ids = ["uann", f"a{UUID}", f"u{UUID[:-1]}g", f"u{UUID}"]
    expected = ["uann", f"a{UUID.upper()}", ids[2], f"u{UUID.upper()}"]
    assert to_uppercase_uuids(StringArray.from_strings(ids)).to_list() == expected
