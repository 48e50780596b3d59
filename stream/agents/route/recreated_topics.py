"""Keep checkpointed offsets from being applied to an input topic that was deleted and created again."""

import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from stream.agents.session import WorkerSession
from stream.broker.topic_epochs import register_topic_ids
from stream.errors import StateError
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.checkpoints import RouteState
from stream.protocol.partitioning import compute_input_group
from stream.protocol.records import TopicPartition, flatten_offsets, group_offsets_by_topic

logger = logging.getLogger(__name__)


async def reconcile_topic_epochs(
    session: WorkerSession,
    states: Mapping[int, RouteState],
    topic_ids: Mapping[str, str],
    available_offsets: Mapping[TopicPartition, range],
) -> tuple[Catalog, dict[int, RouteState]]:
    """Return a catalog that has `topic_ids`, and the `states` from which the input groups of `session` resume.

    The live generation reads a recreated topic from its start. Unless `skip_expired` is set, raise `StateError`
    instead, since unread records may be lost, and the new topic may repeat records that were counted.
    """
    generation, catalog = session.context.generation, session.metadata.catalog
    rewound_topics = {
        partition.topic
        for state in states.values()
        for partition, position in flatten_offsets(state.positions).items()
        if position > available_offsets.get(partition, range(0)).stop
        and partition.topic not in _find_recreated_topics(catalog, generation, state)
    }
    catalog = await register_topic_ids(session.broker, catalog, topic_ids, rewound_topics)
    reset_states = {}
    for input_group, state in states.items():
        if not (topics := _find_recreated_topics(catalog, generation, state)):
            continue
        if session.context.is_live:
            _validate_restart(state, topics, skips_lost_input=session.settings.skip_expired)
            partitions = (
                partition
                for partition in available_offsets
                if compute_input_group(partition, session.context.rules.shards) == input_group
            )
            reset_states[input_group] = _reset_positions(state, topics, partitions, catalog)
        else:
            _validate_finished(session, input_group, state, topics)
    if reset_states:
        await session.commit("route", [], {group: state.encode() for group, state in reset_states.items()})
    return catalog, {**states, **reset_states}


def _find_recreated_topics(catalog: Catalog, generation: Generation, state: RouteState) -> list[str]:
    return catalog.find_recreated_topics(generation.inputs, generation.topic_epochs | state.topic_epochs)


def _validate_restart(state: RouteState, topics: list[str], *, skips_lost_input: bool) -> None:
    for topic in topics:
        if not any(state.positions.get(topic, {}).values()):
            continue
        if not skips_lost_input:
            raise StateError(
                f"input topic {topic} was deleted and created again, so the stored offsets do not apply to it, and "
                "any unread records are lost. To keep the counts and add the new topic's records, start the workers "
                "once with FUNNELSTREAM_SKIP_EXPIRED=true. To count only the records that the topics have now: "
                "funnelstream replay --switch --allow-gaps"
            )
        logger.warning("input topic %s was deleted and created again; reading it from its start", topic)


def _validate_finished(
    session: WorkerSession, input_group: int, state: RouteState, topics: list[str]
) -> None:
    """Raise `StateError` if the session's generation, which is not live, has yet to read from one of `topics`."""
    generation, shard_count = session.context.generation, session.context.rules.shards
    positions = flatten_offsets(generation.start_offsets) | flatten_offsets(state.positions)
    stop_offsets = flatten_offsets(generation.stop_offsets.offsets) if generation.stop_offsets else {}
    for partition, stop_offset in stop_offsets.items():
        is_assigned = partition.topic in topics and compute_input_group(partition, shard_count) == input_group
        if is_assigned and positions.get(partition, 0) < stop_offset:
            raise StateError(
                f"input topic {partition.topic} was deleted and created again before generation "
                f"{generation.number} had read it; run `funnelstream generations --drop {generation.number}`"
            )


def _reset_positions(
    state: RouteState, topics: list[str], partitions: Iterable[TopicPartition], catalog: Catalog
) -> RouteState:
    """Return `state` at offset 0 in those of its group's `partitions` that belong to `topics`."""
    positions = {topic: offsets for topic, offsets in state.positions.items() if topic not in topics}
    positions |= group_offsets_by_topic(
        {partition: 0 for partition in partitions if partition.topic in topics}
    )
    return replace(
        state,
        positions=positions,
        is_caught_up=False,
        planned_files=tuple(file for file in state.planned_files if file.partition.topic not in topics),
        topic_epochs=catalog.topic_epochs,
    )
