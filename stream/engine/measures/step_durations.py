"""Aggregate finished and open step durations, which are the training data of the survival models.

A step duration is the time that a journey spends at `step`, numbered from 0, until it advances or is lost. Fine time
scales and segments are in separate tables, so that their group counts add instead of multiplying. `time_bins.py`
defines the units: a stored `era` is a long period, a `tick` is a time bucket, and a `cut` is a forecast origin.
"""

import numpy as np

from stream.columnar.arrays import expand_counts
from stream.columnar.jit import Ints
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import MatchChanges, Measure
from stream.engine.measures.outcomes import JOURNEYS, USERS
from stream.engine.measures.time_bins import (
    BLOCK_BITS,
    QUANTUM_BITS,
    TIME_BUCKET_BITS,
    TimeScales,
    compute_time_scales,
    to_coarse_bins,
    to_duration_bins,
)

# The values of the `ending` column. A duration that ended at the window's end is right-censored.
ADVANCED, EXITED, CENSORED = 0, 1, 2

# Finished durations of journeys, by the periods in which they ended and began.
STEP_DURATIONS = TableSchema("waits", keys=("ended", "began", "step", "ending", "bin"), sums=("count",))
SEGMENT_STEP_DURATIONS = TableSchema(
    "segment_waits",
    keys=("era", "segment", "step", "ending", "coarse_bin"),
    sums=("count",),
    string_keys=("segment",),
    bucket_width=1,
)
# Pending journeys by the time of their last step. `offset` is that time within its time bucket, and `used` is the
# part of the window that had elapsed by then. Both are in quanta.
OPEN_STEP_DURATIONS = TableSchema("waiting", keys=("began", "tick", "step"), sums=("count", "offset", "used"))
PENDING_ENTRIES = TableSchema(
    "pending",
    keys=("day", "mode", "segment", "step", "block", "used_eighths"),
    sums=("count", "used"),
    string_keys=("segment",),
)
# The state of journeys at each forecast origin before their last step or their loss. `converted_by` is the number of
# backtest intervals until the first origin after the conversion, or 0 if there was none.
BACKTEST_STATES = TableSchema(
    "standings",
    keys=("cut", "step", "coarse_bin", "used_eighths", "converted_by"),
    sums=("count", "waited", "used"),
    bucket_width=1,
)
_WINDOW_EIGHTH_BITS = QUANTUM_BITS - 3


class StepDurationMeasure(Measure):
    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, users, journeys in zip(self.rules.funnels, changes.users, changes.journeys, strict=True):
            scales = compute_time_scales(funnel.window_us)
            self._aggregate_pending(aggregates, funnel.name, scales, USERS, users)
            self._aggregate_pending(aggregates, funnel.name, scales, JOURNEYS, journeys)
            self._aggregate_finished(aggregates, funnel.name, scales, journeys)

    def _aggregate_pending(
        self, aggregates: AggregateSet, funnel_name: str, scales: TimeScales, mode: int, entries: Delta
    ) -> None:
        pending = np.flatnonzero(entries.rows[:, layout.OUTCOME] == layout.PENDING)
        if not len(pending):
            return
        rows, signs = entries.rows.take(pending, axis=0), entries.signs[pending]
        last_step_us, steps = (
            np.ascontiguousarray(rows[:, layout.LAST_STEP_TIME]),
            rows[:, layout.STEPS_TAKEN] - 1,
        )
        last_step_quanta = last_step_us // scales.quantum_us
        elapsed_quanta = (last_step_us - rows[:, layout.STARTED]) // scales.quantum_us
        aggregates.add_facts(
            PENDING_ENTRIES,
            funnel_name,
            signs,
            day=self.time_zone.to_local_days(rows[:, layout.ENTERED]),
            mode=mode,
            segment=rows[:, layout.SEGMENT],
            step=steps,
            block=last_step_quanta >> BLOCK_BITS,
            used_eighths=elapsed_quanta >> _WINDOW_EIGHTH_BITS,
            count=1,
            used=elapsed_quanta,
        )
        if mode == JOURNEYS:
            aggregates.add_facts(
                OPEN_STEP_DURATIONS,
                funnel_name,
                signs,
                began=last_step_us // scales.period_us,
                tick=last_step_quanta >> TIME_BUCKET_BITS,
                step=steps,
                count=1,
                offset=last_step_quanta & (1 << TIME_BUCKET_BITS) - 1,
                used=elapsed_quanta,
            )

    def _aggregate_finished(
        self, aggregates: AggregateSet, funnel_name: str, scales: TimeScales, journeys: Delta
    ) -> None:
        depths, outcomes = journeys.rows[:, layout.DEPTH], journeys.rows[:, layout.OUTCOME]
        # From here, arrays have one element per finished step duration.
        journey_indexes, steps = expand_counts(depths - (outcomes < layout.TIMED_OUT))
        if not len(journey_indexes):
            return
        signs, outcomes = journeys.signs[journey_indexes], outcomes[journey_indexes]
        flat_rows, row_offsets = journeys.rows.ravel(), journey_indexes * journeys.rows.shape[1]
        has_advanced = steps + 1 < depths[journey_indexes]
        began_us = flat_rows[row_offsets + layout.STEP_TIMES + steps]
        ended_us = flat_rows[row_offsets + np.where(has_advanced, layout.STEP_TIMES + 1 + steps, layout.LOST)]
        step_outcomes = np.where(has_advanced, ADVANCED, EXITED + (outcomes == layout.TIMED_OUT))
        bins = to_duration_bins((ended_us - began_us) / scales.window_us)
        common_columns: dict[str, Ints | int] = {"step": steps, "ending": step_outcomes, "count": 1}
        aggregates.add_facts(
            STEP_DURATIONS,
            funnel_name,
            signs,
            ended=ended_us // scales.period_us,
            began=began_us // scales.period_us,
            bin=bins,
            **common_columns,
        )
        if self.rules.by:
            aggregates.add_facts(
                SEGMENT_STEP_DURATIONS,
                funnel_name,
                signs,
                era=began_us // scales.long_period_us,
                segment=flat_rows[row_offsets + layout.SEGMENT],
                coarse_bin=to_coarse_bins(bins),
                **common_columns,
            )

        # From here, arrays have one element per forecast origin within a step duration.
        interval_us = scales.backtest_interval_us
        first_origins = began_us // interval_us + 1
        duration_indexes, origin_offsets = expand_counts(ended_us // interval_us + 1 - first_origins)
        if not len(duration_indexes):
            return
        origins = first_origins[duration_indexes] + origin_offsets
        began_us, row_offsets = began_us[duration_indexes], row_offsets[duration_indexes]
        time_at_step_us = origins * interval_us - began_us
        elapsed_quanta = (began_us - flat_rows[row_offsets + layout.STARTED]) // scales.quantum_us
        intervals_to_last_step = flat_rows[row_offsets + layout.LAST_STEP_TIME] // interval_us + 1 - origins
        aggregates.add_facts(
            BACKTEST_STATES,
            funnel_name,
            signs[duration_indexes],
            cut=origins,
            step=steps[duration_indexes],
            coarse_bin=to_coarse_bins(to_duration_bins(time_at_step_us / scales.window_us)),
            used_eighths=elapsed_quanta >> _WINDOW_EIGHTH_BITS,
            converted_by=intervals_to_last_step * (outcomes[duration_indexes] == layout.CONVERTED),
            count=1,
            waited=time_at_step_us // scales.quantum_us,
            used=elapsed_quanta,
        )
