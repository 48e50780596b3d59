"""The canonical form of descriptive values, in which the engine compares and groups them."""

import json
import unicodedata

import numpy as np
import polars as pl

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray

# The first byte of U+0300. Text without a byte this high is in NFC.
_FIRST_COMBINING_BYTE = 0xCC


def canonicalize_values(values: StringArray) -> StringArray:
    """Return `values` in Unicode NFC, with each list as compact JSON. An empty list is a missing value.

    >>> canonicalize_values(StringArray.from_strings(['["a", 1]', "[]", "[beta]"])).to_list()
    ['["a",1]', '', '[beta]']
    """
    has_lists = (values.data[values.starts[values.lengths > 0]] == ord("[")).any()
    if not has_lists and values.to_contiguous().data.max(initial=0) < _FIRST_COMBINING_BYTE:
        return values
    texts = values.to_series().str.normalize("NFC")
    if has_lists:
        lists = texts.filter(texts.str.starts_with("[")).unique()
        texts = texts.replace(lists, pl.Series(map(_format_list, lists)))
    return StringArray.from_series(texts)


def list_elements(value: str) -> list[str]:
    """Return the elements of `value` as text if it is a JSON list, and otherwise `value` alone."""
    if (elements := _parse_list(value)) is None:
        return [value]
    return [
        element if isinstance(element, str) else json.dumps(element)
        for element in elements
        if element is not None
    ]


def expand_lists(values: StringArray) -> tuple[StringArray, Ints]:
    """Return the elements of the lists among `values`, and for each the index of its list."""
    indexes = np.flatnonzero(values.lengths > 0)
    indexes = indexes[values.data[values.starts[indexes]] == ord("[")]
    lists = [list_elements(text) or [""] for text in values.take(indexes).to_list()]
    elements = StringArray.from_strings(element for elements in lists for element in elements)
    return elements, np.repeat(indexes, np.array(list(map(len, lists)), np.int64))


def _parse_list(text: str) -> list[object] | None:
    try:
        elements = json.loads(text) if text.startswith("[") else None
        # A lone surrogate, which JSON can escape, has no UTF-8 form.
        json.dumps(elements, ensure_ascii=False).encode()
    except ValueError, RecursionError:
        return None
    return elements


def _format_list(text: str) -> str:
    if (elements := _parse_list(text)) is None:
        return text
    compact_text = json.dumps(elements, ensure_ascii=False, separators=(",", ":"))
    return unicodedata.normalize("NFC", compact_text) if elements else ""
