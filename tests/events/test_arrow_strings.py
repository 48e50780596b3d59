"""Strings read through the Arrow C interface must equal the values that Polars returns."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.events.field_table import FieldTable
from stream.events.parsers.arrow_strings import copy_string_columns

VALUES = st.lists(st.none() | st.text(max_size=40) | st.text("ab", min_size=11, max_size=17), max_size=30)


def read_columns(*columns):
    fields = FieldTable.allocate(np.empty(0, np.uint8), len(columns[0]), len(columns))
    copy_string_columns(fields, dict(enumerate(columns)))
    return [fields.get_column(column).to_bytes() for column in range(len(columns))]


@given(VALUES, VALUES, st.integers(0, 20))
def test_sliced_chunked_and_null_columns_match_polars(first, second, offset):
    column = pl.concat([pl.Series(values, dtype=pl.String) for values in (first, second)], rechunk=False)
    masked = column.to_frame("a").select(pl.when(pl.row_index() % 3 > 0).then("a")).to_series()
    variants = (column, column.rechunk(), column.cast(pl.Binary).reverse(), masked)
    columns = [variant[offset:] for variant in variants]
    assert read_columns(*columns) == [
        [value or b"" for value in series.cast(pl.Binary)] for series in columns
    ]


def test_long_strings_are_read_from_multiple_buffers():
    strings = [f"{number:05}".encode() * (number % 300) for number in range(20_000)]
    assert read_columns(pl.Series(strings)[7:]) == [strings[7:]]


@pytest.mark.parametrize("column", [pl.Series([1, 2]), pl.Series(["too few"])])
def test_wrong_dtype_or_length_raises_before_reading_memory(column):
    with pytest.raises(RuntimeError, match="unsupported Arrow export"):
        copy_string_columns(FieldTable.allocate(np.empty(0, np.uint8), 2, 1), {0: column})
