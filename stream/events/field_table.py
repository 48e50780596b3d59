"""The intermediate form of every input source: a table of byte ranges into one buffer."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Array, Bytes, Ints, kernel
from stream.columnar.string_array import StringArray
from stream.columnar.swar import PADDING_BYTES
from stream.errors import InputError
from stream.events.models import MODELS

# The fields of the event models, and `event`, which names the event in a record that has no `type`.
NATIVE_COLUMNS = (*dict.fromkeys(name for model in MODELS.values() for name in model.model_fields), "event")
TYPE_COLUMN = NATIVE_COLUMNS.index("type")
TIMESTAMP_COLUMN = NATIVE_COLUMNS.index("timestamp")
EVENT_ID_COLUMN = NATIVE_COLUMNS.index("event_id")
USER_ID_COLUMN = NATIVE_COLUMNS.index("user_id")
ANONYMOUS_ID_COLUMN = NATIVE_COLUMNS.index("anonymous_id")
PREVIOUS_ID_COLUMN = NATIVE_COLUMNS.index("previous_id")
STATE_COLUMN = NATIVE_COLUMNS.index("state")
AD_COLUMN = NATIVE_COLUMNS.index("ad")
PRODUCT_COLUMN = NATIVE_COLUMNS.index("product")
CURRENCY_COLUMN = NATIVE_COLUMNS.index("currency")
COST_COLUMN = NATIVE_COLUMNS.index("cost")
VALUE_COLUMN = NATIVE_COLUMNS.index("value")
ORDER_ID_COLUMN = NATIVE_COLUMNS.index("order_id")
LINE_COLUMN = NATIVE_COLUMNS.index("line")
IS_REFUND_COLUMN = NATIVE_COLUMNS.index("is_refund")
IS_TOUCH_COLUMN = NATIVE_COLUMNS.index("is_touch")
REFERRER_HOST_COLUMN = NATIVE_COLUMNS.index("referrer_host")

# The event name that a mapping produces. It takes precedence over `type`.
EVENT_NAME_FIELD = "(event name)"
# Validation represents a set of columns as the bits of an int64. Later columns, all properties, have no bit.
MASK_COLUMN_COUNT = 63
MAX_ARRAY_ITEMS = 10_000


def list_event_columns(properties: Iterable[str], *, is_mapped: bool = False) -> tuple[str, ...]:
    """Return the columns of a validated table. The index of a property does not depend on `is_mapped`."""
    columns = list(dict.fromkeys((*NATIVE_COLUMNS, *properties)))
    if is_mapped or len(columns) >= MASK_COLUMN_COUNT:
        columns.insert(MASK_COLUMN_COUNT - 1, EVENT_NAME_FIELD)
    return tuple(columns)


@lru_cache(maxsize=4096)
def normalize_header(column_name: str) -> str:
    """Return `column_name` without case or separators, the form in which table headers are compared.

    >>> normalize_header(" User ID"), normalize_header("userId"), normalize_header("user_id")
    ('userid', 'userid', 'userid')
    """
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFC", column_name)).casefold()


class ColumnLayout:
    """The columns to read from a source: `paths`, followed by the objects that contain them.

    >>> ColumnLayout(["a.b.c", "d"]).names
    ('a.b.c', 'd', 'a', 'a.b')
    """

    def __init__(self, paths: Iterable[str], timestamp_columns: Iterable[str] = ()) -> None:
        """`timestamp_columns` are the paths that are read only as an event's timestamp."""
        paths = list(paths)
        parents = [path[:i] for path in paths for i, character in enumerate(path) if character == "." and i]
        self.names = tuple(dict.fromkeys(paths + parents))
        self.has_nested_paths = bool(parents)
        self.timestamp_columns = frozenset(timestamp_columns)


def match_columns(source_name: str, column_names: Sequence[str], layout: ColumnLayout) -> dict[str, int]:
    """Return the index in `column_names` of each `layout` column that is present.

    An exact match has priority over a normalized one. Raise `InputError` if several columns match equally.
    """
    indexes = {}
    normalized_names = list(map(normalize_header, column_names))
    for name in layout.names:
        matches = [i for i, candidate in enumerate(column_names) if candidate == name] or [
            i for i, candidate in enumerate(normalized_names) if candidate == normalize_header(name)
        ]
        if len(matches) > 1:
            raise InputError(f"{source_name} has {len(matches)} columns named {name!r}; rename all but one")
        if matches:
            indexes[name] = matches[0]
    return indexes


class TypedTimestamps(NamedTuple):
    """A source column that already has a timestamp type. A null is `MAX_TIME_US`."""

    times_us: Ints
    is_local: bool


