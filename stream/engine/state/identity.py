"""Forward the events of an anonymous id to the user that it is linked to, and those of a merged user to their root.

The source retains a copy, which is not counted while it has a target. If the target changes, the events are retracted
from the previous one and forwarded to the new one. A retraction names its sender and follows that sender's events in
the same partition, so the order in which different senders are heard does not matter.
"""

import numpy as np

from stream.columnar.arrays import sort_unique
from stream.columnar.jit import Array, Ints
from stream.common.time import MAX_TIME_US
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.events.batch import (
    ALIAS_LINK,
    EVENT_DTYPE,
    IMPLIED_ALIAS,
    LINK,
    MERGE,
    NO_PERSON_ID,
    UNLINK,
    EventBatch,
)


def append_and_forward(history: EventHistory, rows: Array) -> EventBatch:
    """Append `rows` to `history`, and return the rows to send to other people's shards as a result."""
    kinds, is_linked = rows["attribute_set_id"], history.people["link"][rows["person"]] != 0
    sources = sort_unique(rows["person"][is_linked | (kinds == LINK) | (kinds == MERGE)])
    previous_users, first_new_row = history.get_linked_users(sources), history.end_row
    history.append_rows(rows)
    return forward_events(history, sources, previous_users, first_new_row)


def forward_events(
    history: EventHistory, sources: Ints, previous_users: Ints, first_new_row: int
) -> EventBatch:
    """Return the events, unlinks and implied aliases that bring the users of `sources` up to date.

    `previous_users[i]` has already received the rows of `sources[i]` before `first_new_row`.
    """
    if not len(sources):
        return EventBatch.empty()
    users = history.get_linked_users(sources)
    is_resent = users != previous_users
    new_rows = history.rows[first_new_row:]
    if (is_unlink := new_rows["attribute_set_id"] == UNLINK).any():
        # A merged user's events are retracted all together, so losing some means sending the rest again.
        is_resent |= np.isin(sources, new_rows["person"][is_unlink])

    row_indexes = history.find_rows(sources, np.where(is_resent, FIRST_ROW, first_new_row))
    rows = history.rows.take(row_indexes)
    is_event = rows["attribute_set_id"] >= 0
    has_target = history.people["link"][rows["person"]] != 0
    forwarded = rows.compress(is_event & has_target & ~_mark_retracted_rows(rows))
    forwarded["other"] = forwarded["person"]
    forwarded["person"] = history.get_linked_users(forwarded["other"])

    is_retracted = is_resent & (previous_users != NO_PERSON_ID)
    if is_retracted.any():
        # The events of an evicted source cannot be sent again, so they stay with the previous user.
        is_retracted &= np.isin(sources, rows["person"][is_event])
    unlinks = np.zeros(is_retracted.sum(), EVENT_DTYPE)
    # An unlink must be later than any tombstone, or it would not reach a user who was erased and then returned.
    unlinks["attribute_set_id"], unlinks["time_us"] = UNLINK, MAX_TIME_US
    unlinks["person"], unlinks["other"] = previous_users[is_retracted], sources[is_retracted]
    aliases = _build_implied_aliases(history, rows, sources[is_resent & (previous_users != NO_PERSON_ID)])
    if len(unlinks) or len(aliases):
        forwarded = np.concatenate([unlinks, forwarded, aliases], dtype=EVENT_DTYPE)
    return history.to_events(forwarded)


def pack_person_pairs(rows: Array) -> Ints:
    """Return one integer for each of `rows` that identifies its pair of `person` and `other`."""
    pairs: Ints = rows["person"].astype(np.int64) << 32 | rows["other"].astype(np.uint32)
    return pairs


def _mark_retracted_rows(rows: Array) -> Array:
    """Return whether each of `rows`, which are in arrival order, precedes an UNLINK of its person and source."""
    is_unlink: Array = rows["attribute_set_id"] == UNLINK
    if not is_unlink.any():
        return is_unlink
    pairs = pack_person_pairs(rows)
    distinct_pairs, pair_indexes = np.unique(pairs, return_inverse=True)
    last_unlinks = np.zeros(len(distinct_pairs), np.int64)
    np.maximum.at(last_unlinks, pair_indexes[is_unlink], np.flatnonzero(is_unlink))
    is_retracted: Array = np.arange(len(rows)) < last_unlinks[pair_indexes]
    return is_retracted


def _build_implied_aliases(history: EventHistory, rows: Array, relinked_people: Ints) -> Array:
    """Return an IMPLIED_ALIAS for each aliased anonymous id in `rows` that an earlier link gives to another user.

    One of `relinked_people` gets one in any case, to replace the alias that its previous link implied.
    """
    aliases = rows.compress((rows["attribute_set_id"] == LINK) & (rows["amount"] == ALIAS_LINK))
    if not len(aliases):
        return aliases
    users = history.get_linked_users(aliases["person"])
    is_required = (users != aliases["other"]) | np.isin(aliases["person"], relinked_people)
    aliases["person"] = aliases["other"]
    aliases["other"], aliases["attribute_set_id"], aliases["amount"] = users, IMPLIED_ALIAS, 0
    return aliases.compress(is_required)
