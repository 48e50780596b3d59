"""Expands a directory or a glob pattern to data files."""

import glob
import gzip
import os
import re
import zlib
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from stream.errors import InputError

# The part files that data platforms write often have no extension. Files with unsupported compression are included, so
# that they cause an error.
_DATA_FILE_NAME = re.compile(
    r"(\.(csv|tsv|txt|json|jsonl|ndjson|parquet|parq|pq|xlsx)|^[^.]*)(\.(gz|zst|bz2|xz|lz4))?$", re.IGNORECASE
)
# A valid file of these formats has at least a header, so one of zero bytes is truncated.
_BINARY_SUFFIXES = (".gz", ".parquet", ".parq", ".pq", ".xlsx")
# Spark writes a gzip file with no content for an empty partition.
_MAX_EMPTY_GZIP_BYTES = 300
# Hidden files, job markers such as _SUCCESS, and spreadsheet lock files.
_IGNORED_PREFIXES = (".", "_", "~$")


def find_data_files(path: str) -> list[str]:
    """Return the sorted, non-empty data files in the directory or glob `path`, or else `[path]`.

    Raise `InputError` if a directory or glob has none, or if a directory cannot be listed.
    """
    if os.path.isdir(path):
        candidates = _list_directory(path)
    elif not os.path.lexists(path) and re.search(r"[*?[]", path):
        candidates = []
        # As in a shell, a pattern that itself starts with an ignored prefix selects such directories.
        explicit_patterns = list(filter(_is_ignored, Path(path).parts[:-1]))
        for match in glob.glob(path, recursive=True):
            if all(
                any(fnmatch(part, pattern) for pattern in explicit_patterns)
                for part in filter(_is_ignored, Path(match).parts)
            ):
                candidates += _list_directory(match) if os.path.isdir(match) else [match]
    else:
        return [path]
    files = sorted({file for file in candidates if _has_data(file)})
    if not files:
        raise InputError(f"there are no CSV, TSV, JSON, Parquet or xlsx files at {path}")
    return files


def _is_ignored(name: str) -> bool:
    is_partition = name.startswith("_") and "=" in name
    return name.startswith(_IGNORED_PREFIXES) and not is_partition


def _has_data(path: str) -> bool:
    """Return False for an empty or special file. An unreadable one counts as data, so that its reader raises."""
    with suppress(OSError, EOFError, zlib.error):
        size = os.path.getsize(path)
        if not size or not os.path.isfile(path):
            return os.path.isfile(path) and path.lower().endswith(_BINARY_SUFFIXES)
        if size <= _MAX_EMPTY_GZIP_BYTES and path.lower().endswith(".gz"):
            return bool(gzip.decompress(Path(path).read_bytes()))
    return True


def _list_directory(directory: str) -> list[str]:
    def raise_input_error(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    paths = []
    for parent, directory_names, file_names in os.walk(
        directory, onerror=raise_input_error, followlinks=True
    ):
        directory_names[:] = [name for name in directory_names if not _is_ignored(name)]
        paths += [
            os.path.join(parent, name)
            for name in file_names
            if _DATA_FILE_NAME.search(name) and not _is_ignored(name)
        ]
    return paths
