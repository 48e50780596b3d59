"""The chunk that the reader of every format yields, and helpers for the headers of tables."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.events.field_table import FieldTable, normalize_header
from stream.events.validation.pipeline import ValidationPipeline

# The maximum number of lines, such as a report's title, before a table's header.
MAX_PREAMBLE_LINES = 50


@dataclass(frozen=True)
class SourceChunk:
    """Consecutive records of one source, parsed but not yet validated."""

    pipeline: ValidationPipeline
    fields: FieldTable
    location_unit: str  # The unit of `locations`, such as "line" or "row".
    locations: Ints  # Each record's one-based position in the source.
    fraction_done: float
    # Returns the original text of the record at an index.
    get_record_text: Callable[[int], bytes]
    # Returns each record's fields, except the named ones, as JSON members that each follow a comma.
    extract_members: Callable[[Collection[str]], StringArray]
    # Returns whether the source has the named column of `pipeline.layout`.
    has_column: Callable[[str], bool]
    # Returns the source's column names, for error messages.
    get_column_names: Callable[[], Sequence[str]]
    # Returns whether the named column has objects or arrays that the scanner has already parsed.
    has_nested_values: Callable[[str], bool] = lambda _: False
    is_table: bool = True  # Whether every chunk of the source has the same columns.
    is_spreadsheet: bool = False
    separator: str = ""  # The field separator of a CSV file.

    def may_contain_json(self, name: str) -> bool:
        """Return whether the column `name` exists and could contain JSON text that is not yet parsed."""
        return self.has_column(name) and (self.is_table or not self.has_nested_values(name))


def score_header(column_names: Sequence[str], known_headers: set[str]) -> tuple[int, int]:
    """Return a sort key for a candidate header row: its number of `known_headers`, or else of non-empty names."""
    known_count = len(known_headers.intersection(map(normalize_header, column_names)))
    return (known_count, 0) if known_count > 1 else (0, sum(map(bool, column_names)))


def find_other_columns(column_names: Sequence[str], excluded_names: Collection[str]) -> dict[str, int]:
    """Return the index of each non-empty name in `column_names` that matches none of `excluded_names`."""
    excluded = set(map(normalize_header, excluded_names))
    # The worker's JSON scanner folds the case of ASCII letters only, so other names are folded here.
    return {
        name if name.isascii() else name.casefold(): index
        for index, name in enumerate(column_names)
        if name and normalize_header(name) not in excluded
    }
