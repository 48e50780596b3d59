"""Extend an erasure to the ids whose link to an erased user was unknown when it was requested."""

import numpy as np

from stream.columnar.jit import Array
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import NO_STRING_ID
from stream.engine.erasure import MAX_IDS_PER_REQUEST, ErasureRequest, Tombstones, hash_ids
from stream.engine.state.event_history import EventHistory
from stream.events.batch import ALIAS, ANONYMOUS_PREFIX, FALLBACK_LINK, LINK, EventBatch


def derive_erasure_requests(
    history: EventHistory, events: EventBatch, tombstones: Tombstones
) -> list[ErasureRequest]:
    """Return the requests that erase the ids that the links and aliases in `events` join to users in `tombstones`.

    Each has the time and `keeps_counts` of the user's request. An anonymous id that an earlier link in `history`
    gives to another user is not erased.
    """
    kinds = events.rows["attribute_set_id"]
    links = events.rows[(kinds == LINK) & (events.rows["amount"] != FALLBACK_LINK)]
    aliases = events.rows[kinds == ALIAS]
    rows = np.concatenate(
        [links[_match_effective_links(history, links, events.ids)], aliases, reverse_links(aliases)]
    )
    request_indexes = tombstones.find_late_links(rows, events.ids)
    requests = []
    for request_index in np.unique(request_indexes[request_indexes >= 0]).tolist():
        source = tombstones.requests[request_index]
        ids = events.ids.take(rows["person"][request_indexes == request_index]).to_list()
        # An aliased id is both a user id and an anonymous id.
        distinct_ids = sorted({*ids, *(chr(ANONYMOUS_PREFIX) + person_id[1:] for person_id in ids)})
        hashes = hash_ids(StringArray.from_strings(distinct_ids), tombstones.token).astype("<i8")
        requests += [
            ErasureRequest(
                hashes[start : start + MAX_IDS_PER_REQUEST].tobytes(),
                source.until_us,
                source.keeps_counts,
                is_derived=True,
            )
            for start in range(0, len(hashes), MAX_IDS_PER_REQUEST)
        ]
    return requests


def get_stored_links(history: EventHistory) -> EventBatch:
    """Return the aliases in `history`, and the row that determines the user of each of its linked ids."""
    link_rows = history.people["link"]
    alias_rows = np.flatnonzero(history.rows["attribute_set_id"] == ALIAS)
    return history.to_events(history.rows.take(np.append(link_rows[link_rows != 0], alias_rows)))


def reverse_links(rows: Array) -> Array:
    """Return a copy of `rows` with `person` and `other` exchanged."""
    reversed_rows = rows.copy()
    reversed_rows["person"], reversed_rows["other"] = rows["other"], rows["person"]
    return reversed_rows


def _match_effective_links(history: EventHistory, links: Array, ids: StringArray) -> Array:
    """Return whether each of `links` takes precedence over the link that `history` has for its anonymous id."""
    people = history.ids.find_ids(ids.take(links["person"]))
    row_indexes = np.zeros(len(links), np.int64)
    row_indexes[people != NO_STRING_ID] = history.people["link"][people[people != NO_STRING_ID]]
    stored_links = history.rows.take(row_indexes)
    is_effective: Array = (
        (row_indexes == 0)
        | (stored_links["amount"] == FALLBACK_LINK)
        | (links["time_us"] <= stored_links["time_us"])
    )
    return is_effective
