"""Detect that the store has lost what the leader wrote, or has rows that supersede it."""

from collections.abc import Mapping

from stream.common.throttle import Throttle
from stream.common.time import get_current_time_us
from stream.protocol.aggregate_rows import STATUS_KEY, IncompleteRowError, ShardRows, decode_status
from stream.store.base import Store

_VERSION_CHECK_INTERVAL_S = 1
_CONTENT_CHECK_INTERVAL_S = 60


class StoreVerifier:
    """Compare the rows of generation `generation_number` in `store` with those that were written.

    Writing the rows again repairs a truncated table or an old backup. It cannot replace a higher version, which a
    store has after the broker is restored from a backup, or after a manual write or delete. A shard that differs
    even after a rewrite must therefore publish all of its rows at a higher version.
    """

    def __init__(self, store: Store, generation_number: int) -> None:
        self._store = store
        self._generation_number = generation_number
        self._version_throttle = Throttle(_VERSION_CHECK_INTERVAL_S, cooldown_factor=20)
        self._content_throttle = Throttle(_CONTENT_CHECK_INTERVAL_S, cooldown_factor=200)
        # By shard, the version that its full publication must exceed. Another thread removes the requests it sends.
        self.republish_requests: dict[int, int] = {}
        # By shard, its `full_version` at the time of its last request.
        self._superseded_full_versions: dict[int, int] = {}

    def is_due(self) -> bool:
        return self._version_throttle.is_due()

    def has_lost_writes(self, rows_by_shard: Mapping[int, ShardRows], catalog_revision: int) -> bool:
        """Return whether the store differs from `rows_by_shard`, or has a catalog below `catalog_revision`."""
        compares_content = self._content_throttle.is_due()
        with (self._content_throttle if compares_content else self._version_throttle).measure_run():
            catalog = self._store.read_catalog()
            return (
                catalog is None
                or catalog.revision < catalog_revision
                or any(
                    self._read_rows(shard, None if compares_content else rows) != rows
                    for shard, rows in rows_by_shard.items()
                    if not self._is_awaiting_publication(shard, rows)
                )
            )

    def verify_rewrite(self, rows_by_shard: Mapping[int, ShardRows]) -> None:
        """Request a full publication from each shard whose rows, just written in full, are not those stored."""
        for shard, rows in rows_by_shard.items():
            if self._is_awaiting_publication(shard, rows) or (stored_rows := self._read_rows(shard)) == rows:
                continue
            stored_version = max((row.version for row in stored_rows.values()), default=0)
            # A tombstone cannot be read, and its version is the time of the delete.
            is_ahead = stored_version > rows[STATUS_KEY].version
            self.republish_requests[shard] = stored_version if is_ahead else get_current_time_us()
            self._superseded_full_versions[shard] = decode_status(rows).full_version

    def _is_awaiting_publication(self, shard: int, rows: ShardRows) -> bool:
        return self._superseded_full_versions.get(shard) == decode_status(rows).full_version

    def _read_rows(self, shard: int, cached_rows: ShardRows | None = None) -> ShardRows:
        try:
            return self._store.read_rows(self._generation_number, shard, cached_rows)
        except IncompleteRowError:
            return {}
