"""The progress bar, the rejects file and the warnings of the commands that read events.

@add_setting_flags(COLUMN_FLAGS, FUNNEL_FLAGS, CASSANDRA_FLAGS)
def run_example(files: FilesArgument = None, as_of: AsOfOption = None, *, overrides: Overrides) -> None:
    with open_api_arguments(files, overrides, as_of) as arguments:
        print_json(stream.report(**arguments))
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stream.cli.options import Overrides
from stream.cli.output import print_warning
from stream.cli.process_setup import tune_allocator
from stream.errors import SettingError
from stream.events.readers.file_discovery import find_data_files

if TYPE_CHECKING:
    from stream.analytics.loading import RejectCallback
    from stream.events.readers.event_reader import RejectedRecord

_PROGRESS_BAR_DELAY_S = 0.5


@contextmanager
def open_api_arguments(
    files: list[str] | None, overrides: Overrides, as_of: str | None = None, rejects_path: Path | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments that a function of `stream.api` needs to read `files`, or stored aggregates.

    The callbacks among them draw the progress bar, write to `rejects_path` and print the warnings.
    """
    if files and "cassandra" in overrides:
        raise SettingError("give files or --cassandra, not both")
    if rejects_path and not files:
        raise SettingError("--rejects is for files; the workers write rejected records to dead-letters")
    tune_allocator()
    with open_rejects_file(rejects_path, files or []) as on_reject, show_progress_bar("Reading") as progress:
        yield {
            "source": files or None,
            "as_of": as_of,
            "progress": progress,
            "on_reject": on_reject,
            "on_warning": print_warning,
            **overrides,
        }


def validate_output_path(flag: str, path: Path, inputs: list[str]) -> None:
    """Raise `SettingError` if `path`, the value of `flag`, is one of the files that `inputs` expand to."""
    input_files = (Path(file) for pattern in inputs for file in find_data_files(pattern))
    if path.exists() and any(file.exists() and path.samefile(file) for file in input_files):
        raise SettingError(f"{flag} would overwrite the input {path}; name another file")


@contextmanager
def open_rejects_file(path: Path | None, inputs: list[str]) -> Iterator[RejectCallback | None]:
    """Yield a function that writes one rejected record to `path`, or None if `path` is None."""
    if path is None:
        yield None
        return
    validate_output_path("--rejects", path, inputs)
    with path.open("w", encoding="utf-8") as file:

        def write_reject(reject: RejectedRecord) -> None:
            text = reject.text.decode(errors="backslashreplace")
            print(json.dumps({"origin": reject.origin, "reason": reject.reason, "record": text}), file=file)

        yield write_reject


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the completed fraction. The bar appears on a terminal only, after a delay."""
    start_s = time.monotonic()
    bar = None
    with ExitStack() as stack:

        def update_bar(fraction: float) -> None:
            nonlocal bar
            if bar is None and sys.stderr.isatty() and time.monotonic() - start_s > _PROGRESS_BAR_DELAY_S:
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                bar.add_task(label, total=1)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=fraction)

        yield update_bar
