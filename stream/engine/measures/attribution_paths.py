"""Aggregate converting and non-converting paths for attribution.

An order's path is the clicks and visits that are eligible for any of its lines (see `matching/last_click.py`). Those
in no order's path form non-converting paths, which are split at gaps longer than the lookback. Paths do not depend
on the as-of time. Below, a visit is treated as a click.
"""

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from stream.columnar.string_function_cache import StringFunctionCache, find_first_of
from stream.common.time import to_microseconds
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID, MILLION, TableSchema
from stream.engine.delta import Delta
from stream.engine.matching.last_click import NO_CLICK
from stream.engine.matching.visits import mark_visits
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.measures.path_facts import (
    AMOUNT,
    ATTRIBUTE_SET,
    BUCKET,
    BUCKET_COUNT,
    CHANNEL,
    IS_CONVERSION,
    IS_LAST_TOUCH,
    LENGTH,
    MAX_TOUCHES,
    NO_PURCHASE,
    PERSON,
    SHARE,
    TIME,
    TOUCHES,
    CompanyIndex,
    OrderLines,
    list_paths,
)
from stream.engine.state import refunds
from stream.engine.state.attribute_sets import AD_CLICK, PURCHASE, AttributeSets
from stream.engine.state.timelines import Timelines

TOUCH_KEYS = tuple(f"touch_{index}" for index in range(MAX_TOUCHES))
PATHS = TableSchema(
    "paths",
    keys=("bucket", "length", *TOUCH_KEYS, "currency"),
    sums=("conversions", "nulls", "whole", "millionths"),
    string_keys=(*TOUCH_KEYS, "currency"),
    bucket_width=1,
)
# `shares` is in millionths of a conversion.
TIME_DECAY_CREDIT = TableSchema(
    "decayed",
    keys=("bucket", "channel", "currency"),
    sums=("shares", "whole", "millionths"),
    string_keys=("channel", "currency"),
    bucket_width=BUCKET_COUNT,
)
# `conversions` counts the clicks that were the last touch of an order. The amount is the cost of the clicks.
LANDING_PAGES = TableSchema(
    "landings",
    keys=("bucket", "landing_page", "channel", "currency"),
    sums=("clicks", "conversions", "whole", "millionths"),
    string_keys=("landing_page", "channel", "currency"),
    bucket_width=1,
)


