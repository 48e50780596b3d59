"""Interned attribute sets, with the values that the fold derives from each one when it is first seen."""

from pathlib import Path

import numpy as np

from stream.columnar.arrays import sort_unique
from stream.columnar.growable_array import GrowableArray
from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.config.funnel import MAX_STEPS, Funnel, normalize_step_name
from stream.config.rules import CORE_FIELDS, MISSING_VALUE, SHADOW_PROPERTIES, Rules
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.state.field_values import canonicalize_values
from stream.engine.state.step_filters import evaluate_condition
from stream.events.batch import decode_attribute_sets, encode_attribute_sets

SIGNUP_STATE, AD_CLICK, PURCHASE = 0, 1, 2
_EVENT_TYPE_NAMES = ("signup_state", "ad_click", "purchase")

# In a step mask, bit `k` is set if the event matches step `k`, and bit `FIRST_EXIT_BIT + k` if it matches exit `k`.
FIRST_EXIT_BIT = MAX_STEPS
STEP_BITS = (1 << FIRST_EXIT_BIT) - 1


class AttributeSets:
    """Columns indexed by attribute set id. Field values are interned in `dictionary`."""

    def __init__(self, rules: Rules, dictionary: StringDictionary, scratch_directory: Path | None) -> None:
        self._rules = rules
        self._value_dictionary = dictionary
        self._set_dictionary = StringDictionary(scratch_directory)
        self._type_string_ids = dictionary.intern_strings(StringArray.from_strings(_EVENT_TYPE_NAMES))
        (self._missing_value_id,) = dictionary.intern_strings(StringArray.from_strings([MISSING_VALUE]))
        self._masks_by_name = [_build_masks_by_name(funnel) for funnel in rules.funnels]
        self._event_types = GrowableArray(np.int64, scratch_directory)
        self._event_names = GrowableArray(np.int64, scratch_directory)
        self._sort_keys = GrowableArray([("core_hash", np.int64), ("full_hash", np.int64)], scratch_directory)
        self._step_masks = [GrowableArray(np.int64, scratch_directory) for _ in rules.funnels]
        self._fields = {name: GrowableArray(np.int64, scratch_directory) for name in rules.attribute_fields}

    @property
    def strings(self) -> StringArray:
        """The encoded attribute sets."""
        return self._set_dictionary.strings

    @property
    def event_types(self) -> Ints:
        """`SIGNUP_STATE`, `AD_CLICK` or `PURCHASE`."""
        return self._event_types.array

    @property
    def event_names(self) -> Ints:
        """The string id that steps match on: the state of a signup state, and otherwise the type."""
        return self._event_names.array

    @property
    def sort_keys(self) -> Array:
        """Hashes that order events with equal timestamps. `core_hash` has priority, so `by` cannot reorder them."""
        return self._sort_keys.array

    def get_step_masks(self, funnel_index: int) -> Ints:
        return self._step_masks[funnel_index].array

    def get_string_ids(self, field: str) -> Ints:
        return self._fields[field].array

    def get_named_products(self, set_ids: Ints) -> Ints:
        """Return the string id of the product of each of `set_ids`, with `EMPTY_STRING_ID` for `(none)`."""
        products = self.get_string_ids("product")[set_ids]
        return np.where(products == self._missing_value_id, EMPTY_STRING_ID, products)

    def compute_value_hashes(self, field: str, set_ids: Ints) -> Ints:
        """Return the stable hash of the value of `field` in each of `set_ids`."""
        return self._value_dictionary.strings.take(self.get_string_ids(field)[set_ids]).compute_hashes()

    def get_held_values(self, funnel: Funnel, set_ids: Ints) -> Ints:
        """Return the string id of the property `funnel.hold` for each of `set_ids`, or `EMPTY_STRING_ID`."""
        return (
            self.get_string_ids(funnel.hold)[set_ids]
            if funnel.hold
            else np.full(len(set_ids), EMPTY_STRING_ID)
        )

    def add_sets(self, encoded_sets: StringArray) -> Ints:
        """Intern `encoded_sets` and return their ids."""
        previous_size = self._set_dictionary.size
        set_ids = self._set_dictionary.intern_strings(encoded_sets)
        if self._set_dictionary.size > previous_size:
            new_ids = slice(previous_size, self._set_dictionary.size)
            self._derive_fields(new_ids)
            self._derive_step_masks(new_ids)
        return set_ids

    def _derive_fields(self, new_ids: slice) -> None:
        encoded_sets = self.strings.take(new_ids)
        fields = list(map(canonicalize_values, decode_attribute_sets(encoded_sets, len(self._fields))))
        for column, values in zip(self._fields.values(), fields, strict=True):
            column.reserve(new_ids.stop)[new_ids] = self._value_dictionary.intern_strings(values)
        sort_keys = self._sort_keys.reserve(new_ids.stop)[new_ids]
        sort_keys["core_hash"] = encode_attribute_sets(fields[: len(CORE_FIELDS)]).compute_hashes()
        sort_keys["full_hash"] = encoded_sets.compute_hashes()
        type_names = self.get_string_ids("type")[new_ids]
        event_types = (type_names[:, None] == self._type_string_ids).argmax(axis=1)
        self._event_types.reserve(new_ids.stop)[new_ids] = event_types
        self._event_names.reserve(new_ids.stop)[new_ids] = np.where(
            event_types == SIGNUP_STATE, self.get_string_ids("state")[new_ids], type_names
        )
        # The native values are no longer needed, so settings that name these fields get the source's own column.
        for name, shadow in SHADOW_PROPERTIES.items():
            if shadow in self._fields:
                string_ids, shadow_ids = (
                    self.get_string_ids(name)[new_ids],
                    self.get_string_ids(shadow)[new_ids],
                )
                np.copyto(string_ids, shadow_ids, where=shadow_ids != EMPTY_STRING_ID)

    def _derive_step_masks(self, new_ids: slice) -> None:
        name_ids = self.event_names[new_ids]
        unique_name_ids = sort_unique(name_ids)
        name_indexes = np.searchsorted(unique_name_ids, name_ids)
        names = list(map(normalize_step_name, self._value_dictionary.strings.take(unique_name_ids).to_list()))
        for funnel, column, masks_by_name in zip(
            self._rules.funnels, self._step_masks, self._masks_by_name, strict=True
        ):
            masks = np.array([masks_by_name.get(name, 0) for name in names], np.int64)[name_indexes]
            for bit, step in enumerate(funnel.definitions):
                for field, condition in step.where.items():
                    values = self.get_string_ids(field)[new_ids]
                    masks[~evaluate_condition(condition, values, self._value_dictionary)] &= ~(1 << bit)
            if funnel.hold:
                masks[self.get_string_ids(funnel.hold)[new_ids] == EMPTY_STRING_ID] &= ~STEP_BITS
            column.reserve(new_ids.stop)[new_ids] = masks


def _build_masks_by_name(funnel: Funnel) -> dict[str, int]:
    """Return the step mask of each normalized event name, before `where` conditions are applied."""
    masks: dict[str, int] = {}
    step_bits = ((bit, name) for bit, step in enumerate(funnel.definitions) for name in step.events)
    for bit, name in (*step_bits, *enumerate(funnel.exits, FIRST_EXIT_BIT)):
        normalized_name = normalize_step_name(name)
        masks[normalized_name] = masks.get(normalized_name, 0) | 1 << bit
    return masks
