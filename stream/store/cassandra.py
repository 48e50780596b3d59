"""The `Store` interface on Cassandra. Calls block, so the worker makes them from a thread."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cassandra
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile, NoHostAvailable
from cassandra.concurrent import execute_concurrent
from cassandra.connection import ConnectionException, DefaultEndPoint
from cassandra.policies import (
    ConstantReconnectionPolicy,
    DCAwareRoundRobinPolicy,
    FallthroughRetryPolicy,
    TokenAwarePolicy,
)
from cassandra.protocol import ErrorMessage
from cassandra.protocol import ServerError as InternalError
from cassandra.query import BatchStatement, BatchType, tuple_factory

from stream.common.tls import create_tls_context
from stream.config.settings import ConnectionSettings
from stream.engine.aggregates.aggregate_set import RowKey
from stream.errors import ServerError, SettingError
from stream.protocol.aggregate_rows import (
    AGGREGATE_FORMAT,
    STATUS_KEY,
    RowFragment,
    ShardRows,
    decode_status,
    join_fragments,
    split_row,
)
from stream.protocol.catalog import CATALOG_FORMAT, Catalog
from stream.protocol.codec import decode_record, encode_record
from stream.store import cql_schema
from stream.store.base import CounterKey, Store

_MAX_BATCH_BYTES = 4 * 2**20
_STATEMENT_OVERHEAD_BYTES = 200
_MAX_COUNTER_BATCH_STATEMENTS = 200
# With more changed rows than this, the entire shard is read instead.
_MAX_KEYS_PER_QUERY = 100
_MAX_CONCURRENT_WRITES = 16
_SCHEMA_TIMEOUT_S = 60
_DEFAULT_PORT = 9042
_SHARD_CONDITION = "format = ? AND generation = ? AND shard = ?"


class CassandraStore(Store):
    def __init__(self, settings: ConnectionSettings) -> None:
        if not settings.cassandra:
            raise SettingError(
                "Cassandra's address is required; pass --cassandra HOST:PORT, or a server's --data-dir"
            )
        self._settings = settings
        self.keyspace = cql_schema.get_keyspace_name(settings)
        self.name = f"the keyspace {self.keyspace}"
        self._prepared_statements: dict[str, Any] = {}
        with self._translate_errors("reach"):
            self._cluster = _create_cluster(settings)
            try:
                self._session = self._cluster.connect()
            except BaseException:
                self._cluster.shutdown()
                raise

    def close(self) -> None:
        self._cluster.shutdown()

    def find_missing_tables(self) -> list[str]:
        query = "SELECT table_name FROM system_schema.tables WHERE keyspace_name = ?"
        existing_tables = {name for (name,) in self._execute_query(query, self.keyspace.strip('"'))}
        return [name for name in cql_schema.TABLES if name not in existing_tables]

    def create_missing_tables(self) -> None:
        missing_tables = self.find_missing_tables()
        statements = [cql_schema.format_create_table(self.keyspace, name) for name in missing_tables]
        query = "SELECT keyspace_name FROM system_schema.keyspaces WHERE keyspace_name = ?"
        if missing_tables and not self._execute_query(query, self.keyspace.strip('"')):
            datacenter = (
                self._settings.cassandra_datacenter
                or self._execute_query("SELECT data_center FROM system.local")[0][0]
            )
            node_count = sum(host.datacenter == datacenter for host in self._cluster.metadata.all_hosts())
            replication_factor = self._settings.cassandra_replication or min(node_count, 3)
            statements.insert(
                0, cql_schema.format_create_keyspace(self.keyspace, datacenter, replication_factor)
            )
        with self._translate_errors("create the tables in"):
            for statement in statements:
                self._session.execute(statement, timeout=_SCHEMA_TIMEOUT_S)
        for name, empty_condition in cql_schema.EMPTY_CONDITIONS.items():
            self._query_new_table(f"SELECT * FROM {self.keyspace}.{name} WHERE {empty_condition}")

    def grant_permissions(self, role: str) -> None:
        """Grant `role` the permissions that a worker needs."""
        with self._translate_errors("grant permissions in"):
            for statement in cql_schema.format_grants(self.keyspace, role):
                self._session.execute(statement, timeout=_SCHEMA_TIMEOUT_S)

    def verify_permissions(self) -> None:
        """Raise `ServerError` unless this user may read and write every table. No row is changed."""
        for name, empty_condition in cql_schema.EMPTY_CONDITIONS.items():
            self._execute_query(f"SELECT * FROM {self.keyspace}.{name} WHERE {empty_condition}")
            delete = self._prepare_statement(f"DELETE FROM {self.keyspace}.{name} WHERE {empty_condition}")
            self._execute_writes([(delete, ())])

    def read_catalog(self) -> Catalog | None:
        if "catalog" in self.find_missing_tables():
            return None
        rows = self._query_new_table(f"SELECT data FROM {self.keyspace}.catalog WHERE name = 'catalog'")
        return decode_record(rows[0][0], Catalog, CATALOG_FORMAT) if rows else None

    def write_catalog(self, catalog: Catalog) -> None:
        insert = self._prepare_statement(
            f"INSERT INTO {self.keyspace}.catalog (name, data) VALUES ('catalog', ?) USING TIMESTAMP ?"
        )
        self._execute_writes([(insert, (encode_record(catalog, CATALOG_FORMAT), catalog.revision))])

    def read_rows(self, generation: int, shard: int, cached_rows: ShardRows | None = None) -> ShardRows:
        partition_key = AGGREGATE_FORMAT, generation, shard
        if cached_rows:
            query = f"SELECT tally, funnel, bucket, part, WRITETIME(data) FROM {self.keyspace}.totals"
            fragments = self._execute_query(f"{query} WHERE {_SHARD_CONDITION}", *partition_key)
            versions = {RowKey(*key): version for *key, number, version in fragments if number == 0}
            unchanged_rows = {
                key: row for key, row in cached_rows.items() if versions.get(key) == row.version
            }
            changed_keys = list(versions.keys() - unchanged_rows.keys() | {STATUS_KEY})
            if len(changed_keys) <= _MAX_KEYS_PER_QUERY:
                condition = f"{_SHARD_CONDITION} AND (tally, funnel, bucket) IN ?"
                rows = self._select_rows(condition, *partition_key, changed_keys)
                # A publication between the two queries may have changed other rows too.
                if STATUS_KEY in rows and rows[STATUS_KEY].version == versions.get(STATUS_KEY):
                    return unchanged_rows | rows
        return self._select_rows(_SHARD_CONDITION, *partition_key)

    def read_versions(self, generation: int, shard_count: int) -> list[int]:
        query = f"SELECT WRITETIME(data) FROM {self.keyspace}.totals WHERE {_SHARD_CONDITION} AND tally = ?"
        results = (
            self._execute_query(query, AGGREGATE_FORMAT, generation, shard, STATUS_KEY.table)
            for shard in range(shard_count)
        )
        return [rows[0][0] if rows else 0 for rows in results]

    def write_rows(
        self, generation: int, shards: Mapping[int, ShardRows], *, drop_older: Iterable[int]
    ) -> None:
        """Write the rows in batches. Up to `_MAX_BATCH_BYTES` of one shard become visible atomically."""
        insert = self._prepare_statement(
            f"INSERT INTO {self.keyspace}.totals (format, generation, shard, tally, funnel, bucket, part, data) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) USING TIMESTAMP ?"
        )
        leading_batches, final_batches = [], {}
        for shard, rows in shards.items():
            batch, batch_bytes = BatchStatement(BatchType.UNLOGGED), 0
            # The status row goes last, so that it never describes rows that have not been written.
            for key in sorted(rows, key=lambda key: key == STATUS_KEY):
                for _, number, version, data in split_row(key, rows[key]):
                    if batch_bytes > _MAX_BATCH_BYTES:
                        leading_batches.append(batch)
                        batch, batch_bytes = BatchStatement(BatchType.UNLOGGED), 0
                    batch.add(insert, (AGGREGATE_FORMAT, generation, shard, *key, number, data, version))
                    batch_bytes += len(data) + _STATEMENT_OVERHEAD_BYTES
            final_batches[shard] = batch
        delete = self._prepare_statement(
            f"DELETE FROM {self.keyspace}.totals USING TIMESTAMP ? WHERE {_SHARD_CONDITION}"
        )
        for shard in drop_older:
            last_obsolete_version = decode_status(shards[shard]).full_version - 1
            final_batches[shard].add(delete, (last_obsolete_version, AGGREGATE_FORMAT, generation, shard))
        self._execute_writes([(batch, ()) for batch in leading_batches])
        self._execute_writes([(batch, ()) for batch in final_batches.values()])

    def drop_generation(self, generation: int, shard_count: int) -> None:
        # The tombstone's wall-clock timestamp exceeds every version, so a delayed write cannot restore a row.
        delete = self._prepare_statement(f"DELETE FROM {self.keyspace}.totals WHERE {_SHARD_CONDITION}")
        self._execute_writes(
            [(delete, (AGGREGATE_FORMAT, generation, shard)) for shard in range(shard_count)]
        )

    def read_counters(self, table_name: str, partition: str | None = None) -> dict[CounterKey, int]:
        key_columns = list(cql_schema.COUNTER_TABLES[table_name].keys)
        query = f"SELECT {', '.join(key_columns)}, count FROM {self.keyspace}.{table_name}"
        if partition is None:
            rows = self._execute_query(query)
        else:
            rows = self._execute_query(f"{query} WHERE {key_columns[0]} = ?", partition)
        return {(table_name, *row[:-1]): row[-1] for row in rows}

    def increment_counters(self, amounts: Mapping[CounterKey, int]) -> None:
        updates = {
            name: self._prepare_statement(
                f"UPDATE {self.keyspace}.{name} SET count = count + ? WHERE "
                + " AND ".join(f"{column} = ?" for column in key_columns)
            )
            for name, key_columns in cql_schema.COUNTER_TABLES.values()
        }
        batches_by_partition: dict[CounterKey, list[Any]] = {}
        for key, amount in amounts.items():
            batches = batches_by_partition.setdefault(key[:2], [])
            if not batches or len(batches[-1]) == _MAX_COUNTER_BATCH_STATEMENTS:
                batches.append(BatchStatement(BatchType.COUNTER))
            batches[-1].add(updates[key[0]], (amount, *key[1:]))
        self._execute_writes([(batch, ()) for batches in batches_by_partition.values() for batch in batches])

    def _select_rows(self, condition: str, *parameters: object) -> ShardRows:
        query = f"SELECT tally, funnel, bucket, part, WRITETIME(data), data FROM {self.keyspace}.totals"
        return join_fragments(
            RowFragment(RowKey(*key), number, version, data or b"")
            for *key, number, version, data in self._execute_query(f"{query} WHERE {condition}", *parameters)
        )

    def _query_new_table(self, query: str) -> list[Any]:
        """Return the rows of `query`, with retries: a table that is being created is listed before it is readable."""
        deadline_s = time.monotonic() + self._settings.connect_timeout.total_seconds()
        while True:
            try:
                return self._execute_query(query)
            except ServerError as error:
                cause = _get_root_cause(error.__cause__)
                is_unknown_table = isinstance(cause, cassandra.InvalidRequest | InternalError)
                if not is_unknown_table or time.monotonic() > deadline_s:
                    raise
                time.sleep(0.1)

    def _prepare_statement(self, query: str) -> Any:
        if query not in self._prepared_statements:
            with self._translate_errors("query"):
                self._prepared_statements[query] = self._session.prepare(query)
        return self._prepared_statements[query]

    def _execute_query(self, query: str, *parameters: object) -> list[Any]:
        with self._translate_errors("read from"):
            return list(self._session.execute(self._prepare_statement(query), parameters))

    def _execute_writes(self, statements: Sequence[tuple[Any, Any]]) -> None:
        with self._translate_errors("write to"):
            execute_concurrent(self._session, statements, concurrency=_MAX_CONCURRENT_WRITES)

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (
            cassandra.DriverException,
            cassandra.AuthenticationFailed,
            NoHostAvailable,
            ConnectionException,
            ErrorMessage,
            cassandra.UnresolvableContactPoints,
        ) as error:
            cause = _get_root_cause(error)
            reason = getattr(cause, "strerror", None) or cause
            raise ServerError(
                f"cannot {action} Cassandra at {','.join(self._settings.cassandra)}: {reason}"
            ) from error


def _get_root_cause(error: Any) -> object:
    return next(iter(error.errors.values()), "no node is up") if isinstance(error, NoHostAvailable) else error


def _create_cluster(settings: ConnectionSettings) -> Any:
    profile = ExecutionProfile(
        load_balancing_policy=TokenAwarePolicy(DCAwareRoundRobinPolicy(settings.cassandra_datacenter or "")),
        # Every other policy retries an increment after a connection failure, which may apply it twice.
        retry_policy=FallthroughRetryPolicy(),
        consistency_level=cassandra.ConsistencyLevel.LOCAL_QUORUM,
        row_factory=tuple_factory,
    )
    password = settings.cassandra_password
    endpoints = [DefaultEndPoint(*_parse_address(address)) for address in settings.cassandra]
    return Cluster(
        endpoints,
        port=endpoints[0].port,
        execution_profiles={EXEC_PROFILE_DEFAULT: profile},
        auth_provider=password
        and PlainTextAuthProvider(settings.cassandra_username, password.get_secret_value()),
        ssl_context=create_tls_context(
            settings.cassandra_tls or bool(settings.cassandra_tls_name),
            settings.cassandra_ca_file,
            settings.cassandra_cert_file,
            settings.cassandra_key_file,
        ),
        ssl_options=settings.cassandra_tls_name and {"server_hostname": settings.cassandra_tls_name},
        reconnection_policy=ConstantReconnectionPolicy(1, max_attempts=None),
        connect_timeout=settings.connect_timeout.total_seconds(),
        protocol_version=4,
        schema_metadata_enabled=False,
    )


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return (host.strip("[]"), int(port)) if port.isdigit() and host else (address.strip("[]"), _DEFAULT_PORT)
