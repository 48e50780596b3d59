"""Aggregate, by hour, the journeys that reached each step and their lag to the next step. Alerts read this table."""

import numpy as np

from stream.columnar.jit import Ints, kernel
from stream.common.time import HOUR_US
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure

# A transition is in the first bin `b` whose `LAG_BIN_ENDS[b]` exceeds its lag in clock hours. Longer lags are omitted.
LAG_BIN_ENDS = np.array(
    [1, 2, 3, 4, 6, 8, 10, 12, 15, 18, 21, 24, 28, 32, 37, 42, 48, 56, 64, 72, 84, 96, 120, 168]
)
ARRIVAL_LAG = -1

# `hour` is the local hour since 1970 in which `step` was reached. `lag` is the bin of the transition to the next
# step, or ARRIVAL_LAG for the arrival at `step` itself.
HOURLY_PROGRESSION = TableSchema(
    "flow",
    keys=("hour", "segment", "step", "lag"),
    sums=("count",),
    string_keys=("segment",),
    bucket_width=48,
)

_PERSON, _TIME, _SEGMENT, _STEP, _PREVIOUS_STEP_TIME = range(5)


class HourlyProgressionMeasure(Measure):
    tables = (HOURLY_PROGRESSION,)

    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return a matrix per funnel, with a fact for each step that a journey reached."""
        fact_rows = []
        for journeys in matches.journeys:
            fact_rows.append(np.empty((journeys[:, layout.DEPTH].sum(), _PREVIOUS_STEP_TIME + 1), np.int64))
            _list_reached_steps(journeys, fact_rows[-1])
        return fact_rows

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, (fact_rows, signs) in zip(self.rules.funnels, fact_deltas, strict=True):
            steps, segments = fact_rows[:, _STEP], fact_rows[:, _SEGMENT]
            hours = self.time_zone.to_local(fact_rows[:, _TIME]) // HOUR_US
            previous_hours = self.time_zone.to_local(fact_rows[:, _PREVIOUS_STEP_TIME]) // HOUR_US
            transitions = np.flatnonzero((steps > 0) & (hours - previous_hours < LAG_BIN_ENDS[-1]))
            lag_bins = LAG_BIN_ENDS.searchsorted(
                hours[transitions] - previous_hours[transitions], side="right"
            )
            aggregates.add_facts(
                HOURLY_PROGRESSION,
                funnel.name,
                np.concatenate([signs, signs[transitions]]),
                hour=np.concatenate([hours, previous_hours[transitions]]),
                segment=np.concatenate([segments, segments[transitions]]),
                step=np.concatenate([steps, steps[transitions] - 1]),
                lag=np.concatenate([np.full(len(steps), ARRIVAL_LAG), lag_bins]),
                count=1,
            )


@kernel
def _list_reached_steps(journeys: Ints, fact_rows: Ints) -> None:
    fact_count = 0
    for journey in journeys:
        for step in range(journey[layout.DEPTH]):
            fact = fact_rows[fact_count]
            fact[_PERSON], fact[_SEGMENT], fact[_STEP] = journey[layout.PERSON], journey[layout.SEGMENT], step
            fact[_TIME] = journey[layout.STEP_TIMES + step]
            fact[_PREVIOUS_STEP_TIME] = journey[layout.STEP_TIMES + max(step - 1, 0)]
            fact_count += 1
