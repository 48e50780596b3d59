"""The columns that a file takes from the Hive partition directories, `name=value`, in its path."""

from collections.abc import Sequence
from pathlib import PurePath
from urllib.parse import unquote

from stream.events.field_table import normalize_header

# Hive and Spark write the first for a null, and DuckDB either.
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def find_partition_values(path: str, file_columns: Sequence[str]) -> dict[str, str]:
    """Return the value of each partition directory in `path` whose name is not in `file_columns`. A null is empty.

    >>> find_partition_values("day=1/city=S%C3%A3o Paulo/os=__HIVE_DEFAULT_PARTITION__/part-0.csv", ["Day"])
    {'city': 'São Paulo', 'os': ''}
    """
    pairs = (directory.partition("=") for directory in PurePath(path).parent.parts)
    return {
        unquote(name): "" if value in _NULL_PARTITIONS else unquote(value)
        for name, separator, value in pairs
        if name and separator and normalize_header(unquote(name)) not in map(normalize_header, file_columns)
    }
