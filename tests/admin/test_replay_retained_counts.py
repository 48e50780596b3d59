"""A replay of a generation that has counts without their events."""

import asyncio

import pytest

import stream
from stream.admin.erasure.coordinator import erase_people
from stream.admin.replay.runner import ReplayRequest, run_replay
from stream.broker.catalog_repository import read_catalog
from stream.errors import StateError
from stream.protocol.records import TopicPartition
from tests.support.polling import wait_until
from tests.support.server import encode_events, make_event
from tests.support.threaded_server import ThreadedServer

pytestmark = pytest.mark.integration


def switch_generation(context, **request_options):
    """Run `replay --switch`, and return how many people the new generation has at the first step."""
    request = ReplayRequest(should_switch=True, **request_options)
    asyncio.run(run_replay(context.settings, context.broker, context.store, request, lambda _: None))
    return stream.report(data_dir=context.settings.data_dir).to_dict()["funnels"][0]["steps"][0]["reached"]


def assert_switch_is_rejected(context, message, **request_options):
    catalog = asyncio.run(read_catalog(context.broker))
    with pytest.raises(StateError, match=f"{message}.*--drop-retained-counts"):
        switch_generation(context, **request_options)
    assert asyncio.run(read_catalog(context.broker)) == catalog


def test_switch_drops_counts_kept_by_forget_only_with_the_flag(tmp_path, caplog):
    with ThreadedServer(tmp_path) as server:
        context = server.context
        server.ingest_events(encode_events([make_event("ana"), make_event("bo")]))
        asyncio.run(
            erase_people(context.settings, context.broker, context.store, {"uana"}, keeps_counts=True)
        )
        assert_switch_is_rejected(context, "forget --keep-counts")
        assert switch_generation(context, drops_retained_counts=True) == 1
        assert "the new generation will not have them" in caplog.text
        assert switch_generation(context) == 1


def test_switch_drops_counts_of_evicted_people_with_expired_input_only_with_the_flag(tmp_path, caplog):
    caplog.set_level("INFO", "stream.agents.track.retention")
    with ThreadedServer(tmp_path, window="1s", lookback="1s", retention="2s") as server:
        context = server.context
        server.ingest_events(encode_events([make_event("ana"), make_event("bo", minute=60)]))
        wait_until(lambda: "evicted" in caplog.text, "the eviction")
        asyncio.run(context.broker.trim_partitions({TopicPartition("signup-states", 0): 1}))
        assert_switch_is_rejected(context, "evicted by `retention`", allows_gaps=True)
        assert switch_generation(context, allows_gaps=True, drops_retained_counts=True) == 1
