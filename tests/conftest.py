import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import StringDictionary
from tests.servers import (
    ADDRESS_VARIABLES,
    Cassandra,
    Kafka,
    clear_product_environment,
    find_missing_tools,
    launch_servers,
)

pytest_plugins = ["tests.support.cluster_fixtures"]

SERVER_FIXTURES = {"java", "kafka", "cassandra"}

clear_product_environment()
# On a cold kernel cache, a command prints a notice to stderr, which tests compare.
StringDictionary().intern_strings(StringArray.from_strings([""]))


def pytest_configure(config):
    is_derandomized = config.getoption("hypothesis_seed") is None
    settings.register_profile(
        "seeded", derandomize=is_derandomized, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SERVER_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def java():
    """Skip a test that starts its own servers if their tools are missing. In CI, fail it."""
    if missing_tools := find_missing_tools():
        reason = f"the test servers need {' and '.join(missing_tools)}, which cannot be found"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session")
def launched_servers(java, tmp_path_factory):
    """The servers of a bare `pytest` run. `make test` starts one pair for all test processes instead."""
    with ExitStack() as stack:
        yield launch_servers(tmp_path_factory.mktemp("servers"), stack)


def get_server_address(server_class, request):
    if address := os.environ.get(ADDRESS_VARIABLES[server_class]):
        return address
    return request.getfixturevalue("launched_servers")[server_class].wait_until_ready().address


@pytest.fixture(scope="session")
def kafka(request):
    return get_server_address(Kafka, request)


@pytest.fixture(scope="session")
def cassandra(request):
    return get_server_address(Cassandra, request)


@pytest.fixture
def namespace():
    """A namespace that isolates the test's topics and tables from those of other tests and runs."""
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the public data sets, which are not part of the project."""
    default_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    directory = Path(os.environ.get("FUNNELSTREAM_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist; set FUNNELSTREAM_TEST_DATA to the public data sets")
    return directory
