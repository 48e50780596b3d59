"""Errors in optional fields. The event is accepted with the field missing, and the error is counted by field."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Bytes, Ints
from stream.columnar.string_array import StringArray
from stream.events.validation.error_messages import format_error

# These identify no person, and are the most common invalid values.
_UNMASKED_VALUES = ("nan", "inf", "-inf", "infinity", "-infinity", "null", "none", "n/a", "true", "false")


@dataclass(frozen=True)
class FieldError:
    """`count` accepted events had an invalid value in `field`. `example` describes one of them."""

    # These names are stored in checkpoints and aggregates.
    field: str
    count: int
    example: str

    def format_message(self) -> str:
        return f"ignored an invalid {self.field} in {self.count:,} event(s); for example, {self.example}"


class InvalidValues(NamedTuple):
    """The invalid values of one field in a batch, with one entry per event."""

    field: str
    record_indexes: Ints
    error_codes: Bytes
    values: StringArray

    def select_records(self, start: int, stop: int) -> InvalidValues:
        """Return the values of the records from index `start` up to `stop`, renumbered from 0."""
        is_selected = (start <= self.record_indexes) & (self.record_indexes < stop)
        record_indexes = self.record_indexes[is_selected] - start
        return InvalidValues(
            self.field, record_indexes, self.error_codes[is_selected], self.values.take(is_selected)
        )

    def summarize(self, *, is_masked: bool = False) -> FieldError:
        """Return the count, with the first record's value as the example.

        `is_masked` replaces its letters and digits, so that the example can be stored beyond an erasure.
        """
        first = int(np.argmin(self.record_indexes))
        value = self.values.take(slice(first, first + 1)).to_bytes()[0].decode(errors="replace")
        if is_masked and value.lower() not in _UNMASKED_VALUES:
            value = re.sub(r"\d", "9", re.sub(r"[^\d -/:-@\[-`{-~]", "x", value))
        example = format_error(int(self.error_codes[first]), self.field, value)
        return FieldError(self.field, len(self.record_indexes), example)


def merge_field_errors(errors: Iterable[FieldError]) -> tuple[FieldError, ...]:
    """Return one error per field of `errors`, sorted by field, with the total count and the first example."""
    merged: dict[str, FieldError] = {}
    for error in errors:
        first = merged.get(error.field)
        merged[error.field] = replace(first, count=first.count + error.count) if first else error
    return tuple(merged[field] for field in sorted(merged))


def summarize_invalid_values(
    groups: Iterable[InvalidValues], *, is_masked: bool = False
) -> tuple[FieldError, ...]:
    """Return the merged `InvalidValues.summarize` of the non-empty `groups`."""
    return merge_field_errors(group.summarize(is_masked=is_masked) for group in groups if group.values.size)
