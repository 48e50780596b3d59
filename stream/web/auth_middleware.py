"""Authentication, CORS and security headers. Every request other than ingestion and health checks is a read.

A browser presents the read token as the password of HTTP Basic authentication. It then repeats it on the page's
requests and its event stream, to this origin only, so the token never appears in a URL.
"""

import binascii
import hmac
import re
from base64 import b64decode
from collections.abc import Collection, Mapping

from pydantic import SecretStr
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stream.config.settings import ServerSettings
from stream.web.asgi_responses import Header, HttpError

Headers = Mapping[bytes, bytes]

_MAX_READ_BODY_BYTES = 2**20
# Hosts that are immune to DNS rebinding: localhost and IP addresses.
_LOCAL_HOST_PATTERN = re.compile(rb"(([\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
_CONTENT_SECURITY_POLICY = (
    # Inline styles are allowed because Plotly adds style elements.
    b"default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; font-src 'self'; "
    b"connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"vary", b"Origin"),
]
_PREFLIGHT_HEADERS = [
    (b"access-control-allow-methods", b"GET, POST"),
    (b"access-control-allow-headers", b"authorization, content-type, content-encoding, x-retry-count"),
    (b"access-control-max-age", b"7200"),
]


class AuthMiddleware:
    """Check the host, origin and read token of every request whose path is not in `public_paths`.

    The routes in `ingest_paths` check the write key themselves, because it may be in the body.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        ingest_paths: Collection[str],
        public_paths: Collection[str],
    ) -> None:
        self._app = app
        self._settings = settings
        self._ingest_paths = ingest_paths
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers, settings = dict(scope["headers"]), self._settings
        is_ingestion = scope["path"] in self._ingest_paths
        response_headers: list[Header] = [] if is_ingestion else [*_SECURITY_HEADERS]

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *response_headers]
            await send(message)

        try:
            if scope["path"] not in self._public_paths:
                if not (settings.write_key if is_ingestion else settings.read_token):
                    _check_host(headers)
                if is_ingestion:
                    response_headers += _check_origin(headers, settings.write_origins, "--write-origins")
                else:
                    response_headers += _check_origin(headers, settings.read_origins, "--read-origins")
                if scope["method"] == "OPTIONS":
                    await send_with_headers(
                        {"type": "http.response.start", "status": 204, "headers": _PREFLIGHT_HEADERS}
                    )
                    return await send({"type": "http.response.body"})
                if not is_ingestion:
                    _check_read_request(headers, settings.read_token)
        except HttpError as error:
            return await error.send_response(send_with_headers)
        await self._app(scope, receive, send_with_headers)


def parse_credentials(headers: Headers) -> list[bytes]:
    """Return the bearer token in `headers`, or the user name and password of Basic authentication, or nothing."""
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"basic":
        return [value] if scheme.lower() == b"bearer" else []
    try:
        return b64decode(value).split(b":", 1)
    except binascii.Error:
        return []


def matches_secret(secret: SecretStr, candidates: Collection[bytes]) -> bool:
    """Return whether any of `candidates` equals `secret`, comparing in constant time."""
    expected = secret.get_secret_value().encode()
    return any(hmac.compare_digest(expected, candidate) for candidate in candidates)


def _check_host(headers: Headers) -> None:
    """Guard against DNS rebinding, by which another site's pages become same-origin with this server."""
    if not _LOCAL_HOST_PATTERN.fullmatch(headers.get(b"host", b"localhost")):
        raise HttpError(
            403,
            "without tokens the Host header must be localhost or an IP address; to use another host name, "
            "set FUNNELSTREAM_WRITE_KEY and FUNNELSTREAM_READ_TOKEN",
        )


def _check_origin(headers: Headers, allowed_origins: Collection[str], flag: str) -> list[Header]:
    """Return the CORS response headers. Raise `HttpError`, naming `flag`, for an origin that is not allowed."""
    origin, fetch_site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if origin is None:
        # Images and scripts are fetched with no Origin. A link from another site may still open the dashboard.
        if fetch_site in (None, b"none", b"same-origin") or headers.get(b"sec-fetch-dest") == b"document":
            return []
    elif fetch_site == b"same-origin" or (
        fetch_site is None and origin.partition(b"://")[2] == headers.get(b"host")
    ):
        return []
    elif {"*", origin.decode("latin-1").lower()}.intersection(allowed_origins):
        return [(b"access-control-allow-origin", origin), (b"access-control-expose-headers", b"retry-after")]
    raise HttpError(403, f"this page's origin is not allowed; add it to {flag}")


def _check_read_request(headers: Headers, read_token: SecretStr | None) -> None:
    if read_token and not matches_secret(read_token, parse_credentials(headers)):
        raise HttpError(
            401,
            "the read token is required: as a bearer token, or in a browser as the password, with any user name",
            (b"www-authenticate", b'Basic realm="funnelstream", charset="UTF-8"'),
        )
    if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > _MAX_READ_BODY_BYTES:
        raise HttpError(413, "the body of a read request needs a Content-Length of at most 1 MiB")
