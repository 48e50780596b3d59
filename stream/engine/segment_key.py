"""The codec for segment keys.

A segment key is the compact JSON object of a segment's dimension values, in the order of `Rules.by`. Aggregates and
models store it, and transition ids hash it, so the encoding must not change.
"""

import json
from collections.abc import Iterable, Mapping

import polars as pl

type SegmentKey = str


def encode_segment_key(values: Mapping[str, str]) -> SegmentKey:
    """Return the key of the segment that has `values`, by dimension name.

    >>> encode_segment_key({"device": "phone", "city": "Zürich"})
    '{"device":"phone","city":"Zürich"}'
    """
    return json.dumps(values, ensure_ascii=False, separators=(",", ":"))


def decode_segment_key(key: SegmentKey) -> dict[str, str]:
    """Return the values in `key`, by dimension name."""
    values: dict[str, str] = json.loads(key)
    return values


def decode_segment_column(keys: pl.Expr, dimensions: Iterable[str]) -> pl.Expr:
    """Return an expression that decodes the column `keys` to a struct with a field for each of `dimensions`."""
    return keys.str.json_decode(pl.Struct(dict.fromkeys(dimensions, pl.String)))
