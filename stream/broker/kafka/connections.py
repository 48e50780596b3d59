"""Configure, start and stop Kafka clients, and translate their errors to this project's."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from aiokafka import errors

from stream.broker.base import OffsetOutOfRangeError
from stream.broker.kafka.aiokafka_compat import force_close_client, probe_connection
from stream.common.tls import create_tls_context
from stream.config.settings import ConnectionSettings
from stream.errors import ServerError

# A client whose broker is down can hang in `stop`.
_STOP_TIMEOUT_S = 3


def build_client_options(settings: ConnectionSettings) -> dict[str, Any]:
    """Return the keyword arguments with which any aiokafka client connects under `settings`."""
    options: dict[str, Any] = {"bootstrap_servers": list(settings.kafka), "client_id": "funnelstream"}
    tls_context = create_tls_context(
        settings.kafka_tls, settings.kafka_ca_file, settings.kafka_cert_file, settings.kafka_key_file
    )
    protocol = "SSL" if tls_context else "PLAINTEXT"
    if settings.kafka_sasl and settings.kafka_password:
        protocol = f"SASL_{protocol}"
        options["sasl_mechanism"] = settings.kafka_sasl
        options["sasl_plain_username"] = settings.kafka_username
        options["sasl_plain_password"] = settings.kafka_password.get_secret_value()
    return options | {"security_protocol": protocol, "ssl_context": tls_context}


@contextmanager
def translate_kafka_errors(action: str) -> Iterator[None]:
    """Raise the block's Kafka errors as `OffsetOutOfRangeError`, or as `ServerError("cannot <action>: ...")`."""
    try:
        yield
    except errors.OffsetOutOfRangeError as error:
        raise OffsetOutOfRangeError(f"unread records were deleted from Kafka: {error.args[0]}") from error
    except (errors.KafkaError, ssl.SSLError, ConnectionError) as error:
        raise ServerError(f"cannot {action}: {error}") from error
    except TimeoutError as error:
        raise ServerError(f"cannot {action}: the request to Kafka timed out") from error


@asynccontextmanager
async def start_client(
    client: Any, options: dict[str, Any], action: str, timeout_s: float
) -> AsyncIterator[Any]:
    """Start `client` within `timeout_s`, yield it, and stop it afterwards.

    If it cannot connect, its `options` are used to find the cause, and `action` goes in the error message.
    """
    try:
        with translate_kafka_errors(action):
            async with asyncio.timeout(timeout_s):
                try:
                    await client.start()
                except errors.KafkaConnectionError:
                    await probe_connection(**options)
                    raise
        yield client
    finally:
        await stop_client(client)


async def stop_client(client: Any) -> None:
    """Stop `client` in a separate task, since aiokafka's shutdown can swallow a cancellation or raise one."""
    await asyncio.wait([asyncio.create_task(_stop_or_force_close(client))])


async def _stop_or_force_close(client: Any) -> None:
    stop_task = asyncio.create_task(client.stop() if hasattr(client, "stop") else client.close())
    await asyncio.wait([stop_task], timeout=_STOP_TIMEOUT_S)
    # A client that has failed raises the same error again when it is stopped.
    if stop_task.done() and not stop_task.cancelled() and not stop_task.exception():
        return
    stop_task.cancel()
    await force_close_client(client)
