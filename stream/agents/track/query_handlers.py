"""Execute a `ShardQuery` against a shard, and encode the response for the `answers` topic."""

import logging
from collections.abc import Callable

from stream.engine.queries.identity_links import handle_links_query
from stream.engine.queries.later_events import handle_later_events_query
from stream.engine.queries.pending_people import handle_pending_query
from stream.engine.queries.person_history import handle_history_query
from stream.engine.shard import Shard
from stream.protocol import codec
from stream.protocol.generation_context import GenerationContext
from stream.protocol.queries import (
    IDENTITY_LINKS_QUERY,
    LATER_EVENTS_QUERY,
    PENDING_PEOPLE_QUERY,
    PERSON_HISTORY_QUERY,
    QUERY_RESPONSE_FORMAT,
    REPUBLISH_QUERY,
    QueryResponse,
)
from stream.protocol.records import MAX_RECORD_BYTES, OutputBatch
from stream.protocol.shard_messages import ShardQuery

logger = logging.getLogger(__name__)

_MAX_CHUNK_BYTES = MAX_RECORD_BYTES - 1000


def _acknowledge_query(shard: Shard, arguments: bytes) -> bytes:
    return b""


_HANDLERS: dict[str, Callable[[Shard, bytes], bytes]] = {
    PENDING_PEOPLE_QUERY: handle_pending_query,
    IDENTITY_LINKS_QUERY: handle_links_query,
    LATER_EVENTS_QUERY: handle_later_events_query,
    PERSON_HISTORY_QUERY: handle_history_query,
    # The shard processor does the publishing.
    REPUBLISH_QUERY: _acknowledge_query,
}


def execute_query(
    context: GenerationContext, shard_index: int, shard: Shard, query: ShardQuery
) -> OutputBatch:
    """Return the response of `shard` to `query`, in chunks, or an error response if the handler raises."""
    try:
        result = _HANDLERS[query.kind](shard, query.arguments)
        chunk_starts = range(0, max(len(result), 1), _MAX_CHUNK_BYTES)
        responses = [
            QueryResponse(
                query.id,
                shard_index,
                result[start : start + _MAX_CHUNK_BYTES],
                is_last=start == chunk_starts[-1],
            )
            for start in chunk_starts
        ]
    except Exception as error:
        # The query stays in the topic, so an exception would fail every later session of the shard too.
        logger.exception("a query of kind %r failed on shard %d", query.kind, shard_index)
        responses = [QueryResponse(query.id, shard_index, b"", error=repr(error))]
    return OutputBatch(
        context.get_shared_partition("answers"),
        [codec.encode_record(response, QUERY_RESPONSE_FORMAT) for response in responses],
    )
