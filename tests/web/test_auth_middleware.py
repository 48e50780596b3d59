"""Host and origin checks for the requests that a browser makes, and validation of the server's settings."""

import httpx
import pytest
from starlette.responses import Response

from stream.config.loader import load_settings
from stream.config.settings import ServerSettings
from stream.errors import SettingError
from stream.web.auth_middleware import AuthMiddleware
from stream.web.startup import open_listener
from tests.support.server import READ_TOKEN, WRITE_KEY

OTHER_ORIGIN = "https://other.example"


async def send_request(path, headers, **overrides):
    """Return the response of the middleware, in process, around an application that always returns 200."""
    middleware = AuthMiddleware(Response(), ServerSettings(**overrides), ["/api/events"], ["/healthz"])
    transport = httpx.ASGITransport(middleware)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:8000") as client:
        return await client.post(path, headers=headers)


async def get_write_and_read_statuses(headers, **overrides):
    return [(await send_request(path, headers, **overrides)).status_code for path in ("/api/events", "/")]


@pytest.mark.parametrize("path", ["/api/events", "/api/report"])
@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"host": "127.0.0.1:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}, 200),
        # A form, a sandboxed frame, another port, a script element and a frame.
        ({"origin": OTHER_ORIGIN, "content-type": "text/plain", "sec-fetch-dest": "document"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"}, 403),
        ({"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"}, 403),
        # DNS rebinding.
        ({"host": "other.example", "origin": "http://other.example", "sec-fetch-site": "same-origin"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
    ],
)
async def test_only_same_origin_requests_are_allowed_by_default(path, headers, expected_status):
    response = await send_request(path, headers)
    assert response.status_code == expected_status
    assert "access-control-allow-origin" not in response.headers


async def test_cross_site_link_opens_dashboard():
    response = await send_request("/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("setting", "expected_statuses"), [("write_origins", [200, 403]), ("read_origins", [403, 200])]
)
async def test_write_and_read_origins_are_independent(setting, expected_statuses):
    statuses = await get_write_and_read_statuses({"origin": OTHER_ORIGIN}, **{setting: OTHER_ORIGIN})
    assert statuses == expected_statuses


async def test_write_key_alone_does_not_allow_reads_under_other_host_names():
    assert await get_write_and_read_statuses({"host": "stats.example"}, write_key=WRITE_KEY) == [200, 403]


@pytest.mark.parametrize("tokens", [{}, {"write_key": WRITE_KEY}, {"read_token": READ_TOKEN}])
def test_non_loopback_host_requires_both_tokens(tokens):
    with pytest.raises(SettingError, match="needs tokens"):
        open_listener(ServerSettings(host="0.0.0.0", port=0, **tokens))


def test_port_in_use_raises_setting_error():
    with (
        open_listener(ServerSettings(port=0)) as listener,
        pytest.raises(SettingError, match="choose another --host or --port"),
    ):
        open_listener(ServerSettings(port=listener.getsockname()[1]))


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"read_token": "hunter2"}, "openssl rand"),
        ({"read_token": "hunter2" * 3, "write_key": "hunter2" * 3}, "must differ"),
        ({"read_origins": "*"}, "any web page"),
        ({"write_origins": "shop.example.com"}, "not an origin"),
    ],
)
def test_unsafe_settings_are_rejected_without_revealing_secrets(overrides, expected_message):
    with pytest.raises(SettingError, match=expected_message) as error_info:
        load_settings(**overrides)
    assert "hunter2" not in str(error_info.value)
