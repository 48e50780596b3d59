"""The Cassandra schema. `python -m stream.store.cql_schema` prints it as CQL."""

from typing import NamedTuple

from stream.config.settings import ConnectionSettings


class CounterTable(NamedTuple):
    name: str
    # The CQL type of each primary key column. The first is the partition key.
    keys: dict[str, str]

    @property
    def cql(self) -> str:
        """The table's definition, as it follows `CREATE TABLE`."""
        columns = "".join(f"{name} {cql_type}, " for name, cql_type in self.keys.items())
        return f"{self.name} ({columns}count counter, PRIMARY KEY ({', '.join(self.keys)}))"


CONVERSION_RATE = CounterTable("conversion_rate", {"company": "text", "ad": "text", "product": "text"})
STEP_COUNTS = CounterTable("step_counts", {"funnel": "text", "position": "int", "step": "text"})
TRANSITION_COUNTS = CounterTable(
    "transition_counts", {"funnel": "text", "from_step": "text", "to_step": "text"}
)
COUNTER_TABLES = {table.name: table for table in (CONVERSION_RATE, STEP_COUNTS, TRANSITION_COUNTS)}

TABLES = {
    "catalog": "catalog (name text PRIMARY KEY, data blob)",
    # Rows are overwritten constantly, and leveled compaction keeps such rows cheap to read.
    "totals": "totals (format int, generation int, shard int, tally text, funnel text, bucket bigint, part int, "
    "data blob, PRIMARY KEY ((format, generation, shard), tally, funnel, bucket, part)) "
    "WITH compaction = {'class': 'LeveledCompactionStrategy'}",
    **{name: table.cql for name, table in COUNTER_TABLES.items()},
}

# For each table, a WHERE condition that matches no row.
EMPTY_CONDITIONS = {
    "catalog": "name IN ()",
    "totals": "format IN () AND generation IN () AND shard IN ()",
    **{name: f"{next(iter(table.keys))} IN ()" for name, table in COUNTER_TABLES.items()},
}


def get_keyspace_name(settings: ConnectionSettings) -> str:
    """Return the keyspace of `settings`, quoted since a namespace may start with a digit or be a CQL keyword."""
    return '"' + (settings.namespace or "funnelstream").lower().replace("-", "_") + '"'


def format_create_keyspace(keyspace: str, datacenter: str, replication_factor: int) -> str:
    replication = (
        f"{{'class': 'NetworkTopologyStrategy', {_quote_literal(datacenter)}: {replication_factor}}}"
    )
    return f"CREATE KEYSPACE IF NOT EXISTS {keyspace} WITH replication = {replication};"


def format_create_table(keyspace: str, table_name: str) -> str:
    return f"CREATE TABLE IF NOT EXISTS {keyspace}.{TABLES[table_name]};"


def format_grants(keyspace: str, role: str) -> list[str]:
    """Return the statements that give `role` the permissions that a worker needs on `keyspace`."""
    return [
        f"GRANT {permission} ON KEYSPACE {keyspace} TO {_quote_literal(role)};"
        for permission in ("SELECT", "MODIFY")
    ]


def format_schema(settings: ConnectionSettings) -> str:
    """Return the statements that create the keyspace of `settings` and its tables, one per line."""
    keyspace = get_keyspace_name(settings)
    create_keyspace = format_create_keyspace(
        keyspace, settings.cassandra_datacenter or "datacenter1", settings.cassandra_replication or 3
    )
    return "\n".join([create_keyspace, *(format_create_table(keyspace, name) for name in TABLES)])


def _quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


if __name__ == "__main__":
    print(format_schema(ConnectionSettings()))
