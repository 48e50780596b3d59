"""Generator of the published schemas. Run `python -m stream.cli.schema_export schemas` to update them."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
from pydantic.json_schema import GenerateJsonSchema

from stream.config.settings import ConnectionSettings
from stream.events.models import MODELS
from stream.models.forecast.conversions import Forecast
from stream.models.funnel_model import FunnelModel
from stream.models.serialization import build_json_schema
from stream.models.simulation.scenario import Request
from stream.models.simulation.simulator import Reply
from stream.protocol.dead_letters import DeadLetter
from stream.protocol.transitions import Transition
from stream.store.cql_schema import format_schema


def build_schema_files() -> dict[str, str]:
    """Return the text of each file in `schemas/`, by file name."""
    json_schemas = {
        **{event_type: model.model_json_schema() for event_type, model in MODELS.items()},
        "model": build_json_schema(FunnelModel),
        "forecast": build_json_schema(Forecast),
        "simulation_request": Request.model_json_schema(),
        "simulation_reply": build_json_schema(Reply),
        "transition": _build_struct_schema(Transition),
        "dead_letter": _build_struct_schema(DeadLetter),
    }
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    files = {f"{name}.json": json.dumps(dialect | schema, indent=2) for name, schema in json_schemas.items()}
    files["cassandra.cql"] = format_schema(ConnectionSettings())
    return {file_name: text + "\n" for file_name, text in files.items()}


def _build_struct_schema(struct_type: type) -> dict[str, Any]:
    schema: dict[str, Any] = msgspec.json.schema(struct_type)["$defs"][struct_type.__name__]
    return schema


def write_schema_files(output_directory: Path) -> None:
    for file_name, text in build_schema_files().items():
        (output_directory / file_name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_schema_files(Path(sys.argv[1]))
