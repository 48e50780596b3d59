"""Maintain the counter tables, which any CQL client can read.

An increment cannot be conditional or safely resent, and one that timed out may land at any later time. There is
therefore one rule: add the difference between the total and the stored count. After any failure, reading the
counter and applying the rule again corrects it.
"""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from stream.analytics.steps import has_reached_step
from stream.common.throttle import Throttle
from stream.config.rules import MISSING_VALUE, Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.matching import layout
from stream.engine.measures.ad_credit import CLICKS, SALES
from stream.engine.measures.outcomes import JOURNEYS, OUTCOMES
from stream.engine.transitions import get_transition_targets
from stream.store.base import CounterKey, Store
from stream.store.cql_schema import CONVERSION_RATE, COUNTER_TABLES, STEP_COUNTS, TRANSITION_COUNTS

NO_PRODUCT = "NO_PRODUCT"
ENTRY = "(entry)"
# The aggregate tables that the counters are computed from.
SOURCE_TABLES = (CLICKS.name, SALES.name, OUTCOMES.name)
# A partition is verified frequently for this long after a write, in case a late increment lands in it.
_RECENT_WRITE_WINDOW_S = 3600
_VERIFY_INTERVAL_S = 5
_FULL_SCAN_INTERVAL_S = 300


def compute_counter_values(rules: Rules, aggregates: AggregateSet) -> Counter[CounterKey]:
    """Return the amount that `aggregates` contribute to each counter."""
    values: Counter[CounterKey] = Counter()
    for key, amount in (*_compute_ad_amounts(aggregates), *_compute_funnel_amounts(rules, aggregates)):
        values[key] += amount
    return values


def _compute_ad_amounts(aggregates: AggregateSet) -> Iterator[tuple[CounterKey, int]]:
    for company, ad, click_count in aggregates.sum_by_keys(CLICKS, "", ["company", "ad"], "clicks"):
        yield (CONVERSION_RATE.name, company or MISSING_VALUE, ad, NO_PRODUCT), click_count
    sales = aggregates.sum_by_keys(SALES, "", ["company", "ad", "product"], "conversions")
    for company, ad, product, conversion_count in sales:
        yield (CONVERSION_RATE.name, company or MISSING_VALUE, ad, _escape_product(product)), conversion_count


def _escape_product(product: str) -> str:
    """Return `product`, with a backslash in front if it is `NO_PRODUCT` or an escaped form of it."""
    is_reserved = product.endswith(NO_PRODUCT) and re.fullmatch(rf"\\*{NO_PRODUCT}", product)
    return f"\\{product}" if is_reserved else product


def _compute_funnel_amounts(rules: Rules, aggregates: AggregateSet) -> Iterator[tuple[CounterKey, int]]:
    for funnel in rules.funnels:
        sums = aggregates.sum_by_keys(OUTCOMES, funnel.name, ["mode", "depth", "skipped", "outcome"], "count")
        for mode, depth, skipped, outcome, count in sums:
            if mode != JOURNEYS:
                continue
            path = [ENTRY]
            for step_index, step in enumerate(funnel.steps):
                if has_reached_step(depth, skipped, step_index):
                    path.append(step)
                    yield (STEP_COUNTS.name, funnel.name, step_index + 1, step), count
            if outcome >= layout.TIMED_OUT:
                path.append(get_transition_targets(funnel)[len(funnel.steps) + outcome - layout.TIMED_OUT])
            for source, target in pairwise(path):
                yield (TRANSITION_COUNTS.name, funnel.name, source, target), count


def read_all_counters(store: Store) -> dict[CounterKey, int]:
    return {key: count for table in COUNTER_TABLES for key, count in store.read_counters(table).items()}


def compute_increments(
    totals: Counter[CounterKey], stored_counts: dict[CounterKey, int], keys: Iterable[CounterKey]
) -> dict[CounterKey, int]:
    """Return the nonzero differences between `totals` and `stored_counts` at `keys`."""
    return {key: increment for key in keys if (increment := totals[key] - stored_counts.get(key, 0))}


class CounterReconciler:
    """Keep the counter tables of `store` equal to the totals. Discard the instance after any failure."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._totals: Counter[CounterKey] = Counter()
        self._dirty_keys: set[CounterKey] = set()
        # A late increment makes this cache wrong until the next verification.
        self._stored_counts: dict[CounterKey, int] = {}
        # By table and partition key, which are the first two items of a counter key.
        self._partition_write_times_s: dict[CounterKey, float] = {}
        self._verify_throttle = Throttle(_VERIFY_INTERVAL_S, cooldown_factor=5)
        self._full_scan_throttle = Throttle(_FULL_SCAN_INTERVAL_S, cooldown_factor=100)

    @property
    def has_work(self) -> bool:
        return bool(self._dirty_keys) or self._verify_throttle.is_due()

    def add_to_totals(self, amounts: Counter[CounterKey]) -> None:
        self._totals.update(amounts)
        self._dirty_keys.update(amounts)

    def reconcile_counters(self) -> None:
        """Reread the counters that are due for verification, and increment those that differ from the totals."""
        if self._full_scan_throttle.is_due():
            with self._full_scan_throttle.measure_run(), self._verify_throttle.measure_run():
                self._stored_counts = read_all_counters(self._store)
            self._dirty_keys.update(self._stored_counts, self._totals)
            if not self._partition_write_times_s:
                # The previous leader's increments may still be in flight, to any counter.
                self._record_writes(self._dirty_keys)
        elif self._verify_throttle.is_due():
            with self._verify_throttle.measure_run():
                self._verify_recent_partitions()
        increments = compute_increments(self._totals, self._stored_counts, self._dirty_keys)
        self._dirty_keys = set()
        self._store.increment_counters(increments)
        self._record_writes(increments)
        self._stored_counts.update({key: self._totals[key] for key in increments})

    def _verify_recent_partitions(self) -> None:
        cutoff_s = time.monotonic() - _RECENT_WRITE_WINDOW_S
        partitions = {
            partition
            for partition, write_time_s in self._partition_write_times_s.items()
            if write_time_s > cutoff_s
        }
        actual_counts = {
            key: count
            for partition in partitions
            for key, count in self._store.read_counters(*partition).items()
        }
        actual_counts |= {
            key: 0 for key in self._stored_counts if key not in actual_counts and key[:2] in partitions
        }
        self._dirty_keys.update(
            key for key, count in actual_counts.items() if count != self._stored_counts.get(key)
        )
        self._stored_counts |= actual_counts

    def _record_writes(self, keys: Iterable[CounterKey]) -> None:
        self._partition_write_times_s |= dict.fromkeys({key[:2] for key in keys}, time.monotonic())
