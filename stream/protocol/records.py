"""Partitions, and the columnar record batches that are read from and written to a broker."""

from collections.abc import Mapping
from typing import NamedTuple

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.protocol.catalog import OffsetsByTopic

# The size limit for internal records. It is below Kafka's default limit of 1 MB.
MAX_RECORD_BYTES = 900_000


class TopicPartition(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}"


def group_offsets_by_topic(offsets: Mapping[TopicPartition, int]) -> OffsetsByTopic:
    """Return `offsets` in the nested form that stored records use."""
    offsets_by_topic: OffsetsByTopic = {}
    for (topic, partition), offset in offsets.items():
        offsets_by_topic.setdefault(topic, {})[partition] = offset
    return offsets_by_topic


def flatten_offsets(offsets: OffsetsByTopic) -> dict[TopicPartition, int]:
    """Return `offsets` keyed by partition. This is the inverse of `group_offsets_by_topic`."""
    return {
        TopicPartition(topic, partition): offset
        for topic, partition_offsets in offsets.items()
        for partition, offset in partition_offsets.items()
    }


class RecordBatch(NamedTuple):
    """Committed records of one partition, in offset order."""

    topic_partition: TopicPartition
    offsets: Ints
    times_ms: Ints
    values: StringArray

    def take_before(self, end_offset: int) -> RecordBatch:
        """Return the records whose offset is less than `end_offset`."""
        return self.take(slice(int(self.offsets.searchsorted(end_offset))))

    def take(self, indexes: Ints | slice) -> RecordBatch:
        """Return the records at `indexes`."""
        return RecordBatch(
            self.topic_partition, self.offsets[indexes], self.times_ms[indexes], self.values.take(indexes)
        )


class OutputBatch(NamedTuple):
    """Records to append to one partition."""

    topic_partition: TopicPartition
    values: StringArray | list[bytes]
    keys: StringArray | list[bytes] | None = None

    @property
    def record_count(self) -> int:
        return self.values.size if isinstance(self.values, StringArray) else len(self.values)

    def to_string_arrays(self) -> tuple[StringArray, StringArray | None]:
        """Return the values and the keys."""
        return _to_string_array(self.values), None if self.keys is None else _to_string_array(self.keys)


def _to_string_array(records: StringArray | list[bytes]) -> StringArray:
    return records if isinstance(records, StringArray) else StringArray.from_bytes(records)
