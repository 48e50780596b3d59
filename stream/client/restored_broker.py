"""Detect that a data directory's broker was restored from a backup, so that its store has obsolete counts."""

import time

from stream.broker import open_broker
from stream.broker.base import Broker
from stream.broker.catalog_repository import find_catalog
from stream.client.progress import read_progress
from stream.common.async_tasks import run_blocking
from stream.config.settings import ConnectionSettings
from stream.errors import StateError
from stream.store import open_store
from stream.store.base import Store

# Long enough for a server that has just started to rewrite the store.
_REWRITE_TIMEOUT_S = 4
_RETRY_DELAY_S = 0.2


def validate_store_follows_broker(settings: ConnectionSettings) -> None:
    """Raise `StateError` if the store in the data directory of `settings` stays ahead of its broker."""
    directory = settings.embedded_directory
    if not (directory / "log.sqlite").exists():
        return
    deadline_s = time.monotonic() + _REWRITE_TIMEOUT_S
    with open_store(settings) as store:
        broker = open_broker(settings)
        while run_blocking(_is_store_ahead(broker, store)):
            if time.monotonic() > deadline_s:
                raise StateError(
                    f"{store.name} has counts that log.sqlite does not, as after restoring a backup. To rewrite "
                    f"them, start the server, or run: funnelstream audit --data-dir {directory}"
                )
            time.sleep(_RETRY_DELAY_S)


async def _is_store_ahead(broker: Broker, store: Store) -> bool:
    # The store is read first, because it is written second.
    if (stored_catalog := store.read_catalog()) is None:
        return False
    generation = stored_catalog.get_generation()
    stored_versions = store.read_versions(generation.number, generation.rules.shards)
    catalog = await find_catalog(broker)
    if catalog is None or catalog.token != stored_catalog.token or catalog.revision < stored_catalog.revision:
        return True
    if generation.number not in catalog.generations:
        return False
    progress = await read_progress(broker, generation)
    return any(
        version > shard.track.version for version, shard in zip(stored_versions, progress.shards, strict=True)
    )
