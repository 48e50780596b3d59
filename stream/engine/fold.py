"""The fold: match people's histories against the funnels, and aggregate the difference between two results."""

from typing import NamedTuple

import numpy as np
import tzdata

from stream.columnar.jit import Ints
from stream.common.time import MAX_TIME_US
from stream.config.rules import CLOCK_DIMENSIONS, Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.delta import Delta, compute_delta
from stream.engine.matching import general, layout, sequential
from stream.engine.matching.segments import SegmentResolver
from stream.engine.measures.ad_credit import AdCreditMeasure
from stream.engine.measures.attribution_paths import AttributionPathMeasure
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.measures.conversion_value import ConversionValueMeasure
from stream.engine.measures.hourly_progression import HourlyProgressionMeasure
from stream.engine.measures.journey_durations import JourneyDurationMeasure
from stream.engine.measures.outcomes import OutcomeMeasure
from stream.engine.measures.step_durations import StepDurationMeasure
from stream.engine.measures.step_revenue import StepRevenueMeasure
from stream.engine.measures.traits import TraitMeasure
from stream.engine.state.attribute_sets import STEP_BITS
from stream.engine.state.event_history import EventHistory
from stream.engine.state.orders import resolve_orders
from stream.engine.state.timelines import build_timelines

# Increment this with any change to the transitions that a history produces.
FOLD_NUMBER = 2

MEASURES: list[type[Measure]] = [
    OutcomeMeasure,
    StepRevenueMeasure,
    AdCreditMeasure,
    StepDurationMeasure,
    JourneyDurationMeasure,
    ConversionValueMeasure,
    AttributionPathMeasure,
    TraitMeasure,
    HourlyProgressionMeasure,
]


def get_fold_version(rules: Rules) -> str:
    """Return `FOLD_NUMBER`, with the tzdata version if the segments of `rules` depend on local time."""
    uses_local_time = rules.zone != "UTC" and any(name in CLOCK_DIMENSIONS for name in rules.by)
    return f"{FOLD_NUMBER}+tz{tzdata.IANA_VERSION}" if uses_local_time else str(FOLD_NUMBER)


class HistoryVersion(NamedTuple):
    """The rows of a history before `end_row`, evaluated at `as_of_us`."""

    end_row: int
    as_of_us: int


class Fold:
    """Evaluate `rules` on `history`. String ids in the results refer to the dictionary of `aggregates`."""

    def __init__(self, rules: Rules, history: EventHistory, aggregates: AggregateSet) -> None:
        self._rules = rules
        self._history = history
        self._segment_resolver = SegmentResolver(rules, history.attribute_sets, aggregates.dictionary)
        self._measures = [
            measure_type(rules, history.attribute_sets, aggregates.dictionary)
            for measure_type in MEASURES
            if not (measure_type.tables and aggregates.omitted_tables.issuperset(measure_type.tables))
        ]

    def match_funnels(self, people: Ints, version: HistoryVersion) -> FunnelMatches:
        """Return the user and journey rows of `people` at `version`, for every funnel."""
        attribute_sets = self._history.attribute_sets
        timelines, orders = resolve_orders(
            build_timelines(self._history, people, version.end_row), attribute_sets
        )
        matches, set_ids = FunnelMatches(timelines, orders, [], [], []), timelines.rows["attribute_set_id"]
        has_continuations = orders.is_continuation.any()
        for i, funnel in enumerate(self._rules.funnels):
            masks = attribute_sets.get_step_masks(i)[set_ids]
            if has_continuations:
                entry_mask = STEP_BITS if funnel.ordering == "any" else 1
                masks = orders.merge_step_masks(
                    masks, attribute_sets.get_held_values(funnel, set_ids), entry_mask
                )
            if funnel.is_sequential:
                users, journeys = sequential.match_funnel(timelines, masks, funnel, version.as_of_us)
            else:
                users, journeys = general.match_funnel(
                    timelines, orders, masks, attribute_sets, funnel, version.as_of_us
                )
            entry_rows = journeys[:, layout.SEGMENT].copy()
            journeys[:, layout.SEGMENT] = self._segment_resolver.resolve_segments(timelines, entry_rows)
            # A user's first entry event opens their first journey.
            users[:, layout.SEGMENT] = journeys[:, layout.SEGMENT][layout.mark_first_rows(journeys)]
            for rows in (users, journeys):
                layout.fill_next_events(
                    timelines.rows, timelines.bounds, attribute_sets.event_names, funnel.window_us, rows
                )
            matches.users.append(users)
            matches.journeys.append(journeys)
            matches.entry_rows.append(entry_rows)
        return matches

    def aggregate_changes(
        self, before: FunnelMatches, after: FunnelMatches, aggregates: AggregateSet
    ) -> MatchChanges:
        """Add `after` minus `before` to `aggregates`, and return that difference."""
        changes = compute_changes(before, after)
        for measure in self._measures:
            fact_deltas = _compute_deltas(measure.extract_facts(before), measure.extract_facts(after))
            measure.aggregate_changes(changes, fact_deltas, aggregates)
        return changes

    def compute_deadlines(self, matches: FunnelMatches) -> Ints:
        """Return, for each person, the last as-of time at which their rows in `matches` are valid."""
        deadlines_us = np.full(len(matches.timelines.bounds) - 1, MAX_TIME_US)
        for rows in (*matches.users, *matches.journeys):
            is_pending = rows[:, layout.OUTCOME] == layout.PENDING
            row_deadlines_us = np.where(is_pending, rows[:, layout.DEADLINE], MAX_TIME_US)
            np.minimum.at(deadlines_us, rows[:, layout.PERSON], row_deadlines_us)
        return deadlines_us


def compute_changes(before: FunnelMatches, after: FunnelMatches) -> MatchChanges:
    """Return the user and journey rows of `after` minus those of `before`."""
    return MatchChanges(
        users=_compute_deltas(before.users, after.users),
        journeys=_compute_deltas(before.journeys, after.journeys),
        duplicate_count=after.timelines.duplicate_count - before.timelines.duplicate_count,
    )


def _compute_deltas(before: list[Ints], after: list[Ints]) -> list[Delta]:
    return [compute_delta(old_rows, new_rows) for old_rows, new_rows in zip(before, after, strict=True)]
