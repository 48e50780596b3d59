"""Input loading shared by the public functions."""

import os
import warnings
from collections.abc import Callable, Collection
from typing import Any

from stream.analytics.loading import LoadResult, Sources, load_source
from stream.engine.aggregates.table_schema import TableSchema
from stream.events.readers.event_reader import ProgressCallback

WarningCallback = Callable[[str], object]


def load_input(
    source: Sources,
    settings: dict[str, Any],
    progress: ProgressCallback | None,
    on_warning: WarningCallback | None,
    *,
    check_funnels: bool = True,
    omitted_tables: Collection[TableSchema] = (),
) -> LoadResult:
    """Return the result of `load_source`, after passing its warnings to `on_warning` or to `warnings.warn`."""
    loaded = load_source(source, progress=progress, omitted_tables=omitted_tables, **settings)
    for message in loaded.list_warnings(check_funnels):
        (on_warning or _issue_warning)(message)
    return loaded


def _issue_warning(message: str) -> None:
    # Skipping this package's frames attributes the warning to the line that called the public function.
    warnings.warn(message, stacklevel=2, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
