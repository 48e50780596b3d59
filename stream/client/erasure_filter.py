"""Match the records of erased people among input records, dead letters and transitions."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.record_ids import RecordIds, read_record_ids
from stream.client.shard_queries import read_erasure_requests
from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.common.time import get_current_time_us, to_datetime, to_microseconds
from stream.engine.erasure import ErasureRequest, Tombstones
from stream.events.batch import ALIAS, EVENT_DTYPE, NO_PERSON_ID
from stream.events.decode import Decoder
from stream.events.marking import NATIVE_MARKER
from stream.events.models import MIN_TIMESTAMP
from stream.events.validation.error_messages import IN_THE_FUTURE
from stream.protocol.catalog import Catalog
from stream.protocol.dead_letters import DeadLetter
from stream.protocol.receipt_times import compute_receipt_times
from stream.protocol.records import OutputBatch, RecordBatch
from stream.protocol.transitions import decode_transition

decode_dead_letter = msgspec.json.Decoder(DeadLetter).decode


class ErasureFilter:
    """Matches the records that `requests` cover, under the rules of any generation. Threads may share it."""

    def __init__(self, catalog: Catalog, requests: Sequence[ErasureRequest]) -> None:
        self._catalog = catalog
        self.tombstones = Tombstones(requests, catalog.token)

    @cached_property
    def _decoders(self) -> list[Decoder]:
        # Generations may read a record's person id from different fields.
        distinct_rules = {generation.rules for generation in self._catalog.generations.values()}
        return [Decoder(rules, keeps_filtered=True) for rules in distinct_rules]

    def read_ids(self, records: StringArray, received_us: Ints, topic: str) -> Iterator[RecordIds]:
        """Yield the ids in the input `records` of `topic`, or nothing if there are no requests."""
        if self.tombstones.requests and records.size:
            for decoder in self._decoders:
                yield from read_record_ids(decoder, records, received_us, topic)

    def read_dead_letter_ids(self, dead_letters: Sequence[DeadLetter]) -> Iterator[tuple[RecordIds, Ints]]:
        """Yield the ids in the records of `dead_letters`, with the receipt time of each of `dead_letters`."""
        records = StringArray.from_bytes([dead_letter.original_record for dead_letter in dead_letters])
        received_us = np.array([dead_letter.received_us for dead_letter in dead_letters], np.int64)
        topics = np.array([dead_letter.topic for dead_letter in dead_letters])
        # The original topic selects the mapping with which a record is decoded.
        for topic in set(topics.tolist()):
            indexes = np.flatnonzero(topics == topic)
            for record_ids in self.read_ids(records.take(indexes), received_us[indexes], topic):
                # The current rules may accept a record that earlier rules or a live step rejected.
                is_rejected = np.ones(len(record_ids.rows), np.bool_)
                record_indexes = indexes[record_ids.record_indexes]
                yield record_ids._replace(record_indexes=record_indexes, is_rejected=is_rejected), received_us

    def filter_inputs(self, batch: RecordBatch) -> RecordBatch:
        """Return the stored input `batch` without the records of erased people."""
        if not self.tombstones.requests:
            return batch
        received_us = compute_receipt_times(batch.times_ms, get_current_time_us())
        is_erased = self.tombstones.match_records(batch.values)
        for record_ids in self.read_ids(batch.values, received_us, batch.topic_partition.topic):
            is_erased[self._find_erased_records(record_ids, received_us)] = True
        return batch.take(np.flatnonzero(~is_erased))

    def filter_output(self, output: OutputBatch) -> OutputBatch:
        """Return `output`, which is for an input topic, without the records of erased people.

        A link from a new id to an erased user is replaced by one to the surrogate id of the user's request, so
        that `track` extends the erasure to the new id. Any other is replaced by a constant event that `track` drops,
        so that the number of records read is the same for every producer.
        """
        if not self.tombstones.requests:
            return output
        records, keys = output.to_string_arrays()
        received_us = np.full(records.size, get_current_time_us())
        is_erased = self.tombstones.match_records(records)
        surrogate_links: set[bytes] = set()
        for record_ids in self.read_ids(records, received_us, output.topic_partition.topic):
            is_erased[self._find_erased_records(record_ids, received_us)] = True
            surrogate_links.update(self._encode_surrogate_links(record_ids))
        if not is_erased.any():
            return output
        retained_indexes = np.flatnonzero(~is_erased)
        placeholder = self._encode_surrogate_record(
            0, to_microseconds(MIN_TIMESTAMP), {"event": "(forgotten)"}
        )
        placeholders = [placeholder] * (int(is_erased.sum()) - len(surrogate_links))
        replacements = StringArray.from_bytes([*sorted(surrogate_links), *placeholders])
        if keys is not None:
            keys = StringArray.concat(
                [keys.take(retained_indexes), StringArray.from_bytes([b""] * replacements.size)]
            )
        return OutputBatch(
            output.topic_partition, StringArray.concat([records.take(retained_indexes), replacements]), keys
        )

    def match_dead_letters(self, dead_letters: Sequence[DeadLetter]) -> Array:
        """Return whether each of `dead_letters` contains a record of an erased person."""
        if not self.tombstones.requests:
            return np.zeros(len(dead_letters), np.bool_)
        records = StringArray.from_bytes([dead_letter.original_record for dead_letter in dead_letters])
        is_erased = self.tombstones.match_records(records)
        for record_ids, received_us in self.read_dead_letter_ids(dead_letters):
            is_erased[self._find_erased_records(record_ids, received_us)] = True
        return is_erased

    def decode_dead_letters(self, records: Sequence[bytes]) -> list[DeadLetter]:
        """Return the dead letters in `records`, without those of erased people."""
        dead_letters = list(map(decode_dead_letter, records))
        return [
            dead_letter
            for dead_letter, is_match in zip(dead_letters, self.match_dead_letters(dead_letters), strict=True)
            if not is_match and not dead_letter.is_erased
        ]

    def redact_dead_letters(self, records: Sequence[bytes]) -> list[bytes]:
        """Return the `dead-letters` `records` without those of erased people.

        A future-dated one is reduced to its origin and receipt time, with which a replay rejects it again.
        """
        dead_letters, retained = list(map(decode_dead_letter, records)), []
        matches = self.match_dead_letters(dead_letters)
        for record, dead_letter, is_match in zip(records, dead_letters, matches, strict=True):
            if not is_match:
                retained.append(record)
            elif IN_THE_FUTURE in dead_letter.reason:
                reason = f"the timestamp of an erased record {IN_THE_FUTURE}"
                redacted = replace(dead_letter, reason=reason, size=0, record=None, record_base64=None)
                retained.append(msgspec.json.encode(redacted))
        return retained

    def match_transitions(self, records: Sequence[bytes]) -> Array:
        """Return whether each of the `records` of the `transitions` topic derives from an erased event."""
        if not self.tombstones.requests:
            return np.zeros(len(records), np.bool_)
        transitions = list(map(decode_transition, records))
        person_ids = StringArray.from_bytes([transition.person_id for transition in transitions])
        rows = np.zeros(len(transitions), EVENT_DTYPE)
        rows["person"], rows["other"] = np.arange(len(transitions)), NO_PERSON_ID
        # The source step is matched too, since a timeout can be dated after the request.
        rows["time_us"] = [transition.source_time_us for transition in transitions]
        is_erased = self.tombstones.match_rows(rows, person_ids)
        rows["time_us"] = [to_microseconds(transition.timestamp) for transition in transitions]
        is_erased |= self.tombstones.match_rows(rows, person_ids)
        return is_erased

    def _find_erased_records(self, record_ids: RecordIds, received_us: Ints) -> Ints:
        """Return the indexes of the erased records. A rejected record is also matched by its receipt time."""
        rows, ids, record_indexes, is_rejected, _ = record_ids
        is_erased = self.tombstones.match_rows(rows, ids)
        if is_rejected.any():
            rejected_rows = rows[is_rejected]
            rejected_rows["time_us"] = received_us[record_indexes[is_rejected]]
            is_erased[is_rejected] |= self.tombstones.match_rows(rejected_rows, ids)
        erased_indexes: Ints = record_indexes[is_erased]
        return erased_indexes

    def _encode_surrogate_links(self, record_ids: RecordIds) -> Iterator[bytes]:
        request_indexes = self.tombstones.find_late_links(record_ids.links, record_ids.ids)
        links = record_ids.links[request_indexes >= 0]
        for linked_id, (kind, time_us), request_index in zip(
            record_ids.ids.take(links["person"]).to_list(),
            links[["attribute_set_id", "time_us"]].tolist(),
            request_indexes[request_indexes >= 0].tolist(),
            strict=True,
        ):
            event_type, id_field = ("alias", "previous_id") if kind == ALIAS else ("identify", "anonymous_id")
            yield self._encode_surrogate_record(
                request_index, time_us, {"type": event_type, id_field: linked_id[1:]}
            )

    def _encode_surrogate_record(self, request_index: int, time_us: int, fields: dict[str, str]) -> bytes:
        user_id = self.tombstones.requests[request_index].surrogate_id[1:]
        return msgspec.json.encode(
            {"$mapping": NATIVE_MARKER, "user_id": user_id, "timestamp": to_datetime(time_us), **fields}
        )


async def read_erasure_filter(broker: Broker) -> ErasureFilter:
    """Return the filter for all requests in `broker`. Raise `StateError` if no worker has ever run on it."""
    return ErasureFilter(await read_catalog(broker), await read_erasure_requests(broker))
