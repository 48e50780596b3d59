"""The resources that the components of one server share."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from stream.broker.base import Broker
from stream.config.settings import Settings
from stream.store.base import Store


@dataclass(frozen=True)
class ServerContext:
    settings: Settings
    broker: Broker
    store: Store


# Takes JSON Lines and returns once they are durable. It waits while the pipeline is overloaded.
PublishEvents = Callable[[bytes], Awaitable[None]]
# Runs concurrently with a server, which stops when the task returns.
CompanionTask = Callable[[ServerContext, PublishEvents], Coroutine[Any, Any, object]]
