"""Views derived from the broker: the aggregate store (Cassandra or SQLite), and the Parquet archive."""

from stream.config.settings import ConnectionSettings
from stream.store.base import Store


def open_store(settings: ConnectionSettings) -> Store:
    """Return the store that `settings` select. Only that implementation's libraries are imported."""
    if settings.is_embedded:
        from stream.store.sqlite import SqliteStore

        return SqliteStore(settings)
    from stream.store.cassandra import CassandraStore

    return CassandraStore(settings)