def pack_ranges(strings: StringArray, offset: int) -> Ints:
    """Return the byte ranges of `strings`, shifted by `offset`, in the form of `swar.pack_range`."""
    return strings.starts + offset | (strings.ends + offset) << 32


def sum_range_lengths(packed_ranges: Ints) -> int:
    return int(((packed_ranges >> 32) - (packed_ranges & 0xFFFFFFFF)).sum())


def _validate_buffer_size(byte_count: int) -> None:
    if byte_count > np.iinfo(np.int32).max:
        raise InputError(
            f"one batch of records has {byte_count:,} bytes of text, over the limit of 2 GB; "
            "remove the columns with long values"
        )


@dataclass
class FieldTable:
    """A field is `data[start:end]`, where `start, end = ranges[row, column]`. Validation mutates the table."""

    data: Bytes
    ranges: Array
    flags: Bytes  # Per field: an error code, a keyword code, or 0.
    error_codes: Bytes  # Per row: why its record could not be parsed, or 0.
    error_details: Ints  # Per row with an error: the offset of the invalid byte, or the field count.
    typed_timestamps: TypedTimestamps | None = None
    # The allocation of which `data` is a prefix. Tables may share it, but only one may append to it.
    buffer: Bytes | None = None
    # Whether nested objects were parsed into fields too, as in JSON records but not in tabular sources.
    has_nested_fields: bool = False

    @classmethod
    def allocate(cls, data: Bytes, row_count: int, column_count: int) -> FieldTable:
        """Return a table over `data` in which every field is empty."""
        _validate_buffer_size(len(data))
        return cls(
            data,
            np.zeros((row_count, column_count, 2), np.uint32),
            np.zeros((row_count, column_count), np.uint8),
            np.zeros(row_count, np.uint8),
            np.zeros(row_count, np.int64),
        )

    @property
    def row_count(self) -> int:
        return len(self.error_codes)

    @property
    def packed_ranges(self) -> Ints:
        """A writable view of `ranges` with one int64 per field."""
        return self.ranges.view(np.int64)[:, :, 0]

    def take(self, rows: Array | slice) -> FieldTable:
        return replace(
            self,
            ranges=self.ranges[rows],
            flags=self.flags[rows],
            error_codes=self.error_codes[rows],
            error_details=self.error_details[rows],
        )

    def get_column(self, column: int | Array, rows: Array | slice = slice(None)) -> StringArray:
        """Return the fields of `rows` in `column`, which is one index or one index per row."""
        starts, ends = (self.ranges[rows, column, bound].astype(np.int64) for bound in (0, 1))
        return StringArray(self.data, starts, ends)

    def has_values(self, columns: Ints) -> bool:
        """Return whether any row has a field in one of `columns`."""
        return _has_nonzero(self.packed_ranges, columns)

    def has_flags(self, columns: Ints) -> bool:
        """Return whether any row has a flag in one of `columns`."""
        return _has_nonzero(self.flags, columns)

    def get_field(self, row: int, column: int) -> bytes:
        start, end = self.ranges[row, column].tolist()
        return self.data[start:end].tobytes()

    def reserve_bytes(self, byte_count: int) -> int:
        """Extend `data` by `byte_count` plus padding, and return the offset of the new bytes."""
        offset = len(self.data)
        new_size = offset + byte_count + PADDING_BYTES
        _validate_buffer_size(new_size)
        if self.buffer is None or len(self.buffer) < new_size:
            self.buffer = np.empty(new_size + offset // 2, np.uint8)
            self.buffer[:offset] = self.data
        self.data = self.buffer[:new_size]
        return offset

    def release_bytes(self, end: int) -> None:
        """Release the reserved bytes from offset `end` on, except for the padding."""
        self.data = self.data[: end + PADDING_BYTES]

    def append_bytes(self, data: Bytes) -> int:
        """Append `data` to the buffer and return its offset."""
        offset = self.reserve_bytes(len(data))
        self.data[offset : offset + len(data)] = data
        return offset

    def replace_fields(self, rows: Array | slice, columns: dict[int, StringArray]) -> None:
        """Set the fields of `rows` to the strings in `columns`, which is keyed by column index."""
        offset = self.reserve_bytes(sum(len(strings.data) for strings in columns.values()))
        for column, strings in columns.items():
            self.data[offset : offset + len(strings.data)] = strings.data
            self.packed_ranges[rows, column] = pack_ranges(strings, offset)
            offset += len(strings.data)


@kernel
def _has_nonzero(matrix: Array, columns: Ints) -> bool:
    for row in range(len(matrix)):
        for column in columns:
            if matrix[np.uint64(row), np.uint64(column)]:
                return True
    return False
