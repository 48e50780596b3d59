"""Compare the store with the rows published in the `tallies` topic."""

from collections.abc import Iterator, Mapping

from stream.agents.leader.counter_reconciler import (
    SOURCE_TABLES,
    compute_counter_values,
    compute_increments,
    read_all_counters,
)
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet, RowKey
from stream.protocol.aggregate_rows import IncompleteRowError, ShardRows
from stream.protocol.audit import Discrepancy, DiscrepancySummary
from stream.protocol.catalog import Catalog
from stream.store.base import Store

_MAX_KEY_CHARACTERS = 200


def find_store_discrepancies(
    store: Store, catalog: Catalog, generation_number: int, rows_by_shard: Mapping[int, ShardRows]
) -> DiscrepancySummary:
    """Return how `store` differs from `catalog` and a generation's published `rows_by_shard`. It only reads."""
    rules, summary = catalog.get_generation(generation_number).rules, DiscrepancySummary()
    stored_catalog = store.read_catalog()
    if stored_catalog is None or stored_catalog.revision < catalog.revision:
        summary.add(Discrepancy("catalog", "the catalog is missing or out of date"))
    for shard in range(rules.shards):
        for description in _compare_rows(store, generation_number, shard, rows_by_shard.get(shard, {})):
            summary.add(Discrepancy("totals", f"shard {shard}: {description}", shard))
    if generation_number == catalog.live_number:
        for discrepancy in _compare_counters(store, rules, rows_by_shard):
            summary.add(discrepancy)
    return summary


def format_row_key(key: RowKey) -> str:
    return "the row " + "/".join(str(component) for component in key if component != "")


def _compare_rows(
    store: Store, generation_number: int, shard: int, published_rows: ShardRows
) -> Iterator[str]:
    try:
        stored_rows = store.read_rows(generation_number, shard)
    except IncompleteRowError:
        yield "a row is incomplete"
        return
    for key in sorted({*published_rows, *stored_rows}):
        if key not in stored_rows:
            yield f"{format_row_key(key)} is missing"
        elif key not in published_rows:
            yield f"{format_row_key(key)} is unexpected"
        elif stored_rows[key] != published_rows[key]:
            is_older = stored_rows[key].version < published_rows[key].version
            yield f"{format_row_key(key)} {'is out of date' if is_older else 'was changed'}"


def _compare_counters(
    store: Store, rules: Rules, rows_by_shard: Mapping[int, ShardRows]
) -> Iterator[Discrepancy]:
    aggregates = AggregateSet()
    aggregates.add_rows(
        (key, row.data)
        for rows in rows_by_shard.values()
        for key, row in rows.items()
        if key.table in SOURCE_TABLES
    )
    totals, stored_counts = compute_counter_values(rules, aggregates), read_all_counters(store)
    for key in sorted(compute_increments(totals, stored_counts, {*totals, *stored_counts})):
        primary_key = ", ".join(str(component)[:_MAX_KEY_CHARACTERS] for component in key[1:])
        yield Discrepancy(
            key[0], f"({primary_key}) is {stored_counts.get(key, 0):,}, expected {totals[key]:,}"
        )
