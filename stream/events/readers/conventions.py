"""Infers a file's decimal marks and date order from the values that are valid under only one convention.

The evidence is selected by record number, so the result does not depend on where the file is split into chunks.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Ints
from stream.common.time import SECOND_US
from stream.config.mapping import EPOCH_FORMAT, EXCEL_FORMAT
from stream.errors import InputError
from stream.events.field_table import COST_COLUMN, TIMESTAMP_COLUMN, VALUE_COLUMN
from stream.events.formats.dates import classify_dates, parse_timestamps
from stream.events.formats.money import ColumnDecimalMark, classify_amounts
from stream.events.parsers.decimals import AMBIGUOUS_POINT, DECIMAL_POINT, FORMATTED, classify_numbers
from stream.events.readers.record_chunk import SourceChunk
from stream.events.validation.locale_formats import (
    EXCEL_SERIAL_1970,
    EXCEL_SERIAL_2100,
    Conventions,
    find_text_rows,
    find_unparsed_timestamps,
)
from stream.events.validation.pipeline import PreparedBatch

# A column's convention is decided by this many of its first decisive values.
MAX_EVIDENCE_COUNT = 1000
# The evidence ends this many records after the first ambiguous value. Those records are buffered meanwhile.
MAX_LOOKAHEAD_RECORDS = 1_000_000

type PreparedChunk = tuple[SourceChunk, PreparedBatch]


def infer_conventions(
    source_name: str, chunks: Iterable[PreparedChunk]
) -> Iterator[tuple[SourceChunk, PreparedBatch, Conventions]]:
    """Yield each of `chunks` with the conventions of its source. Raise `InputError` if its dates are ambiguous."""
    survey, pending = _SourceSurvey(source_name), deque[PreparedChunk]()

    def drain_pending() -> Iterator[tuple[SourceChunk, PreparedBatch, Conventions]]:
        while pending:
            chunk, batch = pending.popleft()
            yield chunk, batch, survey.get_conventions(chunk)

    for chunk, batch in chunks:
        survey.observe_chunk(chunk, batch)
        pending.append((chunk, batch))
        if not survey.needs_lookahead:
            yield from drain_pending()
    yield from drain_pending()


class _ColumnEvidence:
    """The conventions that one column's decisive values prove."""

    def __init__(self) -> None:
        self.conventions: set[str] = set()
        self.first_ambiguous_record: int | None = None
        self.is_complete = False
        self._count = 0

    def add_values(self, records: Ints, conventions: pl.Series, is_ambiguous: Array, end_record: int) -> None:
        """Add a chunk that ends at `end_record`. `conventions` has a null for each value that is not decisive."""
        if self.first_ambiguous_record is None and is_ambiguous.any():
            self.first_ambiguous_record = int(records[is_ambiguous].min())
        limit = (
            np.inf
            if self.first_ambiguous_record is None
            else self.first_ambiguous_record + MAX_LOOKAHEAD_RECORDS
        )
        indexes = np.flatnonzero(conventions.is_not_null().to_numpy() & (records < limit))
        indexes = indexes[np.argsort(records[indexes], kind="stable")[: MAX_EVIDENCE_COUNT - self._count]]
        self.conventions.update(conventions.gather(indexes).unique())
        self._count += len(indexes)
        self.is_complete = self._count == MAX_EVIDENCE_COUNT or end_record >= limit


