"""Pack records into Kafka batches before a run, so that producing them takes negligible CPU."""

import time

import polars as pl

from benchmarks.peers.job import PARTITIONS
from stream.broker.kafka.record_batch import pack_batches
from stream.columnar.string_array import StringArray

_BATCH_BYTES = 2**17


def pack_record_groups(events, records, group_indexes, *, is_transactional):
    """Return a list of (partition, batch) pairs for each group. `group_indexes` assigns `records` to groups.

    Records are keyed and partitioned by the person in `events`, and keep their order.
    """
    keyed_records = events.select(
        key=pl.coalesce("user_id", "anonymous_id"), value=records, group=group_indexes
    )
    records_per_batch = int(_BATCH_BYTES / records.str.len_bytes().mean())
    now_ms = time.time_ns() // 1_000_000
    batches_by_group = [[] for _ in range(keyed_records["group"].max() + 1)]
    for (partition,), rows in keyed_records.group_by(pl.col("key").hash() % PARTITIONS):
        keys, values = StringArray.from_series(rows["key"]), StringArray.from_series(rows["value"])
        run_end = 0
        for run_length, group in rows["group"].rle().struct.unnest().rows():
            run_start, run_end = run_end, run_end + run_length
            for start in range(run_start, run_end, records_per_batch):
                batch_rows = slice(start, min(start + records_per_batch, run_end))
                batches = pack_batches(
                    values.take(batch_rows), keys.take(batch_rows), now_ms, is_transactional=is_transactional
                )
                batches_by_group[group] += [(partition, batch) for batch in batches]
    return batches_by_group
