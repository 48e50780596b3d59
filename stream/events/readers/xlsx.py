"""The xlsx workbook reader. It loads a workbook into memory; a sheet has at most about a million rows."""

import io
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError, fromstring

import fastexcel
import numpy as np
import polars as pl

from stream.errors import InputError
from stream.events.field_table import normalize_header
from stream.events.readers.dataframe import DataFrameReader, slice_frames
from stream.events.readers.record_chunk import MAX_PREAMBLE_LINES, SourceChunk, score_header
from stream.events.readers.xlsx_compaction import compact_workbook, parse_column_letters
from stream.events.validation.pipeline_factory import PipelineFactory

# A spreadsheet stores 15 significant digits of a number.
_LONG_NUMBER = r"^\d{16,}$"
_ERROR_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>]* t="e"')


class _SheetTable(NamedTuple):
    sheet: Any
    rows: pl.DataFrame  # The rows below the header, as text.
    column_names: list[str]
    skipped_rows: int  # The header row and the rows above it.


def read_workbook_chunks(source_name: str, content: bytes, factory: PipelineFactory) -> Iterator[SourceChunk]:
    """Yield the rows of the visible sheet with the best-scoring header, and of others with the same columns.

    Raise `InputError` if `content` is not a valid workbook, or is empty or too large.
    """
    try:
        content, original_rows = compact_workbook(source_name, content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from _read_sheets(
                source_name, fastexcel.read_excel(content), archive, original_rows, factory
            )
    except zipfile.BadZipFile, fastexcel.FastExcelError, ParseError, NotImplementedError:
        raise InputError(
            f"{source_name} is a zip archive, or a corrupt workbook; extract it or save it again"
        ) from None


def _read_sheets(
    source_name: str,
    workbook: Any,
    archive: zipfile.ZipFile,
    original_rows: dict[str, list[int]],
    factory: PipelineFactory,
) -> Iterator[SourceChunk]:
    known_headers = factory.get_known_headers(source_name)
    configured_columns = list(factory.get_mapping(source_name).columns)
    tables = _load_tables(workbook, known_headers, configured_columns)
    if not tables:
        raise InputError(f"{source_name} is empty")
    best_header = max(
        (table.column_names for table in tables), key=lambda row: score_header(row, known_headers)
    )
    pipeline = factory.get_pipeline(source_name, best_header, is_table=True)
    for table in tables:
        if set(table.column_names) - {""} != set(best_header) - {""}:
            continue
        if len(table.column_names) != table.rows.width:
            raise InputError(
                f"{source_name} has {table.rows.width} columns, and --columns names {len(configured_columns)}"
            )
        _format_rounded_numbers(table, workbook)
        _restore_error_cells(table, archive, pipeline.get_source_paths(("value", "cost")))
        # A cell in a column with no name is a stray one, and does not make its row a record.
        named_columns = pl.nth([index for index, name in enumerate(table.column_names) if name] or [0])
        has_content = table.rows.select(
            pl.any_horizontal(named_columns.str.strip_chars() != "").fill_null(False)
        )
        frame = table.rows.filter(has_content.to_series())
        row_numbers = np.flatnonzero(has_content) + table.skipped_rows + 1
        if original_rows and (sheet_rows := original_rows.get(_find_sheet_path(archive, table.sheet.name))):
            row_numbers = np.take(sheet_rows, row_numbers - 1, mode="clip")
        reader = DataFrameReader(source_name, table.column_names, frame.dtypes, pipeline)
        for chunk in reader.read_chunks(slice_frames([frame]), frame.height):
            yield replace(
                chunk,
                location_unit=f"sheet {table.sheet.name!r}, row",
                locations=row_numbers[chunk.locations - 1],
                is_spreadsheet=True,
            )


def _load_tables(workbook: Any, known_headers: set[str], configured_columns: list[str]) -> list[_SheetTable]:
    """Return a table for each visible, non-empty sheet of `workbook`."""
    tables = []
    for name in workbook.sheet_names:
        sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        if sheet.visible == "visible" and sheet.height and sheet.width:
            frame = sheet.to_polars()
            top_rows = [
                [(cell or "").strip() for cell in row] for row in frame.head(MAX_PREAMBLE_LINES + 1).rows()
            ]
            column_names = configured_columns or max(
                top_rows, key=lambda row: score_header(row, known_headers)
            )
            skipped_rows = top_rows.index(column_names) + 1 if column_names in top_rows else 0
            tables.append(_SheetTable(sheet, frame.slice(skipped_rows), column_names, skipped_rows))
    return tables


def _format_rounded_numbers(table: _SheetTable, workbook: Any) -> None:
    """Rewrite long numbers in scientific notation, so that they are rejected as ids. Text cells are unchanged."""
    for index, column in enumerate(table.rows.get_columns()):
        is_long = column.str.contains(_LONG_NUMBER).fill_null(False)
        if is_long.any():
            typed_sheet = workbook.load_sheet(
                table.sheet.name,
                header_row=None,
                skip_rows=table.skipped_rows,
                schema_sample_rows=None,
                use_columns=[table.sheet.selected_columns[index].absolute_index],
            )
            if typed_sheet.selected_columns[0].dtype in ("float", "int"):
                exponents = (column.str.len_bytes() - 1).cast(pl.String)
                scientific = column.str.replace(r"\d", "$0.") + "E+" + exponents
                table.rows.replace_column(index, scientific.zip_with(is_long, column))


def _restore_error_cells(table: _SheetTable, archive: zipfile.ZipFile, amount_columns: list[str]) -> None:
    """Set the error cells in `amount_columns` to `#ERROR`.

    fastexcel reads an error such as #DIV/0! as an empty cell, which would be accepted as an amount of zero.
    """
    column_indexes = {
        column.absolute_index: index
        for index, column in enumerate(table.sheet.selected_columns)
        if normalize_header(table.column_names[index]) in map(normalize_header, amount_columns)
    }
    if not column_indexes or "xl/workbook.xml" not in archive.namelist():
        return
    error_rows = defaultdict(list)
    for letters, row in _ERROR_CELL.findall(archive.read(_find_sheet_path(archive, table.sheet.name))):
        column = parse_column_letters(letters)
        if (
            column in column_indexes
            and table.skipped_rows < int(row) <= table.skipped_rows + table.rows.height
        ):
            error_rows[column_indexes[column]].append(int(row) - table.skipped_rows - 1)
    for index, rows in error_rows.items():
        table.rows.replace_column(index, table.rows.to_series(index).scatter(rows, "#ERROR"))


def _find_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    sheet = next(element for element in sheets if element.get("name") == sheet_name)
    relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(
        element.get("Target", "") for element in relationships if element.get("Id") == relationship_id
    )
    return posixpath.join("/xl", target)[1:]
