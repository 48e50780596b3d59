"""The `Store` interface on a SQLite file in the data directory.

The counter tables have the same names and columns as in Cassandra, so that any SQLite client can query them.
"""

from collections.abc import Iterable, Mapping

from stream.common.sqlite import SqliteDatabase
from stream.common.time import get_current_time_us
from stream.config.settings import ConnectionSettings
from stream.engine.aggregates.aggregate_set import RowKey
from stream.protocol.aggregate_rows import (
    AGGREGATE_FORMAT,
    STATUS_KEY,
    ShardRows,
    VersionedRow,
    decode_status,
)
from stream.protocol.catalog import CATALOG_FORMAT, Catalog
from stream.protocol.codec import decode_record, encode_record
from stream.store.base import CounterKey, Store
from stream.store.cql_schema import COUNTER_TABLES

STORE_FORMAT = 1
_SHARD_CONDITION = "format = ? AND generation = ? AND shard = ?"
_TABLES = {
    "catalog": "catalog (name TEXT PRIMARY KEY, revision INTEGER, data BLOB)",
    "totals": "totals (format INTEGER, generation INTEGER, shard INTEGER, tally TEXT, funnel TEXT, bucket INTEGER, "
    "version INTEGER, data BLOB, PRIMARY KEY (format, generation, shard, tally, funnel, bucket))",
    # Each shard's minimum version. Like a Cassandra tombstone, it stops a delayed write from restoring a row.
    "floors": "floors (generation INTEGER, shard INTEGER, version INTEGER, PRIMARY KEY (generation, shard))",
    **{name: table.cql.replace("count counter", "count INTEGER") for name, table in COUNTER_TABLES.items()},
}
# Earlier releases gave a dropped generation this floor, which a restored broker's publications cannot exceed.
_LEGACY_DROPPED_VERSION = 2**63 - 1


