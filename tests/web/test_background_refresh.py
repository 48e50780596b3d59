"""Stale-while-revalidate for aggregates, driven by a manual clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from stream.analytics.loading import load_source
from stream.traffic import Traffic
from stream.web.cache.aggregate_cache import LazyAggregates, VersionedSnapshot
from stream.web.cache.background_refresh import MIN_EVENT_COUNT, QUIET_PERIOD_S, BackgroundRefresher
from stream.web.cache.model_cache import get_fitted_model
from stream.web.views.filters import ViewFilters
from stream.web.views.funnel import build_funnel_view
from tests.support.polling import wait_until


@pytest.fixture(scope="module")
def snapshots():
    """Snapshots of three growing prefixes of one event log."""
    events = Traffic(people=1_500, days=45).events()
    return [load_source(events[:event_count]).snapshot for event_count in (3_000, 3_500, 4_000)]


class RefresherDriver:
    """Feeds a `BackgroundRefresher` with snapshots whose read count is overridden by `read_count`."""

    def __init__(self, read_count):
        self._read_count = read_count
        self._now_s = 0
        self._latest = None
        self._refresher = BackgroundRefresher(lambda: self._latest, lambda: self._now_s)

    def poll(self, elapsed_s, new_snapshot=None):
        """Advance the clock by `elapsed_s`, publish `new_snapshot` if it is set, and poll the refresher."""
        self._now_s += elapsed_s
        if new_snapshot:
            aggregates = LazyAggregates(new_snapshot.aggregates.get_frame)
            snapshot = replace(new_snapshot, read_count=self._read_count, aggregates=aggregates)
            version = str(new_snapshot.read_count)
            self._latest = VersionedSnapshot(SimpleNamespace(number=1), [], version, snapshot)
        return self._refresher.poll()


def build_view(snapshot):
    return build_funnel_view(snapshot, ViewFilters())


def test_changing_aggregates_have_current_counts_and_stale_model_until_quiet(snapshots):
    driver = RefresherDriver(MIN_EVENT_COUNT)
    initial_model = get_fitted_model(driver.poll(0, snapshots[0]).snapshot, None)
    changing = driver.poll(0.1, snapshots[1])
    assert get_fitted_model(changing.snapshot, None) is initial_model
    assert build_view(changing.snapshot).counts.steps == build_view(snapshots[1]).counts.steps
    quiet = driver.poll(QUIET_PERIOD_S)
    assert build_view(quiet.snapshot) == build_view(snapshots[1])
    assert quiet.version != changing.version


def test_model_is_refreshed_while_aggregates_keep_changing(snapshots):
    driver = RefresherDriver(MIN_EVENT_COUNT)
    get_fitted_model(driver.poll(0, snapshots[0]).snapshot, None)

    def is_model_current():
        model = get_fitted_model(driver.poll(0.1, snapshots[2]).snapshot, None)
        return model.as_of_us == snapshots[2].as_of_us

    wait_until(is_model_current, "the background refit", poll_interval_s=0.01)


@pytest.mark.parametrize(
    ("read_count", "elapsed_s"),
    [(MIN_EVENT_COUNT - 1, 0.1), (MIN_EVENT_COUNT, QUIET_PERIOD_S)],
    ids=["few_events", "first_poll_after_pause"],
)
def test_snapshot_is_fully_current(snapshots, read_count, elapsed_s):
    driver = RefresherDriver(read_count)
    build_view(driver.poll(0, snapshots[0]).snapshot)
    assert build_view(driver.poll(elapsed_s, snapshots[1]).snapshot) == build_view(snapshots[1])
