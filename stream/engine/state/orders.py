"""Group the purchases of timelines into orders, and match refunds to them.

In a resolved timeline, the lines of an order are adjacent and have the time of its earliest line. Their amounts are
net of refunds, and the refunds are removed, so that no funnel sees one.
"""

from typing import NamedTuple

import numpy as np

from stream.columnar.jit import Array, Ints
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.engine.state import refunds as refund_layout
from stream.engine.state.attribute_sets import PURCHASE, AttributeSets
from stream.engine.state.refunds import NO_LINE, apply_refunds
from stream.engine.state.timelines import Timelines
from stream.events.batch import FULL_REFUND
from stream.events.order_keys import decode_order_hashes


class Orders(NamedTuple):
    """The orders of resolved timelines. All fields but `refunds` have one entry per timeline row."""

    # Whether the row belongs to the same order as the row before it.
    is_continuation: Array
    # A refund in another currency than its order cannot be subtracted. It becomes a copy of the refunded line,
    # with its own amount, and with its own attribute set in `currency_set_ids`.
    is_refund: Array
    # The attribute set that has the row's currency. For a line without one, it is that of another line.
    currency_set_ids: Ints
    # One row per refund, in timeline order (see `refunds.py`).
    refunds: Ints

    def get_unmatched_refunds(self) -> Ints:
        """Return the rows of `refunds` that have an amount but no order."""
        is_unmatched = self.refunds[:, refund_layout.LINE] == NO_LINE
        return self.refunds.compress(is_unmatched & (self.refunds[:, refund_layout.AMOUNT] != 0), axis=0)

    def merge_step_masks(self, masks: Ints, held_values: Ints, entry_mask: int) -> Ints:
        """Return `masks`, with the masks of an order's lines combined in one line per held value.

        That line is the first that matches `entry_mask`, if any does, since it determines the segment.
        """
        lines = np.flatnonzero(self.is_continuation | np.roll(self.is_continuation, -1))
        order_numbers = np.cumsum(~self.is_continuation[lines])
        lines = lines[np.lexsort((masks[lines] & entry_mask == 0, held_values[lines], order_numbers))]
        starts = find_run_starts(order_numbers, held_values[lines])
        merged_masks = masks.copy()
        merged_masks[lines] = 0
        merged_masks[lines[starts]] = np.bitwise_or.reduceat(masks[lines], starts)
        return merged_masks


def resolve_orders(timelines: Timelines, attribute_sets: AttributeSets) -> tuple[Timelines, Orders]:
    """Return the resolved form of `timelines`, and its orders."""
    rows, bounds = timelines.rows, timelines.bounds
    purchases = np.flatnonzero(attribute_sets.event_types[rows["attribute_set_id"]] == PURCHASE)
    people, is_refund = timelines.find_people(purchases), rows["amount"][purchases] < 0
    has_refunds, first_lines = is_refund.any(), purchases
    if has_refunds or (people[1:] == people[:-1]).any():
        first_lines = _find_first_lines(rows, purchases, people, is_refund, attribute_sets)
    if not has_refunds and np.array_equal(first_lines, purchases):
        no_rows, no_refunds = np.zeros(len(rows), np.bool_), np.empty((0, refund_layout.LINE + 1), np.int64)
        return timelines, Orders(no_rows, no_rows, rows["attribute_set_id"], no_refunds)

    anchors, refund_rows = np.arange(len(rows)), purchases[is_refund]
    anchors[purchases] = first_lines
    sources = np.delete(np.arange(len(rows)), refund_rows)
    sources = sources[np.argsort(anchors[sources], kind="stable")]
    source_anchors, resolved_rows = anchors[sources], rows.take(sources)
    resolved_rows["time_us"] = rows["time_us"][source_anchors]
    refunded_lines = first_lines[is_refund]
    refunds = np.column_stack(
        [
            people[is_refund],
            *(rows[name][refund_rows] for name in ("time_us", "attribute_set_id", "amount", "previous")),
            np.where(refunded_lines == NO_LINE, NO_LINE, np.searchsorted(source_anchors, refunded_lines)),
        ]
    )
    timelines = timelines._replace(rows=resolved_rows, bounds=bounds - np.searchsorted(refund_rows, bounds))
    return _subtract_refunds(timelines, source_anchors != sources, refunds, attribute_sets)


def find_run_starts(major_keys: Ints, minor_keys: Ints) -> Ints:
    """Return the indexes at which `major_keys` or `minor_keys` changes, including 0."""
    is_start = np.ones(len(major_keys), np.bool_)
    is_start[1:] = (major_keys[1:] != major_keys[:-1]) | (minor_keys[1:] != minor_keys[:-1])
    return np.flatnonzero(is_start)


