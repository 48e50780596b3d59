"""Plan the removal of people's events from a shard, and filter those events out of later input.

A tombstone is a keyed hash of a person id and a time. It outlives every generation, so neither a replay nor a
resent export restores the person's events up to that time. An event that was received before the request but is
dated after it has a hash of its own, so that the person's other later events still count.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.common.time import MAX_TIME_US, MIN_TIME_US
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.shard import Shard
from stream.engine.state.alias_graph import resolve_retained_aliases
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.engine.state.identity import forward_events, pack_person_pairs
from stream.engine.transitions import TransitionBatch, TransitionCollector
from stream.events.batch import LINK, MERGE, NO_PERSON_ID, UNLINK, USER_PREFIX, EventBatch
from stream.events.person_ids import to_uppercase_uuids

TOMBSTONE_FORMAT = 1
# With both limits reached, a request still fits in one record.
MAX_IDS_PER_REQUEST = 25_000
MAX_EVENT_HASHES_PER_REQUEST = 50_000
_HASH_BYTES = 16


class ErasureRequest(msgspec.Struct, frozen=True):
    # Two little-endian 64-bit integers per person id.
    hashes: bytes = msgspec.field(name="hashes")
    until_us: int = msgspec.field(name="until_us")
    keeps_counts: bool = msgspec.field(name="keeps_counts")
    # One little-endian 64-bit integer per result of `hash_events` or `hash_records`.
    event_hashes: bytes = msgspec.field(name="event_hashes", default=b"")
    # Whether a shard made this request for a late link, so that no command erases its records from the archive.
    is_derived: bool = msgspec.field(name="is_derived", default=False)

    @property
    def surrogate_id(self) -> str:
        """A prefixed user id that this request also erases. It replaces an erased id in a stored link."""
        return f"{chr(USER_PREFIX)}(forgotten:{self.until_us}:{self.keeps_counts:d})"


def hash_ids(ids: StringArray, token: str) -> Ints:
    """Return two 64-bit hashes, keyed by `token`, for each of `ids`. With 128 bits, collisions are negligible."""
    first_key, second_key = np.frombuffer(bytes.fromhex(token), "<i8").tolist()
    return np.stack([ids.compute_hashes(first_key), ids.compute_hashes(second_key)], axis=1)


def hash_events(ids: StringArray, times_us: Ints, token: str) -> Ints:
    """Return one hash, keyed by `token`, for the event of each `ids[i]` at `times_us[i]`."""
    return hash_ids(ids, token)[:, 1] ^ times_us


def hash_records(records: StringArray, token: str) -> Ints:
    """Return one hash, keyed by `token`, for each of the raw `records`."""
    return hash_ids(records, token)[:, 1]


class Tombstones:
    """A sorted index of the hashed ids and events in `requests`."""

    def __init__(self, requests: Sequence[ErasureRequest], token: str) -> None:
        self.requests, self.token = requests, token
        # The last element belongs to the request index -1.
        self._until_us = np.array([*(request.until_us for request in requests), MIN_TIME_US], np.int64)
        if not requests:
            return
        surrogate_ids = StringArray.from_strings(request.surrogate_id for request in requests)
        stored_hashes = np.frombuffer(b"".join(request.hashes for request in requests), "<i8").reshape(-1, 2)
        hashes = np.concatenate([stored_hashes, hash_ids(surrogate_ids, token)])
        id_counts = [len(request.hashes) // _HASH_BYTES for request in requests]
        request_indexes = np.append(np.repeat(np.arange(len(requests)), id_counts), np.arange(len(requests)))
        order = np.lexsort((self._until_us[request_indexes], hashes[:, 0]))
        self._first_hashes, self._second_hashes = hashes[order, 0], hashes[order, 1]
        self._request_indexes = request_indexes[order]
        self._event_hashes = np.sort(
            np.frombuffer(b"".join(request.event_hashes for request in requests), "<i8")
        )

    def find_requests(self, ids: StringArray) -> Ints:
        """Return the index in `requests` of the latest request that erases each of `ids`, or -1."""
        if not self.requests:
            return np.full(ids.size, -1)
        request_indexes = self._search_ids(ids)
        # An earlier release hashed a UUID in the letter case in which it was sent.
        if (uppercase_ids := to_uppercase_uuids(ids)) is not ids:
            uppercase_indexes = self._search_ids(uppercase_ids)
            is_later = self._until_us[uppercase_indexes] > self._until_us[request_indexes]
            request_indexes[is_later] = uppercase_indexes[is_later]
        return request_indexes

    def match_rows(self, rows: Array, ids: StringArray) -> Array:
        """Return whether each of `rows` refers to an erased id, and is no later than its request or listed in one."""
        is_match = np.zeros(len(rows), np.bool_)
        if not self.requests:
            return is_match
        # NO_PERSON_ID is -1, so it selects the appended element.
        request_indexes = np.append(self.find_requests(ids), -1)
        for column in ("person", "other"):
            candidates = np.flatnonzero((request_indexes >= 0)[rows[column]])
            people, times_us = rows[column][candidates], rows["time_us"][candidates]
            is_match[candidates] |= (
                times_us <= self._until_us[request_indexes[people]]
            ) | self._match_hashes(hash_events(ids.take(people), times_us, self.token))
        return is_match

    def match_records(self, records: StringArray) -> Array:
        """Return whether a request lists each of the raw `records`."""
        if not self.requests:
            return np.zeros(records.size, np.bool_)
        return self._match_hashes(hash_records(records, self.token))

    def find_late_links(self, links: Array, ids: StringArray) -> Ints:
        """Return the index of the request that covers each of `links` by its `other` id only, or else -1.

        Such a link shows that the request should also have erased the link's `person`.
        """
        person_requests = self.find_requests(ids.take(links["person"]))
        other_requests = self.find_requests(ids.take(links["other"]))
        is_late = (self._until_us[person_requests] < links["time_us"]) & (
            links["time_us"] <= self._until_us[other_requests]
        )
        return np.where(is_late, other_requests, -1)

    def _search_ids(self, ids: StringArray) -> Ints:
        hashes = hash_ids(ids, self.token)
        indexes = np.searchsorted(self._first_hashes, hashes[:, 0], side="right") - 1
        is_erased = (self._first_hashes[indexes] == hashes[:, 0]) & (
            self._second_hashes[indexes] == hashes[:, 1]
        )
        return np.where(is_erased, self._request_indexes[indexes], -1)

    def _match_hashes(self, hashes: Ints) -> Array:
        is_listed: Array = self._event_hashes.searchsorted(hashes, "right") > self._event_hashes.searchsorted(
            hashes
        )
        return is_listed

    def filter_erased(self, events: EventBatch) -> EventBatch:
        """Return `events` without the rows that match a tombstone."""
        is_match = self.match_rows(events.rows, events.ids)
        return events.take(np.flatnonzero(~is_match)) if is_match.any() else events


class ErasurePlan(NamedTuple):
    """The effects of removing rows from a shard. The caller rebuilds the shard from `retained_rows`."""

    # Row indexes in the shard's history.
    retained_rows: Ints
    has_erased_rows: bool
    # The contribution of the erased rows, if their counts are retained.
    retained_aggregates: AggregateSet
    forwarded_events: EventBatch
    # The retractions to send, followed by the new transitions.
    transitions: list[TransitionBatch]


def plan_erasure(shard: Shard, tombstones: Tombstones, *, keeps_counts: bool) -> ErasurePlan:
    """Return the plan that erases the rows matching `tombstones`. The long histories of `shard` must be flushed."""
    history, rules, as_of_us = shard.history, shard.rules, shard.current_version.as_of_us
    is_erased = _mark_orphaned_unlinks(history, tombstones.match_rows(history.rows, history.ids.strings))
    is_affected = _expand_to_people(history, is_erased)
    before, old_transitions = _fold_rows(rules, history, is_affected, as_of_us)
    after, new_transitions = _fold_rows(rules, history, is_affected & ~is_erased, as_of_us)
    retained_aggregates = AggregateSet()
    if keeps_counts:
        # Links and unlinks are included because they exclude some of the erased events from this shard's counts.
        is_link = is_affected & (history.rows["attribute_set_id"] < 0)
        # No event can advance these journeys any more, so the pending ones time out immediately.
        erased, retained_transitions = _fold_rows(rules, history, is_erased | is_link, MAX_TIME_US)
        retained_aggregates = erased.aggregates
        new_transitions += retained_transitions
    retractions = [
        batch.to_retractions() for batch in _subtract_transitions(old_transitions, new_transitions)
    ]
    return ErasurePlan(
        retained_rows=_find_retained_rows(is_erased),
        has_erased_rows=bool(is_erased.any()),
        retained_aggregates=retained_aggregates,
        forwarded_events=EventBatch.concat(
            [
                _forward_unlinked_events(before.history, after.history, tombstones),
                resolve_retained_aliases(history, is_erased),
            ]
        ),
        transitions=retractions + _subtract_transitions(new_transitions, old_transitions),
    )


def find_inactive_people(history: EventHistory, since_us: int, first_new_row: int) -> Array:
    """Return whether each person has evictable rows, all dated before `since_us` and before `first_new_row`."""
    rows, people = history.rows[FIRST_ROW:], history.people
    is_evictable = _mark_evictable_rows(rows)
    is_inactive: Array = np.zeros(len(people), np.bool_)
    is_inactive[rows["person"][is_evictable]] = True
    is_inactive &= people["newest"] < first_new_row
    is_inactive[rows["person"][(rows["time_us"] >= since_us) & (rows["attribute_set_id"] >= LINK)]] = False
    return is_inactive


def plan_eviction(shard: Shard, is_inactive: Array) -> ErasurePlan:
    """Return the plan that evicts the people marked in `is_inactive`, whose windows must all have closed.

    Their aggregates are retained, so no count and no transition changes.
    """
    is_erased = np.zeros(shard.history.end_row, np.bool_)
    is_erased[FIRST_ROW:] = is_inactive[shard.history.rows["person"][FIRST_ROW:]]
    is_erased &= _mark_evictable_rows(shard.history.rows)
    retained_aggregates = AggregateSet(shard.aggregates.dictionary)
    no_matches = shard.fold.match_funnels(np.zeros(0, np.int64), shard.current_version)
    for group in shard.split_into_groups(np.flatnonzero(is_inactive)):
        matches = shard.fold.match_funnels(group, shard.current_version)
        shard.fold.aggregate_changes(no_matches, matches, retained_aggregates)
    return ErasurePlan(
        retained_rows=_find_retained_rows(is_erased),
        has_erased_rows=bool(is_erased.any()),
        retained_aggregates=retained_aggregates,
        forwarded_events=EventBatch.empty(),
        transitions=[],
    )


def _mark_evictable_rows(rows: Array) -> Array:
    """Return a mask without the aliases and merges. They are on different shards, and must remain consistent."""
    is_evictable: Array = rows["attribute_set_id"] > MERGE
    return is_evictable


def _mark_orphaned_unlinks(history: EventHistory, is_erased: Array) -> Array:
    """Update and return `is_erased`. An unlink has no event time, so it is erased with the last row it retracts."""
    rows = history.rows
    is_erased[:FIRST_ROW] = False
    is_unlink = rows["attribute_set_id"] == UNLINK
    if is_unlink.any():
        pairs = pack_person_pairs(rows)
        is_erased[is_unlink] = ~np.isin(pairs[is_unlink], pairs[~is_unlink & ~is_erased])
    return is_erased


def _expand_to_people(history: EventHistory, is_selected: Array) -> Array:
    """Return a mask of all rows of the people who have a row in the mask `is_selected`."""
    has_selected_row = np.zeros(history.ids.size + 1, np.bool_)
    has_selected_row[history.rows["person"][is_selected]] = True
    return has_selected_row.take(history.rows["person"])


def _find_retained_rows(is_erased: Array) -> Ints:
    return np.flatnonzero(~is_erased)[FIRST_ROW:]


def _fold_rows(
    rules: Rules, history: EventHistory, is_selected: Array, as_of_us: int
) -> tuple[Shard, list[TransitionBatch]]:
    """Return a new shard that has only the selected rows of `history`, and its transitions at `as_of_us`."""
    shard = Shard(rules)
    collector = TransitionCollector(shard)
    shard.load_events(
        history.to_events(history.rows.take(np.flatnonzero(is_selected[FIRST_ROW:]) + FIRST_ROW))
    )
    shard.advance_to(shard.get_latest_version(as_of_us), collector)
    return shard, collector.take_batches()


def _subtract_transitions(
    batches: list[TransitionBatch], excluded: list[TransitionBatch]
) -> list[TransitionBatch]:
    """Return the distinct transitions of `batches` that are not in `excluded`, in their original order."""
    seen_identities = {identity for batch in excluded for identity in batch.list_identities()}
    remaining_batches = []
    for batch in batches:
        identities = batch.list_identities()
        is_remaining = np.array([identity not in seen_identities for identity in identities], np.bool_)
        seen_identities.update(identities)
        if is_remaining.any():
            remaining_batches.append(batch.take(is_remaining))
    return remaining_batches


def _forward_unlinked_events(before: EventHistory, after: EventHistory, tombstones: Tombstones) -> EventBatch:
    """Return the events and unlinks to send for ids whose link or merge was erased but that have later events."""
    people = np.flatnonzero(after.people["length"])
    linked_users = before.get_linked_users(before.ids.find_ids(after.ids.strings.take(people)))
    was_linked = linked_users != NO_PERSON_ID
    previous_users = after.ids.intern_strings(before.ids.strings.take(linked_users[was_linked]))
    sources = people[was_linked]
    # If the previous user's tombstone covers every forwarded event, an unlink would only store the erased id again.
    events = after.rows[FIRST_ROW:][after.rows["attribute_set_id"][FIRST_ROW:] >= 0]
    events = events[np.isin(events["person"], sources)]
    events["other"] = previous_users[sources.searchsorted(events["person"])]
    is_required = np.isin(sources, events["person"][~tombstones.match_rows(events, after.ids.strings)])
    is_required |= after.get_linked_users(sources) != NO_PERSON_ID
    return forward_events(after, sources[is_required], previous_users[is_required], after.end_row)
