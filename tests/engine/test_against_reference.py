"""The engine matches the reference implementation for any arrival order, batching and partitioning."""

import pytest
from hypothesis import given, settings

from stream.engine.aggregates.aggregate_set import AggregateSet
from tests.support.engine_driver import collect_groups, run_in_order, run_shuffled, seeds
from tests.support.engine_scenarios import scenarios
from tests.support.reference_assertions import assert_matches_reference

pytestmark = pytest.mark.slow


@settings(max_examples=300)
@given(scenarios())
def test_single_batch_matches_reference_without_retractions(scenario):
    driver = run_in_order(scenario)
    assert_matches_reference(driver, scenario)
    assert driver.retraction_count == 0


@settings(max_examples=200)
@given(scenarios(), seeds)
def test_shuffled_batches_on_several_shards_match_reference(scenario, seed):
    assert_matches_reference(run_shuffled(scenario, seed), scenario)


@settings(max_examples=60)
@given(scenarios(), seeds)
def test_aggregates_and_transition_ids_are_independent_of_arrival_order(scenario, seed):
    ordered, shuffled = run_in_order(scenario), run_shuffled(scenario, seed)
    assert shuffled.net_transitions == ordered.net_transitions

    expected, total = collect_groups(ordered.shards[0].aggregates), AggregateSet()
    assert collect_groups(shuffled.read_published_aggregates()) == expected
    rows = [row for shard in shuffled.shards for row in shard.aggregates.take_all_rows().items()]
    total.add_rows(rows)
    assert collect_groups(total) == expected
    total.add_rows(rows, sign=-1)
    assert collect_groups(total) == set()
