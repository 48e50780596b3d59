"""One shard: the event histories of its people, and the aggregates computed from them.

A batch is appended to the history, and each affected person is folded at the previous and at the new version. Only
the difference is aggregated and emitted. Late events, duplicates, identity merges and timeouts therefore need no
special handling, and the results do not depend on batch boundaries.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from pathlib import Path
from threading import Lock

import numpy as np

from stream.columnar.arrays import sort_unique
from stream.columnar.jit import Ints
from stream.columnar.string_dictionary import StringDictionary
from stream.common.threads import run_in_threads
from stream.common.time import MAX_TIME_US, MIN_TIME_US
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.fold import Fold, HistoryVersion, compute_changes
from stream.engine.measures.base import MatchChanges
from stream.engine.state.alias_graph import AliasGraph
from stream.engine.state.attribute_sets import AttributeSets
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.engine.state.identity import append_and_forward
from stream.engine.state.timer_index import TimerIndex
from stream.events.batch import ALIAS, EventBatch

# People are folded in groups of about this many rows, so that a group fits in the CPU cache.
_GROUP_ROWS = 32_768

# Called with a group of people and their changes, in which `layout.PERSON` is an index into that group.
type ChangeListener = Callable[[Ints, MatchChanges], None]


class Shard:
    """The state of one partition of people. With `scratch_directory`, large arrays are memory-mapped from it."""

    def __init__(
        self,
        rules: Rules,
        scratch_directory: Path | None = None,
        omitted_tables: Collection[TableSchema] = (),
    ) -> None:
        self.rules = rules
        self.aggregates = AggregateSet(omitted_tables=omitted_tables)
        attribute_sets = AttributeSets(rules, self.aggregates.dictionary, scratch_directory)
        self.history = EventHistory(attribute_sets, scratch_directory)
        self.fold = Fold(rules, self.history, self.aggregates)
        # Results reflect short histories at `current_version`, and long histories at `long_history_version`.
        self.current_version = self.long_history_version = HistoryVersion(FIRST_ROW, MIN_TIME_US)
        self._deferred_people = np.zeros(0, np.int64)
        # Aggregation was deferred for these groups, so `aggregates` reflects them at `_aggregated_version`.
        self._unaggregated_groups: list[Ints] = []
        self._aggregated_version = self.current_version
        self._aliases = AliasGraph(self.history)
        self._timers = TimerIndex(scratch_directory)

    @property
    def are_long_histories_flushed(self) -> bool:
        return not len(self._deferred_people)

    @property
    def are_aggregates_flushed(self) -> bool:
        return not self._unaggregated_groups

    def add_events(self, events: EventBatch) -> EventBatch:
        """Append `events`, which the next `advance_to` counts. Return the rows to send on to their shards."""
        rows, first_new_row = self.history.encode_events(events), self.history.end_row
        outputs = append_and_forward(self.history, rows)
        if rows["attribute_set_id"].min(initial=0) > ALIAS:
            return outputs
        return EventBatch.concat([outputs.to_contiguous(), self._aliases.resolve_new_aliases(first_new_row)])

    def add_local_events(self, events: EventBatch) -> None:
        """Append `events`, and every row that they cause to be sent on. This must be the only shard."""
        while len(events):
            events = self.add_events(events)

    def load_events(self, events: EventBatch) -> None:
        """Append `events` that have already been forwarded."""
        self.history.append_rows(self.history.encode_events(events))

    def advance_to(
        self,
        version: HistoryVersion,
        on_changes: ChangeListener | None = None,
        *,
        defer_aggregation: bool = False,
    ) -> None:
        """Refold the people who changed between `current_version` and `version`, except those with long histories.

        With `defer_aggregation`, `aggregates` is not updated until `flush_aggregates`, which amortizes the fixed cost
        of aggregation over many small batches.
        """
        if not defer_aggregation:
            self.flush_aggregates()
        if self.are_aggregates_flushed:
            self._aggregated_version = self.current_version
        people_with_new_rows = self.history.rows["person"][self.current_version.end_row : version.end_row]
        expired_people = self._timers.find_expired(version.as_of_us).astype(np.int32)
        people = sort_unique(np.concatenate([people_with_new_rows, expired_people]))
        is_long = self._mark_long_histories(people)
        self._refold_people(
            people[~is_long], self.current_version, version, on_changes, defer_aggregation=defer_aggregation
        )
        self.current_version = version
        if is_long.any():
            self._deferred_people = sort_unique(np.concatenate([self._deferred_people, people[is_long]]))
        if self.are_long_histories_flushed:
            self.long_history_version = version

    def advance_in_parallel(self, version: HistoryVersion) -> None:
        """Fold all people to `version` on every core. The shard must not have been advanced before."""
        assert self.current_version.end_row == FIRST_ROW
        timers_lock = Lock()

        def fold_groups(groups: Iterator[Ints]) -> AggregateSet:
            # Folding interns strings, so each thread uses a private copy of the dictionary.
            dictionary = StringDictionary()
            dictionary.intern_strings(self.aggregates.dictionary.strings)
            aggregates = AggregateSet(dictionary, self.aggregates.omitted_tables)
            fold = Fold(self.rules, self.history, aggregates)
            no_matches = fold.match_funnels(np.zeros(0, np.int64), version)
            for group in groups:
                matches = fold.match_funnels(group, version)
                fold.aggregate_changes(no_matches, matches, aggregates)
                deadlines_us = fold.compute_deadlines(matches)
                with timers_lock:
                    self._timers.set_deadlines(group, deadlines_us)
            return aggregates

        people = np.flatnonzero(self.history.people["length"])
        for thread_aggregates in run_in_threads(fold_groups, list(self.split_into_groups(people))):
            self.aggregates.merge_from(thread_aggregates)
        self.current_version = self.long_history_version = version

    def flush_aggregates(self) -> None:
        """Apply the changes that `advance_to` deferred to `aggregates`."""
        if self._unaggregated_groups:
            people = sort_unique(np.concatenate(self._unaggregated_groups))
            self._unaggregated_groups = []
            for subset, version in self._split_by_version(people):
                self._refold_people(subset, self._aggregated_version, version, None)

    def flush_long_histories(self, on_changes: ChangeListener | None = None) -> None:
        """Refold the deferred people from `long_history_version` to `current_version`.

        Histories of `LONG_HISTORY_ROWS` or more are deferred, since refolding them in every batch is O(n²).
        """
        self.flush_aggregates()
        self._refold_people(
            self._deferred_people, self.long_history_version, self.current_version, on_changes
        )
        self._deferred_people = self._deferred_people[:0]
        self.long_history_version = self.current_version

    def emit_current_state(self, people: Ints, on_changes: ChangeListener) -> None:
        """Pass all current rows of `people` to `on_changes` as additions."""
        for subset, version in self._split_by_version(people):
            no_matches = self.fold.match_funnels(subset[:0], version)
            on_changes(subset, compute_changes(no_matches, self.fold.match_funnels(subset, version)))

    def get_latest_version(self, as_of_us: int) -> HistoryVersion:
        """Return the version that has all appended rows, evaluated at `as_of_us`."""
        return HistoryVersion(self.history.end_row, as_of_us)

    def get_next_version(self, as_of_us: int, max_timeouts: int) -> HistoryVersion:
        """Return the latest version, as close to `as_of_us` as about `max_timeouts` timeouts allow.

        Its as-of time is never before that of `current_version`.
        """
        limited_as_of_us = self._timers.limit_advance(as_of_us, max_timeouts)
        return self.get_latest_version(max(self.current_version.as_of_us, limited_as_of_us))

    def find_pending_candidates(self) -> Ints:
        """Return the people who are pending in any funnel, and all whose long history is deferred."""
        return sort_unique(np.concatenate([self._timers.find_expired(MAX_TIME_US), self._deferred_people]))

    def split_into_groups(self, people: Ints) -> Iterator[Ints]:
        """Yield consecutive slices of `people` that have about `_GROUP_ROWS` rows each."""
        if len(people):
            group_numbers = np.cumsum(self.history.people["length"][people]) // _GROUP_ROWS
            for start, end in pairwise([0, *(np.flatnonzero(np.diff(group_numbers)) + 1), len(people)]):
                yield people[start:end]

    def _mark_long_histories(self, people: Ints) -> Ints:
        """Return whether the history of each of `people` was already long at `long_history_version`."""
        long_since_rows = self.history.people["long_since"][people]
        is_long: Ints = (long_since_rows != 0) & (long_since_rows < self.long_history_version.end_row)
        return is_long

    def _split_by_version(self, people: Ints) -> list[tuple[Ints, HistoryVersion]]:
        is_long = self._mark_long_histories(people)
        return [(people[~is_long], self.current_version), (people[is_long], self.long_history_version)]

    def _refold_people(
        self,
        people: Ints,
        old_version: HistoryVersion,
        new_version: HistoryVersion,
        on_changes: ChangeListener | None,
        *,
        defer_aggregation: bool = False,
    ) -> None:
        for group in self.split_into_groups(people):
            before = self.fold.match_funnels(
                group if old_version.end_row > FIRST_ROW else group[:0], old_version
            )
            after = self.fold.match_funnels(group, new_version)
            if defer_aggregation:
                changes = compute_changes(before, after)
                self._unaggregated_groups.append(group)
            else:
                changes = self.fold.aggregate_changes(before, after, self.aggregates)
            self._timers.set_deadlines(group, self.fold.compute_deadlines(after))
            if on_changes:
                on_changes(group, changes)
