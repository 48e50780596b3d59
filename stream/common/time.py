"""Durations, timestamps and time zones. Internal timestamps are integer microseconds since the Unix epoch."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib import resources
from zoneinfo import ZoneInfo

SECOND_US = 1_000_000
HOUR_US = 3_600 * SECOND_US
DAY_US = 24 * HOUR_US
# Sentinels outside the range of event times. Adding a window to either cannot overflow int64.
MIN_TIME_US = -(2**62)
MAX_TIME_US = 2**62

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)

_ALIASES_BY_UNIT = {
    "weeks": ("w", "week", "weeks"),
    "days": ("d", "day", "days"),
    "hours": ("h", "hr", "hrs", "hour", "hours"),
    "minutes": ("m", "min", "mins", "minute", "minutes"),
    "seconds": ("s", "sec", "secs", "second", "seconds"),
    "milliseconds": ("ms",),
}
_UNIT_BY_ALIAS = {alias: unit for unit, aliases in _ALIASES_BY_UNIT.items() for alias in aliases}
_TERM_PATTERN = r"\s*(\d{1,10}(?:\.\d+)?)\s*([a-z]+)\s*"


def parse_duration(text: str) -> timedelta:
    """Return the sum of the number-and-unit terms in `text`. Raise `ValueError` if it is malformed.

    >>> parse_duration("1d 12h")
    datetime.timedelta(days=1, seconds=43200)
    """
    terms = re.findall(_TERM_PATTERN, text.lower())
    has_unknown_unit = any(alias not in _UNIT_BY_ALIAS for _, alias in terms)
    if has_unknown_unit or not re.fullmatch(f"(?:{_TERM_PATTERN})+", text.lower()):
        raise ValueError(
            f"{text!r} is not a duration; write a number and a unit, such as 30d, 12h, 45m or 10s"
        )
    if re.search(r"\d\s*M(?![A-Za-z])", text):
        raise ValueError(f"{text!r} could be months or minutes; write days as 30d, and minutes as 30m")
    try:
        durations = (timedelta(**{_UNIT_BY_ALIAS[alias]: float(number)}) for number, alias in terms)
        return sum(durations, timedelta())
    except OverflowError:
        raise ValueError(f"the duration {text!r} is out of range") from None


def format_duration(duration: timedelta) -> str:
    """Return `duration` in the largest unit that divides it, in the syntax of `parse_duration`.

    >>> format_duration(timedelta(hours=36))
    '36h'
    """
    for unit in ("days", "hours", "minutes"):
        count, remainder = divmod(duration, timedelta(**{unit: 1}))
        if not remainder:
            return f"{count}{_ALIASES_BY_UNIT[unit][0]}"
    return f"{duration.total_seconds():f}".rstrip("0").rstrip(".") + "s"


def get_current_time_us() -> int:
    return time.time_ns() // 1000


def to_microseconds(value: datetime | timedelta) -> int:
    """Return the length of a duration, or a datetime's offset from the epoch, in microseconds."""
    return (value if isinstance(value, timedelta) else value - EPOCH) // MICROSECOND


def to_datetime(time_us: int) -> datetime:
    return EPOCH + int(time_us) * MICROSECOND


@cache
def load_time_zone(name: str) -> ZoneInfo:
    """Return the IANA time zone `name`, ignoring case. Raise `ValueError` if it is unknown.

    The data comes from the tzdata package, never from the operating system, so that all workers agree.
    """
    package = resources.files("tzdata")
    canonical_names = {zone.lower(): zone for zone in package.joinpath("zones").read_text().split()}
    if (canonical_name := canonical_names.get(name.lower())) is None:
        raise ValueError(f"{name!r} is not a time zone; use a name such as UTC or Europe/Paris")
    with package.joinpath("zoneinfo", canonical_name).open("rb") as file:
        return ZoneInfo.from_file(file, key=canonical_name)
