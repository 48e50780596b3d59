"""The read API on Kafka and Cassandra, with a separate worker."""

import pytest

import stream
from stream.traffic import Traffic, encode_json_lines
from tests.support.cluster import Cluster
from tests.support.polling import wait_until
from tests.support.threaded_server import ThreadedServer

pytestmark = pytest.mark.integration


def test_api_reads_from_kafka_and_cassandra(kafka, cassandra, namespace, tmp_path):
    events = Traffic(people=1_000).events()
    with Cluster(kafka, cassandra, namespace, tmp_path, shards=2) as cluster:
        cluster.start_worker()
        cluster.wait_until_ready()
        with ThreadedServer(tmp_path / "server", **cluster.overrides) as server:
            for batch in events.iter_slices(events.height // 2 + 1):
                server.ingest_events(encode_json_lines(batch))
                assert server.get_json("setup")["read"] >= batch.height
            assert server.get_json("report") == stream.report(events).to_dict()
            assert len(server.get_json("transitions")["transitions"]) == 50
            assert server.get_json("person", id="user-0-4")["user_id"] == "user-0-4"
            assert server.get_json("alerts") == {"alerts": []}

            def assert_pipeline_is_current():
                pipeline = server.get_json("pipeline")
                assert (pipeline["status"]["read"], pipeline["status"]["workers"]) == (events.height, 1)
                assert None not in [agent["lag"] for agent in pipeline["agents"]]

            wait_until(assert_pipeline_is_current, "every agent to report its lag")
