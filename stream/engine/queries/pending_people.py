"""Query a shard's pending people, with the features that their conversion probability depends on."""

import numpy as np
import polars as pl

from stream.columnar.jit import Ints
from stream.columnar.string_array import StringArray
from stream.engine.matching import layout
from stream.engine.measures.outcomes import JOURNEYS, USERS
from stream.engine.measures.traits import NO_DURATION, TraitMeasure, compute_step_duration_bands
from stream.engine.shard import Shard
from stream.events.batch import USER_PREFIX

_ATTEMPT_COLUMNS = {
    "entered_us": layout.ENTERED,
    "started_us": layout.STARTED,
    "moved_us": layout.LAST_STEP_TIME,
    "steps_taken": layout.STEPS_TAKEN,
}


def get_trait_column_name(trait: str) -> str:
    return f"trait:{trait}"


def list_pending_people(shard: Shard, funnel_index: int) -> pl.DataFrame:
    """Return a row for each pending user and for each open journey, distinguished by `mode`.

    The other columns are `id`, `is_user`, `segment`, those of `_ATTEMPT_COLUMNS`, one per trait, and `ended_waits`,
    which has the duration band of each step that a journey has left.
    """
    dictionary, trait_names = shard.aggregates.dictionary, shard.rules.non_segment_traits
    funnel = shard.rules.funnels[funnel_index]
    trait_measure = TraitMeasure(shard.rules, shard.history.attribute_sets, dictionary)
    band_count = len(funnel.steps) - 1
    # A block is column-major: the match columns before STEP_TIMES, the bands, the mode and the traits.
    blocks = [np.zeros((layout.STEP_TIMES + band_count + 1 + len(trait_names), 0), np.int64)]
    for group in shard.split_into_groups(shard.find_pending_candidates()):
        matches = shard.fold.match_funnels(group, shard.current_version)
        users, journeys = matches.users[funnel_index], matches.journeys[funnel_index]
        journey_traits = trait_measure.resolve_trait_values(
            matches.timelines, matches.entry_rows[funnel_index]
        )
        user_traits = journey_traits[:, layout.mark_first_rows(journeys)]
        for mode, rows, bands, traits in (
            (USERS, users, np.full((band_count, len(users)), NO_DURATION), user_traits),
            (JOURNEYS, journeys, compute_step_duration_bands(journeys, funnel), journey_traits),
        ):
            block = np.vstack([rows[:, : layout.STEP_TIMES].T, bands, np.full(len(rows), mode), traits])
            block[layout.PERSON] = group[block[layout.PERSON]]
            blocks.append(block[:, block[layout.OUTCOME] == layout.PENDING])
    columns, bands, (modes, *trait_columns) = np.split(
        np.hstack(blocks), np.cumsum([layout.STEP_TIMES, band_count])
    )
    ids = shard.history.ids.strings
    return pl.DataFrame(
        {
            "id": _decode_strings(ids._replace(starts=ids.starts + 1), columns[layout.PERSON]),
            "is_user": ids.data[ids.starts[columns[layout.PERSON]]] == USER_PREFIX,
            "mode": modes,
            "ended_waits": np.ascontiguousarray(bands.T, np.int8),
            "segment": _decode_strings(dictionary.strings, columns[layout.SEGMENT]),
            **{name: columns[column] for name, column in _ATTEMPT_COLUMNS.items()},
            **{
                get_trait_column_name(name): _decode_strings(dictionary.strings, string_ids)
                for name, string_ids in zip(trait_names, trait_columns, strict=True)
            },
        }
    )


def handle_pending_query(shard: Shard, funnel_name: bytes) -> bytes:
    """Return the result of `list_pending_people` for `funnel_name`, as Arrow IPC."""
    funnel_index = [funnel.name for funnel in shard.rules.funnels].index(funnel_name.decode())
    return list_pending_people(shard, funnel_index).write_ipc(None, compression="zstd").getvalue()


def _decode_strings(strings: StringArray, string_ids: Ints) -> pl.Series:
    unique_ids, indexes = np.unique(string_ids, return_inverse=True)
    return pl.Series(strings.take(unique_ids).to_list(), dtype=pl.String).gather(indexes)
