"""Convert the current transitions of a shard to a DataFrame."""

import numpy as np
import polars as pl

from stream.columnar.string_array import StringArray
from stream.common.time import SECOND_US
from stream.config.rules import Rules
from stream.engine.segment_key import decode_segment_column
from stream.engine.shard import Shard
from stream.engine.transitions import (
    TransitionBatch,
    TransitionCollector,
    get_transition_sources,
    get_transition_targets,
)
from stream.events.batch import USER_PREFIX
from stream.protocol.transition_json import TransitionSerializer


def build_transition_frame(shard: Shard) -> pl.DataFrame:
    """Return the transitions of `shard` by time and id, with a column per segment dimension and held property."""
    rules, collector = shard.rules, TransitionCollector(shard)
    for people in shard.split_into_groups(np.flatnonzero(shard.history.people["length"])):
        shard.emit_current_state(people, collector)
    batches = collector.take_batches() or [TransitionBatch.empty(rules.funnels[0])]
    # Transition ids do not depend on the generation.
    serializer = TransitionSerializer(rules, generation=1)
    frame = pl.concat(_convert_batch(batch, serializer.compute_ids(batch)) for batch in batches)
    return _expand_dimensions(frame, rules).sort("timestamp", "id")


def _convert_batch(batch: TransitionBatch, ids: list[str]) -> pl.DataFrame:
    data, starts, ends = batch.person_ids
    is_user = data[starts] == USER_PREFIX
    # An empty string becomes null.
    user_ids = StringArray(data, np.where(is_user, starts + 1, ends), ends)
    anonymous_ids = StringArray(data, np.where(is_user, ends, starts + 1), ends)
    return pl.DataFrame(
        {
            "id": pl.Series(ids, dtype=pl.String),
            "funnel": pl.repeat(batch.funnel.name, len(batch), eager=True),
            "user_id": user_ids.to_series(),
            "anonymous_id": anonymous_ids.to_series(),
            "from": pl.Series(get_transition_sources(batch.funnel), dtype=pl.String).gather(batch.sources),
            "to": pl.Series(get_transition_targets(batch.funnel), dtype=pl.String).gather(batch.targets),
            "timestamp": pl.Series(batch.time_us).cast(pl.Datetime("us", "UTC")),
            "wait_s": pl.Series(
                np.where(batch.sources > 0, batch.wait_us / SECOND_US, np.nan), nan_to_null=True
            ),
            "segment": batch.strings.take(batch.segment_ids).to_series(),
            "held": batch.strings.take(batch.held_value_ids).to_series(),
        }
    )


def _expand_dimensions(frame: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    """Return `frame` with one column per dimension and per held property, instead of `segment` and `held`."""
    held_properties = dict.fromkeys(funnel.hold for funnel in rules.funnels if funnel.hold)
    if not held_properties:
        frame = frame.drop("held")
    segments = decode_segment_column(pl.col("segment"), rules.by)
    dimension_columns = [
        segments.struct.field(name).alias(f"segment_{name}" if name in frame.columns else name)
        for name in rules.by
    ]
    held_columns = [
        pl.when(pl.col("funnel").is_in([funnel.name for funnel in rules.funnels if funnel.hold == name]))
        .then("held")
        .alias(f"held_{name}")
        for name in held_properties
    ]
    return frame.select(pl.exclude("segment", "held"), *dimension_columns, *held_columns)
