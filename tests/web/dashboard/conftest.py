"""A server with a month of generated traffic, and a Chromium page to view it in."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from stream.traffic import Drop, Traffic, encode_json_lines
from tests.support.threaded_server import ThreadedServer

RULES = {"by": "device,channel", "exits": "declined", "window": "14d", "zone": "Europe/Paris"}
TRAFFIC = Traffic(people=12_000, days=30, exit_state="declined", drop=Drop("lead", 27, 0.3, "mobile"))

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def events_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "events.jsonl"
    path.write_bytes(encode_json_lines(TRAFFIC.events()))
    return path


@pytest.fixture(scope="package")
def server(tmp_path_factory, events_path):
    """A server that has ingested `events_path`. It is shared, so tests must not send it more events."""
    with ThreadedServer(tmp_path_factory.mktemp("server"), shards=2, **RULES) as server:
        server.ingest_events(events_path.read_bytes())
        yield server


# Playwright occupies this thread's event loop while it runs, so its scope must be no wider than a module.
@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        reason = "the browser tests need `chromium` on PATH"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)


@pytest.fixture
def page(browser):
    """A page that fails the test if it requests another host, or if `page.console_errors` is not empty at the end."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.console_errors, requested_urls = [], []

        def record_console_message(message):
            if message.type in ("error", "warning"):
                page.console_errors.append(message.text)

        page.on("console", record_console_message)
        page.on("pageerror", lambda error: page.console_errors.append(str(error)))
        page.on("request", lambda request: requested_urls.append(request.url))
        yield page
    assert page.console_errors == []
    assert {urlsplit(url).hostname for url in requested_urls} <= {"127.0.0.1", None}
