"""Packing of `alias` events, which a batch without any skips."""

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.events.batch import (
    ALIAS,
    ANONYMOUS_PREFIX,
    EVENT_DTYPE,
    FALLBACK_LINK,
    LINK,
    USER_PREFIX,
    EventBatch,
)
from stream.events.field_table import ANONYMOUS_ID_COLUMN, PREVIOUS_ID_COLUMN, USER_ID_COLUMN, FieldTable
from stream.events.json_writer import JsonFragment, join_json_fragments
from stream.events.validation.validator import ValidationResult


def pack_aliases(
    fields: FieldTable, validation: ValidationResult, is_alias: Array
) -> tuple[EventBatch, Ints]:
    """Return one row for each accepted event in `is_alias`, and the `used_columns` to pack the batch with.

    An alias of an id to itself is a fallback link, which replaces the ordinary link of that anonymous id.
    """
    indexes = np.flatnonzero(is_alias & (validation.error_codes == 0))
    dictionary = StringDictionary()
    user_ids, previous_ids, anonymous_ids = (
        dictionary.intern_strings(fields.get_column(column, indexes))
        for column in (USER_ID_COLUMN, PREVIOUS_ID_COLUMN, ANONYMOUS_ID_COLUMN)
    )
    is_self_alias = user_ids == previous_ids
    rows = np.zeros(len(indexes), EVENT_DTYPE)
    rows["time_us"], rows["other"] = validation.times_us[indexes], user_ids
    rows["person"] = previous_ids + dictionary.size * is_self_alias
    rows["attribute_set_id"] = np.where(is_self_alias, LINK, ALIAS)
    rows["amount"] = FALLBACK_LINK * is_self_alias
    prefixed_ids = [
        join_json_fragments([JsonFragment(chr(prefix), dictionary.strings)], dictionary.size)
        for prefix in (USER_PREFIX, ANONYMOUS_PREFIX)
    ]
    events = EventBatch(rows, StringArray.concat(prefixed_ids), StringArray.from_strings([]))
    used_columns = validation.used_columns.copy()
    used_columns[indexes[is_self_alias & (anonymous_ids == user_ids)]] &= ~(1 << ANONYMOUS_ID_COLUMN)
    return events.take(np.arange(len(rows))), used_columns
