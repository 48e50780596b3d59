"""The generation that a worker processes, and the partitions that it reads and writes."""

from dataclasses import dataclass
from functools import cached_property

from stream.config.rules import Rules
from stream.protocol.catalog import Generation
from stream.protocol.records import TopicPartition
from stream.protocol.topics import ResourceNames


@dataclass(frozen=True)
class GenerationContext:
    names: ResourceNames
    generation: Generation
    # Only the live generation writes to the public topics and the counter tables.
    is_live: bool
    # `Catalog.token`, which identifies the deployment.
    token: str

    @cached_property
    def rules(self) -> Rules:
        return self.generation.rules

    def get_internal_partition(self, kind: str, shard: int) -> TopicPartition:
        """Return the partition of `shard` in this generation's topic `kind`, such as "snapshots"."""
        return TopicPartition(self.names.get_generation_topic(kind, self.generation.number), shard)

    def get_shared_partition(self, kind: str) -> TopicPartition:
        """Return the only partition of the topic `kind`, which all generations share."""
        return TopicPartition(self.names.qualify_name(kind), 0)
