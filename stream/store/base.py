"""The store interface, which the Cassandra and SQLite stores implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Self

from stream.protocol.aggregate_rows import ShardRows
from stream.protocol.catalog import Catalog

# The name of a counter table, followed by the values of its primary key.
CounterKey = tuple[Any, ...]


class Store(ABC):
    """Holds aggregate rows, counters and a copy of the catalog. Calls block, and may come from any thread."""

    # How error messages refer to this store.
    name: str

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def find_missing_tables(self) -> list[str]:
        """Return the names of the required tables that do not exist."""

    @abstractmethod
    def create_missing_tables(self) -> None:
        """Create the tables that do not exist. If all do, no admin permissions are needed."""

    @abstractmethod
    def read_catalog(self) -> Catalog | None:
        """Return the stored copy of the catalog, or None if there is none."""

    @abstractmethod
    def write_catalog(self, catalog: Catalog) -> None:
        """Store `catalog`, unless a newer revision is stored."""

    @abstractmethod
    def read_rows(self, generation: int, shard: int, cached_rows: ShardRows | None = None) -> ShardRows:
        """Return the aggregate rows of `shard`. Given `cached_rows` from an earlier call, fetch only changed rows.

        Raise `IncompleteRowError` if a row is being rewritten.
        """

    @abstractmethod
    def read_versions(self, generation: int, shard_count: int) -> list[int]:
        """Return the version of each shard's last stored publication, or 0 if it has none."""

    @abstractmethod
    def write_rows(
        self, generation: int, shards: Mapping[int, ShardRows], *, drop_older: Iterable[int]
    ) -> None:
        """Write the changed rows of `shards`, including their status rows. No row replaces a newer version.

        For the shards in `drop_older`, also delete the rows that predate their last full publication.
        """

    @abstractmethod
    def drop_generation(self, generation: int, shard_count: int) -> None:
        """Delete the aggregate rows of `generation`, such that a delayed write cannot restore any."""

    @abstractmethod
    def read_counters(self, table_name: str, partition: str | None = None) -> dict[CounterKey, int]:
        """Return the counters of `table_name`, or only those with the partition key `partition`."""

    @abstractmethod
    def increment_counters(self, amounts: Mapping[CounterKey, int]) -> None:
        """Add `amounts`, without retrying. After a failure, any of them may have been applied, or may be later."""
