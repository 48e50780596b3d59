"""Keep the store equal to the `tallies` topic.

The leader reads every shard's aggregates, so each counter has one writer. Only the latest version of each row is
cached, which bounds memory however long the store is unavailable.
"""

import logging
import time
from collections.abc import Iterable

from stream.agents.leader.counter_reconciler import SOURCE_TABLES, CounterReconciler, compute_counter_values
from stream.agents.leader.shard_row_cache import ShardRowCache
from stream.agents.leader.store_audit import find_store_discrepancies
from stream.agents.leader.store_verifier import StoreVerifier
from stream.common.backoff import ExponentialBackoff
from stream.engine.aggregates.aggregate_set import AggregateSet, RowKey
from stream.errors import ServerError
from stream.protocol.aggregate_rows import ShardRows, decode_status
from stream.protocol.audit import AuditResponse
from stream.protocol.catalog import Catalog
from stream.protocol.generation_context import GenerationContext
from stream.protocol.records import RecordBatch
from stream.store.base import Store

logger = logging.getLogger(__name__)

# An increment that timed out usually lands within a second. A retry before that would temporarily double it.
_INITIAL_RETRY_DELAY_S = 2
_MAX_RETRY_DELAY_S = 8


class StoreWriter:
    """Write the aggregate rows, the catalog and, for the live generation, the counters to `store`."""

    def __init__(self, context: GenerationContext, store: Store) -> None:
        self._context = context
        self._store = store
        self.row_cache = ShardRowCache()
        self.verifier = StoreVerifier(store, context.generation.number)
        self._backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S)
        self._next_attempt_s = 0.0
        self._pending_audit_id: str | None = None
        self.audit_response: AuditResponse | None = None
        # A batch's thread can outlive its session, and then fail because the store is closed.
        self.is_closed = False
        self._reset_write_state()

    def request_audit(self, audit_id: str) -> None:
        """Audit the store after the next successful write, and set `audit_response` to the result."""
        self.audit_response = None
        self._pending_audit_id = audit_id

    def write_batches(self, batches: Iterable[RecordBatch], catalog: Catalog, *, is_caught_up: bool) -> None:
        """Cache the rows in `batches` and write what has changed. A later call retries a failed write.

        Nothing is written unless `is_caught_up`, because until then the cache may be older than the store.
        """
        self.row_cache.add_batches(batches)
        if not is_caught_up or time.monotonic() < self._next_attempt_s:
            return
        try:
            self._write_changes(catalog)
            if self._pending_audit_id and not self._backoff.failure_count:
                self._audit_store(self._pending_audit_id, catalog)
            elif self.verifier.is_due() and self.verifier.has_lost_writes(
                self._written_rows, catalog.revision
            ):
                logger.warning("%s differs from the published aggregates; rewriting it", self._store.name)
                self._reset_write_state()
                self._write_changes(catalog)
                self.verifier.verify_rewrite(self._written_rows)
        except ServerError as error:
            if self.is_closed:
                return
            retry_delay_s = self._backoff.record_failure()
            self._next_attempt_s = time.monotonic() + retry_delay_s
            logger.warning("%s; retrying in %.2g s", error, retry_delay_s)
            self._reset_write_state()
        else:
            if self._backoff.failure_count:
                logger.info("%s is up to date again", self._store.name)
            self._backoff.reset()

    def _audit_store(self, audit_id: str, catalog: Catalog) -> None:
        # Everything is written and there is no other writer, so a discrepancy is real even under load.
        discrepancies = find_store_discrepancies(
            self._store, catalog, self._context.generation.number, self.row_cache.rows_by_shard
        )
        self._pending_audit_id = None
        self.audit_response = AuditResponse(audit_id, discrepancies)
        if discrepancies.count:
            self._reset_write_state()

    def _reset_write_state(self) -> None:
        """Make the next write a full one, because a node that crashed can lose acknowledged writes."""
        self._written_revision = 0
        self._written_rows: dict[int, ShardRows] = {}
        self._reconciler = CounterReconciler(self._store)

    def _write_changes(self, catalog: Catalog) -> None:
        if not self._written_revision:
            self._store.create_missing_tables()
        current, previous = self.row_cache.rows_by_shard, self._written_rows
        changed_rows = {
            shard: {key: row for key, row in rows.items() if previous.get(shard, {}).get(key) is not row}
            for shard, rows in current.items()
            if rows is not previous.get(shard)
        }
        fully_published_shards = [
            shard
            for shard in changed_rows
            if shard not in previous
            or decode_status(previous[shard]).full_version != decode_status(current[shard]).full_version
        ]
        if changed_rows:
            self._store.write_rows(
                self._context.generation.number, changed_rows, drop_older=fully_published_shards
            )
        if catalog.revision != self._written_revision:
            self._store.write_catalog(catalog)
        self._written_rows, self._written_revision = dict(current), catalog.revision
        if not self._context.is_live:
            return
        if changed_rows:
            delta = AggregateSet()
            for sign, included, excluded in ((1, current, previous), (-1, previous, current)):
                rows = (
                    row
                    for shard in changed_rows
                    for row in _select_counter_source_rows(included.get(shard, {}), excluded.get(shard, {}))
                )
                delta.add_rows(rows, sign)
            self._reconciler.add_to_totals(compute_counter_values(self._context.rules, delta))
        if self._reconciler.has_work:
            self._reconciler.reconcile_counters()


def _select_counter_source_rows(rows: ShardRows, excluded_rows: ShardRows) -> list[tuple[RowKey, bytes]]:
    """Return the `rows` that counters are computed from, except the very objects in `excluded_rows`."""
    return [
        (key, row.data)
        for key, row in rows.items()
        if key.table in SOURCE_TABLES and excluded_rows.get(key) is not row
    ]
