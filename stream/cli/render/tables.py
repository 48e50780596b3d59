"""Table and text elements that the renderers share."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table
from rich.text import Text

from stream.cli.output import escape_unprintable

if TYPE_CHECKING:
    from stream.models.intervals import Interval

MAX_ROWS = 15
MODEL_FLAG_MESSAGES = {
    "drift": "caution: a step's recent rate differs from its past",
    "stale_fit": "caution: the latest refit failed its check, so the waits are older",
    "short_history": "caution: the events span less than one window",
}

NumberFormatter = Callable[[float], str]


def create_table(text_headers: list[str | Text], number_headers: list[str | Text]) -> Table:
    """Return an empty table. In a narrow terminal its cells wrap, so a number is never truncated."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in text_headers:
        table.add_column(header, overflow="fold")
    for header in number_headers:
        table.add_column(header, justify="right", overflow="fold")
    return table


def render_name(name: str, max_width: int) -> Text:
    """Return `name`, escaped and truncated to `max_width` terminal columns."""
    text = Text(escape_unprintable(name))
    text.truncate(max_width, overflow="ellipsis")
    return text


def render_interval(
    interval: Interval | None, format_number: NumberFormatter = "{:,.0f}".format, separator: str = " "
) -> Text:
    """Return the expected value of `interval`, then `separator` and its bounds."""
    if interval is None:
        return Text("-")
    bounds = f"{separator}({format_number(interval.low)} to {format_number(interval.high)})"
    return Text.assemble(format_number(interval.expected), (bounds, "dim"))


def render_model_flags(flags: Iterable[str]) -> Iterator[Text]:
    return (Text(MODEL_FLAG_MESSAGES[flag], "yellow") for flag in flags)


def render_omitted_counts(**counts: int) -> Iterator[Text]:
    """Yield a footer that lists the positive `counts`, if there are any. Each keyword is a plural noun."""
    phrases = [
        f"{count:,} more {noun if count > 1 else noun[:-1]}" for noun, count in counts.items() if count > 0
    ]
    if phrases:
        yield Text(f"Not shown: {' and '.join(phrases)}. --json lists them all.", "dim")
