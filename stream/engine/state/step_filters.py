"""Evaluate the `where` conditions of steps. Strings are compared by the same rules as in mappings."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

from stream.columnar.arrays import sort_unique
from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.config.funnel import Condition
from stream.config.rules import MISSING_VALUE
from stream.engine.state.field_values import expand_lists
from stream.events.field_table import pack_ranges
from stream.events.parsers.glob_matcher import NO_MATCH, GlobMatcher

_COMPARISONS = {"above": np.greater, "at_least": np.greater_equal, "below": np.less, "at_most": np.less_equal}


def evaluate_condition(condition: Condition, string_ids: Ints, dictionary: StringDictionary) -> Array:
    """Return whether the value of each of `string_ids` satisfies `condition`.

    A list satisfies `is`, or the bounds, if any element does, and `not` if no element matches.
    """
    unique_ids = sort_unique(string_ids)
    values = dictionary.strings.take(unique_ids).to_contiguous()
    elements, list_indexes = expand_lists(values)

    def match_any_element(predicate: Callable[[StringArray], Array]) -> Array:
        is_match = predicate(values)
        if elements.size:
            is_match[list_indexes[predicate(elements)]] = True
        return is_match

    is_satisfied = np.ones(len(unique_ids), np.bool_)
    if condition.one_of:
        is_satisfied &= match_any_element(partial(_match_patterns, patterns=condition.one_of))
    if condition.none_of:
        is_satisfied &= ~match_any_element(partial(_match_patterns, patterns=condition.none_of))
    if bounds := condition.model_dump(include=set(_COMPARISONS), exclude_none=True):
        is_satisfied &= match_any_element(partial(_match_bounds, bounds=bounds))
    return is_satisfied[np.searchsorted(unique_ids, string_ids)]


def _match_patterns(values: StringArray, patterns: tuple[str, ...]) -> Array:
    matches = GlobMatcher(patterns, has_wildcards=True).match_ranges(values.data, pack_ranges(values, 0))
    return np.where(values.lengths == 0, MISSING_VALUE in patterns, matches != NO_MATCH)


def _match_bounds(values: StringArray, bounds: dict[str, float]) -> Array:
    numbers = pl.Series(values.to_list(), dtype=pl.String).cast(pl.Float64, strict=False).to_numpy()
    is_match: Array = np.all([_COMPARISONS[name](numbers, bound) for name, bound in bounds.items()], axis=0)
    return is_match
