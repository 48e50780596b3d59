"""Aliases on the embedded server: counted across shards, explained and erased."""

import json

import pytest

from tests.support.server import ServerProcess, make_event, run_cli

pytestmark = pytest.mark.integration


def wait_for_counts(server, expected):
    server.wait_for_report(
        lambda report: [step["reached"] for step in report["funnels"][0]["steps"]] == expected
    )


def test_alias_chain_is_one_person_until_it_is_forgotten(tmp_path):
    events = [
        make_event(None, "cart", anonymous_id="v1"),
        make_event("lead9", minute=1, type="alias", previous_id="v1"),
        make_event("u1", "paid", 3),
        make_event("other", "cart"),
    ]
    with ServerProcess(tmp_path, "--steps", "cart,paid", "--shards", "3") as server:
        server.post(events).raise_for_status()
        wait_for_counts(server, [2, 0])
        server.post([make_event("u1", minute=2, type="alias", previous_id="lead9")]).raise_for_status()
        wait_for_counts(server, [2, 1])

        options = ["--data-dir", server.data_dir, "--json"]
        explanation = json.loads(run_cli("explain", "v1", "--anonymous", *options).stdout)
        assert (explanation["user_id"], explanation["aliases"]) == ("u1", ["lead9", "v1"])
        assert explanation["event_count"] == 2

        assert json.loads(run_cli("forget", "lead9", *options).stdout)["user_ids"] == 3
        wait_for_counts(server, [1, 0])
        server.stop()
    assert not [path for path in server.data_dir.glob("*.sqlite*") if b"lead9" in path.read_bytes()]
