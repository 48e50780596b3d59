"""Query kinds and responses. A query goes to a shard as a `ShardQuery`; the response goes to `answers`."""

import msgspec

QUERY_RESPONSE_FORMAT = 1

PENDING_PEOPLE_QUERY = "pending"
IDENTITY_LINKS_QUERY = "links"
PERSON_HISTORY_QUERY = "story"
LATER_EVENTS_QUERY = "later-events"
# Requests a full publication of the shard's aggregates, at a version above the number in the arguments.
REPUBLISH_QUERY = "republish"


class QueryResponse(msgspec.Struct):
    """One chunk of the response of `shard` to the query `id`."""

    id: str = msgspec.field(name="id")
    shard: int = msgspec.field(name="shard")
    data: bytes = msgspec.field(name="data")
    is_last: bool = msgspec.field(name="is_last", default=True)
    error: str | None = msgspec.field(name="error", default=None)
