"""Coordinate an erasure: resolve all of each person's ids, write tombstones, and wait for every generation."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stream.admin.erasure.completion import (
    ensure_workers,
    erase_raw_records,
    wait_for_backlog,
    wait_until_purged,
)
from stream.admin.erasure.event_hashes import collect_event_hashes
from stream.admin.erasure.kafka_topics import RemainingTopic
from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog
from stream.client.shard_queries import query_person_links
from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.common.time import get_current_time_us
from stream.config.settings import Settings
from stream.engine.erasure import (
    MAX_EVENT_HASHES_PER_REQUEST,
    MAX_IDS_PER_REQUEST,
    TOMBSTONE_FORMAT,
    ErasureRequest,
    hash_ids,
)
from stream.engine.queries.identity_links import IdentityLink, find_roots
from stream.errors import SettingError
from stream.events.batch import USER_PREFIX
from stream.events.person_ids import list_case_variants, to_lowercase_uuids
from stream.protocol.catalog import Catalog
from stream.protocol.codec import encode_record
from stream.protocol.records import OutputBatch, TopicPartition
from stream.store.base import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ErasureResult:
    # The numbers of erased ids, including those linked to the requested ones.
    user_ids: int
    anonymous_ids: int
    kept_counts: bool
    generations: list[int]
    # The number of records erased from the archive. None if no archive is configured.
    archived_records: int | None
    # The number of dead letters erased from Kafka. None on a data directory.
    dead_letters: int | None
    # The Kafka input topics whose archived records were deleted.
    trimmed_topics: list[str]
    remaining_topics: list[RemainingTopic]


async def erase_people(
    settings: Settings, broker: Broker, store: Store, ids: Collection[str], *, keeps_counts: bool
) -> ErasureResult:
    """Erase the people with the prefixed `ids`. With `keeps_counts`, their aggregates are retained.

    Return a summary of the erasure. It is safe to run again after an interruption at any point. Raise
    `SettingError` if the workers write an archive that `settings` do not name.
    """
    until_us, catalog = get_current_time_us(), await read_catalog(broker)
    request_partition = TopicPartition(broker.names.qualify_name("forgotten"), 0)
    async with ensure_workers(settings, broker, store, catalog):
        await wait_for_backlog(broker, catalog.get_generation())
        people = await _resolve_people(broker, catalog, ids)
        all_ids = [person_id for person_ids in people for person_id in person_ids]
        event_hashes = await collect_event_hashes(broker, catalog, all_ids, until_us)
        requests = _build_requests(people, event_hashes, catalog.token, until_us, keeps_counts=keeps_counts)
        records = [encode_record(request, TOMBSTONE_FORMAT) for request in requests]
        await broker.send_batches(OutputBatch(request_partition, records))
        logger.info(
            "the request is stored; if this command stops, %s",
            "the server completes it" if settings.is_embedded else "run it again to erase the raw records",
        )
        # Earlier requests are included, in case their command stopped before it erased the raw records.
        purged = await wait_until_purged(broker, store, catalog)
    raw_result = await erase_raw_records(settings, broker, store, catalog, purged)
    if not settings.archive and any(shard.route.planned_files for shard in purged.progress.shards):
        raise SettingError(
            "the people were erased from every generation, but not from the archive that the workers write; "
            "run this again with the workers' `archive` setting"
        )
    distinct_ids = set(to_lowercase_uuids(StringArray.from_strings(all_ids)).to_list())
    user_count = sum(map(_is_user_id, distinct_ids))
    return ErasureResult(
        user_ids=user_count,
        anonymous_ids=len(distinct_ids) - user_count,
        kept_counts=keeps_counts,
        generations=list(catalog.generations),
        archived_records=raw_result.archived_count,
        dead_letters=raw_result.dead_letter_count,
        trimmed_topics=raw_result.trimmed_topics,
        remaining_topics=raw_result.remaining_topics,
    )


def _build_requests(
    people: Iterable[list[str]], event_hashes: Ints, token: str, until_us: int, *, keeps_counts: bool
) -> Iterator[ErasureRequest]:
    """Yield requests that each fit in a record. No id precedes an event hash, which has no effect by itself."""
    hash_batches = np.split(
        event_hashes.astype("<i8"),
        range(MAX_EVENT_HASHES_PER_REQUEST, len(event_hashes), MAX_EVENT_HASHES_PER_REQUEST),
    )
    while len(hash_batches) > 1:
        yield ErasureRequest(b"", until_us, keeps_counts, hash_batches.pop().tobytes())
    for id_batch in _batch_ids(people):
        id_hashes = hash_ids(StringArray.from_strings(id_batch), token).astype("<i8").tobytes()
        yield ErasureRequest(
            id_hashes, until_us, keeps_counts, hash_batches.pop().tobytes() if hash_batches else b""
        )


def _is_user_id(person_id: str) -> bool:
    return person_id[0] == chr(USER_PREFIX)


async def _resolve_people(broker: Broker, catalog: Catalog, ids: Collection[str]) -> list[list[str]]:
    """Return all ids of each person in `ids`, with each UUID in both letter cases."""
    generations = sorted(
        catalog.generations.values(), key=lambda generation: generation.number != catalog.live_number
    )
    known_ids, links = set(ids), dict[str, IdentityLink]()
    # The generations before the last are searched again, for the ids that only a later one knows.
    for generation in generations + generations[:-1]:
        # Generations can link an anonymous id to different users. Only one may be erased, so the live one decides.
        start_ids = [person_id for person_id in known_ids if _is_user_id(person_id) or person_id not in links]
        for link in await query_person_links(broker, generation, start_ids):
            links.setdefault(link.source, link)
            known_ids |= {link.source, link.user}
    all_ids, people = list_case_variants(sorted(known_ids)), defaultdict(list)
    roots = to_lowercase_uuids(StringArray.from_strings(find_roots(all_ids, list(links.values())))).to_list()
    for person_id, root_id in zip(all_ids, find_roots(roots, list(links.values())), strict=True):
        people[root_id].append(person_id)
    return list(people.values())


def _batch_ids(people: Iterable[list[str]]) -> Iterator[list[str]]:
    """Yield the ids for each request. A person is never split: two requests would retain their counts twice."""
    id_batch: list[str] = []
    for person_ids in people:
        if id_batch and len(id_batch) + len(person_ids) > MAX_IDS_PER_REQUEST:
            yield id_batch
            id_batch = []
        id_batch += person_ids
    yield id_batch