class AttributionPathMeasure(Measure):
    tables = (PATHS, TIME_DECAY_CREDIT, LANDING_PAGES)

    def __init__(self, rules: Rules, attribute_sets: AttributeSets, dictionary: StringDictionary) -> None:
        super().__init__(rules, attribute_sets, dictionary)
        self._hash_strings = StringFunctionCache(dictionary, StringArray.compute_hashes)
        # A query string often contains a click id, which would create one group per click.
        self._strip_queries = StringFunctionCache(
            dictionary, lambda urls: dictionary.intern_strings(urls._replace(ends=find_first_of(urls, b"?#")))
        )

    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return the facts of clicks, paths and time-decay shares, and the path facts of unmatched refunds."""
        rows, orders = matches.timelines.rows, matches.orders
        event_types = self.attribute_sets.event_types[rows["attribute_set_id"]]
        clicks = self._list_clicks(matches.timelines, event_types == AD_CLICK)
        lines = np.flatnonzero(event_types == PURCHASE)
        paths = np.empty((len(clicks) + len(lines), TOUCHES + MAX_TOUCHES), np.int64)
        shares = np.empty((len(lines) * MAX_TOUCHES, SHARE + 1), np.int64)
        refund_paths = _build_refund_paths(orders.get_unmatched_refunds())
        if not len(paths):
            return [clicks, paths, shares, refund_paths]
        companies, line_rows = self.attribute_sets.get_string_ids("company"), rows.take(lines)
        click_companies, line_companies = (
            companies[clicks[:, ATTRIBUTE_SET]],
            companies[line_rows["attribute_set_id"]],
        )
        currency_set_ids = orders.currency_set_ids[lines].astype(np.int64)
        order_lines = OrderLines(
            people=matches.timelines.find_people(lines),
            rows=line_rows,
            order_bounds=np.append(np.flatnonzero(~orders.is_continuation[lines]), len(lines)),
            companies=line_companies,
            currency_set_ids=currency_set_ids,
            currencies=self.attribute_sets.get_string_ids("currency")[currency_set_ids],
        )
        max_company = max(
            click_companies.max(initial=EMPTY_STRING_ID), line_companies.max(initial=EMPTY_STRING_ID)
        )
        company_index = CompanyIndex(
            companies=click_companies,
            latest_clicks=np.full(max_company + 1, NO_CLICK),
            previous_clicks=np.empty(len(clicks), np.int64),
            cursors=np.empty(len(lines) + 1, np.int64),
        )
        path_count, share_count = list_paths(
            order_lines,
            company_index,
            self._hash_strings(clicks[:, CHANNEL].copy()),
            to_microseconds(self.rules.lookback),
            to_microseconds(self.rules.half_life),
            np.zeros(len(clicks), np.bool_),
            np.empty(len(clicks), np.int64),
            clicks,
            paths,
            shares,
        )
        return [clicks, paths[:path_count], shares[:share_count], refund_paths]

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        (clicks, click_signs), path_delta, (shares, share_signs), refund_delta = fact_deltas
        if len(clicks):
            get_string_ids, click_sets = self.attribute_sets.get_string_ids, clicks[:, ATTRIBUTE_SET]
            pages = self._strip_queries(get_string_ids(self.rules.landing_page)[click_sets])
            aggregates.add_facts(
                LANDING_PAGES,
                "",
                click_signs,
                bucket=self._hash_strings(pages) & (BUCKET_COUNT - 1),
                landing_page=pages,
                channel=clicks[:, CHANNEL],
                clicks=1,
                conversions=clicks[:, IS_LAST_TOUCH],
                **self._get_amount_columns(clicks),
            )
        for paths, path_signs in (delta for delta in (path_delta, refund_delta) if len(delta.signs)):
            aggregates.add_facts(
                PATHS,
                "",
                path_signs,
                bucket=paths[:, BUCKET],
                length=paths[:, LENGTH],
                **dict(zip(TOUCH_KEYS, paths[:, TOUCHES:].T, strict=True)),
                conversions=paths[:, IS_CONVERSION],
                nulls=paths[:, ATTRIBUTE_SET] == NO_PURCHASE,
                **self._get_amount_columns(paths),
            )
        if len(shares):
            aggregates.add_facts(
                TIME_DECAY_CREDIT,
                "",
                share_signs,
                bucket=0,
                channel=shares[:, CHANNEL],
                shares=shares[:, SHARE],
                **self._get_amount_columns(shares),
            )

    def _list_clicks(self, timelines: Timelines, is_click: Array) -> Ints:
        """Return a fact for each click and visit, sorted by person and time, with IS_LAST_TOUCH unset."""
        is_visit, get_string_ids = (
            mark_visits(timelines, self.attribute_sets),
            self.attribute_sets.get_string_ids,
        )
        indexes = np.flatnonzero(is_click | is_visit)
        people = timelines.find_people(indexes)
        if is_visit.any():
            indexes = indexes[np.lexsort((is_click[indexes], timelines.rows["time_us"][indexes], people))]
        rows = timelines.rows.take(indexes)
        set_ids = rows["attribute_set_id"]
        channels = get_string_ids(self.rules.attribute_by)[set_ids]
        # A visit has no ad or campaign, so its channel stands for them.
        is_unnamed_visit = is_visit[indexes] & (channels == EMPTY_STRING_ID)
        channels[is_unnamed_visit] = get_string_ids("channel")[set_ids[is_unnamed_visit]]
        return np.column_stack(
            [people, rows["time_us"], set_ids, rows["amount"], channels, np.zeros_like(people)]
        )

    def _get_amount_columns(self, fact_rows: Ints) -> dict[str, Ints]:
        set_ids, units = fact_rows[:, ATTRIBUTE_SET], fact_rows[:, AMOUNT] // MILLION
        currencies = self.attribute_sets.get_string_ids("currency")[set_ids]
        return {
            "currency": np.where(set_ids == NO_PURCHASE, EMPTY_STRING_ID, currencies),
            "whole": units,
            "millionths": fact_rows[:, AMOUNT] - units * MILLION,
        }


def _build_refund_paths(unmatched_refunds: Ints) -> Ints:
    """Return an empty path with no conversion for each of `unmatched_refunds`."""
    paths = np.zeros((len(unmatched_refunds), TOUCHES + MAX_TOUCHES), np.int64)
    paths[:, [PERSON, TIME, ATTRIBUTE_SET, AMOUNT]] = unmatched_refunds[
        :, [refunds.PERSON, refunds.TIME, refunds.ATTRIBUTE_SET, refunds.AMOUNT]
    ]
    paths[:, TOUCHES:] = EMPTY_STRING_ID
    return paths
