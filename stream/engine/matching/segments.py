"""Resolve the segment of each funnel entry from its entry event."""

import numpy as np

from stream.columnar.growable_array import GrowableArray
from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.common.time import DAY_US, HOUR_US, to_microseconds
from stream.common.timezones import get_time_zone_converter
from stream.config.rules import CLICK_DIMENSIONS, MISSING_VALUE, Rules
from stream.engine.aggregates.hash_aggregator import HashAggregator
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.matching.last_click import NO_CLICK, find_last_clicks, find_last_touches
from stream.engine.matching.visits import mark_touch_flags, mark_visits
from stream.engine.segment_key import encode_segment_key
from stream.engine.state.attribute_sets import AttributeSets
from stream.engine.state.timelines import Timelines

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EPOCH_WEEKDAY = WEEKDAYS.index("Thursday")


class SegmentResolver:
    """Evaluate the dimensions `rules.by`. Values and segment keys are interned in `dictionary`."""

    def __init__(self, rules: Rules, attribute_sets: AttributeSets, dictionary: StringDictionary) -> None:
        self._dimensions = rules.by
        self._attribute_sets = attribute_sets
        self._dictionary = dictionary
        self._lookback_us = to_microseconds(rules.lookback)
        self._time_zone = get_time_zone_converter(rules.zone)
        self._weekday_ids = dictionary.intern_strings(StringArray.from_strings(WEEKDAYS))
        self._hour_ids = dictionary.intern_strings(StringArray.from_strings(map(str, range(24))))
        # The distinct combinations of values seen so far, and the string id of the segment key of each.
        self._combinations = HashAggregator(len(rules.by), len(rules.by))
        self._segment_ids = GrowableArray(np.int64)

    def resolve_segments(self, timelines: Timelines, entry_rows: Ints) -> Ints:
        """Return the string id of the segment key of each of `entry_rows`."""
        return self._intern_segment_keys(self.resolve_dimension_values(timelines, entry_rows))

    def resolve_dimension_values(self, timelines: Timelines, entry_rows: Ints) -> Ints:
        """Return a matrix of string ids, with a row per dimension and a column for each of `entry_rows`.

        An entry event that lacks one of `CLICK_DIMENSIONS` inherits it from the last click within the lookback.
        The channel is inherited from the last touch, which may be a visit.
        """
        entries = timelines.rows.take(entry_rows)
        values = np.empty((len(self._dimensions), len(entries)), np.int64)
        for i, name in enumerate(self._dimensions):
            if name == "weekday":
                days = self._time_zone.to_local_days(entries["time_us"])
                values[i] = self._weekday_ids[(days + _EPOCH_WEEKDAY) % 7]
            elif name == "hour":
                values[i] = self._hour_ids[self._time_zone.to_local(entries["time_us"]) % DAY_US // HOUR_US]
            else:
                values[i] = self._attribute_sets.get_string_ids(name)[entries["attribute_set_id"]]
        click_dimensions = [(i, name) for i, name in enumerate(self._dimensions) if name in CLICK_DIMENSIONS]
        if click_dimensions:
            clicks = find_last_clicks(timelines, self._attribute_sets, self._lookback_us, match_company=False)
            for i, name in click_dimensions:
                sources = clicks
                if name == "channel":
                    is_visit = mark_visits(timelines, self._attribute_sets)
                    sources = find_last_touches(timelines, is_visit, clicks, self._lookback_us)
                    # The channel of a repeated referrer is not the entry's own.
                    values[i, mark_touch_flags(entries) & ~is_visit[entry_rows]] = EMPTY_STRING_ID
                sources = sources[entry_rows]
                is_inherited = (values[i] == EMPTY_STRING_ID) & (sources != NO_CLICK)
                source_sets = timelines.rows["attribute_set_id"][sources[is_inherited]]
                values[i, is_inherited] = self._attribute_sets.get_string_ids(name)[source_sets]
        return values

    def _intern_segment_keys(self, values: Ints) -> Ints:
        known_count = len(self._combinations.matrix)
        combination_indexes = self._combinations.add_columns(values, np.ones(values.shape[1], np.int64))
        new_combinations = self._combinations.matrix[known_count:]
        total_count = known_count + len(new_combinations)
        segment_ids = self._segment_ids.reserve(total_count)
        if len(new_combinations):
            strings = iter(self._dictionary.strings.take(new_combinations.ravel()).to_list())
            keys = [
                encode_segment_key({name: next(strings) or MISSING_VALUE for name in self._dimensions})
                for _ in new_combinations
            ]
            segment_ids[known_count:total_count] = self._dictionary.intern_strings(
                StringArray.from_strings(keys)
            )
        return segment_ids[combination_indexes]
