"""Real Kafka and Cassandra servers on loopback, run from their Maven artifacts, for tests and benchmarks.

Each keeps its data and `server.log` in its own directory. `with Kafka(directory) as kafka:` starts a server, and
kills it at the end of the block.
"""

import os

from tests.servers.cassandra import Cassandra
from tests.servers.jars import find_missing_tools
from tests.servers.kafka import Kafka, KafkaCluster
from tests.servers.security import Security

__all__ = [
    "ADDRESS_VARIABLES",
    "Cassandra",
    "Kafka",
    "KafkaCluster",
    "Security",
    "clear_product_environment",
    "find_missing_tools",
    "launch_servers",
]

# If set, each variable has the address of a running server, and none is started.
ADDRESS_VARIABLES = {Kafka: "FUNNELSTREAM_TEST_KAFKA", Cassandra: "FUNNELSTREAM_TEST_CASSANDRA"}


def launch_servers(directory, exit_stack):
    """Launch the servers whose address variable is unset, and return them by class. `exit_stack` kills them."""
    servers = {
        server_class: server_class(directory / server_class.__name__.lower())
        for server_class, variable in ADDRESS_VARIABLES.items()
        if not os.environ.get(variable)
    }
    for server in servers.values():
        exit_stack.callback(server.kill)
        server.launch()
    return servers


def clear_product_environment():
    """Unset the developer's `FUNNELSTREAM_*` settings, which could point a test at their cluster."""
    for variable in list(os.environ):
        if variable.startswith("FUNNELSTREAM_") and not variable.startswith("FUNNELSTREAM_TEST_"):
            del os.environ[variable]
