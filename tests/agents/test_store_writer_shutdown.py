"""A batch's thread can outlive its worker session, and then find the store closed."""

import pytest

from stream.agents.leader.store_writer import StoreWriter
from stream.broker import open_broker
from stream.client.bootstrap import bootstrap_pipeline
from stream.errors import ServerError
from stream.protocol.generation_context import GenerationContext
from stream.store import open_store
from tests.support.data_directory import create_data_directory


@pytest.mark.parametrize(("is_closed", "expected_warning_count"), [(False, 1), (True, 0)])
async def test_store_error_is_logged_only_while_writer_is_open(
    tmp_path, monkeypatch, caplog, is_closed, expected_warning_count
):
    def raise_server_error():
        raise ServerError("the session is shut down")

    settings = create_data_directory(tmp_path)
    broker = open_broker(settings)
    with open_store(settings) as store:
        catalog = await bootstrap_pipeline(broker, store, settings)
        monkeypatch.setattr(store, "create_missing_tables", raise_server_error)
        context = GenerationContext(broker.names, catalog.get_generation(), True, catalog.token)
        writer = StoreWriter(context, store)
        writer.is_closed = is_closed
        writer.write_batches([], catalog, is_caught_up=True)
    assert caplog.text.count("the session is shut down") == expected_warning_count
