"""Aggregate the time from each journey's entry to its conversion or exit. The backtest's baseline reads this table."""

import numpy as np

from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import MatchChanges, Measure
from stream.engine.measures.step_durations import ADVANCED, CENSORED, EXITED
from stream.engine.measures.time_bins import compute_time_scales, to_duration_bins

# The columns are those of `STEP_DURATIONS`, with the whole funnel as one step. A pending or timed-out journey is
# `CENSORED` with a duration of 0, since the time at which it is censored depends on the forecast origin.
JOURNEY_DURATIONS = TableSchema(
    "journey_durations", keys=("began", "ended", "ending", "bin"), sums=("count",)
)


class JourneyDurationMeasure(Measure):
    tables = (JOURNEY_DURATIONS,)

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, (rows, signs) in zip(self.rules.funnels, changes.journeys, strict=True):
            period_us = compute_time_scales(funnel.window_us).period_us
            outcomes, began_us = rows[:, layout.OUTCOME], rows[:, layout.STARTED]
            conditions = [outcomes == layout.CONVERTED, outcomes >= layout.FIRST_EXIT]
            ended_us = np.select(conditions, [rows[:, layout.LAST_STEP_TIME], rows[:, layout.LOST]], began_us)
            aggregates.add_facts(
                JOURNEY_DURATIONS,
                funnel.name,
                signs,
                began=began_us // period_us,
                ended=ended_us // period_us,
                ending=np.select(conditions, [ADVANCED, EXITED], CENSORED),
                bin=to_duration_bins((ended_us - began_us) / funnel.window_us),
                count=1,
            )
