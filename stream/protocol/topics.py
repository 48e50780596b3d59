"""Topic configuration, and the names of a namespace's topics, consumer groups and transactional ids."""

from dataclasses import dataclass
from typing import NamedTuple

from stream.common.time import DAY_US, HOUR_US

DEFAULT_INPUTS = ("signup-states", "ad-clicks", "purchases")
# Larger than the event size limit, so that an oversized event reaches `dead-letters` instead of being lost.
MAX_MESSAGE_BYTES = 8 * 2**20
_DAY_MS, _HOUR_MS = DAY_US // 1000, HOUR_US // 1000


class TopicSpec(NamedTuple):
    name: str
    partition_count: int
    # None means unlimited. Workers trim such internal topics themselves, once records are superseded.
    retention_ms: int | None = None

    def build_config(self, replication_factor: int | None) -> dict[str, str]:
        """Return the Kafka configuration of this topic when it has `replication_factor` replicas."""
        # Kafka's default of 1 would acknowledge a commit that is on only one disk.
        replica_config = {"min.insync.replicas": "2"} if (replication_factor or 0) >= 3 else {}
        return replica_config | {
            "cleanup.policy": "delete",
            "retention.ms": str(self.retention_ms or -1),
            "retention.bytes": "-1",
            "max.message.bytes": str(MAX_MESSAGE_BYTES),
            # Kafka deletes entire segments, so this bounds how long trimmed or expired records stay on disk.
            "segment.ms": str(min(self.retention_ms or _DAY_MS, _DAY_MS)),
        }


@dataclass(frozen=True)
class ResourceNames:
    """The names of the broker resources in `namespace`. ACLs and fencing depend on them."""

    namespace: str | None

    def qualify_name(self, name: str) -> str:
        """Return `name` prefixed with the namespace, if there is one."""
        return f"{self.namespace}.{name}" if self.namespace else name

    @property
    def default_inputs(self) -> tuple[str, ...]:
        return tuple(map(self.qualify_name, DEFAULT_INPUTS))

    @property
    def client_prefix(self) -> str:
        """The prefix of every consumer group id and transactional id."""
        return self.qualify_name("funnelstream.")

    def get_client_id(self, generation: int, suffix: str) -> str:
        """Return the group id or transactional id of `generation` that ends in `suffix`."""
        return f"{self.client_prefix}g{generation}.{suffix}"

    def get_generation_topic(self, name: str, generation: int) -> str:
        """Return the full name of the internal topic `name` of `generation`."""
        return self.qualify_name(f"{name}.g{generation}")

    def list_shared_topics(self, shard_count: int) -> list[TopicSpec]:
        """Return the topics that all generations share, excluding the inputs."""
        return [
            TopicSpec(self.qualify_name("catalog"), 1),
            TopicSpec(self.qualify_name("forgotten"), 1),
            TopicSpec(self.qualify_name("transitions"), shard_count),
            TopicSpec(self.qualify_name("dead-letters"), 1),
            TopicSpec(self.qualify_name("models"), 1, _DAY_MS),
            TopicSpec(self.qualify_name("forecasts"), 1, 7 * _DAY_MS),
            TopicSpec(self.qualify_name("attribution"), 1, _DAY_MS),
            TopicSpec(self.qualify_name("alerts"), 1),
            TopicSpec(self.qualify_name("alerts-posted"), 1),
            TopicSpec(self.qualify_name("requests"), 1, _HOUR_MS),
            TopicSpec(self.qualify_name("simulations"), 1, _DAY_MS),
            TopicSpec(self.qualify_name("answers"), 1, _HOUR_MS),
            TopicSpec(self.qualify_name("audits"), 1, _HOUR_MS),
            TopicSpec(self.qualify_name("live-checks"), 1, _HOUR_MS),
        ]

    def list_generation_topics(self, generation: int, shard_count: int) -> list[TopicSpec]:
        """Return the internal topics of `generation`, with one partition per shard."""
        names = ("shards", "snapshots", "checkpoints", "tallies")
        return [TopicSpec(self.get_generation_topic(name, generation), shard_count) for name in names]
