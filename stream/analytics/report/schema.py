"""The result types of a report. Their field names are the keys of its JSON form."""

from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Literal

import msgspec

from stream.common.json import to_json
from stream.config.field_types import Money
from stream.config.funnel import CountMode
from stream.events.validation.field_errors import FieldError

TrendInterval = Literal["hour", "day", "week", "month"]


@dataclass(frozen=True)
class EventCounts:
    read: int
    duplicate: int
    rejected: int
    filtered: int


@dataclass(frozen=True)
class StepCount:
    name: str
    reached: int


@dataclass(frozen=True)
class StepRevenue:
    """The purchases that matched a step. `position` is one-based."""

    position: int
    step: str
    purchases: int
    # None if the purchases are in several currencies.
    revenue: Money | None
    revenue_by_currency: dict[str, Money]


@dataclass(frozen=True)
class NextEvent:
    name: str
    count: int


@dataclass(frozen=True)
class DropOff:
    """The entries lost after a step, by their next event. `nothing` counts those with no next event."""

    position: int
    step: str
    lost: int
    # In descending order of count.
    next: tuple[NextEvent, ...]
    nothing: int


@dataclass(frozen=True)
class TimeToConvert:
    """Durations in seconds, or None if no entry converted."""

    mean: float | None = None
    median: float | None = None
    p90: float | None = None


@dataclass(frozen=True)
class ForecastSummary:
    """The expected number of pending entries that will convert, with a 90% interval."""

    expected: float
    low: float
    high: float
    # Model warnings, such as `drift`.
    flags: tuple[str, ...]


@dataclass(frozen=True)
class FunnelCounts:
    """Every entry is converted, pending or lost. A lost entry has exited or timed out."""

    steps: tuple[StepCount, ...]
    converted: int
    pending: int
    lost: int
    exited: int
    timed_out: int
    exits: dict[str, int]
    time_to_convert_s: TimeToConvert
    # One item for each step that a purchase can match.
    revenue: tuple[StepRevenue, ...]

    @property
    def entered(self) -> int:
        return self.steps[0].reached


@dataclass(frozen=True)
class Period:
    """The entries of one hour, day, week or month, with their current outcomes."""

    # In the configured time zone.
    start: datetime
    # One count for each step.
    reached: tuple[int, ...]
    entered: int
    converted: int
    pending: int
    lost: int
    # `converted / entered`, or None if there are no entries.
    rate: float | None


@dataclass(frozen=True)
class Trend:
    every: TrendInterval
    count: CountMode
    periods: tuple[Period, ...]


@dataclass(frozen=True)
class _SegmentHeader:
    values: dict[str, str]


@dataclass(frozen=True)
class _FunnelHeader:
    name: str
    count: CountMode
    window_s: float
    # Descriptions, such as `in strict order`.
    options: tuple[str, ...]
    # One-based positions.
    optional_steps: tuple[int, ...]


# A dataclass lists the fields of its last base first, so in JSON the header precedes the counts.
@dataclass(frozen=True)
class Segment(FunnelCounts, _SegmentHeader):
    pass


@dataclass(frozen=True)
class FunnelReport(FunnelCounts, _FunnelHeader):
    forecast: ForecastSummary | None
    # The funnel option that prevents a forecast, such as `optional steps`.
    unmodelled: str | None
    drop_offs: tuple[DropOff, ...]
    segments: tuple[Segment, ...]
    # None unless a trend was requested.
    trend: Trend | None = None


@dataclass(frozen=True)
class AdResult:
    """One ad's sales of one product. `clicks` is the ad's total, repeated for each of its products."""

    company: str
    ad: str
    product: str
    clicks: int
    conversions: int
    purchases: int
    # None if the purchases are in several currencies.
    revenue: Money | None
    revenue_by_currency: dict[str, Money]
    # Conversions per click, with a 90% interval. None for purchases with no click.
    rate: float | None
    rate_low: float | None
    rate_high: float | None


@dataclass(frozen=True)
class Report:
    # None before the first event.
    as_of: datetime | None
    zone: str
    from_day: date | None
    to_day: date | None
    events: EventCounts
    funnels: tuple[FunnelReport, ...]
    ads: tuple[AdResult, ...]
    # The invalid optional fields of accepted events, which count with those fields missing.
    field_errors: tuple[FieldError, ...] = ()
    # Messages about funnel entries with outlying timestamps.
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `json.loads` would parse the output of `funnelstream report --json`."""
        document: dict[str, Any] = msgspec.json.decode(to_json(self))
        return document
