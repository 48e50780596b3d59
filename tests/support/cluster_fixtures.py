"""Fixtures of the tests that run workers on Kafka and Cassandra."""

import pytest

from stream.traffic import Traffic, encode_json_lines
from tests.support.cluster import Cluster


@pytest.fixture
def cluster(kafka, cassandra, namespace, tmp_path):
    with Cluster(kafka, cassandra, namespace, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def traffic_file(tmp_path):
    """A function that writes traffic with anonymous ids, disorder and duplicates, and returns the path."""

    def write_traffic(people=3_000, seed=0, **traffic_options):
        path = tmp_path / f"traffic-{seed}.jsonl"
        path.write_bytes(encode_json_lines(Traffic(people=people, seed=seed, **traffic_options).events()))
        return path

    return write_traffic
