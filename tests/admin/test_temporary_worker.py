import time

import pytest

import stream
from stream.agents.leader.store_writer import StoreWriter
from tests.support.server import ServerProcess, make_event, run_cli


@pytest.mark.integration
def test_query_without_a_server_leaves_the_store_up_to_date(tmp_path, monkeypatch):
    with ServerProcess(tmp_path) as server:
        server.post([make_event("ana"), make_event("ana", "lead", 1)])
        server.wait_for_report(lambda report: report["as_of"])
    write_batches, deadlines_s = StoreWriter.write_batches, []

    def write_after_a_second(writer, batches, catalog, *, is_caught_up):
        deadlines_s.append(time.monotonic() + 1)
        write_batches(
            writer, batches, catalog, is_caught_up=is_caught_up and time.monotonic() > deadlines_s[0]
        )

    monkeypatch.setattr(StoreWriter, "write_batches", write_after_a_second)
    assert stream.explain("ana", data_dir=server.data_dir).event_count == 2
    assert "no differences" in run_cli("audit", "--data-dir", server.data_dir).stdout
