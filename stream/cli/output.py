"""Command output: results on stdout, warnings and errors on stderr, and control characters escaped in both."""

import io
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

# Control characters, line separators and bidirectional overrides.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_UNIT_SECONDS = (("d", 86_400), ("h", 3_600), ("min", 60))


def escape_unprintable(text: str) -> str:
    r"""Return `text` with escapes for the characters that could control a terminal.

    >>> print(escape_unprintable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def print_warning(message: str) -> None:
    print(f"warning: {escape_unprintable(message)}", file=sys.stderr)


def print_error(message: str) -> None:
    print(f"error: {escape_unprintable(message)}", file=sys.stderr)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_unprintable(line))


def print_json(result: object) -> None:
    import msgspec

    from stream.common.json import to_json

    sys.stdout.buffer.write(msgspec.json.format(to_json(result)) + b"\n")
    sys.stdout.flush()


def create_console() -> Console:
    """Return a console with markup disabled, so a name such as `[red]` prints literally. Style with `Text`."""
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(markup=False, emoji=False, highlight=False)


def format_seconds(seconds: float | None) -> str:
    """Return `seconds` rounded in the largest unit that fits, or "-" for None.

    >>> format_seconds(129_600), format_seconds(42)
    ('1.5 d', '42 s')
    """
    if seconds is None:
        return "-"
    for unit, unit_seconds in _UNIT_SECONDS:
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.3g} s"


def format_share(count: float, total: float) -> str:
    """Return `count / total` as a percentage, or "-" if `total` is zero."""
    return f"{count / total:.1%}" if total else "-"
