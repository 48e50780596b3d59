"""Aggregate the revenue of each step: the matching purchases at the instant at which an entry took the step.

Amounts are net of refunds, and `count` is the number of orders.
"""

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import MILLION, TableSchema
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.measures.outcomes import JOURNEYS, USERS
from stream.engine.state.attribute_sets import PURCHASE, STEP_BITS, AttributeSets
from stream.engine.state.timelines import find_first_after

STEP_REVENUE = TableSchema(
    "step_revenue",
    keys=("day", "mode", "segment", "step", "currency"),
    sums=("count", "whole", "millionths"),
    string_keys=("segment", "currency"),
)

# There is one fact per line. Of an order's facts for one step, the first has _IS_FIRST_LINE set.
_PERSON, _ENTERED, _SEGMENT, STEP, CURRENCY_SET, _IS_FIRST_LINE, AMOUNT = range(7)


class StepPurchaseMatcher:
    """Find the purchases in `matches` that filled the steps of `funnel`."""

    def __init__(
        self, matches: FunnelMatches, attribute_sets: AttributeSets, funnel: Funnel, funnel_index: int
    ) -> None:
        set_ids = matches.timelines.rows["attribute_set_id"]
        is_purchase = attribute_sets.event_types[set_ids] == PURCHASE
        self._timelines, self._orders = matches.timelines, matches.orders
        self._purchase_step_mask = sum(1 << step for step in funnel.purchase_steps)
        self._masks = (attribute_sets.get_step_masks(funnel_index)[set_ids] & STEP_BITS) * is_purchase
        if funnel.ordering == "any":
            self._masks[self._masks != 0] = STEP_BITS
        self._held_values = attribute_sets.get_held_values(funnel, set_ids)
        self._purchase_count = np.count_nonzero(self._masks)

    def find_purchases(self, entries: Ints) -> Ints:
        """Return a fact for each purchase that filled a step of one of `entries`, which are user or journey rows."""
        rows, bounds = self._timelines.rows, self._timelines.bounds
        fact_rows = np.empty((self._purchase_count, AMOUNT + 1), np.int64)
        taken_masks = (
            self._purchase_step_mask & (1 << entries[:, layout.DEPTH]) - 1 & ~entries[:, layout.SKIPPED]
        )
        fact_count = _list_purchases(
            rows,
            bounds,
            self._orders.is_continuation,
            self._orders.currency_set_ids,
            self._masks,
            self._held_values,
            entries,
            taken_masks,
            fact_rows,
        )
        return fact_rows[:fact_count]


class StepRevenueMeasure(Measure):
    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return the purchases of the users and then of the journeys, for each funnel with a purchase step."""
        fact_rows = []
        for i, funnel in self._list_purchase_funnels():
            matcher = StepPurchaseMatcher(matches, self.attribute_sets, funnel, i)
            fact_rows += [
                matcher.find_purchases(matches.users[i]),
                matcher.find_purchases(matches.journeys[i]),
            ]
        return fact_rows

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        funnel_modes = (
            (funnel, mode) for _, funnel in self._list_purchase_funnels() for mode in (USERS, JOURNEYS)
        )
        for (funnel, mode), (fact_rows, signs) in zip(funnel_modes, fact_deltas, strict=True):
            units, millionths = np.divmod(fact_rows[:, AMOUNT], MILLION)
            aggregates.add_facts(
                STEP_REVENUE,
                funnel.name,
                signs,
                day=self.time_zone.to_local_days(fact_rows[:, _ENTERED]),
                mode=mode,
                segment=fact_rows[:, _SEGMENT],
                step=fact_rows[:, STEP],
                currency=self.attribute_sets.get_string_ids("currency")[fact_rows[:, CURRENCY_SET]],
                count=fact_rows[:, _IS_FIRST_LINE],
                whole=units,
                millionths=millionths,
            )

    def _list_purchase_funnels(self) -> list[tuple[int, Funnel]]:
        return [(i, funnel) for i, funnel in enumerate(self.rules.funnels) if funnel.purchase_steps]


@kernel
def _list_purchases(
    rows: Array,
    bounds: Ints,
    is_continuation: Array,
    currency_set_ids: Ints,
    masks: Ints,
    held_values: Ints,
    entries: Ints,
    taken_masks: Ints,
    fact_rows: Ints,
) -> int:
    fact_count = 0
    for i in range(len(entries)):
        entry, step, earlier_steps = entries[i], 0, 0
        end, time_us = bounds[entry[layout.PERSON] + 1], 0
        while taken_masks[i] >> step:
            if taken_masks[i] >> step & 1:
                # A purchase that matches several steps at one instant is counted for the first.
                earlier_steps *= entry[layout.STEP_TIMES + step] == time_us
                time_us = entry[layout.STEP_TIMES + step]
                index = find_first_after(rows, bounds[entry[layout.PERSON]], end, time_us - 1)
                is_first_line = True
                while index < end and rows[index].time_us == time_us:
                    is_first_line |= not is_continuation[index]
                    if (
                        masks[index] >> step & 1
                        and not masks[index] & earlier_steps
                        and held_values[index] == entry[layout.HELD_VALUE]
                    ):
                        fact, fact_count = fact_rows[fact_count], fact_count + 1
                        fact[_PERSON], fact[_ENTERED] = entry[layout.PERSON], entry[layout.ENTERED]
                        fact[_SEGMENT], fact[STEP] = entry[layout.SEGMENT], step
                        fact[CURRENCY_SET], fact[AMOUNT] = currency_set_ids[index], rows[index].amount
                        fact[_IS_FIRST_LINE], is_first_line = is_first_line, False
                    index += 1
                earlier_steps |= 1 << step
            step += 1
    return fact_count
