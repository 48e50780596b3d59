"""Multithreaded execution must produce the same results as single-threaded execution."""

import itertools
import threading

import pytest

from stream.analytics.loading import aggregate_files
from stream.analytics.report.builder import build_report, list_unused_tables
from stream.common import threads
from stream.common.threads import prefetch_items, run_in_threads
from stream.config.rules import Rules
from stream.engine import shard as shard_module
from stream.engine.measures.hourly_progression import HOURLY_PROGRESSION
from stream.engine.shard import Shard
from stream.events.readers import dataframe
from stream.traffic import Traffic

RULES = Rules(by="device,channel,hour", traits="campaign")


@pytest.fixture(params=[1, 3], autouse=True)
def _patch_cpu_count(request, monkeypatch):
    monkeypatch.setattr(threads, "get_cpu_count", lambda: request.param)


def test_prefetch_raises_error_after_preceding_items():
    def generate_items():
        yield from (None, KeyError("only an item"), 3)
        raise ValueError("the failure")

    produced = prefetch_items(generate_items())
    assert len(list(itertools.islice(produced, 3))) == 3
    with pytest.raises(ValueError, match="the failure"):
        next(produced)


def test_prefetch_is_bounded_and_closes_source_on_early_exit():
    produced, closed = [], threading.Event()

    def generate_items():
        try:
            for number in itertools.count():
                produced.append(number)
                yield number
        finally:
            closed.set()

    prefetched = prefetch_items(generate_items())
    assert next(prefetched) == 0
    prefetched.close()
    assert closed.wait(60)
    assert len(produced) < 10


def test_run_in_threads_consumes_each_item_once_and_propagates_errors():
    assert sorted(itertools.chain(*run_in_threads(list, range(1000)))) == list(range(1000))
    assert run_in_threads(list, []) == [[]]
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda numbers: [1 / (number - 500) for number in numbers], range(1000))


def test_parallel_initial_fold_equals_sequential_fold(monkeypatch):
    monkeypatch.setattr(shard_module, "_GROUP_ROWS", 500)
    monkeypatch.setattr(dataframe, "CHUNK_ROWS", 1000)
    result = aggregate_files(Traffic(people=3000).events(), RULES)
    history, sequential_shard = result.shard.history, Shard(RULES)
    sequential_shard.load_events(history.to_events(history.rows[1:]))
    sequential_shard.advance_to(sequential_shard.get_latest_version(result.snapshot.as_of_us))
    assert len(sequential_shard.find_pending_candidates()) == len(result.shard.find_pending_candidates()) > 0
    sequential_shard.aggregates.add_rows(result.snapshot.aggregates.take_all_rows().items(), -1)
    assert not sequential_shard.aggregates.take_all_rows()


@pytest.mark.parametrize("trend", [None, "hour"])
def test_report_does_not_depend_on_omitted_tables(trend):
    events = Traffic(people=3000).events()
    partial_snapshot = aggregate_files(events, RULES, omitted_tables=list_unused_tables(trend)).snapshot
    assert build_report(partial_snapshot, trend=trend) == build_report(
        aggregate_files(events, RULES).snapshot, trend=trend
    )
    with pytest.raises(AssertionError):
        partial_snapshot.aggregates.get_frame(HOURLY_PROGRESSION, "signup")
