"""Parsing of a single timestamp argument, with the same syntax as event timestamps."""

from datetime import UTC, datetime

import numpy as np

from stream.columnar.string_array import StringArray
from stream.common.time import to_microseconds
from stream.common.timezones import get_time_zone_converter
from stream.errors import SettingError
from stream.events.field_table import TIMESTAMP_COLUMN, FieldTable
from stream.events.models import MIN_TIMESTAMP
from stream.events.parsers.timestamps import parse_timestamp_column

_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC)


def parse_time_argument(argument_name: str, text: str, zone: str) -> int:
    """Return `text` as microseconds since the epoch. A time with no UTC offset is local to `zone`.

    Raise `SettingError`, naming `argument_name`, if `text` is not a timestamp in the supported range.
    """
    fields = FieldTable.allocate(np.zeros(0, np.uint8), 1, TIMESTAMP_COLUMN + 1)
    values = StringArray.from_bytes([text.strip().encode(errors="replace")])
    fields.replace_fields(slice(None), {TIMESTAMP_COLUMN: values})
    times_us, is_local = np.empty(1, np.int64), np.empty(1, np.bool_)
    parse_timestamp_column(fields.data, fields.ranges, times_us, is_local)
    if not to_microseconds(MIN_TIMESTAMP) <= times_us[0] <= to_microseconds(_MAX_TIMESTAMP):
        raise SettingError(
            f"{argument_name} {text!r} is not a time; write it as 2026-01-31 or 2026-01-31T18:00:00Z"
        )
    return int((get_time_zone_converter(zone).to_utc(times_us) if is_local[0] else times_us)[0])
