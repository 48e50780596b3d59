"""Erase people's raw records from a data directory and from the archive. Both operations are idempotent."""

from collections.abc import Mapping

import numpy as np

from stream.broker.base import Broker, RecordFilter
from stream.client.erasure_filter import ErasureFilter, decode_dead_letter
from stream.protocol.catalog import Catalog
from stream.protocol.records import RecordBatch, TopicPartition
from stream.store.archive import Archive


async def erase_from_topics(
    broker: Broker,
    catalog: Catalog,
    erasure_filter: ErasureFilter,
    routed_offsets: Mapping[TopicPartition, int],
) -> None:
    """Erase the matches of `erasure_filter` from the inputs, `dead-letters` and `transitions` of a data directory.

    Call it after every generation has purged them. Input records from `routed_offsets` on are retained, since a
    link among them can still extend the erasure.
    """

    def filter_inputs(batch: RecordBatch) -> RecordBatch:
        is_retained = np.isin(batch.offsets, erasure_filter.filter_inputs(batch).offsets)
        if batch.topic_partition in routed_offsets:
            is_retained |= batch.offsets >= routed_offsets[batch.topic_partition]
        return batch.take(np.flatnonzero(is_retained))

    def filter_dead_letters(batch: RecordBatch) -> RecordBatch:
        dead_letters = list(map(decode_dead_letter, batch.values.to_bytes()))
        return batch.take(np.flatnonzero(~erasure_filter.match_dead_letters(dead_letters)))

    def filter_transitions(batch: RecordBatch) -> RecordBatch:
        return batch.take(np.flatnonzero(~erasure_filter.match_transitions(batch.values.to_bytes())))

    filters: dict[str, RecordFilter] = dict.fromkeys(list_input_topics(catalog), filter_inputs)
    filters[broker.names.qualify_name("dead-letters")] = filter_dead_letters
    filters[broker.names.qualify_name("transitions")] = filter_transitions
    await broker.filter_topics(filters)


def erase_from_archive(archive: Archive, erasure_filter: ErasureFilter) -> int:
    """Rewrite each file of `archive` that has matches of `erasure_filter`, and return the number erased.

    Call it after the requests are in the `forgotten` topic, which excludes the people from later files.
    It blocks while it reads the entire archive.
    """
    erased_count = 0
    for partition in archive.list_partitions():
        archive.remove_temporary_files(partition)
        for offset_range in archive.list_offset_ranges(partition):
            erased_count += archive.filter_file(partition, offset_range, erasure_filter.filter_inputs)
    return erased_count


def list_input_topics(catalog: Catalog) -> list[str]:
    """Return the input topics of all generations, in order of name."""
    return sorted({topic for generation in catalog.generations.values() for topic in generation.inputs})
