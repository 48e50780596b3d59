"""A scanner for records that are each one line of unquoted tab-separated values, such as Snowplow's."""

from collections.abc import Sequence

import numpy as np

from stream.columnar.string_array import StringArray
from stream.events.error_codes import TOO_LARGE, WRONG_FIELD_COUNT
from stream.events.field_table import ColumnLayout, FieldTable, pack_ranges
from stream.events.models import MAX_RECORD_BYTES


def scan_tsv_records(records: StringArray, column_names: Sequence[str], layout: ColumnLayout) -> FieldTable:
    """Return the `layout` columns of `records`, each of which should have one field per `column_names` entry."""
    data, starts, ends = records.to_contiguous()
    fields = FieldTable.allocate(np.empty(0, np.uint8), records.size, len(layout.names))
    fields.append_bytes(data)
    tab_offsets = np.flatnonzero(data == ord("\t"))
    first_tabs = tab_offsets.searchsorted(starts)
    fields.error_details[:] = tab_offsets.searchsorted(ends) - first_tabs + 1
    fields.error_codes[fields.error_details != len(column_names)] = WRONG_FIELD_COUNT
    fields.error_codes[ends - starts > MAX_RECORD_BYTES] = TOO_LARGE
    valid_rows = np.flatnonzero(fields.error_codes == 0)
    for index, name in enumerate(column_names):
        if name in layout.names:
            next_tabs = first_tabs[valid_rows] + index
            field_starts = tab_offsets[next_tabs - 1] + 1 if index else starts[valid_rows]
            field_ends = tab_offsets[next_tabs] if index < len(column_names) - 1 else ends[valid_rows]
            values = StringArray(data, field_starts, field_ends)
            fields.packed_ranges[valid_rows, layout.names.index(name)] = pack_ranges(values, 0)
    return fields
