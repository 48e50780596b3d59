"""Warnings about settings that match none of the events, which usually indicates a misspelled name."""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.common.time import to_datetime
from stream.config.funnel import Funnel, normalize_step_name
from stream.config.rules import CLOCK_DIMENSIONS, SHADOW_PROPERTIES, Rules
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.measures.outcomes import OUTCOMES
from stream.engine.shard import Shard
from stream.engine.state.event_history import FIRST_ROW
from stream.errors import find_closest_name
from stream.events.batch import NO_PERSON_ID

_MAX_LISTED_NAMES = 8
# With fewer people, it is plausible that none has two event names.
_MIN_UNRELATED_PEOPLE = 20


def find_config_warnings(shard: Shard, as_of_us: int | None, check_funnels: bool = True) -> list[str]:
    """Return a message for each segment and, with `check_funnels`, each step or exit that has no event in `shard`."""
    rules, attribute_sets = shard.rules, shard.history.attribute_sets
    use_counts = np.zeros(attribute_sets.strings.size, np.int64)
    _count_attribute_set_uses(shard.history.rows[FIRST_ROW:], use_counts)
    set_ids = np.flatnonzero(use_counts)
    if not len(set_ids):
        suffix = "" if as_of_us is None else f" up to the as-of time, {to_datetime(as_of_us).isoformat()}"
        return [f"there are no events to count{suffix}"]

    messages: list[str] = []
    if check_funnels:
        counts = np.bincount(attribute_sets.event_names[set_ids], weights=use_counts[set_ids])
        name_ids = np.flatnonzero(counts)
        names = shard.aggregates.dictionary.strings.take(name_ids).to_list()
        event_counts = dict(zip(names, counts[name_ids], strict=True))
        for funnel_index, funnel in enumerate(rules.funnels):
            matched_mask = np.bitwise_or.reduce(attribute_sets.get_step_masks(funnel_index)[set_ids])
            messages += _report_unmatched_steps(funnel, event_counts, matched_mask)
        messages += _report_similar_names(rules, event_counts)
        messages += _report_unrelated_steps(shard, set_ids)
    messages += _report_unusable_dimensions(shard, set_ids)
    return messages


def _report_unmatched_steps(
    funnel: Funnel, event_counts: dict[str, float], matched_mask: int
) -> Iterator[str]:
    """Yield warnings about the steps of `funnel` that no event matches. `matched_mask` has the others' bits set."""
    observed_names = set(map(normalize_step_name, event_counts))
    most_common = sorted(event_counts, key=lambda name: (-event_counts[name], name))[:_MAX_LISTED_NAMES]
    step_events = [name for step in funnel.definitions for name in step.events]
    for kind, names in (("step", step_events), ("exit", funnel.exits)):
        missing = [name for name in dict.fromkeys(names) if normalize_step_name(name) not in observed_names]
        if missing:
            suggestions = [closest for name in missing if (closest := find_closest_name(name, event_counts))]
            yield (
                f"no event matches the {kind}{'s' * (len(missing) > 1)} {_format_names(missing)} of the funnel "
                f"{funnel.name!r}; the most common names are {_format_names(most_common)}"
                + (f"; did you mean {_format_names(suggestions)}?" if suggestions else "")
            )
    for step_index, step in enumerate(funnel.definitions):
        if step.normalized_events & observed_names and not matched_mask >> step_index & 1:
            conditions = [condition.format_condition(field) for field, condition in step.where.items()]
            if funnel.hold:
                conditions.append(f"having a {funnel.hold}")
            yield (
                f"no event matches the step {step.label!r} of the funnel {funnel.name!r}: the events with its name "
                f"all fail on {' or '.join(conditions)}"
            )


def _report_similar_names(rules: Rules, event_counts: dict[str, float]) -> Iterator[str]:
    """Yield a warning for event names that differ from a matched step or exit only in punctuation or Unicode form."""
    configured_names = {
        name for funnel in rules.funnels for step in funnel.definitions for name in step.normalized_events
    }
    configured_names |= {normalize_step_name(name) for funnel in rules.funnels for name in funnel.exits}
    matched_names = configured_names & set(map(normalize_step_name, event_counts))
    name_by_key = {_to_similarity_key(name): name for name in matched_names}
    similar_names = [
        name
        for name in event_counts
        if normalize_step_name(name) not in configured_names and _to_similarity_key(name) in name_by_key
    ]
    for name in sorted(similar_names)[:_MAX_LISTED_NAMES]:
        yield (
            f"{event_counts[name]:,.0f} event(s) named {name!r} do not match "
            f"{name_by_key[_to_similarity_key(name)]!r}; if they should, rename them in mapping.states"
        )


def _report_unrelated_steps(shard: Shard, set_ids: Ints) -> Iterator[str]:
    """Yield a warning about a user column or an event column under which no user can advance.

    `set_ids` are the attribute sets that at least one event has.
    """
    history, funnel = shard.history, shard.rules.funnels[0]
    matched_mask = np.bitwise_or.reduce(history.attribute_sets.get_step_masks(0)[set_ids])
    depths = shard.aggregates.get_frame(OUTCOMES, funnel.name)["depth"]
    if matched_mask & 0b11 != 0b11 or (depths > 1).any() or history.ids.size < _MIN_UNRELATED_PEOPLE:
        return
    rows = history.rows[FIRST_ROW:]
    rows = rows[rows["attribute_set_id"] >= 0]
    names, name_by_person = (
        history.attribute_sets.event_names[rows["attribute_set_id"]],
        np.zeros(history.ids.size),
    )
    name_by_person[rows["person"]] = names
    if history.people["length"].max() == 1:
        yield "no person has two events, so the user column may be an event id; name the person's with --user"
    elif (name_by_person[rows["person"]] == names).all():
        yield (
            "no person has events with two names, so the event column may be a property of the person; "
            "name the event's with --event"
        )


def _report_unusable_dimensions(shard: Shard, set_ids: Ints) -> Iterator[str]:
    """Yield warnings about unusable dimensions. `set_ids` are the attribute sets that at least one event has."""
    attribute_sets = shard.history.attribute_sets
    for name in shard.rules.by:
        if (
            name not in CLOCK_DIMENSIONS
            and (attribute_sets.get_string_ids(name)[set_ids] == EMPTY_STRING_ID).all()
        ):
            yield f"no event has a value for the segment {name!r}"
    has_state_column = (
        "state" in shard.rules.by
        and (attribute_sets.get_string_ids(SHADOW_PROPERTIES["state"])[set_ids] != EMPTY_STRING_ID).any()
    )
    if "state" in shard.rules.by and not has_state_column:
        entry_set_ids = set_ids[attribute_sets.get_step_masks(0)[set_ids] & 1 != 0]
        if len(np.unique(attribute_sets.event_names[entry_set_ids])) == 1:
            yield (
                "the segment 'state' is the name of the event that enters the funnel; to segment by a column of "
                "that name, map it to another field, as in `mapping: {fields: {region: state}}`"
            )


@kernel
def _count_attribute_set_uses(rows: Array, use_counts: Ints) -> None:
    for row in rows:
        # A forwarded row is a copy, so counting it would count its event twice.
        if row.attribute_set_id >= 0 and row.other == NO_PERSON_ID:
            use_counts[row.attribute_set_id] += 1


def _to_similarity_key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold() or name


def _format_names(names: list[str]) -> str:
    return ", ".join(map(repr, names))
