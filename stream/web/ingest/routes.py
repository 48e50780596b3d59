"""The ingestion routes. They are plain ASGI, because FastAPI's routing would cost more than handling a request."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from stream.web.asgi_responses import HttpError, send_json
from stream.web.auth_middleware import Headers, matches_secret, parse_credentials
from stream.web.ingest.body_parsing import ParsedBody, decompress_gzip, parse_native_body
from stream.web.ingest.segment_api import CALL_BY_PATH, parse_segment_body
from stream.web.ingest.write_queue import MIN_THREADED_BYTES, BodyBuffer, IngestQueue


class _IngestRoute(NamedTuple):
    parse_body: Callable[[bytes], ParsedBody]
    # Applies both before and after decompression.
    max_body_mib: int
    allows_key_in_body: bool


INGEST_ROUTES = {
    "/api/events": _IngestRoute(parse_native_body, max_body_mib=32, allows_key_in_body=False),
    **{
        path: _IngestRoute(partial(parse_segment_body, call), max_body_mib=4, allows_key_in_body=True)
        for path, call in CALL_BY_PATH.items()
    },
}


class IngestMiddleware:
    """Handle the paths in `INGEST_ROUTES`, counting the responses in `status_counts`. Pass the rest to `app`."""

    def __init__(
        self, app: ASGIApp, queue: IngestQueue, write_key: SecretStr | None, status_counts: Counter[int]
    ) -> None:
        self._app = app
        self._queue = queue
        self._write_key = write_key
        self._status_counts = status_counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (route := INGEST_ROUTES.get(scope.get("path", ""))):
            return await self._app(scope, receive, send)
        try:
            if scope["method"] != "POST":
                message = f"method {scope['method']} is not allowed; send events with POST"
                raise HttpError(405, message, (b"allow", b"POST"))
            response_body = await self._ingest_request(route, dict(scope["headers"]), receive)
        except HttpError as error:
            self._status_counts[error.status] += 1
            return await error.send_response(send)
        self._status_counts[200] += 1
        await send_json(send, 200, response_body)

    async def _ingest_request(
        self, route: _IngestRoute, headers: Headers, receive: Receive
    ) -> dict[str, Any]:
        is_authorized = self._has_write_key(parse_credentials(headers))
        if not is_authorized and not route.allows_key_in_body:
            raise _build_unauthorized_error()
        self._queue.check_load()
        with self._queue.open_body_buffer() as buffer:
            body = await _receive_body(buffer, headers, receive, route.max_body_mib * 2**20)
            if len(body) < MIN_THREADED_BYTES:
                records, body_key = route.parse_body(body)
            else:
                records, body_key = await asyncio.to_thread(route.parse_body, body)
            if not is_authorized and not self._has_write_key([body_key.encode()]):
                raise _build_unauthorized_error()
            rejections, field_errors = await self._queue.write_records(records)
        return {
            "success": True,
            "accepted": records.size - len(rejections),
            "rejected": [{"index": index, "reason": reason} for index, reason in rejections],
            **({"field_errors": list(map(asdict, field_errors))} if field_errors else {}),
        }

    def _has_write_key(self, credentials: list[bytes]) -> bool:
        """Return whether `credentials` include the write key, or none is configured."""
        return not self._write_key or matches_secret(self._write_key, credentials)


async def _receive_body(buffer: BodyBuffer, headers: Headers, receive: Receive, max_bytes: int) -> bytes:
    """Return the decompressed body, also held in `buffer`. Raise `HttpError` if it is invalid or too large."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise HttpError(415, "Content-Encoding must be gzip or absent")
    _check_body_size(int(headers.get(b"content-length", 0)), max_bytes)
    has_more = True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HttpError(408, "the connection closed before the body was complete")
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        _check_body_size(len(buffer.body) + len(chunk), max_bytes)
        buffer.append(chunk)
    body = bytes(buffer.body)
    # Only a complete body is decompressed, so a stalled upload holds no more memory than it has sent.
    if encoding == b"gzip":
        body = await _decompress_body(body, max_bytes)
        _check_body_size(len(body), max_bytes)
        buffer.clear()
        buffer.append(body)
    return body


async def _decompress_body(body: bytes, max_bytes: int) -> bytes:
    if len(body) < MIN_THREADED_BYTES:
        prefix = decompress_gzip(body, MIN_THREADED_BYTES)
        if len(prefix) <= MIN_THREADED_BYTES:
            return prefix
    return await asyncio.to_thread(decompress_gzip, body, max_bytes)


def _check_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HttpError(
            413,
            f"the body exceeds {max_bytes >> 20} MiB, before or after decompression; split it into several requests",
        )


def _build_unauthorized_error() -> HttpError:
    return HttpError(
        401, "the write key is required, as a bearer token or as the user name of Basic authentication"
    )


def build_openapi_paths() -> dict[str, Any]:
    """Return the OpenAPI path items of the ingestion routes, which FastAPI cannot discover."""
    rejection = {"type": "object", "properties": {"index": {"type": "integer"}, "reason": {"type": "string"}}}
    field_error = {"field": {"type": "string"}, "count": {"type": "integer"}, "example": {"type": "string"}}
    properties = {
        "success": {"type": "boolean"},
        "accepted": {"type": "integer"},
        "rejected": {"type": "array", "items": rejection},
        "field_errors": {"type": "array", "items": {"type": "object", "properties": field_error}},
    }
    responses: dict[str, Any] = {
        "200": {
            "description": "Stored",
            "content": {"application/json": {"schema": {"type": "object", "properties": properties}}},
        },
        "400": {"description": "The body cannot be parsed"},
        "401": {"description": "The write key is missing or wrong"},
        "413": {"description": "Too large"},
        "429": {"description": "Overloaded: retry after Retry-After"},
        "503": {"description": "Not stored: retry after Retry-After"},
    }

    def build_path_item(summary: str, schema_by_media_type: dict[str, Any]) -> dict[str, Any]:
        content = {media_type: {"schema": schema} for media_type, schema in schema_by_media_type.items()}
        body = {"required": True, "content": content}
        return {"post": {"tags": ["intake"], "summary": summary, "requestBody": body, "responses": responses}}

    native_schemas = {
        "application/json": {"type": "array", "items": {"type": "object"}},
        "application/x-ndjson": {"type": "string"},
    }
    return {"/api/events": build_path_item("Store events", native_schemas)} | {
        f"/v1/{call}": build_path_item(f"Segment's {call} call", {"application/json": {"type": "object"}})
        for call in CALL_BY_PATH.values()
    }
