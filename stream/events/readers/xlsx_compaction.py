"""Removes the empty rows and columns of sparse worksheets.

fastexcel allocates the whole rectangle that encloses a sheet's cells, which is 550 GB if one of them is XFD1048576.
"""

import io
import re
import zipfile
from bisect import bisect_left
from functools import reduce

from stream.errors import InputError

MAX_UNCOMPRESSED_BYTES = 2 << 30
# A rectangle is acceptable if it has up to this many cells, or up to one for each byte of the sheet's XML.
_MAX_SPARSE_CELLS = 1 << 20
_MAX_COMPACTED_CELLS = 1 << 25
_ANY_COLUMN = re.compile(rb"r=[\"']([A-Z]{1,3})\d")
_LAST_ROW = re.compile(rb".*\sr=[\"'][A-Z]{0,3}(\d{1,10})[\"']", re.DOTALL)
# A `row` or `c` tag, as (text before its reference, column, row, text after its reference).
_REFERENCE = re.compile(rb"(<(?:\w+:)?(?:row|c)\s(?:[^<>]*?\s)?r=[\"'])([A-Z]{0,3})(\d{1,10})([\"'][^<>]*>)")


def compact_workbook(source_name: str, content: bytes) -> tuple[bytes, dict[str, list[int]]]:
    """Return the workbook `content` with its sparse sheets compacted, and their original row numbers by path.

    Raise `InputError` if it is too large to load.
    """
    compacted_sheets, row_numbers = {}, {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(
                f"{source_name} decompresses to over {MAX_UNCOMPRESSED_BYTES >> 30} GB; save it as CSV"
            )
        for path in archive.namelist():
            if re.search(r"worksheets/[^/]+\.xml$", path) and _is_sparse(xml := archive.read(path)):
                compacted_sheets[path], row_numbers[path] = _compact_sheet(source_name, xml)
        if not compacted_sheets:
            return content, {}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as output:
            for path in dict.fromkeys(archive.namelist()):
                output.writestr(path, compacted_sheets.get(path) or archive.read(path))
    return buffer.getvalue(), row_numbers


def parse_column_letters(letters: bytes) -> int:
    """Return the zero-based index of the column `letters`.

    >>> parse_column_letters(b"AB")
    27
    """
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0) - 1


def _format_column_letters(index: int) -> bytes:
    quotient, remainder = divmod(index, 26)
    return (_format_column_letters(quotient - 1) if quotient else b"") + bytes([ord("A") + remainder])


def _is_sparse(xml: bytes) -> bool:
    width = max(map(parse_column_letters, set(_ANY_COLUMN.findall(xml))), default=0) + 1
    # Rows are in ascending order, so the last reference has the greatest number.
    last_row = _LAST_ROW.match(xml, 0, xml.rfind(b"sheetData>"))
    return last_row is not None and width * int(last_row[1]) > max(_MAX_SPARSE_CELLS, len(xml))


def _compact_sheet(source_name: str, xml: bytes) -> tuple[bytes, list[int]]:
    """Return `xml` with consecutive row and column references, and the original number of each row."""
    used_rows, used_letters = set(), set()
    for match in _REFERENCE.finditer(xml):
        if not match[4].endswith(b"/>"):
            used_rows.add(int(match[3]))
            used_letters.add(match[2])
    rows, columns = sorted(used_rows), sorted(map(parse_column_letters, used_letters - {b""}))
    if len(rows) * len(columns) > max(_MAX_COMPACTED_CELLS, len(xml)):
        raise InputError(
            f"{source_name} has a sheet with values scattered over {len(rows):,} rows and {len(columns):,} columns; "
            "delete those outside the table, or save it as CSV"
        )

    def renumber_reference(match: re.Match[bytes]) -> bytes:
        letters = match[2] and _format_column_letters(bisect_left(columns, parse_column_letters(match[2])))
        return b"%b%b%d%b" % (match[1], letters, bisect_left(rows, int(match[3])) + 1, match[4])

    return _REFERENCE.sub(renumber_reference, xml), rows
