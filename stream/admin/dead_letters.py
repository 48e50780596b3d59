"""List dead letters, and resend their records to the input topics."""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import msgspec
import numpy as np

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.erasure_filter import decode_dead_letter, read_erasure_filter
from stream.columnar.jit import Array
from stream.columnar.string_array import StringArray
from stream.common.time import get_current_time_us
from stream.config.settings import Settings
from stream.errors import InputError
from stream.events.decode import Decoder
from stream.events.field_table import EVENT_ID_COLUMN
from stream.events.transform_decoder import create_decoder
from stream.protocol.dead_letters import TRUNCATED_RECORD_BYTES, DeadLetter
from stream.protocol.records import OutputBatch, TopicPartition

_FILE_BATCH_SIZE = 1000


@dataclass(frozen=True)
class DeadLetterFilter:
    """Selects dead letters by a case-insensitive substring of `reason`, and by the input `topic` and `offsets`."""

    reason: str | None = None
    topic: str | None = None
    offsets: Collection[int] = ()

    def select_matches(self, dead_letters: Iterable[DeadLetter]) -> list[DeadLetter]:
        return [
            dead_letter
            for dead_letter in dead_letters
            if (self.reason or "").casefold() in dead_letter.reason.casefold()
            and self.topic in (None, dead_letter.topic)
            and (not self.offsets or dead_letter.offset in self.offsets)
        ]


@dataclass
class ResendResult:
    sent: int = 0
    refused: int = 0


def format_origin(dead_letter: DeadLetter) -> str:
    """Return `topic:partition:offset` of the input record. Ids of resent events are derived from this text."""
    return f"{dead_letter.topic}:{dead_letter.partition}:{dead_letter.offset}"


async def read_dead_letter_topic(
    broker: Broker, selection: DeadLetterFilter
) -> AsyncIterator[list[DeadLetter]]:
    """Yield batches of the dead letters in `broker` that match `selection`, except those of erased people."""
    erasure_filter = await read_erasure_filter(broker)
    async for batch in broker.read_batches(TopicPartition(broker.names.qualify_name("dead-letters"), 0)):
        yield selection.select_matches(erasure_filter.decode_dead_letters(batch.values.to_bytes()))


async def read_dead_letter_file(path: Path, selection: DeadLetterFilter) -> AsyncIterator[list[DeadLetter]]:
    """Yield batches of the dead letters at `path` that match `selection`.

    The file has JSON Lines, as `dead-letters list --json` prints them. Raise `InputError` for any other line.
    """

    def parse_line(line_number: int, line: bytes) -> DeadLetter:
        try:
            return decode_dead_letter(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path}, line {line_number} is not a dead letter in the format of `dead-letters list --json`: {error}"
            ) from None

    with path.open("rb") as file:
        dead_letters = (
            parse_line(line_number, line) for line_number, line in enumerate(file, 1) if line.strip()
        )
        for batch in batched(dead_letters, _FILE_BATCH_SIZE, strict=False):
            yield selection.select_matches(batch)


async def resend_dead_letters(
    settings: Settings,
    broker: Broker,
    batches: AsyncIterable[list[DeadLetter]],
    on_reject: Callable[[DeadLetter, str], object],
) -> ResendResult:
    """Resend each record of `batches` that the live rules accept, and call `on_reject` with the others' reasons.

    Return the counts of each outcome. A record goes to its original partition, or to the first input partition if
    that is no longer an input. Live steps are applied if `settings` has their code.
    """
    generation, result = (await read_catalog(broker)).get_generation(), ResendResult()
    transform = settings.get_live_transform(generation.rules)
    decoder = create_decoder(generation.rules, transform, require_transform=False)
    # A record that a live step drops still needs an id, since a replay without that step would count it.
    id_decoder = Decoder(generation.rules)
    input_partitions = await broker.list_partitions(generation.inputs)
    erasure_filter = await read_erasure_filter(broker)
    async with broker.open_producer() as producer:
        async for dead_letters in batches:
            records_by_partition = defaultdict(list)
            for dead_letter, (record, reason) in zip(
                dead_letters, _prepare_records(decoder, id_decoder, dead_letters), strict=True
            ):
                if reason:
                    result.refused += 1
                    on_reject(dead_letter, reason)
                else:
                    origin = TopicPartition(dead_letter.topic, dead_letter.partition)
                    records_by_partition[
                        origin if origin in input_partitions else input_partitions[0]
                    ].append(record)
            await producer.send_batches(
                erasure_filter.filter_output(OutputBatch(partition, records))
                for partition, records in records_by_partition.items()
            )
            result.sent += sum(map(len, records_by_partition.values()))
    return result


def _prepare_records(
    decoder: Decoder, id_decoder: Decoder, dead_letters: list[DeadLetter]
) -> list[tuple[bytes, str | None]]:
    """Return for each dead letter the record to resend, and the reason why it cannot be resent or None."""
    if not dead_letters:
        return []
    records = [dead_letter.original_record for dead_letter in dead_letters]
    topics = np.array([dead_letter.topic for dead_letter in dead_letters])
    _, indexes_without_id = _validate_records(id_decoder, records, topics)
    for index in indexes_without_id:
        records[index] = _add_event_id(records[index], dead_letters[index])
    reasons, indexes_without_id = _validate_records(decoder, records, topics)
    for index in indexes_without_id:
        reasons.setdefault(
            index, "it could be counted twice; add an id in the field that is mapped to event_id"
        )
    for index, dead_letter in enumerate(dead_letters):
        if dead_letter.truncated:
            reasons[index] = (
                f"only the first {TRUNCATED_RECORD_BYTES // 1024} KB of its {dead_letter.size:,} bytes were stored; "
                "supply the complete record in a file, with `truncated` set to false"
            )
    return [(record, reasons.get(index)) for index, record in enumerate(records)]


def _validate_records(
    decoder: Decoder, records: list[bytes], topics: Array
) -> tuple[dict[int, str], list[int]]:
    """Return the reason for each rejected record by index, and the indexes of valid records with no event_id."""
    reasons: dict[int, str] = {}
    indexes_without_id: set[int] = set()
    for topic in set(topics.tolist()):
        indexes = np.flatnonzero(topics == topic)
        topic_records = StringArray.from_bytes(records).take(indexes)
        for chunk in decoder.check_json(topic_records, np.full(len(indexes), get_current_time_us()), topic):
            remapped, validation = chunk.remap_records(indexes), chunk.validation
            reasons.update(remapped.rejected)
            lacks_id = validation.used_columns & 1 << EVENT_ID_COLUMN == 0
            indexes_without_id.update(remapped.record_indexes[(validation.error_codes == 0) & lacks_id])
    return reasons, sorted(indexes_without_id)


def _add_event_id(record: bytes, dead_letter: DeadLetter) -> bytes:
    """Return `record` with an event_id derived from its origin, so that repeated resends are deduplicated."""
    digest = hashlib.sha256(format_origin(dead_letter).encode()).hexdigest()[:32]
    # The last of two members with the same name wins, so this also overrides a null event_id.
    return record.rstrip()[:-1] + b',"event_id":"resent-%s"}' % digest.encode()
