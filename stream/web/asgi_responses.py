"""JSON responses written directly to ASGI, for the middleware that runs ahead of FastAPI."""

from collections.abc import Iterable
from http import HTTPStatus

import msgspec
from starlette.types import Send

from stream.errors import FunnelstreamError

Header = tuple[bytes, bytes]


class HttpError(FunnelstreamError):
    """A request failed as a whole. The response has `status`, `message` and `headers`."""

    def __init__(self, status: int, message: str, *headers: Header) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    async def send_response(self, send: Send) -> None:
        # Segment's libraries log `code` and `message`.
        body = {"success": False, "code": HTTPStatus(self.status).name.lower(), "message": str(self)}
        await send_json(send, self.status, body, self.headers)


def build_retry_error(status: int, message: str, *, retry_after_s: int) -> HttpError:
    """Return an error with a Retry-After header of `retry_after_s`."""
    return HttpError(status, message, (b"retry-after", b"%d" % retry_after_s))


async def send_json(send: Send, status: int, document: object, headers: Iterable[Header] = ()) -> None:
    """Send a complete response with `document` as its JSON body."""
    body = msgspec.json.encode(document)
    content_headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": [*content_headers, *headers]})
    await send({"type": "http.response.body", "body": body})
