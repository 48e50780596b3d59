"""Aggregate the depth, outcome and conversion time of funnel entries, by entry day and counting mode."""

import numpy as np

from stream.columnar.jit import Ints
from stream.common.time import DAY_US, SECOND_US
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID, MILLION, TableSchema, to_log_bins
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import MatchChanges, Measure

USERS, JOURNEYS = 0, 1
MODES = {"users": USERS, "journeys": JOURNEYS}
# With 2**7 bins per doubling, each bin of conversion time is under 1% wide.
DURATION_BITS = 7

# `skipped` has a bit for each skipped optional step.
OUTCOMES = TableSchema(
    "outcomes",
    keys=("day", "mode", "segment", "depth", "skipped", "outcome"),
    sums=("count",),
    string_keys=("segment",),
    is_high_priority=True,
)
# `start_s` is the start of the local hour of entry. Both modes share a group, because there are many hours.
HOURS = TableSchema(
    "hours",
    keys=("start_s", "segment", "depth", "skipped"),
    sums=("users", "pending_users", "journeys", "pending_journeys"),
    string_keys=("segment",),
    bucket_width=2 * DAY_US // SECOND_US,
)
DURATIONS = TableSchema(
    "durations",
    keys=("day", "mode", "segment", "bin"),
    sums=("count", "whole", "millionths"),
    string_keys=("segment",),
)
# The lost entries that have a next event. `event` is its name before normalization.
NEXT_EVENTS = TableSchema(
    "next_events",
    keys=("day", "mode", "segment", "depth", "event"),
    sums=("count",),
    string_keys=("segment", "event"),
)
DUPLICATES = TableSchema("duplicates", keys=("all",), sums=("count",), is_high_priority=True)


class OutcomeMeasure(Measure):
    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, users, journeys in zip(self.rules.funnels, changes.users, changes.journeys, strict=True):
            if len(users.signs) or len(journeys.signs):
                self._aggregate_funnel(aggregates, funnel, users, journeys)
        if changes.duplicate_count:
            aggregates.add_facts(DUPLICATES, "", np.ones(1, np.int64), all=0, count=changes.duplicate_count)

    def _aggregate_funnel(
        self, aggregates: AggregateSet, funnel: Funnel, users: Delta, journeys: Delta
    ) -> None:
        def concat_modes(column: int) -> Ints:
            return np.concatenate([users.rows[:, column], journeys.rows[:, column]])

        signs = np.concatenate([users.signs, journeys.signs])
        modes = np.repeat([USERS, JOURNEYS], [len(users.signs), len(journeys.signs)])
        entered_us, outcomes = concat_modes(layout.ENTERED), concat_modes(layout.OUTCOME)
        segments, depths = concat_modes(layout.SEGMENT), concat_modes(layout.DEPTH)
        days = self.time_zone.to_local_days(entered_us)
        common_keys = {"segment": segments, "depth": depths, "skipped": concat_modes(layout.SKIPPED)}
        aggregates.add_facts(
            OUTCOMES, funnel.name, signs, day=days, mode=modes, outcome=outcomes, count=1, **common_keys
        )
        is_user, is_pending = modes == USERS, outcomes == layout.PENDING
        aggregates.add_facts(
            HOURS,
            funnel.name,
            signs,
            start_s=self.time_zone.floor_to_local_hour(entered_us) // SECOND_US,
            users=is_user,
            pending_users=is_pending & is_user,
            journeys=~is_user,
            pending_journeys=is_pending & ~is_user,
            **common_keys,
        )

        def add_subset(table: TableSchema, indexes: Ints, **columns: Ints) -> None:
            keys = {"day": days[indexes], "mode": modes[indexes], "segment": segments[indexes]}
            aggregates.add_facts(table, funnel.name, signs[indexes], count=1, **keys, **columns)

        next_events = concat_modes(layout.NEXT_EVENT)
        if len(with_next := np.flatnonzero(next_events != EMPTY_STRING_ID)):
            add_subset(NEXT_EVENTS, with_next, depth=depths[with_next], event=next_events[with_next])
        if len(converted := np.flatnonzero(outcomes == layout.CONVERTED)):
            durations_us = (
                concat_modes(layout.LAST_STEP_TIME)[converted] - concat_modes(layout.STARTED)[converted]
            )
            seconds, microseconds = np.divmod(durations_us, MILLION)
            bins = to_log_bins(durations_us, DURATION_BITS)
            add_subset(DURATIONS, converted, bin=bins, whole=seconds, millionths=microseconds)
