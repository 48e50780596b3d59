"""The message broker, which is the source of truth: Kafka, or a SQLite file in the data directory."""

from stream.broker.base import Broker
from stream.config.settings import ConnectionSettings


def open_broker(settings: ConnectionSettings) -> Broker:
    """Return the broker that `settings` select. Only that implementation's libraries are imported."""
    if settings.is_embedded:
        from stream.broker.sqlite.broker import SqliteBroker

        return SqliteBroker(settings)
    from stream.broker.kafka.broker import KafkaBroker

    return KafkaBroker(settings)
