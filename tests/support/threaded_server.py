"""Run the server on a thread of the test process."""

import asyncio
import threading
from concurrent.futures import Future

import httpx

from stream.broker.catalog_repository import read_catalog
from stream.client.progress import wait_until_stored
from stream.config.loader import parse_settings
from stream.transforms.live_recipe import attach_live_recipe
from stream.web.server import run_server

# Longer than the API caches a snapshot of the store.
_CACHE_EXPIRY_DELAY_S = 0.15


class ThreadedServer:
    """A server on a free loopback port, with an HTTP client for it. `overrides` are settings."""

    def __init__(self, data_directory, **overrides):
        values = {"data_dir": data_directory, "port": 0, "refit_every": "1s", **overrides}
        self._settings = attach_live_recipe(parse_settings(values))
        self._started = Future()
        self._stop_event = asyncio.Event()
        self._thread = threading.Thread(target=self._run_server)

    def __enter__(self):
        self._thread.start()
        self._loop, self.context, self._publish_events = self._started.result(120)
        self.url = f"http://127.0.0.1:{self.context.settings.port}/"
        read_token = self._settings.read_token
        auth = read_token and ("", read_token.get_secret_value())
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=60, auth=auth)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.stop()

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_event.set)
            self._thread.join()

    def ingest_events(self, json_lines):
        """Publish `json_lines`, and wait until the API's responses include them."""

        async def publish_and_wait():
            await self._publish_events(json_lines)
            generation = (await read_catalog(self.context.broker)).get_generation()
            await wait_until_stored(self.context.broker, self.context.store, generation)
            await asyncio.sleep(_CACHE_EXPIRY_DELAY_S)

        asyncio.run_coroutine_threadsafe(publish_and_wait(), self._loop).result(180)

    def get_json(self, endpoint, **query):
        """Return the body of `GET /api/<endpoint>`. Raise on an error status."""
        return self.client.get(f"api/{endpoint}", params=query).raise_for_status().json()

    def _run_server(self):
        async def signal_started(context, publish_events):
            self._started.set_result((asyncio.get_running_loop(), context, publish_events))
            await self._stop_event.wait()

        try:
            asyncio.run(run_server(self._settings, signal_started, self._stop_event))
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
