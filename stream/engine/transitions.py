"""Derive transitions from changed journeys, as columns. `protocol/transition_json.py` serializes them."""

from dataclasses import dataclass, replace

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.config.funnel import TIMED_OUT, Funnel
from stream.engine.delta import Delta, compute_delta
from stream.engine.matching import layout
from stream.engine.measures.base import MatchChanges
from stream.engine.shard import Shard

_PERSON, _ENTERED, _SOURCE, _TARGET, _TIME, _WAIT, _SEGMENT, _HELD_VALUE = range(8)


@dataclass(frozen=True)
class TransitionBatch:
    """Transitions of one funnel. Every field after `strings` has one element per transition."""

    funnel: Funnel
    # The strings that `segment_ids` and `held_value_ids` refer to.
    strings: StringArray
    # Each starts with `USER_PREFIX` or `ANONYMOUS_PREFIX`.
    person_ids: StringArray
    entered_us: Ints
    # Indexes into `get_transition_sources` and `get_transition_targets`.
    sources: Ints
    targets: Ints
    time_us: Ints
    # The time since the source step, or 0 for an entry.
    wait_us: Ints
    segment_ids: Ints
    held_value_ids: Ints
    is_retracted: Array

    @classmethod
    def empty(cls, funnel: Funnel) -> TransitionBatch:
        strings, ints = StringArray.from_strings([]), np.zeros(0, np.int64)
        return cls(funnel, strings, strings, ints, ints, ints, ints, ints, ints, ints, np.zeros(0, np.bool_))

    def __len__(self) -> int:
        return len(self.time_us)

    def take(self, selection: Array) -> TransitionBatch:
        """Return the transitions selected by `selection`, which is an index array or a boolean mask."""
        return replace(
            self,
            person_ids=self.person_ids.take(selection),
            entered_us=self.entered_us[selection],
            sources=self.sources[selection],
            targets=self.targets[selection],
            time_us=self.time_us[selection],
            wait_us=self.wait_us[selection],
            segment_ids=self.segment_ids[selection],
            held_value_ids=self.held_value_ids[selection],
            is_retracted=self.is_retracted[selection],
        )

    def to_retractions(self) -> TransitionBatch:
        return replace(self, is_retracted=np.ones(len(self), np.bool_))

    def list_identities(self) -> list[tuple[object, ...]]:
        """Return a hashable value for each transition, which is equal for the same transition from any shard."""
        target_names = get_transition_targets(self.funnel)
        return list(
            zip(
                [self.funnel.name] * len(self),
                self.person_ids.to_bytes(),
                self.entered_us.tolist(),
                self.sources.tolist(),
                [target_names[target] for target in self.targets.tolist()],
                self.time_us.tolist(),
                self.wait_us.tolist(),
                self.strings.take(self.segment_ids).to_bytes(),
                self.strings.take(self.held_value_ids).to_bytes(),
                strict=True,
            )
        )


class TransitionCollector:
    """A `ChangeListener` that buffers the transitions of `shard` until `take_batches`."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._batches: list[TransitionBatch] = []

    def __call__(self, people: Ints, changes: MatchChanges) -> None:
        for funnel, journeys in zip(self._shard.rules.funnels, changes.journeys, strict=True):
            if len(journeys.signs):
                removed, added = (_list_transitions(journeys, sign, funnel) for sign in (-1, 1))
                self._batches.append(self._build_batch(funnel, people, compute_delta(removed, added)))

    def take_batches(self) -> list[TransitionBatch]:
        """Return the buffered batches in emission order, and clear the buffer."""
        batches, self._batches = self._batches, []
        return batches

    def _build_batch(self, funnel: Funnel, people: Ints, transitions: Delta) -> TransitionBatch:
        # A consumer must receive a retraction before the transition that replaces it.
        order = np.argsort(transitions.signs.astype(np.int8), kind="stable")
        columns = np.ascontiguousarray(transitions.rows.take(order, axis=0).T)
        return TransitionBatch(
            funnel=funnel,
            strings=self._shard.aggregates.dictionary.strings,
            person_ids=self._shard.history.ids.strings.take(people[columns[_PERSON]]).to_contiguous(),
            entered_us=columns[_ENTERED],
            sources=columns[_SOURCE],
            targets=columns[_TARGET],
            time_us=columns[_TIME],
            wait_us=columns[_WAIT],
            segment_ids=columns[_SEGMENT],
            held_value_ids=columns[_HELD_VALUE],
            is_retracted=transitions.signs[order] < 0,
        )


def get_transition_sources(funnel: Funnel) -> tuple[str | None, ...]:
    """Return the names that a transition of `funnel` can come from. The first, None, is the entry."""
    return (None, *funnel.steps[:-1])


def get_transition_targets(funnel: Funnel) -> tuple[str, ...]:
    """Return the names that a transition of `funnel` can go to: its steps, and then its lost outcomes."""
    return (*funnel.steps, TIMED_OUT, *funnel.exit_outcomes)


def _list_transitions(journeys: Delta, sign: int, funnel: Funnel) -> Ints:
    """Return a row for each transition of the `journeys` that have `sign`."""
    capacity = journeys.rows[:, layout.DEPTH].sum() + len(journeys.rows)
    transitions = np.empty((capacity, _HELD_VALUE + 1), np.int64)
    return transitions[
        : _fill_transitions(journeys.rows, journeys.signs, sign, len(funnel.steps), transitions)
    ]


@kernel
def _fill_transitions(journeys: Ints, signs: Ints, sign: int, step_count: int, transitions: Ints) -> int:
    transition_count = 0
    for i in range(len(journeys)):
        if signs[i] != sign:
            continue
        journey, depth, source = journeys[i], journeys[i, layout.DEPTH], 0
        for step in range(depth + (journey[layout.OUTCOME] >= layout.TIMED_OUT)):
            if journey[layout.SKIPPED] >> step & 1:
                continue
            row = transitions[transition_count]
            row[_PERSON], row[_ENTERED], row[_SOURCE] = (
                journey[layout.PERSON],
                journey[layout.ENTERED],
                source,
            )
            row[_SEGMENT], row[_HELD_VALUE] = journey[layout.SEGMENT], journey[layout.HELD_VALUE]
            if step < depth:
                row[_TARGET], row[_TIME] = step, journey[layout.STEP_TIMES + step]
            else:
                row[_TARGET] = step_count + journey[layout.OUTCOME] - layout.TIMED_OUT
                row[_TIME] = journey[layout.LOST]
            row[_WAIT] = row[_TIME] - journey[layout.STEP_TIMES + source - 1] if source else 0
            transition_count, source = transition_count + 1, step + 1
    return transition_count
