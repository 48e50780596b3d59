"""JSON encoding of result objects."""

import msgspec

_ENCODER = msgspec.json.Encoder(decimal_format="number")


def to_json(result: object) -> bytes:
    """Return `result`, a tree of dataclasses, as JSON. A `Decimal` becomes a number with all of its digits."""
    return _ENCODER.encode(result)
