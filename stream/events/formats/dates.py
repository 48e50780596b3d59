"""Conversion of the common formats of dates and times to ISO 8601."""

from contextlib import suppress
from datetime import datetime
from typing import Literal

import polars as pl

from stream.common.time import load_time_zone
from stream.common.timezones import get_time_zone_converter

type DateOrder = Literal["day_first", "month_first"]

_ABBREVIATIONS_BY_OFFSET = {
    "Z": "Z UT UTC GMT WET",
    "-10": "HST",
    "-09": "AKST",
    "-08": "PST AKDT",
    "-07": "PDT MST",
    "-06": "MDT",
    "-05": "EST CDT",
    "-04": "EDT",
    "-03": "BRT",
    "+01": "CET MEZ WEST",
    "+02": "CEST MESZ EET SAST",
    "+03": "EEST MSK",
    "+08": "SGT HKT AWST",
    "+09": "JST KST",
    "+10": "AEST",
    "+11": "AEDT",
    "+12": "NZST",
    "+13": "NZDT",
}
# Each of these abbreviates several time zones.
_AMBIGUOUS_ABBREVIATIONS = ("CST", "IST", "BST", "AST")
_COMPACT_DATE = r"\d+[./-]\w+[./-]\d+"
# Applied in order, to give a date, then optionally a time and a zone.
_REWRITES = (
    (r"\s+", " "),
    (r" ?\([^()]*\)$", ""),
    (r"\[([\w/+-]+)\]$", " $1"),
    (r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
    (r"(?i)(\d)(?:st|nd|rd|th)\b(?: of)?", "$1"),
    (r"(?i)\bsept\b", "Sep"),
    (r"(?i) uhr$", ""),
    (r"^(\d\d?)([A-Za-z]{3})(\d{4}|\d\d)\b", "$1 $2 $3"),
    # A time with dots is recognized only after a complete date, since a date may have dots too.
    (rf"^({_COMPACT_DATE},? \d\d?)\.(\d\d)\.(\d\d)", "$1:$2:$3"),
    (rf"^({_COMPACT_DATE},? \d\d?)\.(\d\d)\b", "$1:$2"),
    (r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일] ?", "$1-$2-$3 "),
    (r"^(\d{4})(\d\d)(\d\d) ?(\d\d):?(\d\d):?(\d\d)$", "$1-$2-$3 $4:$5:$6"),
    (r"^([A-Za-z]+ \d\d?) (\d\d?:.*) (\d{4})$", "$1 $3 $2"),  # The year is last in the output of `date`.
    (r"(?i)(\d:\d\d|[ ,]\d\d?) ?([ap])\.?m\b\.?", "$1 ${2}m"),
    (r"(?i) (\d\d?) ([ap]m)\b", " $1:00 $2"),
)
_DATE_TIME = (
    r"(?i)^(?<date>[a-z0-9]+[ ,./-]+[a-z0-9]+[ ,./-]+[0-9]+) ?"
    r"(?:(?:T|:|,? (?:at |[-@] )?)(?<hour>[0-9]{1,2})(?<after_hour>:\d\d(?::\d\d(?:[.,]\d+)?)?)(?: (?<meridiem>[ap])m)?"
    r"(?: ?(?:GMT|UTC)?(?<sign>[+-])(?<offset_hour>\d\d?):?(?<offset_minute>\d\d)?)?(?: ?(?<zone>[a-z][\w/+-]*))?)?$"
)


def classify_dates(texts: pl.Series) -> pl.DataFrame:
    """Return for each of `texts` the `DateOrder` that it proves, or null, and whether it `is_ambiguous`."""
    day_first, month_first = pl.col("day_first"), pl.col("month_first")
    return _split_timestamps(texts).select(
        order=pl.when(day_first.is_not_null() & month_first.is_null())
        .then(pl.lit("day_first"))
        .when(month_first.is_not_null() & day_first.is_null())
        .then(pl.lit("month_first")),
        is_ambiguous=(day_first != month_first).fill_null(False),
    )


def parse_timestamps(texts: pl.Series, order: DateOrder | None = None, zone: str = "UTC") -> pl.DataFrame:
    """Return each of `texts` as an ISO 8601 or epoch `timestamp`, or null, and whether it `is_ambiguous`.

    `order` decides the dates that are valid in both orders, and `zone` the abbreviations that it uses.

    >>> parse_timestamps(pl.Series(["Jan 5, 2026, 2:00 PM PST", "01/02/2026"])).rows()
    [('2026-01-05T14:00-08', False), (None, True)]
    """
    parts = _split_timestamps(texts)
    offsets = _list_offsets(zone)
    abbreviation = pl.col("zone").str.to_uppercase()
    hour, meridiem = pl.col("hour").cast(pl.Int16), pl.col("meridiem").str.to_lowercase()
    hour = pl.when(meridiem.is_null()).then(hour).when(hour <= 12).then(hour % 12 + 12 * (meridiem == "p"))
    offset = pl.coalesce(
        pl.col("sign") + pl.col("offset_hour").str.zfill(2) + pl.col("offset_minute").fill_null(""),
        abbreviation.replace_strict(offsets, default=None, return_dtype=pl.String),
        pl.when(abbreviation.is_null()).then(pl.lit("")),
    )
    has_two_readings = (pl.col("day_first") != pl.col("month_first")).fill_null(False) & pl.lit(order is None)
    has_two_readings &= ~pl.col("is_dotted")  # The locales that write 01.02.2026 put the day first.
    date = pl.when(~has_two_readings).then(
        pl.coalesce("date", order or "day_first", "day_first", "month_first")
    )
    time = "T" + hour.cast(pl.String).str.zfill(2) + pl.col("after_hour")
    parts = parts.select(
        "zone",
        local=date.cast(pl.String) + pl.when(pl.col("hour").is_null()).then(pl.lit("")).otherwise(time),
        offset=offset,
        is_ambiguous=has_two_readings | (offset.is_null() & abbreviation.is_in(_AMBIGUOUS_ABBREVIATIONS)),
    )
    timestamp = pl.coalesce(
        pl.col("local") + pl.col("offset"), _convert_named_zones(parts), _convert_epoch_times(texts)
    )
    return parts.select(timestamp=timestamp, is_ambiguous=pl.col("is_ambiguous").fill_null(False))


def _split_timestamps(texts: pl.Series) -> pl.DataFrame:
    """Return the groups of `_DATE_TIME`. `date` is null if it is numeric and so has a column for each order."""
    text = pl.col("text")
    for pattern, replacement in _REWRITES:
        text = text.str.replace_all(pattern, replacement)
    parts = pl.DataFrame({"text": texts}).select(text.str.extract_groups(_DATE_TIME).struct.unnest())
    # `26-01-05` could start with its year, so a two-digit year requires another separator or a month's name.
    date = (
        pl.col("date")
        .str.replace(r"^(.*[A-Za-z].*[ ,./-]|.*[./])([0-6]\d)$", "${1}20$2")
        .str.replace(r"^(.*[A-Za-z].*[ ,./-]|.*[./])([7-9]\d)$", "${1}19$2")
    )
    has_year_first = pl.col("date").str.contains(r"^\d{4}\D")
    parts = parts.with_columns(
        is_dotted=pl.col("date").str.contains(r"^\d+\. ?\d+\."),
        year_first=pl.when(has_year_first).then(pl.col("date").str.replace_all(r"[ ,./-]+", " ")),
        year_last=pl.when(~has_year_first & date.str.contains(r"\D\d{4}$")).then(
            date.str.replace_all(r"[ ,./-]+", " ")
        ),
    )

    def parse_date(date_format: str) -> pl.Expr:
        column = "year_first" if date_format.startswith("%Y") else "year_last"
        return pl.col(column).str.to_date(date_format, strict=False)

    return parts.with_columns(
        date=pl.coalesce(map(parse_date, ("%Y %m %d", "%Y %B %d", "%d %B %Y", "%B %d %Y"))),
        day_first=parse_date("%d %m %Y"),
        month_first=parse_date("%m %d %Y"),
    )


def _list_offsets(zone: str) -> dict[str, str]:
    """Return the UTC offset of each unambiguous abbreviation, and of those that `zone` uses."""
    offsets = {name: offset for offset, names in _ABBREVIATIONS_BY_OFFSET.items() for name in names.split()}
    seasons = (datetime(2025, month, 1, tzinfo=load_time_zone(zone)) for month in (1, 7))
    return offsets | {f"{time:%Z}": f"{time:%z}" for time in seasons}


def _convert_named_zones(parts: pl.DataFrame) -> pl.Series:
    """Return the times that have an IANA zone name and no offset in UTC, and null for the others."""
    results = pl.repeat(None, parts.height, dtype=pl.String, eager=True)
    named = parts.with_row_index().filter(pl.col("offset").is_null(), pl.col("zone").str.contains("/"))
    local = pl.col("local").str.replace(r"T(\d\d:\d\d)$", "T$1:00").str.replace(",", ".")
    named = named.with_columns(local.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False))
    for (zone,), rows in named.drop_nulls("local").group_by("zone"):
        with suppress(ValueError):
            times_us = get_time_zone_converter(zone).to_utc(rows["local"].dt.epoch("us").to_numpy())
            times = pl.Series(times_us).cast(pl.Datetime("us"))
            results = results.scatter(rows["index"], times.dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ"))
    return results


def _convert_epoch_times(texts: pl.Series) -> pl.Series:
    """Return epoch nanoseconds as microseconds, .NET's `/Date(...)/` as milliseconds, and null for other text."""
    text = pl.lit(texts)
    rounded_ns = text.str.extract(r"^([1-9](?:\.[0-9]+)?[eE]\+?)18$") + "15"
    dotnet_ms = text.str.extract(r"^/Date\(([0-9]{12,13})(?:[+-][0-9]{4})?\)/$")
    return pl.select(
        pl.coalesce(text.str.extract(r"^([1-9][0-9]{15})[0-9]{3}$"), rounded_ns, dotnet_ms)
    ).to_series()
