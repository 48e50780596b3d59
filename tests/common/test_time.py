"""Durations, timestamps and time zones."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.common.time import format_duration, load_time_zone, parse_duration, to_datetime, to_microseconds
from stream.common.timezones import get_time_zone_converter


@pytest.mark.parametrize(("text", "seconds"), [("30d", 2_592_000), ("1H 30 min", 5_400), ("1.5s", 1.5)])
def test_parse_duration_accepts_amounts_with_units(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "30", "d", "-1d", "3 months", "1d!", "999999999w"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@given(st.timedeltas(timedelta(microseconds=1), timedelta(days=36_500)))
def test_duration_round_trips_through_text(duration):
    assert parse_duration(format_duration(duration)) == duration


@given(st.datetimes(timezones=st.just(UTC)))
def test_datetime_round_trips_through_microseconds(time):
    assert to_datetime(to_microseconds(time)) == time


def test_load_time_zone_ignores_case_and_rejects_paths():
    assert load_time_zone("europe/paris").key == "Europe/Paris"
    with pytest.raises(ValueError, match="time zone"):
        load_time_zone("../zones")


@pytest.mark.parametrize("name", ["UTC", "Etc/GMT+5", "Europe/Paris", "Australia/Lord_Howe", "Pacific/Apia"])
def test_time_zone_converter_matches_zoneinfo(name):
    """In 2011 the last three zones changed their UTC offset, and Apia skipped a day."""
    zone, converter = load_time_zone(name), get_time_zone_converter(name)
    half_hours = [datetime(2011, 1, 1, tzinfo=UTC) + timedelta(minutes=30 * i) for i in range(48 * 366)]
    times = half_hours + [time - timedelta(microseconds=1) for time in half_hours]
    times_us = np.array([to_microseconds(time) for time in times])
    expected_local_us = [to_microseconds(time.astimezone(zone).replace(tzinfo=UTC)) for time in times]
    expected_utc_us = [to_microseconds(time.replace(tzinfo=zone)) for time in times]
    assert converter.to_local(times_us).tolist() == expected_local_us
    assert converter.to_utc(times_us).tolist() == expected_utc_us
