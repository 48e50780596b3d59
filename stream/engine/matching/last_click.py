"""The last-click rule, shared by ad credit, attribution paths and segments.

A click is eligible for an event if it is by the same person, at most the lookback before the event, and not for a
different company. A click at the event's own timestamp counts as being before it. Of a visit (see `visits.py`) and a
click at one timestamp, the click is the later touch.
"""

import numpy as np

from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.state.attribute_sets import AD_CLICK, AttributeSets
from stream.engine.state.timelines import Timelines, find_instant_end

NO_CLICK = -1


def find_last_clicks(
    timelines: Timelines, attribute_sets: AttributeSets, lookback_us: int, *, match_company: bool
) -> Ints:
    """Return the timeline row of the last eligible click for each timeline row, or `NO_CLICK`.

    If `match_company` is false, clicks for any company are eligible.
    """
    set_ids = timelines.rows["attribute_set_id"]
    if match_company:
        companies = attribute_sets.get_string_ids("company")[set_ids]
    else:
        companies = np.full(len(set_ids), EMPTY_STRING_ID)
    return _find_last_rows(timelines, attribute_sets.event_types[set_ids] == AD_CLICK, companies, lookback_us)


def find_last_touches(timelines: Timelines, is_visit: Array, last_clicks: Ints, lookback_us: int) -> Ints:
    """Return `last_clicks`, with the row of the last visit within `lookback_us` wherever that visit is later."""
    times_us = timelines.rows["time_us"]
    if not is_visit.any():
        return last_clicks
    visits = _find_last_rows(timelines, is_visit, np.full(len(is_visit), EMPTY_STRING_ID), lookback_us)
    is_later = (visits != NO_CLICK) & ((last_clicks == NO_CLICK) | (times_us[visits] > times_us[last_clicks]))
    return np.where(is_later, visits, last_clicks)


def _find_last_rows(timelines: Timelines, is_click: Array, companies: Ints, lookback_us: int) -> Ints:
    clicks_by_company = np.full(companies.max(initial=EMPTY_STRING_ID) + 1, NO_CLICK)
    last_clicks = np.empty(len(is_click), np.int64)
    _fill_last_clicks(
        timelines.rows, timelines.bounds, is_click, companies, lookback_us, clicks_by_company, last_clicks
    )
    return last_clicks


@subkernel
def is_within_lookback(click_time_us: int, event_time_us: int, lookback_us: int) -> bool:
    return event_time_us <= click_time_us + lookback_us


@subkernel
def is_company_compatible(click_company: int, event_company: int) -> bool:
    return click_company == event_company or EMPTY_STRING_ID in (click_company, event_company)


@kernel
def _fill_last_clicks(
    rows: Array,
    bounds: Ints,
    is_click: Array,
    companies: Ints,
    lookback_us: int,
    clicks_by_company: Ints,
    last_clicks: Ints,
) -> None:
    for person in range(len(bounds) - 1):
        latest_click, end = NO_CLICK, bounds[person]
        while end < bounds[person + 1]:
            start, end = end, find_instant_end(rows, end, bounds[person + 1])
            for index in range(start, end):
                if is_click[index]:
                    latest_click = clicks_by_company[companies[index]] = index
            for index in range(start, end):
                click = latest_click
                if click != NO_CLICK and not is_company_compatible(companies[click], companies[index]):
                    click = max(clicks_by_company[companies[index]], clicks_by_company[EMPTY_STRING_ID])
                # `clicks_by_company` is never reset, so a row before `bounds[person]` is another person's click.
                is_eligible = click >= bounds[person] and is_within_lookback(
                    rows[click].time_us, rows[index].time_us, lookback_us
                )
                last_clicks[index] = click if is_eligible else NO_CLICK
