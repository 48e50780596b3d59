"""Create a pipeline's missing topics, tables and catalog, and validate settings against its rules."""

import asyncio
import secrets
import shlex

from msgspec.structs import replace

from stream.broker.base import Broker
from stream.broker.catalog_repository import find_catalog, read_catalog, try_update_catalog, update_catalog
from stream.common.time import get_current_time_us
from stream.config.settings import Settings
from stream.errors import SettingError, StateError
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.topics import ResourceNames, TopicSpec
from stream.store.base import Store


def get_input_topics(settings: Settings) -> tuple[str, ...]:
    """Return the distinct input topics of `settings`, or the default ones."""
    return tuple(dict.fromkeys(settings.inputs)) or ResourceNames(settings.namespace).default_inputs


def build_generation(settings: Settings, number: int) -> Generation:
    """Return a new generation `number` with the rules and input topics of `settings`."""
    return Generation(
        number, settings.rules.model_dump_json(), get_input_topics(settings), get_current_time_us()
    )


def list_required_topics(names: ResourceNames, generation: Generation) -> list[TopicSpec]:
    """Return the input, shared and internal topics that `generation` uses."""
    shard_count = generation.rules.shards
    return [
        *(TopicSpec(topic, shard_count) for topic in generation.inputs),
        *names.list_shared_topics(shard_count),
        *names.list_generation_topics(generation.number, shard_count),
    ]


async def create_required_topics(broker: Broker, generation: Generation) -> tuple[str, ...]:
    """Create the missing topics that `generation` uses, and return those that are its inputs."""
    existing_inputs = await broker.get_partition_counts(generation.inputs)
    await broker.create_topics(list_required_topics(broker.names, generation))
    return tuple(topic for topic in generation.inputs if topic not in existing_inputs)


async def bootstrap_pipeline(broker: Broker, store: Store, settings: Settings) -> Catalog:
    """Create whatever is missing in `broker` and `store`, and return the catalog.

    The first caller's `settings` become the rules of generation 1. If nothing is missing, no admin rights are
    required. Raise `StateError` if `store` belongs to other topics, and `SettingError` if `settings` have live
    steps without their recipe.
    """
    if settings.live_steps and not settings.live_recipe:
        raise SettingError(
            "the stored rules have a live recipe, whose code is never stored; set `live_recipe` to its file, "
            "or count without it: funnelstream replay --switch --reset live_recipe"
        )
    # The store's copy of the catalog is read first, because it is written second.
    stored_catalog = await asyncio.to_thread(store.read_catalog)
    catalog = await find_catalog(broker)
    if stored_catalog and (catalog is None or stored_catalog.token != catalog.token):
        raise StateError(
            f"{store.name} contains the totals of another broker, or of topics that were deleted; "
            "check --kafka and --namespace, or drop the keyspace to start from empty"
        )
    await asyncio.to_thread(store.create_missing_tables)
    if catalog is None:
        generation = build_generation(settings, 1)
        created_inputs = await create_required_topics(broker, generation)
        await _validate_partition_counts(broker, generation)
        await try_update_catalog(
            broker, Catalog(0, secrets.token_hex(16), 1, {1: generation}, 1, created_inputs=created_inputs)
        )
        catalog = await read_catalog(broker)
    catalog = await supersede_stored_catalog(broker, store, catalog, stored_catalog)
    await broker.create_topics(broker.names.list_shared_topics(catalog.get_generation().rules.shards))
    return catalog


async def supersede_stored_catalog(
    broker: Broker, store: Store, catalog: Catalog, stored_catalog: Catalog | None
) -> Catalog:
    """Return `catalog`, or a revision of it that replaces `stored_catalog` if that is ahead of it.

    That happens when the broker is restored from a backup. The generations that only `store` has are dropped, and
    their numbers are not reused. `stored_catalog` must have been read before `catalog`.
    """
    if (
        stored_catalog is None
        or stored_catalog == catalog
        or stored_catalog.token != catalog.token
        or stored_catalog.revision < catalog.revision
    ):
        return catalog
    for number in stored_catalog.generations.keys() - catalog.generations.keys():
        await asyncio.to_thread(
            store.drop_generation, number, stored_catalog.generations[number].rules.shards
        )
    # Revisions must be consecutive.
    while catalog.revision <= stored_catalog.revision:
        catalog = await update_catalog(
            broker,
            lambda latest: replace(latest, last_number=max(latest.last_number, stored_catalog.last_number)),
        )
    await asyncio.to_thread(store.write_catalog, catalog)
    return catalog


async def _validate_partition_counts(broker: Broker, generation: Generation) -> None:
    """Raise `StateError` if the internal topics were provisioned for another number of shards."""
    shard_count = generation.rules.shards
    topics = broker.names.list_generation_topics(generation.number, shard_count)
    for name, partition_count in (await broker.get_partition_counts(topic.name for topic in topics)).items():
        if partition_count != shard_count:
            raise StateError(
                f"{name} was created for {partition_count} shards, not {shard_count}; "
                f"pass --shards {partition_count}"
            )


def validate_rules_match(settings: Settings, live_generation: Generation, arguments: list[str]) -> None:
    """Raise `StateError` if the rules or input topics of `settings` differ from those of `live_generation`.

    The message suggests a `replay` command with the command-line `arguments`.
    """
    differences = settings.find_rule_differences(live_generation.rules)
    input_topics = get_input_topics(settings)
    if set(input_topics) != set(live_generation.inputs):
        differences.append(f"inputs is {list(input_topics)} here and {list(live_generation.inputs)} there")
    if differences:
        command = shlex.join(["funnelstream", "replay", "--switch", *arguments])
        raise StateError(
            f"these settings differ from the rules of the live generation: {'; '.join(differences)}. "
            f"To apply them, rebuild with: {command}"
        )
