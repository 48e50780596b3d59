"""Behaviour of the Cassandra store that the SQLite store does not share."""

from concurrent.futures import ThreadPoolExecutor

from stream.config.settings import ConnectionSettings
from stream.store import open_store
from tests.support.polling import wait_until


def test_store_waits_for_tables_that_another_worker_is_creating(cassandra, namespace):
    def start_worker(is_creator):
        with open_store(ConnectionSettings(cassandra=cassandra, namespace=namespace)) as store:
            # Poll without a delay, to query a table as soon as it is listed and before it is readable.
            if not is_creator:
                wait_until(
                    lambda: "catalog" not in store.find_missing_tables(),
                    "the catalog table",
                    poll_interval_s=0,
                )
            catalog = store.read_catalog()
            if not is_creator:
                wait_until(lambda: not store.find_missing_tables(), "all tables", poll_interval_s=0)
            store.create_missing_tables()
            return catalog, store.read_counters("transition_counts")

    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(start_worker, (True, False, False))) == [(None, {})] * 3
