"""A range of local dates, which filters funnel entries by entry date and clicks by click date."""

from dataclasses import dataclass
from datetime import date
from typing import Self

import polars as pl

from stream.common.time import EPOCH
from stream.errors import SettingError


@dataclass(frozen=True)
class DateRange:
    """The dates from `first` to `last`, inclusive. None is an open bound."""

    first: date | None = None
    last: date | None = None

    @classmethod
    def parse(cls, first: str | date | None, last: str | date | None) -> Self:
        """Return the range of two ISO dates. Raise `SettingError` if one is invalid or `last` precedes `first`."""
        date_range = cls(_parse_date(first), _parse_date(last))
        if date_range.first and date_range.last and date_range.first > date_range.last:
            raise SettingError(f"the range from {first} to {last} ends before it starts; swap the two days")
        return date_range

    @property
    def epoch_days(self) -> tuple[int, int]:
        """Both bounds, as days since 1970-01-01."""
        return ((self.first or date.min) - EPOCH.date()).days, ((self.last or date.max) - EPOCH.date()).days

    def filter_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `frame` whose `day` column is in this range."""
        return frame.filter(pl.col("day").is_between(*self.epoch_days))


ALL_DATES = DateRange()


def _parse_date(value: str | date | None) -> date | None:
    try:
        return None if value is None else date.fromisoformat(str(value))
    except ValueError:
        raise SettingError(f"{str(value)!r} is not a day; write it as 2026-01-31") from None