class SqliteStore(Store):
    def __init__(self, settings: ConnectionSettings) -> None:
        path = settings.embedded_directory / "store.sqlite"
        # The store is only a view, so it may have been deleted: the next worker rebuilds it from the broker.
        if path.with_name("log.sqlite").exists():
            SqliteDatabase.create_file(path, STORE_FORMAT, "SELECT 1")
        self.database = SqliteDatabase(path, STORE_FORMAT)
        self.name = str(path)

    def close(self) -> None:
        """Do nothing. The connections close when the store is garbage-collected."""

    def find_missing_tables(self) -> list[str]:
        with self.database.read_transaction() as connection:
            existing_tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        return [name for name in _TABLES if name not in existing_tables]

    def create_missing_tables(self) -> None:
        with self.database.write_transaction() as connection:
            for definition in _TABLES.values():
                connection.execute(f"CREATE TABLE IF NOT EXISTS {definition}")
            connection.execute(
                "UPDATE floors SET version = ? WHERE version = ?",
                (get_current_time_us(), _LEGACY_DROPPED_VERSION),
            )

    def read_catalog(self) -> Catalog | None:
        if "catalog" in self.find_missing_tables():
            return None
        with self.database.read_transaction() as connection:
            row = connection.execute("SELECT data FROM catalog").fetchone()
        return decode_record(row[0], Catalog, CATALOG_FORMAT) if row else None

    def write_catalog(self, catalog: Catalog) -> None:
        with self.database.write_transaction() as connection:
            connection.execute(
                "INSERT INTO catalog VALUES ('catalog', ?, ?) ON CONFLICT (name) DO UPDATE "
                "SET revision = excluded.revision, data = excluded.data WHERE excluded.revision > revision",
                (catalog.revision, encode_record(catalog, CATALOG_FORMAT)),
            )

    def read_rows(self, generation: int, shard: int, cached_rows: ShardRows | None = None) -> ShardRows:
        cached_rows, rows = cached_rows or {}, {}
        version_query = f"SELECT rowid, tally, funnel, bucket, version FROM totals WHERE {_SHARD_CONDITION}"
        with self.database.read_transaction() as connection:
            for row_id, *key_fields, version in connection.execute(
                version_query, (AGGREGATE_FORMAT, generation, shard)
            ):
                row = cached_rows.get(key := RowKey(*key_fields))
                if row is None or row.version != version:
                    (data,) = connection.execute(
                        "SELECT data FROM totals WHERE rowid = ?", (row_id,)
                    ).fetchone()
                    row = VersionedRow(version, data)
                rows[key] = row
        return rows

    def read_versions(self, generation: int, shard_count: int) -> list[int]:
        query = f"SELECT COALESCE(MAX(version), 0) FROM totals WHERE {_SHARD_CONDITION} AND tally = ?"
        with self.database.read_transaction() as connection:
            keys = ((AGGREGATE_FORMAT, generation, shard, STATUS_KEY.table) for shard in range(shard_count))
            return [connection.execute(query, key).fetchone()[0] for key in keys]

    def write_rows(
        self, generation: int, shards: Mapping[int, ShardRows], *, drop_older: Iterable[int]
    ) -> None:
        min_versions = {shard: decode_status(shards[shard]).full_version for shard in drop_older}
        self._update_rows(generation, shards, min_versions)

    def drop_generation(self, generation: int, shard_count: int) -> None:
        # The wall-clock time exceeds every version so far.
        self._update_rows(generation, {}, dict.fromkeys(range(shard_count), get_current_time_us()))

    def read_counters(self, table_name: str, partition: str | None = None) -> dict[CounterKey, int]:
        key_columns = list(COUNTER_TABLES[table_name].keys)
        query = f"SELECT {', '.join(key_columns)}, count FROM {table_name}"
        with self.database.read_transaction() as connection:
            if partition is None:
                rows = connection.execute(query)
            else:
                rows = connection.execute(f"{query} WHERE {key_columns[0]} = ?", (partition,))
            return {(table_name, *row[:-1]): row[-1] for row in rows}

    def increment_counters(self, amounts: Mapping[CounterKey, int]) -> None:
        with self.database.write_transaction() as connection:
            for name, key_columns in COUNTER_TABLES.values():
                connection.executemany(
                    f"INSERT INTO {name} VALUES ({'?, ' * len(key_columns)}?) "
                    f"ON CONFLICT ({', '.join(key_columns)}) DO UPDATE SET count = count + excluded.count",
                    [(*key[1:], amount) for key, amount in amounts.items() if key[0] == name],
                )

    def _update_rows(
        self, generation: int, shards: Mapping[int, ShardRows], min_versions: Mapping[int, int]
    ) -> None:
        """In one transaction, raise the shards' `min_versions`, delete older rows, and upsert those of `shards`."""
        with self.database.write_transaction() as connection:
            for shard, min_version in min_versions.items():
                connection.execute(
                    "INSERT INTO floors VALUES (?, ?, ?) ON CONFLICT (generation, shard) "
                    "DO UPDATE SET version = MAX(version, excluded.version)",
                    (generation, shard, min_version),
                )
                connection.execute(
                    f"DELETE FROM totals WHERE {_SHARD_CONDITION} AND version < ?",
                    (AGGREGATE_FORMAT, generation, shard, min_version),
                )
            stored_min_versions = dict(
                connection.execute("SELECT shard, version FROM floors WHERE generation = ?", (generation,))
            )
            connection.executemany(
                "INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
                "ON CONFLICT (format, generation, shard, tally, funnel, bucket) "
                "DO UPDATE SET version = excluded.version, data = excluded.data WHERE excluded.version >= version",
                [
                    (AGGREGATE_FORMAT, generation, shard, *key, *row)
                    for shard, rows in shards.items()
                    for key, row in rows.items()
                    if row.version >= stored_min_versions.get(shard, 0)
                ],
            )
