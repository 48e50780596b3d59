"""Limits that uvicorn's HTTP protocol lacks: a request timeout, a header size and a number of connections."""

import asyncio
import resource
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 2**20
_MAX_CONNECTIONS = 10_000
_TIMEOUT_RESPONSE = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


def get_max_connections() -> int:
    """Return how many connections may be open. The other file descriptors are left to the worker and the store."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        _MAX_CONNECTIONS if soft_limit == resource.RLIM_INFINITY else min(soft_limit // 2, _MAX_CONNECTIONS)
    )


def create_bounded_protocol(timeout_s: float) -> type[HttpToolsProtocol]:
    """Return a protocol class that closes a connection whose request is not fully received within `timeout_s`.

    Past `get_max_connections`, a new connection evicts the longest idle one that is not awaiting a response.
    """
    max_connections = get_max_connections()
    # An ordered set, with the most recently active connection last.
    open_connections: dict[BoundedProtocol, None] = {}

    class BoundedProtocol(HttpToolsProtocol):
        _request_timer: asyncio.TimerHandle | None = None
        _is_receiving = True
        _is_in_headers = True
        _header_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()
            open_connections[self] = None
            if len(open_connections) > max_connections:
                evicted = next(other for other in open_connections if other._is_evictable())
                del open_connections[evicted]
                evicted.transport.abort()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            open_connections.pop(self, None)
            self._cancel_timer()

        def data_received(self, data: bytes | memoryview) -> None:
            # Any data cancels uvicorn's keep-alive timer, even a stray line ending that starts no request.
            self._is_receiving = True
            open_connections[self] = open_connections.pop(self, None)
            super().data_received(data)
            if self._is_receiving:
                self._start_timer()
                if self._is_in_headers:
                    self._header_bytes += len(data)
                if self._header_bytes > _MAX_HEADER_BYTES:
                    self.transport.abort()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._cancel_timer()
            self._is_receiving = self._is_in_headers = True

        def on_headers_complete(self) -> None:
            self._is_in_headers, self._header_bytes = False, 0
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            super().on_message_complete()
            self._cancel_timer()
            # If the response was sent before the request ended, uvicorn has no keep-alive timer, so restart ours.
            self._is_receiving = self.cycle.response_complete

        def _is_evictable(self) -> bool:
            return not self.cycle or self.cycle.more_body or self.cycle.response_complete

        def _start_timer(self) -> None:
            if self._request_timer is None:
                self._request_timer = self.loop.call_later(timeout_s, self._close_on_timeout)

        def _cancel_timer(self) -> None:
            if self._request_timer:
                self._request_timer.cancel()
                self._request_timer = None

        def _close_on_timeout(self) -> None:
            if self.cycle and not self.cycle.response_started:
                self.transport.write(_TIMEOUT_RESPONSE)
            self.transport.close()

    return BoundedProtocol
