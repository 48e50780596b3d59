"""Send queries to the owners of a generation's shards, and collect the responses.

Person ids have the form that histories store: a one-letter prefix for the kind of id, then the id.
"""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.progress import has_workers
from stream.columnar.string_array import StringArray
from stream.config.rules import Rules
from stream.engine.erasure import TOMBSTONE_FORMAT, ErasureRequest
from stream.engine.queries.identity_links import IdentityLink, LinkSearch, find_roots, select_person_links
from stream.engine.queries.person_history import PersonHistory
from stream.errors import ServerError
from stream.events.person_ids import list_case_variants
from stream.protocol.catalog import Generation
from stream.protocol.codec import decode_record
from stream.protocol.partitioning import compute_shards
from stream.protocol.queries import (
    IDENTITY_LINKS_QUERY,
    LATER_EVENTS_QUERY,
    PERSON_HISTORY_QUERY,
    QUERY_RESPONSE_FORMAT,
    QueryResponse,
)
from stream.protocol.records import MAX_RECORD_BYTES, OutputBatch, TopicPartition
from stream.protocol.shard_messages import ShardQuery, encode_messages

# Restarts with each response.
_RESPONSE_TIMEOUT_S = 60
_MAX_ARGUMENT_BYTES = MAX_RECORD_BYTES - 10_000
_STRING_HEADER_BYTES = 3
# A person who keeps gaining ids has no stable set of links.
_MAX_LINK_SEARCHES = 6


async def query_shards(
    broker: Broker, generation: Generation, kind: str, arguments: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Send a query of `kind` to each shard in `arguments`, and return the responses by shard.

    A shard responds after tracking every earlier record. Each shard's arguments must fit in one record.
    Raise `ServerError` if a query fails or times out.
    """
    query_id = uuid.uuid4().hex
    shard_topic = broker.names.get_generation_topic("shards", generation.number)
    response_partition = TopicPartition(broker.names.qualify_name("answers"), 0)
    start_offset = (await broker.get_offset_range(response_partition)).stop
    queries = (
        OutputBatch(TopicPartition(shard_topic, shard), [encode_messages([ShardQuery(query_id, kind, data)])])
        for shard, data in arguments.items()
    )
    await broker.send_batches(*queries)

    fragments: dict[int, list[bytes]] = defaultdict(list)
    pending_shards, loop = set(arguments), asyncio.get_running_loop()
    deadline_s = loop.time() + _RESPONSE_TIMEOUT_S
    async with broker.open_consumer({response_partition: start_offset}) as consumer:
        while pending_shards:
            if loop.time() > deadline_s:
                raise ServerError(
                    f"no worker responded for shard {min(pending_shards)} within {_RESPONSE_TIMEOUT_S} s; "
                    "see `funnelstream status`"
                )
            batches = await consumer.fetch_batches(1)
            for record in (record for batch in batches for record in batch.values.to_bytes()):
                response = decode_record(record, QueryResponse, QUERY_RESPONSE_FORMAT)
                if response.id != query_id:
                    continue
                if response.error:
                    raise ServerError(
                        f"the query failed on the worker of shard {response.shard}: {response.error}"
                    )
                fragments[response.shard].append(response.data)
                if response.is_last:
                    pending_shards.discard(response.shard)
                deadline_s = loop.time() + _RESPONSE_TIMEOUT_S
    return {shard: b"".join(fragments[shard]) for shard in arguments}


async def query_person_links(
    broker: Broker, generation: Generation, ids: Sequence[str]
) -> list[IdentityLink]:
    """Return all links of the people who have one of `ids`.

    An alias takes effect in several hops between shards, and each query waits for one. The search is therefore
    repeated until its result is stable, by which time the people's events have reached their roots.
    """
    previous_links = None
    for _ in range(_MAX_LINK_SEARCHES):
        search = LinkSearch(ids)
        while search.pending_ids:
            search.add_links(await _query_identity_links(broker, generation, search.pending_ids))
        if search.links == previous_links:
            break
        previous_links = search.links
    return search.links


async def _query_identity_links(
    broker: Broker, generation: Generation, ids: Sequence[str]
) -> list[IdentityLink]:
    """Return the links with one of `ids` at either end. All shards are queried, since any may have a user's."""
    links: list[IdentityLink] = []
    for id_batch in _split_ids(ids):
        arguments = dict.fromkeys(range(generation.rules.shards), msgspec.msgpack.encode(id_batch))
        for response in (await query_shards(broker, generation, IDENTITY_LINKS_QUERY, arguments)).values():
            links += msgspec.msgpack.decode(response, type=list[IdentityLink])
    return links


async def query_later_events(
    broker: Broker, generation: Generation, ids: Sequence[str], after_us: int
) -> list[tuple[str, int]]:
    """Return the id and time of each stored event or link of `ids` that is dated after `after_us`."""
    events: list[tuple[str, int]] = []
    for id_batch in _split_ids(ids):
        encoded_arguments = msgspec.msgpack.encode((id_batch, after_us))
        arguments = dict.fromkeys(range(generation.rules.shards), encoded_arguments)
        for response in (await query_shards(broker, generation, LATER_EVENTS_QUERY, arguments)).values():
            events += msgspec.msgpack.decode(response, type=list[tuple[str, int]])
    return events


async def query_person_history(
    broker: Broker, person_id: str
) -> tuple[Rules, list[IdentityLink], PersonHistory]:
    """Return the live rules, and the links and history of the person to whom `person_id` resolves.

    Raise `ServerError` if no worker is running.
    """
    generation = (await read_catalog(broker)).get_generation()
    if not await has_workers(broker, generation.number):
        raise ServerError("only workers have people's histories, and none is running; start one")
    links = await query_person_links(broker, generation, [person_id])
    # A history that is stored under an upper-case UUID may not have been merged yet.
    for root_id in dict.fromkeys(find_roots(list_case_variants([person_id]), links)):
        shard = int(compute_shards(StringArray.from_strings([root_id]), generation.rules.shards)[0])
        responses = await query_shards(broker, generation, PERSON_HISTORY_QUERY, {shard: root_id.encode()})
        history = msgspec.msgpack.decode(responses[shard], type=PersonHistory)
        if (person_links := select_person_links(root_id, links)) or history.event_count:
            break
    return generation.rules, person_links, history


async def read_erasure_requests(broker: Broker) -> list[ErasureRequest]:
    """Return every request in the `forgotten` topic, in order."""
    partition = TopicPartition(broker.names.qualify_name("forgotten"), 0)
    # A shard's open transaction must not hide the requests that follow it.
    offset_range = await broker.get_offset_range(partition, read_committed=False)
    records = await broker.read_records(partition, offset_range)
    return [decode_record(record, ErasureRequest, TOMBSTONE_FORMAT) for record in records]


def _split_ids(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield `ids` in slices that each fit in one record. Empty `ids` yield one empty slice."""
    start = size_bytes = 0
    for index, person_id in enumerate(ids):
        if size_bytes > _MAX_ARGUMENT_BYTES:
            yield ids[start:index]
            start, size_bytes = index, 0
        size_bytes += len(person_id.encode()) + _STRING_HEADER_BYTES
    yield ids[start:]
