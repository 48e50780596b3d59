"""Erasure on a data directory: future-dated events, late links, posts of old events and interrupted commands."""

import asyncio
import json
import sqlite3
import subprocess
import time
from contextlib import closing

import cramjam
import pytest

from stream.admin.erasure import coordinator
from stream.broker import open_broker
from stream.store import open_store
from tests.support.polling import wait_until
from tests.support.server import encode_events, make_event
from tests.support.threaded_server import ThreadedServer

pytestmark = pytest.mark.integration


@pytest.fixture
def server(tmp_path):
    with ThreadedServer(tmp_path, shards=2) as server:
        yield server


def forget_users(settings, *user_ids):
    with open_store(settings) as store:
        ids = [f"u{user_id}" for user_id in user_ids]
        asyncio.run(coordinator.erase_people(settings, open_broker(settings), store, ids, keeps_counts=False))


def read_stored_bytes(data_directory):
    """Return the content of every file in `data_directory`, and of the log's chunks after decompression."""
    with closing(sqlite3.connect(data_directory / "log.sqlite")) as connection:
        chunks = [
            bytes(cramjam.zstd.decompress(data)) for (data,) in connection.execute("SELECT data FROM chunks")
        ]
    # Closing a database's file in this process would release the server's POSIX locks, so a child reads them.
    files = subprocess.check_output(["cat", *data_directory.glob("*.sqlite*")])
    return b"".join([*chunks, files])


def assert_erased(data_directory):
    stored_bytes = read_stored_bytes(data_directory)
    assert b"retained-" in stored_bytes
    assert stored_bytes.count(b"erased-") == 0


def get_step_counts(server):
    return [step["reached"] for step in server.get_json("report")["funnels"][0]["steps"]]


def test_received_events_are_erased_whatever_their_timestamp_and_never_stored_again(server, tmp_path):
    now_s = int(time.time())
    events = [
        make_event(None, anonymous_id="erased-phone"),
        make_event("erased-user", "lead", 1, anonymous_id="erased-phone"),
        make_event("erased-user", timestamp=now_s + 600),
        make_event(None, anonymous_id="erased-phone", timestamp=now_s + 601),
        {
            "type": "identify",
            "user_id": "erased-user",
            "anonymous_id": "erased-phone",
            "timestamp": now_s + 602,
        },
        make_event("erased-user", timestamp=now_s + 86_400),
        make_event("erased-user", timestamp="never", email="erased-user@example.com"),
        {"type": "unknown", "userId": "erased-user"},
    ]
    export = encode_events(events) + b'\n{"user_id": "erased-user", "email": "erased-user@exam'
    server.ingest_events(
        export + b"\n" + encode_events([make_event("retained-user"), {"id": "retained-reject"}])
    )
    assert "erased-user" in json.dumps([server.get_json("transitions"), server.get_json("pipeline")])

    forget_users(server.context.settings, "erased-user")
    assert_erased(tmp_path)
    assert "erased-" not in json.dumps([server.get_json("transitions"), server.get_json("pipeline")])
    assert len(server.get_json("pipeline")["rejects"]) == 1

    assert server.client.post("api/events", content=export).json()["accepted"] == 5
    assert_erased(tmp_path)
    server.ingest_events(encode_events([make_event("erased-user", timestamp=time.time())]))
    assert get_step_counts(server) == [2, 0, 0, 0]
    assert server.get_json("person", id="erased-user")["event_count"] == 1


def test_late_link_erases_its_anonymous_id_unless_another_user_owns_it(server, tmp_path):
    server.ingest_events(
        encode_events(
            [
                make_event("erased-user"),
                make_event(None, anonymous_id="erased-laptop"),
                make_event(None, anonymous_id="retained-tablet"),
                make_event("retained-user", "lead", 1, anonymous_id="retained-tablet"),
            ]
        )
    )
    forget_users(server.context.settings, "erased-user")
    late_links = [
        make_event("erased-user", "lead", 2, anonymous_id=anonymous_id)
        for anonymous_id in ("erased-laptop", "retained-tablet")
    ]
    server.ingest_events(encode_events(late_links))

    wait_until(lambda: assert_erased(tmp_path), "the linked id to be erased")
    wait_until(lambda: get_step_counts(server) == [1, 1, 0, 0], "only the other user to be counted")


def test_server_completes_an_interrupted_command_when_it_starts(tmp_path, monkeypatch):
    with ThreadedServer(tmp_path, shards=2) as server:
        server.ingest_events(encode_events([make_event("erased-user"), make_event("retained-user")]))

    async def interrupt_command(*_):
        raise InterruptedError

    monkeypatch.setattr(coordinator, "wait_until_purged", interrupt_command)
    with pytest.raises(InterruptedError):
        forget_users(server.context.settings, "erased-user")
    assert b"erased-user" in read_stored_bytes(tmp_path)

    with ThreadedServer(tmp_path, shards=2) as server:
        wait_until(lambda: assert_erased(tmp_path), "the server to complete the erasure")
        wait_until(lambda: get_step_counts(server) == [1, 0, 0, 0], "only the other user to be counted")


def test_late_alias_erases_the_other_user_with_their_aliases_and_devices(server, tmp_path):
    def make_alias(previous_id, user_id):
        return make_event(user_id, type="alias", previous_id=previous_id)

    events = [
        *map(make_event, ("erased-user", "erased-second", "erased-third", "retained-user")),
        make_event(None, anonymous_id="erased-phone"),
        make_event("erased-third", "lead", 1, anonymous_id="erased-phone"),
        make_alias("erased-third", "erased-second"),
    ]
    server.ingest_events(encode_events(events))
    forget_users(server.context.settings, "erased-user")
    server.ingest_events(encode_events([make_alias("erased-user", "erased-second")]))

    wait_until(lambda: assert_erased(tmp_path), "the aliased ids to be erased")
    wait_until(lambda: get_step_counts(server) == [1, 0, 0, 0], "only the other user to be counted")
