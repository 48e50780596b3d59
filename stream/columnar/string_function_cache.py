"""Vectorized functions of dictionary-encoded strings, evaluated once per string id."""

from collections.abc import Callable

import numpy as np

from stream.columnar.arrays import sort_unique
from stream.columnar.growable_array import GrowableArray
from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary


class StringFunctionCache:
    """Memoize `function`, which maps a contiguous `StringArray` to one integer per string.

    >>> dictionary = StringDictionary()
    >>> get_lengths = StringFunctionCache(dictionary, lambda strings: strings.lengths)
    >>> get_lengths(dictionary.intern_strings(StringArray.from_strings(["abc", "", "abc"]))).tolist()
    [3, 0, 3]
    """

    def __init__(self, dictionary: StringDictionary, function: Callable[[StringArray], Ints]) -> None:
        self._dictionary = dictionary
        self._function = function
        self._results = GrowableArray(np.int64)
        self._is_cached = GrowableArray(np.bool_)

    def __call__(self, string_ids: Ints) -> Ints:
        results = self._results.reserve(self._dictionary.size)
        is_cached = self._is_cached.reserve(self._dictionary.size)
        if not is_cached[string_ids].all():
            new_ids = sort_unique(string_ids[~is_cached[string_ids]])
            results[new_ids] = self._function(self._dictionary.strings.take(new_ids).to_contiguous())
            is_cached[new_ids] = True
        return results[string_ids]


def find_first_of(strings: StringArray, byte_set: bytes) -> Ints:
    """Return the offset in `strings.data` of each string's first byte in `byte_set`, or else its end offset.

    >>> find_first_of(StringArray.from_strings(["a?b?", "cd"]), b"?").tolist()
    [1, 6]
    """
    match_offsets = np.append(np.flatnonzero(np.isin(strings.data, list(byte_set))), len(strings.data))
    offsets: Ints = np.minimum(match_offsets[np.searchsorted(match_offsets, strings.starts)], strings.ends)
    return offsets
