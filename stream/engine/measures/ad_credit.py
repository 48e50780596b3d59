"""Credit each purchase to its last eligible click, and aggregate clicks and sales by ad.

A purchase is a line of an order, net of its refunds. A refund with no order is a sale with no ad.
"""

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.common.time import to_microseconds
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID, MILLION, TableSchema
from stream.engine.delta import Delta
from stream.engine.matching.last_click import NO_CLICK, find_last_clicks
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.state import refunds
from stream.engine.state.attribute_sets import AD_CLICK, PURCHASE
from stream.engine.state.timelines import allocate_key_set, check_and_add_key, get_key_set_mask

CLICKS = TableSchema(
    "clicks",
    keys=("day", "company", "ad", "currency"),
    sums=("clicks", "whole", "millionths"),
    string_keys=("company", "ad", "currency"),
    is_high_priority=True,
)
SALES = TableSchema(
    "sales",
    keys=("day", "company", "ad", "product", "currency"),
    sums=("conversions", "purchases", "whole", "millionths"),
    string_keys=("company", "ad", "product", "currency"),
    is_high_priority=True,
)

# The columns of a fact. There is one fact per click and per purchase, and a click is credited to itself.
PERSON, TIME, ATTRIBUTE_SET, AMOUNT, CLICK_TIME, CLICK_ATTRIBUTE_SET, IS_CONVERSION = range(7)
_CURRENCY_SET, _IS_PURCHASE = 7, 8


class AdCreditMeasure(Measure):
    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return the facts of the clicks and purchases, in timeline order, and those of the unmatched refunds."""
        rows, bounds = matches.timelines.rows, matches.timelines.bounds
        lookback_us = to_microseconds(self.rules.lookback)
        fact_rows = np.empty((len(rows), _IS_PURCHASE + 1), np.int64)
        fact_count = _list_credits(
            rows,
            bounds,
            matches.orders.is_refund,
            matches.orders.currency_set_ids,
            self.attribute_sets.event_types,
            self.attribute_sets.get_string_ids("product"),
            find_last_clicks(matches.timelines, self.attribute_sets, lookback_us, match_company=True),
            allocate_key_set(int(np.diff(bounds).max(initial=0))),
            fact_rows,
        )
        return [fact_rows[:fact_count], _build_refund_facts(matches.orders.get_unmatched_refunds())]

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for fact_rows, signs in fact_deltas:
            if len(signs):
                self._aggregate_facts(fact_rows, signs, aggregates)

    def _aggregate_facts(self, fact_rows: Ints, signs: Ints, aggregates: AggregateSet) -> None:
        get_string_ids = self.attribute_sets.get_string_ids
        is_click = self.attribute_sets.event_types[fact_rows[:, ATTRIBUTE_SET]] == AD_CLICK
        for table, is_selected in ((CLICKS, is_click), (SALES, ~is_click)):
            rows = fact_rows.compress(is_selected, axis=0)
            event_sets, click_sets = rows[:, ATTRIBUTE_SET], rows[:, CLICK_ATTRIBUTE_SET]
            is_credited = click_sets != NO_CLICK
            units, millionths = np.divmod(rows[:, AMOUNT], MILLION)
            aggregates.add_facts(
                table,
                "",
                signs[is_selected],
                day=self.time_zone.to_local_days(rows[:, CLICK_TIME]),
                company=get_string_ids("company")[np.where(is_credited, click_sets, event_sets)],
                ad=np.where(is_credited, get_string_ids("ad")[click_sets], EMPTY_STRING_ID),
                product=get_string_ids("product")[event_sets],
                currency=get_string_ids("currency")[rows[:, _CURRENCY_SET]],
                clicks=1,
                purchases=rows[:, _IS_PURCHASE],
                conversions=rows[:, IS_CONVERSION],
                whole=units,
                millionths=millionths,
            )


def _build_refund_facts(unmatched_refunds: Ints) -> Ints:
    fact_rows = np.zeros((len(unmatched_refunds), _IS_PURCHASE + 1), np.int64)
    fact_rows[:, PERSON], fact_rows[:, AMOUNT] = (
        unmatched_refunds[:, refunds.PERSON],
        unmatched_refunds[:, refunds.AMOUNT],
    )
    fact_rows[:, TIME] = fact_rows[:, CLICK_TIME] = unmatched_refunds[:, refunds.TIME]
    fact_rows[:, ATTRIBUTE_SET] = fact_rows[:, _CURRENCY_SET] = unmatched_refunds[:, refunds.ATTRIBUTE_SET]
    fact_rows[:, CLICK_ATTRIBUTE_SET] = NO_CLICK
    return fact_rows


@kernel
def _list_credits(
    rows: Array,
    bounds: Ints,
    is_refund: Array,
    currency_set_ids: Ints,
    event_types: Ints,
    products: Ints,
    last_clicks: Ints,
    key_set: Ints,
    fact_rows: Ints,
) -> int:
    fact_count = 0
    for person in range(len(bounds) - 1):
        mask = get_key_set_mask(bounds[person + 1] - bounds[person])
        for index in range(bounds[person], bounds[person + 1]):
            row, click, is_conversion = rows[index], index, False
            if event_types[row.attribute_set_id] == PURCHASE:
                click = last_clicks[index]
                if click != NO_CLICK:
                    # A click converts at most once per product.
                    conversion_key = click << 32 | products[row.attribute_set_id]
                    is_conversion = not check_and_add_key(key_set, mask, person + 1, conversion_key)
            elif event_types[row.attribute_set_id] != AD_CLICK:
                continue
            fact = fact_rows[fact_count]
            fact[PERSON], fact[TIME], fact[ATTRIBUTE_SET] = person, row.time_us, row.attribute_set_id
            fact[AMOUNT], fact[IS_CONVERSION] = row.amount, is_conversion
            fact[CLICK_TIME] = row.time_us if click == NO_CLICK else rows[click].time_us
            fact[CLICK_ATTRIBUTE_SET] = NO_CLICK if click == NO_CLICK else rows[click].attribute_set_id
            fact[_CURRENCY_SET], fact[_IS_PURCHASE] = currency_set_ids[index], not is_refund[index]
            fact_count += 1
    return fact_count
