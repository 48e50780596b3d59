"""Read and update the catalog in its topic.

Of several records with the same revision only the first is valid, which makes an update a compare-and-set.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from stream.broker.base import Broker
from stream.errors import StateError
from stream.protocol.catalog import CATALOG_FORMAT, Catalog
from stream.protocol.codec import decode_record, encode_record
from stream.protocol.records import OutputBatch, TopicPartition


def get_catalog_partition(broker: Broker) -> TopicPartition:
    return TopicPartition(broker.names.qualify_name("catalog"), 0)


def select_valid_revisions(records: Iterable[bytes], revision: int = 0) -> list[Catalog]:
    """Return the valid revisions in `records` that follow `revision`, in order."""
    revisions: list[Catalog] = []
    for record in records:
        catalog = decode_record(record, Catalog, CATALOG_FORMAT)
        if catalog.revision == revision + len(revisions) + 1:
            revisions.append(catalog)
    return revisions


async def find_catalog(broker: Broker) -> Catalog | None:
    """Return the latest catalog, or None if there is none. Raise `StateError` if its topic was trimmed."""
    partition = get_catalog_partition(broker)
    if not await broker.get_partition_counts([partition.topic]):
        return None
    offset_range = await broker.get_offset_range(partition)
    if offset_range.start:
        raise StateError(
            f"the records before offset {offset_range.start} were deleted from {partition.topic}, "
            "which needs unlimited retention"
        )
    revisions = select_valid_revisions(await broker.read_records(partition, offset_range))
    return revisions[-1] if revisions else None


async def read_catalog(broker: Broker) -> Catalog:
    """Return the latest catalog. Raise `StateError` if there is none."""
    catalog = await find_catalog(broker)
    if catalog is None:
        raise StateError(
            f"no worker has run on {broker.display_name}: "
            f"topic {get_catalog_partition(broker).topic} is missing or empty; check --namespace"
        )
    return catalog


async def try_update_catalog(broker: Broker, catalog: Catalog) -> bool:
    """Write `catalog` as the successor of `catalog.revision`. Return False if a concurrent update came first."""
    partition = get_catalog_partition(broker)
    successor = replace(catalog, revision=catalog.revision + 1)
    offsets = await broker.send_batches(OutputBatch(partition, [encode_record(successor, CATALOG_FORMAT)]))
    records = await broker.read_records(partition, range(offsets[partition] + 1))
    return select_valid_revisions(records)[catalog.revision] == successor


async def update_catalog(broker: Broker, update: Callable[[Catalog], Catalog]) -> Catalog:
    """Apply `update` to the latest catalog, retrying after a concurrent update, and return the new revision."""
    while True:
        catalog = update(await read_catalog(broker))
        if await try_update_catalog(broker, catalog):
            return replace(catalog, revision=catalog.revision + 1)
