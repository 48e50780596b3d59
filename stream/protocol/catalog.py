"""The catalog record: a pipeline's generations, and which of them is live."""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from stream.config.rules import Rules
from stream.errors import StateError

CATALOG_FORMAT = 1

# Topic name -> partition number -> offset.
OffsetsByTopic = dict[str, dict[int, int]]


class StopOffsets(msgspec.Struct, frozen=True):
    """The input offsets at which a generation stops reading. One that is already past them stops where it is."""

    offsets: OffsetsByTopic = msgspec.field(name="offsets")
    # Also identifies this stop request. With `clock: wall`, the generation's clock stops at this time.
    created_us: int = msgspec.field(name="at_us")
    # The end of the lease. After it, the requester is presumed dead and any worker may clear the stop offsets.
    expires_us: int | None = msgspec.field(name="expires_us", default=None)


class Generation(msgspec.Struct, frozen=True):
    """One pass over the inputs under one set of rules, with separate internal topics and aggregates."""

    number: int = msgspec.field(name="number")
    rules_json: str = msgspec.field(name="rules_json")
    inputs: tuple[str, ...] = msgspec.field(name="inputs")
    created_us: int = msgspec.field(name="created_us")
    # A partition that is not listed is read from its first record.
    start_offsets: OffsetsByTopic = msgspec.field(name="starts", default_factory=dict)
    stop_offsets: StopOffsets | None = msgspec.field(name="cut", default=None)
    # The `--from` and `--to` of the replay that created it, by which the same command resumes it.
    replay_bounds: str = msgspec.field(name="bounds", default="")
    # Whether it skips expired input. This applies only until it is live.
    allows_gaps: bool = msgspec.field(name="allows_gaps", default=False)
    # When it replaced another generation. Its earlier transitions were never published.
    cutover_us: int | None = msgspec.field(name="switched_us", default=None)
    # `Catalog.topic_epochs` at its creation. Its start offsets refer to those epochs.
    topic_epochs: dict[str, int] = msgspec.field(name="topic_epochs", default_factory=dict)

    @property
    def rules(self) -> Rules:
        return Rules.model_validate_json(self.rules_json)


class Catalog(msgspec.Struct, frozen=True):
    revision: int = msgspec.field(name="revision")
    # A random id that ties a store to the broker from which it was derived.
    token: str = msgspec.field(name="token")
    live_number: int = msgspec.field(name="live")
    generations: dict[int, Generation] = msgspec.field(name="generations")
    # Numbers are never reused, so no data of a dropped generation can appear in a new one.
    last_number: int = msgspec.field(name="last_number")
    # By input topic, the broker's id for it in each epoch. An epoch starts when the topic is created again.
    topic_ids: dict[str, tuple[str, ...]] = msgspec.field(name="topic_ids", default_factory=dict)
    # The input topics that did not exist until a worker or a replay created them.
    created_inputs: tuple[str, ...] = msgspec.field(name="created_inputs", default=())

    @property
    def topic_epochs(self) -> dict[str, int]:
        """The current epoch of each input topic that has been recreated. The others are in epoch 0."""
        return {topic: len(ids) - 1 for topic, ids in self.topic_ids.items() if len(ids) > 1}

    def get_epoch(self, topic: str) -> int:
        return self.topic_epochs.get(topic, 0)

    def find_recreated_topics(self, topics: Iterable[str], earlier_epochs: Mapping[str, int]) -> list[str]:
        """Return those of `topics` that have been recreated since `topic_epochs` was `earlier_epochs`."""
        return [topic for topic in topics if self.get_epoch(topic) > earlier_epochs.get(topic, 0)]

    def get_generation(self, number: int | None = None) -> Generation:
        """Return generation `number`, or the live one by default. Raise `StateError` if it does not exist."""
        if (number or self.live_number) not in self.generations:
            existing_numbers = ", ".join(map(str, self.generations))
            raise StateError(f"there is no generation {number}; existing generations: {existing_numbers}")
        return self.generations[number or self.live_number]

    def with_generation(self, generation: Generation) -> Catalog:
        """Return a copy in which `generation` is added, or replaces the one with its number."""
        generations = self.generations | {generation.number: generation}
        return replace(self, generations=generations, last_number=max(self.last_number, generation.number))