def _find_first_lines(
    rows: Array, purchases: Ints, people: Ints, is_refund: Array, attribute_sets: AttributeSets
) -> Ints:
    """Return the row of the first line of the order of each of `purchases`, or `NO_LINE` for an unmatched refund."""
    purchase_rows = rows.take(purchases)
    set_ids, has_order_id = purchase_rows["attribute_set_id"], purchase_rows["order_key"] != 0
    order_hashes = decode_order_hashes(
        purchase_rows["order_key"].copy(), attribute_sets.compute_value_hashes("product", set_ids)
    )
    order_hashes = np.where(has_order_id, order_hashes, -1 - purchases)
    by_order = np.lexsort((is_refund, order_hashes, people))
    starts = find_run_starts(people[by_order], order_hashes[by_order])
    firsts = np.empty_like(by_order)
    firsts[by_order] = np.repeat(by_order[starts], np.diff(starts, append=len(by_order)))
    first_lines = np.where(is_refund[firsts], NO_LINE, purchases[firsts])

    # A full refund of an unknown order must not take the amount of another order.
    is_unmatched = (first_lines == NO_LINE) & ~(has_order_id & (purchase_rows["amount"] == FULL_REFUND))
    if is_unmatched.any():
        products = attribute_sets.get_named_products(set_ids)
        times_us = purchase_rows["time_us"][np.where(is_refund, np.arange(len(firsts)), firsts)]
        by_product = np.lexsort((first_lines, is_refund, times_us, products, people))
        latest = np.empty_like(by_product)
        latest[by_product] = by_product[
            np.maximum.accumulate(np.arange(len(latest)) * ~is_refund[by_product])
        ]
        is_matched = ~is_refund[latest] & (people[latest] == people) & (products[latest] == products)
        is_matched &= times_us[latest] <= times_us
        first_lines = np.where(is_unmatched & is_matched, first_lines[latest], first_lines)
    return first_lines


def _find_currency_sets(set_ids: Ints, is_continuation: Array, currencies: Ints) -> Ints:
    """Return `set_ids`, where a line with no currency has the set of its order's first line that has one."""
    lines = np.flatnonzero(is_continuation | np.roll(is_continuation, -1))
    order_indexes = np.cumsum(~is_continuation[lines]) - 1
    lacks_currency = currencies[set_ids[lines]] == EMPTY_STRING_ID
    source_lines = lines[np.lexsort((lacks_currency, order_indexes))][~is_continuation[lines]]
    currency_set_ids = set_ids.copy()
    currency_set_ids[lines[lacks_currency]] = set_ids[source_lines[order_indexes[lacks_currency]]]
    return currency_set_ids


def _subtract_refunds(
    timelines: Timelines, is_continuation: Array, refunds: Ints, attribute_sets: AttributeSets
) -> tuple[Timelines, Orders]:
    rows, is_other_currency = timelines.rows, np.zeros(len(refunds), np.bool_)
    currencies, is_refund = attribute_sets.get_string_ids("currency"), np.zeros(len(rows), np.bool_)
    set_ids = _find_currency_sets(rows["attribute_set_id"], is_continuation, currencies)
    if len(refunds):
        apply_refunds(
            rows,
            is_continuation,
            attribute_sets.get_named_products(rows["attribute_set_id"]),
            attribute_sets.get_named_products(refunds[:, refund_layout.ATTRIBUTE_SET]),
            currencies[set_ids],
            currencies[refunds[:, refund_layout.ATTRIBUTE_SET]],
            refunds,
            np.empty(len(rows), np.int64),
            is_other_currency,
        )
    if is_other_currency.any():
        lines, amounts, refund_set_ids = (
            refunds[is_other_currency, column]
            for column in (refund_layout.LINE, refund_layout.AMOUNT, refund_layout.ATTRIBUTE_SET)
        )
        copies, indexes, sorted_lines = rows.take(lines), lines + 1, np.sort(lines)
        copies["amount"] = amounts
        timelines = timelines._replace(
            rows=np.insert(rows, indexes, copies),
            bounds=timelines.bounds + np.searchsorted(sorted_lines, timelines.bounds),
        )
        set_ids = np.insert(set_ids, indexes, refund_set_ids)
        is_continuation, is_refund = (
            np.insert(flags, indexes, True) for flags in (is_continuation, is_refund)
        )
        refunds[:, refund_layout.LINE] += np.searchsorted(sorted_lines, refunds[:, refund_layout.LINE])
    return timelines, Orders(is_continuation, is_refund, set_ids, refunds)
