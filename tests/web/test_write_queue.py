"""The memory limit of the ingestion queue."""

import httpx

from stream.broker import open_broker
from stream.store import open_store
from stream.web.app import create_app
from stream.web.context import ServerContext
from stream.web.ingest import write_queue
from tests.support.data_directory import create_data_directory


async def test_full_queue_returns_429_until_it_drains(tmp_path, monkeypatch):
    monkeypatch.setattr(write_queue, "MAX_QUEUED_BYTES", 100)
    settings = create_data_directory(tmp_path)
    with open_store(settings) as store:
        app = create_app(ServerContext(settings, open_broker(settings), store))
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            with app.state.ingest_queue.open_body_buffer() as buffer:
                buffer.append(b"x" * 99)
                response = await client.post("/api/events", content=b"[]")
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert (await client.post("/api/events", content=b"[]")).status_code == 200
