"""List, add, stop and drop generations."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from stream.broker.base import Broker
from stream.broker.catalog_repository import read_catalog, update_catalog
from stream.client.bootstrap import create_required_topics
from stream.client.progress import read_progress
from stream.common.time import to_datetime
from stream.config.rules import MAX_SHARDS
from stream.config.settings import Settings
from stream.errors import FunnelstreamError, SettingError, StateError
from stream.protocol.catalog import Catalog, Generation, StopOffsets
from stream.store.base import Store


@dataclass(frozen=True)
class GenerationListing:
    number: int
    # One of live, retired, ready, unfinished and damaged.
    state: str
    created: datetime
    inputs: tuple[str, ...]
    bounds: str
    # How its rules differ from those of the live generation.
    differences: list[str]


async def list_generations(broker: Broker) -> list[GenerationListing]:
    """Return a summary of each generation in the catalog."""
    catalog = await read_catalog(broker)
    return [
        GenerationListing(
            number,
            await _read_generation_state(broker, catalog, generation),
            to_datetime(generation.created_us),
            generation.inputs,
            generation.replay_bounds,
            Settings(**dict(generation.rules)).find_rule_differences(catalog.get_generation().rules),
        )
        for number, generation in catalog.generations.items()
    ]


async def add_generation(broker: Broker, generation: Generation) -> Generation:
    """Add `generation` under the next number and return it. Like all but the live one, it needs stop offsets."""
    # Reserve the number first, so that topics left by a crash are never mistaken for a later generation's.
    reserved = await update_catalog(
        broker, lambda catalog: replace(catalog, last_number=catalog.last_number + 1)
    )
    new_generation = replace(generation, number=reserved.last_number)
    created_inputs = await create_required_topics(broker, new_generation)
    await update_catalog(
        broker,
        lambda catalog: replace(
            catalog.with_generation(new_generation), created_inputs=catalog.created_inputs + created_inputs
        ),
    )
    return new_generation


async def set_stop_offsets(
    broker: Broker, number: int, stop_offsets: StopOffsets, *, allows_gaps: bool = False
) -> None:
    """Make generation `number` run up to `stop_offsets`. Raise `StateError` if it has become live."""

    def update_generation(catalog: Catalog) -> Catalog:
        if catalog.live_number == number:
            raise StateError(f"another replay has made generation {number} live")
        generation = catalog.get_generation(number)
        return catalog.with_generation(
            replace(generation, stop_offsets=stop_offsets, allows_gaps=generation.allows_gaps or allows_gaps)
        )

    await update_catalog(broker, update_generation)


async def drop_generation(broker: Broker, store: Store, number: int) -> None:
    """Delete the topics and aggregates of generation `number`. Calling it again completes an interrupted drop.

    Raise `SettingError` if the generation is live or has never existed.
    """

    def remove_generation(catalog: Catalog) -> Catalog:
        if number == catalog.live_number:
            raise SettingError(f"generation {number} is live; replace it with `funnelstream replay --switch`")
        if not 0 < number <= catalog.last_number:
            raise SettingError(f"there is no generation {number}; `funnelstream generations` lists them")
        remaining = {key: generation for key, generation in catalog.generations.items() if key != number}
        return replace(catalog, generations=remaining)

    generation = (await read_catalog(broker)).generations.get(number)
    shard_count = generation.rules.shards if generation else MAX_SHARDS
    await asyncio.to_thread(store.write_catalog, await update_catalog(broker, remove_generation))
    await broker.delete_topics(
        [topic.name for topic in broker.names.list_generation_topics(number, shard_count)]
    )
    await asyncio.to_thread(store.drop_generation, number, shard_count)


async def _read_generation_state(broker: Broker, catalog: Catalog, generation: Generation) -> str:
    if generation.number == catalog.live_number:
        return "live"
    if generation.number == 1 or generation.cutover_us:
        return "retired"
    try:
        return "ready" if (await read_progress(broker, generation)).is_drained else "unfinished"
    except FunnelstreamError:
        return "damaged"
