"""Erase what Kafka allows: it can delete only the oldest records of a partition."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from stream.admin.erasure.raw_records import list_input_topics
from stream.broker.base import Broker
from stream.broker.kafka.acls import read_topic_configs
from stream.broker.kafka.broker import KafkaBroker
from stream.client.erasure_filter import decode_dead_letter, read_erasure_filter
from stream.client.progress import read_progress
from stream.errors import ServerError
from stream.protocol.catalog import Catalog
from stream.protocol.records import OutputBatch, TopicPartition
from stream.protocol.topics import TopicSpec
from stream.store.archive import Archive, find_offset_gaps

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemainingTopic:
    """A topic with records from before the request, among which may be those of the erased people."""

    topic: str
    # Kafka's `retention.ms`, in which -1 is unlimited. None if this user may not describe the topic.
    retention_ms: int | None


async def erase_dead_letters(broker: Broker) -> int:
    """Append a copy of `dead-letters` without the erased people, trim the original, and return the number erased.

    Raise `ServerError` if this user may not trim the topic.
    """
    partition = TopicPartition(broker.names.qualify_name("dead-letters"), 0)
    # This fences a concurrent command, which could copy the records that only this one knows to be erased.
    async with broker.open_producer(f"{broker.names.client_prefix}forget") as producer:
        erasure_filter = await read_erasure_filter(broker)
        offset_range = await broker.get_offset_range(partition, read_committed=False)
        erased_count = 0
        async for batch in broker.read_batches(partition, offset_range):
            dead_letters = list(map(decode_dead_letter, batch.values.to_bytes()))
            erased_count += int(
                (await asyncio.to_thread(erasure_filter.match_dead_letters, dead_letters)).sum()
            )
        if not erased_count:
            return 0
        try:
            # This deletes nothing, but tests the permission before any record is copied.
            await broker.trim_partitions({partition: offset_range.start})
        except ServerError as error:
            raise ServerError(
                f"cannot erase the dead letters in {partition.topic}: {error}. This needs Delete on the topic; "
                "grant it with `funnelstream provision`, and run this again"
            ) from error
        # An interrupted command leaves both the originals and their copies.
        copied_digests: set[bytes] = set()
        async for batch in broker.read_batches(partition, offset_range):
            copies = []
            for record in await asyncio.to_thread(
                erasure_filter.redact_dead_letters, batch.values.to_bytes()
            ):
                if (digest := hashlib.blake2b(record, digest_size=16).digest()) not in copied_digests:
                    copied_digests.add(digest)
                    copies.append(record)
            try:
                if copies:
                    await producer.commit_batches([OutputBatch(partition, copies)])
            except ServerError as error:
                raise ServerError(
                    f"cannot rewrite {partition.topic}; another `forget` may be rewriting it. No dead letter "
                    f"is lost; run this again. The cause: {error}"
                ) from error
        await broker.trim_partitions({partition: offset_range.stop})
    return erased_count


async def trim_archived_inputs(broker: KafkaBroker, catalog: Catalog, archive: Archive) -> list[str]:
    """Trim the records that are both in `archive` and routed from the input topics that funnelstream created.

    Return the topics that were trimmed. If trimming one is denied, log a warning and continue.
    """
    configs = await read_topic_configs(broker, list_input_topics(catalog))
    # A topic of another name can have the same configuration, such as an input that another pipeline created.
    managed_topics = {*broker.names.default_inputs, *catalog.created_inputs}
    created_topics = [
        topic for topic in managed_topics & configs.keys() if _is_created_config(configs[topic])
    ]
    offset_ranges = await broker.get_offset_ranges(await broker.list_partitions(created_topics))
    read_offsets = {partition: offsets.stop for partition, offsets in offset_ranges.items()}
    for generation in catalog.generations.values():
        progress = await read_progress(broker, generation)
        # A replaced generation reads nothing more. After a switch back, it catches up from the archive.
        if generation.number == catalog.live_number or progress.input_lag:
            for partition in read_offsets.keys() & progress.positions.keys():
                read_offsets[partition] = min(read_offsets[partition], progress.positions[partition])
    trim_offsets: dict[str, dict[TopicPartition, int]] = {}
    for partition, available in offset_ranges.items():
        read_range = range(available.start, read_offsets[partition])
        gaps = find_offset_gaps(await asyncio.to_thread(archive.list_offset_ranges, partition), read_range)
        if (trim_offset := gaps[0].start if gaps else read_range.stop) > available.start:
            trim_offsets.setdefault(partition.topic, {})[partition] = trim_offset
    trimmed_topics = []
    for topic, start_offsets in sorted(trim_offsets.items()):
        try:
            await broker.trim_partitions(start_offsets)
            trimmed_topics.append(topic)
        except ServerError as error:
            logger.warning("cannot trim %s, which needs Delete on the topic: %s", topic, error)
    return trimmed_topics


def _is_created_config(config: Mapping[str, str]) -> bool:
    """Return whether `config` is the one with which funnelstream creates an input. Kafka records no creator."""
    return TopicSpec("", 1).build_config(None).items() <= config.items()


async def list_remaining_topics(
    broker: KafkaBroker, end_offsets: Mapping[TopicPartition, int]
) -> list[RemainingTopic]:
    """Return the topics that still have records before `end_offsets`, in order of name."""
    offset_ranges = await broker.get_offset_ranges(end_offsets)
    topics = sorted(
        {
            partition.topic
            for partition, offsets in offset_ranges.items()
            if offsets.start < end_offsets[partition]
        }
    )
    configs = await read_topic_configs(broker, topics) if topics else {}
    return [
        RemainingTopic(topic, int(configs[topic]["retention.ms"]) if topic in configs else None)
        for topic in topics
    ]
