"""Load the settings of a command that works on an existing data directory or cluster."""

from collections.abc import Collection, Mapping
from typing import Any

from stream.broker import open_broker
from stream.broker.catalog_repository import find_catalog
from stream.common.async_tasks import run_blocking
from stream.config.inheritance import inherit_stored_values, validate_reset_names
from stream.config.loader import parse_connection_settings
from stream.protocol.topics import ResourceNames


def add_stored_values(values: Mapping[str, Any], reset_names: Collection[str] = ()) -> dict[str, Any]:
    """Return the setting `values`, completed from the live generation of the broker that they select.

    The settings in `reset_names` are not completed. Without a broker or a catalog, `values` are unchanged.
    """
    validate_reset_names(reset_names)
    connection = parse_connection_settings(values)
    has_broker = connection.kafka or (
        connection.is_embedded and (connection.embedded_directory / "log.sqlite").exists()
    )
    if not has_broker or not (catalog := run_blocking(find_catalog(open_broker(connection)))):
        return dict(values)
    generation = catalog.get_generation()
    has_default_inputs = generation.inputs == ResourceNames(connection.namespace).default_inputs
    inputs = () if has_default_inputs else generation.inputs
    return inherit_stored_values(values, generation.rules, inputs, reset_names)
