"""Query the events of some people that are dated after a given time."""

import msgspec
import numpy as np

from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import NO_STRING_ID
from stream.engine.shard import Shard
from stream.events.batch import UNLINK


def handle_later_events_query(shard: Shard, arguments: bytes) -> bytes:
    """Return the distinct `(id, time_us)` of the rows that refer to one of `ids` and are later than `after_us`.

    `arguments` is `(ids, after_us)`. It and the result are MessagePack.
    """
    ids, after_us = msgspec.msgpack.decode(arguments, type=tuple[list[str], int])
    history = shard.history
    people = history.ids.find_ids(StringArray.from_strings(ids))
    rows = history.rows[(history.rows["time_us"] > after_us) & (history.rows["attribute_set_id"] != UNLINK)]
    events: set[tuple[str, int]] = set()
    for column in ("person", "other"):
        matches = rows[np.isin(rows[column], people[people != NO_STRING_ID])]
        match_ids = history.ids.strings.take(matches[column]).to_list()
        events.update(zip(match_ids, matches["time_us"].tolist(), strict=True))
    return msgspec.msgpack.encode(events)
