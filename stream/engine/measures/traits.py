"""Aggregate the step durations and outcomes of finished journeys by each trait of their entry event."""

from itertools import product

import numpy as np

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.columnar.string_function_cache import StringFunctionCache, find_first_of
from stream.config.funnel import Funnel
from stream.config.rules import CLOCK_DIMENSIONS, CORE_FIELDS, Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID, TableSchema
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.matching.segments import SegmentResolver
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.state.attribute_sets import AttributeSets
from stream.engine.state.timelines import Timelines

# `period` is the entry day divided by `TRAIT_PERIOD_DAYS`, so that stored rows of past periods do not change.
# The trait with an empty name is the segment.
TRAITS = TableSchema(
    "traits",
    keys=("period", "trait", "value", "step", "band", "converted"),
    sums=("count",),
    string_keys=("trait", "value"),
    bucket_width=1,
)
# The lower bound of each band of step durations, as a fraction of the window.
DURATION_BANDS = np.array([0, *(0.5**halvings for halvings in range(14, 0, -1))])
NO_DURATION = -1
TRAIT_PERIOD_DAYS = 32
# A number with more digits is treated as an id, not an amount.
_MAX_DIGITS = 12
_NON_DIGIT_BYTES = bytes(set(range(256)) - set(b"0123456789"))

# These columns of a fact are followed by the duration band of each step, and then the value of each trait.
_PERSON, _ENTERED, _OUTCOME, _SEGMENT, _FIRST_BAND = range(5)
_JOURNEY_COLUMNS = [layout.PERSON, layout.ENTERED, layout.OUTCOME, layout.SEGMENT]


class TraitMeasure(Measure):
    tables = (TRAITS,)

    def __init__(self, rules: Rules, attribute_sets: AttributeSets, dictionary: StringDictionary) -> None:
        super().__init__(rules, attribute_sets, dictionary)
        self._trait_names = rules.non_segment_traits
        self._trait_name_ids = dictionary.intern_strings(StringArray.from_strings(self._trait_names))
        trait_rules = rules.model_copy(update={"by": self._trait_names})
        self._resolver = SegmentResolver(trait_rules, attribute_sets, dictionary)
        self._bucket_numbers = StringFunctionCache(
            dictionary, lambda values: dictionary.intern_strings(bucket_numbers(values))
        )

    def resolve_trait_values(self, timelines: Timelines, entry_rows: Ints) -> Ints:
        """Return a matrix of string ids, with a row per trait and a column for each of `entry_rows`."""
        values = self._resolver.resolve_dimension_values(timelines, entry_rows)
        for i, name in enumerate(self._trait_names):
            if name not in CORE_FIELDS + CLOCK_DIMENSIONS:
                values[i] = self._bucket_numbers(values[i])
        return values

    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return a matrix per funnel with a fact per finished journey, or no matrices if there are no traits."""
        fact_rows = []
        for i, funnel in enumerate(self.rules.funnels if self._trait_names else ()):
            is_finished = matches.journeys[i][:, layout.OUTCOME] != layout.PENDING
            journeys = matches.journeys[i].compress(is_finished, axis=0)
            bands = compute_step_duration_bands(journeys, funnel)
            values = self.resolve_trait_values(matches.timelines, matches.entry_rows[i][is_finished])
            fact_rows.append(np.column_stack([journeys[:, _JOURNEY_COLUMNS], *bands, *values]))
        return fact_rows

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, (fact_rows, signs) in zip(self.rules.funnels, fact_deltas, strict=False):
            bands, values = np.hsplit(fact_rows[:, _FIRST_BAND:], [len(funnel.steps) - 1])
            journeys, steps = np.nonzero(bands != NO_DURATION)
            common_keys = {
                "period": self.time_zone.to_local_days(fact_rows[journeys, _ENTERED]) // TRAIT_PERIOD_DAYS,
                "step": steps,
                "band": bands[journeys, steps],
                "converted": fact_rows[journeys, _OUTCOME] == layout.CONVERTED,
            }
            values_by_trait = dict(zip(self._trait_name_ids, values.T, strict=True))
            if self.rules.by:
                values_by_trait[EMPTY_STRING_ID] = fact_rows[:, _SEGMENT]
            for trait, trait_values in values_by_trait.items():
                aggregates.add_facts(
                    TRAITS,
                    funnel.name,
                    signs[journeys],
                    trait=trait,
                    value=trait_values[journeys],
                    count=1,
                    **common_keys,
                )


def to_duration_bands(durations_us: Ints, window_us: int) -> Ints:
    """Return the index in `DURATION_BANDS` of each of `durations_us`.

    >>> to_duration_bands(np.array([0, 24, 25, 50, 100]), window_us=100).tolist()
    [0, 12, 13, 14, 14]
    """
    return np.searchsorted(DURATION_BANDS, durations_us / window_us, side="right") - 1


def compute_step_duration_bands(journeys: Ints, funnel: Funnel) -> Ints:
    """Return the duration band by step and journey, or `NO_DURATION` where the journey has not left that step."""
    step_times_us, depths = journeys[:, layout.STEP_TIMES :].T, journeys[:, layout.DEPTH]
    next_steps = np.arange(1, len(funnel.steps))[:, None]
    end_times_us = np.where(next_steps < depths, step_times_us[1:], journeys[:, layout.LOST])
    has_ended = next_steps < depths + (journeys[:, layout.OUTCOME] >= layout.TIMED_OUT)
    return np.where(
        has_ended, to_duration_bands(end_times_us - step_times_us[:-1], funnel.window_us), NO_DURATION
    )


def bucket_numbers(values: StringArray) -> StringArray:
    """Return `values`, with decimals and integers of at least 10 replaced by the range of their leading digit.

    >>> bucket_numbers(StringArray.from_strings(["2500.50", "37", "7", "0.25", "007", "1.2.3", "12a", ""])).to_list()
    ['2,000 to <3,000', '30 to <40', '7', '0 to <1', '007', '1.2.3', '12a', '']
    """
    data, integer_ends = np.append(values.data, 0), find_first_of(values, _NON_DIGIT_BYTES)
    digit_counts, leading_digits = integer_ends - values.starts, data[values.starts] - ord("0")
    suffixes = values._replace(starts=np.minimum(integer_ends + 1, values.ends))
    is_integer = (integer_ends == values.ends) & (digit_counts > 1)
    is_decimal = (
        (integer_ends < values.ends)
        & (data[integer_ends] == ord("."))
        & (find_first_of(suffixes, _NON_DIGIT_BYTES) == values.ends)
    )
    is_unpadded = (digit_counts == 1) | (leading_digits > 0) & (digit_counts > 1)
    is_number = (is_integer | is_decimal) & (digit_counts <= _MAX_DIGITS) & is_unpadded
    range_names = StringArray.from_strings(
        f"{digit * 10**exponent:,} to <{(digit + 1) * 10**exponent:,}"
        for exponent, digit in product(range(_MAX_DIGITS), range(10))
    )
    indexes = np.where(
        is_number, values.size + (digit_counts - 1) * 10 + leading_digits, np.arange(values.size)
    )
    return StringArray.concat([values, range_names]).take(indexes)
