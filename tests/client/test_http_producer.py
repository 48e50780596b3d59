"""Retries of the HTTP producer, against a mock transport."""

from functools import partial

import httpx
import pytest

from stream.client import http_producer
from stream.columnar.string_array import StringArray
from stream.common.backoff import ExponentialBackoff
from stream.errors import ServerError

STORED = httpx.Response(200, json={"rejected": [{"index": 1, "reason": "no user_id"}]})
UNAVAILABLE = httpx.Response(503, json={"message": "the disk is full"})
CONNECTION_ERROR = httpx.ConnectError("connection refused")


@pytest.fixture
def post_records(monkeypatch):
    """Return a function that posts two records, and takes each attempt's result from the front of `outcomes`."""
    short_backoff = partial(ExponentialBackoff, initial_delay_s=0.001, max_delay_s=0.001)
    monkeypatch.setattr(http_producer, "ExponentialBackoff", lambda **_: short_backoff())

    async def post_records(outcomes):
        def handle_request(request):
            assert request.content == b"{}\n[]"
            if isinstance(outcome := outcomes.pop(0), Exception):
                raise outcome
            return outcome

        transport = httpx.MockTransport(handle_request)
        monkeypatch.setattr(httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport))
        async with http_producer.open_http_producer("http://localhost:8000", None) as post:
            return await post(StringArray.from_bytes([b"{}", b"[]"]))

    return post_records


async def test_server_and_transport_errors_are_retried_until_success(post_records):
    assert await post_records([UNAVAILABLE, CONNECTION_ERROR, STORED]) == ["no user_id"]


async def test_producer_fails_after_eight_attempts(post_records):
    outcomes = [*[UNAVAILABLE] * 8, STORED]
    with pytest.raises(ServerError, match="status 503: the disk is full"):
        await post_records(outcomes)
    assert outcomes == [STORED]


async def test_server_that_never_responded_is_not_retried(post_records):
    with pytest.raises(ServerError, match="cannot reach http://localhost:8000/api/events"):
        await post_records([CONNECTION_ERROR, STORED])