class _SourceSurvey:
    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._record_count = 0
        self._dates = _ColumnEvidence()
        self._amounts = {COST_COLUMN: _ColumnEvidence(), VALUE_COLUMN: _ColumnEvidence()}
        self._has_checked_numeric_dates = False
        # The location and text of the first date that cannot be read without an order.
        self._ambiguous_date: tuple[str, str] | None = None

    @property
    def needs_lookahead(self) -> bool:
        """Whether a later record could still change how an observed value is read."""
        columns = (self._dates, *self._amounts.values())
        return any(column.first_ambiguous_record is not None and not column.is_complete for column in columns)

    def observe_chunk(self, chunk: SourceChunk, batch: PreparedBatch) -> None:
        first_record, mapping = self._record_count, chunk.pipeline.mapping
        self._record_count += chunk.fields.row_count
        if not mapping.time_format:
            if chunk.is_spreadsheet and not self._has_checked_numeric_dates:
                self._raise_if_numeric_dates(batch)
            self._observe_dates(chunk, batch, first_record)
        for column, evidence in self._amounts.items():
            if not (evidence.is_complete or mapping.decimal_mark):
                rows, marks, is_ambiguous = _classify_column(batch, column)
                evidence.add_values(
                    batch.record_indexes[rows] + first_record, marks, is_ambiguous, self._record_count
                )

    def get_conventions(self, chunk: SourceChunk) -> Conventions:
        """Return the conventions observed so far. Raise `InputError` if they leave a date ambiguous."""
        orders = self._dates.conventions
        if self._ambiguous_date and len(orders) != 1:
            location, text = self._ambiguous_date
            raise InputError(
                f"{self._source_name}, {location}: cannot determine whether dates such as {text!r} have the day "
                "or the month first; set mapping.time_format, for example to '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'"
            )
        decimal_marks: dict[int, ColumnDecimalMark] = {}
        for column, evidence in self._amounts.items():
            marks = evidence.conventions
            if len(marks) == 1:
                decimal_marks[column] = "." if "." in marks else ","
            # Semicolons separate the fields in the locales that have a decimal comma.
            elif marks or chunk.separator == ";":
                decimal_marks[column] = "mixed"
        if len(orders) != 1:
            return Conventions(None, decimal_marks)
        return Conventions("day_first" if "day_first" in orders else "month_first", decimal_marks)

    def _observe_dates(self, chunk: SourceChunk, batch: PreparedBatch, first_record: int) -> None:
        if self._dates.is_complete and (self._ambiguous_date or len(self._dates.conventions) == 1):
            return
        rows = find_unparsed_timestamps(batch.fields, batch.validation)
        orders, is_ambiguous = pl.Series(dtype=pl.String), np.zeros(0, np.bool_)
        if len(rows):
            texts = batch.fields.get_column(TIMESTAMP_COLUMN, rows).to_series()
            orders, has_two_readings = classify_dates(texts)
            is_ambiguous = has_two_readings.to_numpy()
            if not self._ambiguous_date and is_ambiguous.any():
                needs_order = is_ambiguous & parse_timestamps(texts)["is_ambiguous"].to_numpy()
                for index in np.flatnonzero(needs_order)[:1].tolist():
                    location = chunk.locations[batch.record_indexes[rows[index]]]
                    self._ambiguous_date = f"{chunk.location_unit} {location}", texts[index]
        if not self._dates.is_complete:
            records = batch.record_indexes[rows] + first_record
            self._dates.add_values(records, orders, is_ambiguous, self._record_count)

    def _raise_if_numeric_dates(self, batch: PreparedBatch) -> None:
        """Detect Excel serial dates and dates like 20240131, which as epoch seconds would all fall in 1970."""
        rows = np.flatnonzero(batch.validation.error_codes == 0)
        if not len(rows):
            return
        self._has_checked_numeric_dates = True
        seconds = batch.validation.times_us[rows] // SECOND_US
        example = batch.fields.get_field(rows[0], TIMESTAMP_COLUMN).decode()
        for minimum, maximum, time_format in (
            (EXCEL_SERIAL_1970, EXCEL_SERIAL_2100, EXCEL_FORMAT),
            (1970_01_01, 2100_01_01, "%Y%m%d"),
        ):
            if "-" not in example and minimum <= seconds.min() and seconds.max() <= maximum:
                raise InputError(
                    f"{self._source_name}: timestamps such as {example!r} appear to be numeric dates; set "
                    f"mapping.time_format to {time_format!r} if so, or to {EPOCH_FORMAT!r} for seconds since 1970"
                )


def _classify_column(batch: PreparedBatch, column: int) -> tuple[Ints, pl.Series, Array]:
    """Return the rows with an amount in `column`, the decimal mark that each proves, and which are ambiguous."""
    texts = batch.get_numeric_texts(column)
    rows = find_text_rows(batch.fields, column, texts.lengths > 0)
    kinds = classify_numbers(texts.take(rows))
    marks = pl.Series([None, "."]).gather((kinds == DECIMAL_POINT).view(np.uint8))
    is_ambiguous = kinds == AMBIGUOUS_POINT
    if len(formatted := np.flatnonzero(kinds == FORMATTED)):
        classes = classify_amounts(texts.take(rows[formatted]).to_series())
        marks = marks.scatter(formatted, classes["mark"])
        is_ambiguous[formatted] = classes["is_ambiguous"].to_numpy()
    return rows, marks, is_ambiguous
