"""Read a generation's aggregates from a store."""

import time
from contextlib import suppress

from stream.config.settings import ConnectionSettings
from stream.engine.aggregates.aggregate_set import AggregateSet, AggregateSnapshot
from stream.errors import ServerError, StateError
from stream.protocol.aggregate_rows import IncompleteRowError, ShardRows, has_all_rows, sum_shards
from stream.protocol.catalog import Generation
from stream.store import open_store
from stream.store.base import Store

# Long enough for a running worker to detect lost rows and write them again.
_INCOMPLETE_ROWS_TIMEOUT_S = 4
_RETRY_DELAY_S = 0.1


def load_aggregates(
    settings: ConnectionSettings, generation: int | None = None
) -> AggregateSnapshot[AggregateSet]:
    """Open the store of `settings`, and return the aggregates of `generation`, by default the live one."""
    with open_store(settings) as store:
        return read_aggregates(store, generation)


def read_aggregates(store: Store, generation: int | None = None) -> AggregateSnapshot[AggregateSet]:
    """Return the aggregates of `generation`, by default the live one, summed over its shards."""
    stored_generation = read_generation(store, generation)
    rules = stored_generation.rules
    shards = [read_complete_rows(store, stored_generation.number, shard) for shard in range(rules.shards)]
    return sum_shards(rules, shards)


def read_generation(store: Store, number: int | None = None) -> Generation:
    """Return generation `number`, by default the live one. Raise `StateError` if `store` does not have it."""
    catalog = store.read_catalog()
    if catalog is None:
        raise StateError(f"no worker has written to {store.name} yet; check --namespace")
    return catalog.get_generation(number)


def read_complete_rows(
    store: Store, generation: int, shard: int, cached_rows: ShardRows | None = None
) -> ShardRows:
    """Return `store.read_rows(...)`, retrying while a row is missing, outdated or partially written.

    Raise `ServerError` if that lasts, since the sum of the other rows would be a wrong count.
    """
    deadline_s = time.monotonic() + _INCOMPLETE_ROWS_TIMEOUT_S
    while True:
        with suppress(IncompleteRowError):
            if has_all_rows(rows := store.read_rows(generation, shard, cached_rows)):
                return rows
        if time.monotonic() > deadline_s:
            raise ServerError(
                f"{store.name} lacks rows of `totals` for shard {shard} of generation {generation}: they were "
                "deleted, or are not written yet. A running worker or server writes them, and so does "
                "`funnelstream audit`"
            )
        time.sleep(_RETRY_DELAY_S)
