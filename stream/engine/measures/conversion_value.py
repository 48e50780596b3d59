"""Aggregate the value of conversions: the purchases from a journey's entry until one day after its conversion.

A purchase belongs to the person's latest journey that had opened by then, so it is never counted twice. Its value
is net of its refunds, however late they are.
"""

import numpy as np

from stream.columnar.jit import Array, Ints, kernel
from stream.common.time import DAY_US
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import MILLION, TableSchema, to_log_bins
from stream.engine.delta import Delta
from stream.engine.matching import layout
from stream.engine.measures.base import FunnelMatches, MatchChanges, Measure
from stream.engine.measures.time_bins import compute_time_scales
from stream.engine.state.attribute_sets import PURCHASE

# `era` is the long period of the conversion. `bin` is the magnitude of its value, for estimating the variance.
CONVERSION_VALUES = TableSchema(
    "worth",
    keys=("era", "segment", "currency", "bin"),
    sums=("count", "whole", "millionths"),
    string_keys=("segment", "currency"),
    bucket_width=1,
)
CONVERSIONS = TableSchema(
    "conversions", keys=("era", "segment"), sums=("count",), string_keys=("segment",), bucket_width=1
)

_PERSON, _TIME, _SEGMENT, _CURRENCY, _AMOUNT = range(5)


class ConversionValueMeasure(Measure):
    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return a matrix per funnel, with a fact for each run of a conversion's purchases in one currency."""
        rows, bounds, set_ids = (
            matches.timelines.rows,
            matches.timelines.bounds,
            matches.orders.currency_set_ids,
        )
        event_types, currencies = (
            self.attribute_sets.event_types,
            self.attribute_sets.get_string_ids("currency"),
        )
        facts_by_funnel = []
        for journeys in matches.journeys:
            fact_rows = np.empty((len(rows), _AMOUNT + 1), np.int64)
            facts_by_funnel.append(
                fact_rows[
                    : _sum_purchases(rows, bounds, set_ids, event_types, currencies, journeys, fact_rows)
                ]
            )
        return facts_by_funnel

    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        for funnel, journeys, (fact_rows, signs) in zip(
            self.rules.funnels, changes.journeys, fact_deltas, strict=True
        ):
            long_period_us = compute_time_scales(funnel.window_us).long_period_us
            converted = np.flatnonzero(journeys.rows[:, layout.OUTCOME] == layout.CONVERTED)
            aggregates.add_facts(
                CONVERSIONS,
                funnel.name,
                journeys.signs[converted],
                era=journeys.rows[converted, layout.LAST_STEP_TIME] // long_period_us,
                segment=journeys.rows[converted, layout.SEGMENT],
                count=1,
            )
            units, millionths = np.divmod(fact_rows[:, _AMOUNT], MILLION)
            aggregates.add_facts(
                CONVERSION_VALUES,
                funnel.name,
                signs,
                era=fact_rows[:, _TIME] // long_period_us,
                segment=fact_rows[:, _SEGMENT],
                currency=fact_rows[:, _CURRENCY],
                bin=to_log_bins(np.abs(fact_rows[:, _AMOUNT]), bits=0) * np.sign(fact_rows[:, _AMOUNT]),
                count=1,
                whole=units,
                millionths=millionths,
            )


@kernel
def _sum_purchases(
    rows: Array,
    bounds: Ints,
    currency_set_ids: Ints,
    event_types: Ints,
    currencies: Ints,
    journeys: Ints,
    fact_rows: Ints,
) -> int:
    fact_count = index = 0
    for i in range(len(journeys)):
        if journeys[i, layout.OUTCOME] != layout.CONVERTED:
            continue
        person, converted_us = journeys[i, layout.PERSON], journeys[i, layout.LAST_STEP_TIME]
        first_fact, last_time_us, index = fact_count, converted_us + DAY_US, max(index, bounds[person])
        if i + 1 < len(journeys) and journeys[i + 1, layout.PERSON] == person:
            last_time_us = min(last_time_us, journeys[i + 1, layout.ENTERED] - 1)
        while index < bounds[person + 1] and rows[index].time_us <= last_time_us:
            row, index = rows[index], index + 1
            if (
                event_types[row.attribute_set_id] == PURCHASE
                and row.amount
                and row.time_us >= journeys[i, layout.ENTERED]
            ):
                currency = currencies[currency_set_ids[index - 1]]
                if fact_count == first_fact or fact_rows[fact_count - 1, _CURRENCY] != currency:
                    fact_rows[fact_count, _PERSON], fact_rows[fact_count, _TIME] = person, converted_us
                    fact_rows[fact_count, _SEGMENT] = journeys[i, layout.SEGMENT]
                    fact_rows[fact_count, _CURRENCY], fact_rows[fact_count, _AMOUNT] = currency, 0
                    fact_count += 1
                fact_rows[fact_count - 1, _AMOUNT] += row.amount
    return fact_count
