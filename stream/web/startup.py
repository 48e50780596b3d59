"""Acquire a server's socket and data directory, and prepare its broker and store."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stream.broker.catalog_repository import find_catalog
from stream.broker.sqlite.broker import SqliteBroker, try_lock_file
from stream.client.bootstrap import bootstrap_pipeline, validate_rules_match
from stream.config.settings import ServerSettings, Settings
from stream.errors import SettingError, StateError
from stream.web.context import ServerContext

DEFAULT_DATA_DIR = "funnelstream-data"


def open_listener(settings: ServerSettings) -> socket.socket:
    """Return a socket that listens on `settings.host` and `settings.port`.

    Raise `SettingError` if binding fails, or if the host is not loopback and either token is unset.
    """
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        has_tokens = settings.write_key and settings.read_token
        if not ipaddress.ip_address(address[0]).is_loopback and not has_tokens:
            raise SettingError(
                f"host {settings.host} is reachable from other machines, so it needs tokens: set "
                "FUNNELSTREAM_WRITE_KEY and FUNNELSTREAM_READ_TOKEN, each to the output of `openssl rand -hex 16`"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingError(
            f"cannot listen on {settings.host}, port {settings.port}: {reason}; choose another --host or --port"
        ) from None


@contextmanager
def lock_data_directory(settings: Settings) -> Iterator[None]:
    """Create the data directory if it is missing, and lock it. Do nothing on a cluster.

    Raise `StateError` if another server holds the lock.
    """
    if not settings.is_embedded:
        yield
        return
    data_directory = settings.embedded_directory
    # Owner access only, because it contains personal data.
    data_directory.mkdir(0o700, parents=True, exist_ok=True)
    lock_path = data_directory / "serve.lock"
    with lock_path.open("ab", buffering=0) as lock_file:
        if not try_lock_file(lock_file):
            raise StateError(
                f"another server (process {lock_path.read_text().strip()}) is using {data_directory}; stop it, or "
                "give this one another --data-dir. To run several on the same events, use --kafka and --cassandra"
            )
        lock_file.truncate(0)
        lock_file.write(b"%d\n" % os.getpid())
        SqliteBroker.create_file(settings)
        yield


async def prepare_storage(context: ServerContext, replay_arguments: Sequence[str]) -> None:
    """Bootstrap a data directory, and check the settings against the rules of the live generation.

    If they differ, raise an error that suggests the `replay` command with `replay_arguments`.
    """
    settings = context.settings
    if settings.is_embedded:
        catalog = await bootstrap_pipeline(context.broker, context.store, settings)
        validate_rules_match(settings, catalog.get_generation(), list(replay_arguments))
    elif cluster_catalog := await find_catalog(context.broker):
        validate_rules_match(settings, cluster_catalog.get_generation(), list(replay_arguments))
