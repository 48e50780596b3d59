import numpy as np

from stream.engine.aggregates.hash_aggregator import HashAggregator


def test_inputs_without_key_columns_share_one_group():
    aggregator = HashAggregator(key_width=0, width=1)
    for _ in range(3):
        aggregator.add_columns(np.arange(100)[None], np.ones(100, np.int64))
    assert aggregator.matrix.tolist() == [[3 * 4950]]
