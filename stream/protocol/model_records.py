"""The version header of the records in the `models`, `forecasts` and `attribution` topics."""

import msgspec

from stream.errors import StateError
from stream.models import FunnelModel


class ModelVersion(msgspec.Struct, frozen=True):
    """The aggregates that a record was computed from. `version` increases within a generation."""

    generation: int = msgspec.field(name="generation")
    version: int = msgspec.field(name="version")

    def prepend_to(self, record: bytes) -> bytes:
        """Return the JSON object `record` with `generation` and `version` as its first members."""
        return msgspec.json.encode(self)[:-1] + b"," + record[1:]


def decode_model_record(record: bytes, generation: int) -> tuple[ModelVersion, FunnelModel] | None:
    """Return the version and model in `record`, or None if it is from another generation or release."""
    try:
        version = msgspec.json.decode(record, type=ModelVersion)
        return (version, FunnelModel.from_json(record)) if version.generation == generation else None
    except msgspec.DecodeError, StateError:
        return None
