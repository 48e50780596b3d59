"""Record in the catalog that an input topic was deleted and created again, so that its offsets have a new meaning."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from stream.broker.base import UNKNOWN_TOPIC_ID, Broker
from stream.broker.catalog_repository import update_catalog
from stream.errors import ServerError
from stream.protocol.catalog import Catalog


async def refresh_topic_ids(broker: Broker, catalog: Catalog, topics: Collection[str]) -> Catalog:
    """Return `catalog`, or a later revision, with the ids that `topics` have now."""
    async with broker.open_topic_id_reader(topics) as read_topic_ids:
        return await register_topic_ids(broker, catalog, await read_topic_ids())


async def register_topic_ids(
    broker: Broker, catalog: Catalog, topic_ids: Mapping[str, str], rewound_topics: Collection[str] = ()
) -> Catalog:
    """Return a catalog in which `topic_ids` are the current ids, writing a new revision if `catalog` is not one.

    `rewound_topics` end before an offset that was read in their epoch in `catalog`. That starts a new epoch only
    for a topic whose id was unknown. Raise `ServerError` if one of `topic_ids` belongs to an earlier epoch.
    """

    def add_ids(latest: Catalog) -> Catalog:
        ids_by_topic = dict(latest.topic_ids)
        for topic, topic_id in topic_ids.items():
            *earlier_ids, last_id = known_ids = latest.topic_ids.get(topic, (UNKNOWN_TOPIC_ID,))
            if topic_id != UNKNOWN_TOPIC_ID and topic_id in earlier_ids:
                raise ServerError(f"a broker reports the id of a deleted topic for {topic}")
            if last_id == UNKNOWN_TOPIC_ID:
                is_recreated = topic in rewound_topics and latest.get_epoch(topic) == catalog.get_epoch(topic)
            else:
                is_recreated = topic_id not in (last_id, UNKNOWN_TOPIC_ID)
            if is_recreated:
                ids_by_topic[topic] = (*known_ids, topic_id)
            elif topic_id != UNKNOWN_TOPIC_ID:
                ids_by_topic[topic] = (*earlier_ids, topic_id)
        return replace(latest, topic_ids=ids_by_topic)

    return catalog if add_ids(catalog) == catalog else await update_catalog(broker, add_ids)
