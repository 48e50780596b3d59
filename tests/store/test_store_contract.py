"""The behaviour that the SQLite store and the Cassandra store must share.

The tests share one store, so each uses its own generation numbers.
"""

import uuid

import pytest

from stream.config.loader import load_settings
from stream.engine.aggregates.aggregate_set import RowKey
from stream.protocol.aggregate_rows import STATUS_KEY, PublicationStatus, VersionedRow, encode_status
from stream.protocol.catalog import Catalog
from stream.store import open_store
from tests.support.data_directory import create_data_directory


@pytest.fixture(scope="module", params=["sqlite", pytest.param("cassandra", marks=pytest.mark.integration)])
def store(request, tmp_path_factory):
    if request.param == "sqlite":
        settings = create_data_directory(tmp_path_factory.mktemp("store"))
    else:
        address = request.getfixturevalue("cassandra")
        settings = load_settings(cassandra=address, namespace=f"test_{uuid.uuid4().hex[:12]}")
    with open_store(settings) as store:
        assert "totals" in store.find_missing_tables()
        assert store.read_catalog() is None
        store.create_missing_tables()
        assert store.find_missing_tables() == []
        yield store


def make_publication(version, full_version, **data_by_table):
    """Return one shard's rows at `version`: its status, and one row for each table."""
    status = VersionedRow(version, encode_status(PublicationStatus(full_version, 0, 0, 0)))
    rows = {RowKey(table, "signup", 0): VersionedRow(version, data) for table, data in data_by_table.items()}
    return {STATUS_KEY: status} | rows


def test_older_row_does_not_replace_newer_row(store):
    newer_rows = make_publication(2, 1, steps=b"n" * 1_000_000)
    for rows in (newer_rows, make_publication(1, 1, steps=b"old")):
        store.write_rows(1, {0: rows}, drop_older=[])
    assert store.read_rows(1, 0) == newer_rows
    assert store.read_versions(1, 2) == [2, 0]


def test_full_publication_drops_older_rows_that_arrive_later(store):
    store.write_rows(2, {0: make_publication(1, 1, early=b"1")}, drop_older=[0])
    store.write_rows(2, {0: make_publication(5, 5, current=b"5")}, drop_older=[0])
    store.write_rows(2, {0: make_publication(4, 1, late=b"4")}, drop_older=[0])
    assert store.read_rows(2, 0) == make_publication(5, 5, current=b"5")


def test_incremental_read_equals_full_read_and_reuses_unchanged_rows(store):
    stable_key, cached_rows = RowKey("stable", "signup", 0), {}
    for published_rows in (
        make_publication(1, 1, stable=b"1", shrinking=b"s" * 500_000),
        make_publication(2, 1, shrinking=b"2", new=b"2"),
        make_publication(2, 1),
        make_publication(3, 3, stable=b"3"),
    ):
        store.write_rows(5, {0: published_rows}, drop_older=[0])
        previous_rows, cached_rows = cached_rows, store.read_rows(5, 0, cached_rows)
        assert cached_rows == store.read_rows(5, 0)
        assert (cached_rows[stable_key] is previous_rows.get(stable_key)) == (
            stable_key not in published_rows
        )


def test_write_to_dropped_generation_is_ignored(store):
    for generation in (3, 4):
        store.write_rows(generation, {0: make_publication(1, 1, steps=b"1")}, drop_older=[])
    store.drop_generation(3, 1)
    store.write_rows(3, {0: make_publication(2, 1, steps=b"2")}, drop_older=[])
    assert store.read_rows(3, 0) == {}
    assert store.read_rows(4, 0) == make_publication(1, 1, steps=b"1")


def test_read_catalog_returns_highest_revision(store):
    for revision in (1, 3, 2):
        store.write_catalog(Catalog(revision, "token", 1, {}, 1))
    assert store.read_catalog().revision == 3


def test_counters_accumulate_and_keys_round_trip_as_text(store):
    unusual_key = ("conversion_rate", "O'Neil'); --", "007", "é")
    plain_key = ("conversion_rate", "Acme", "ad", "product")
    step_key = ("step_counts", "signup", 1, "lead")
    store.increment_counters({unusual_key: 5, plain_key: 1, step_key: 2})
    store.increment_counters({unusual_key: -2})
    assert store.read_counters("conversion_rate") == {unusual_key: 3, plain_key: 1}
    assert store.read_counters("conversion_rate", unusual_key[1]) == {unusual_key: 3}
    assert store.read_counters("step_counts") == {step_key: 2}
