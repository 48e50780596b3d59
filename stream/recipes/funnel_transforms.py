"""The built-in transforms for event mapping, funnel matching and the models.

Their registry keys and keyword arguments are public.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import polars as pl
from pydantic import Field

from stream.analytics.loading import MAX_SAMPLED_REJECTS, LoadResult, aggregate_files
from stream.analytics.simulation import generate_simulated_users
from stream.analytics.step_durations import sample_step_durations
from stream.common.time import get_current_time_us
from stream.config.funnel import MAX_STEPS
from stream.config.loader import parse_settings
from stream.config.rules import Rules
from stream.errors import InputError, SettingError
from stream.events.parsers.time_argument import parse_time_argument
from stream.events.readers.event_reader import read_event_frames
from stream.models import FunnelModel, fit_model
from stream.models.simulation.parameters import build_simulation_parameters
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulator
from stream.models.survival.distributions import POOLED_SEGMENT
from stream.recipes.plot import plot_durations
from stream.recipes.transition_frame import build_transition_frame
from stream.transforms.function_binding import (
    STEP_NOTES,
    RecipeFunction,
    require_columns,
    validate_arguments_with,
)
from stream.transforms.table_transforms import ColumnNames

MAX_OUTPUT_ROWS = 50_000_000


def _parse_mapping_rules(mapping: dict[str, Any]) -> Rules:
    return parse_settings({"mapping": mapping}).rules


@validate_arguments_with(_parse_mapping_rules)
def map_events(records: pl.DataFrame, **mapping: Any) -> pl.DataFrame:
    """Return the events that `send` would publish for `records` under `mapping`."""
    frames, rejected_count, filtered_count, notes = [], 0, 0, STEP_NOTES.get()
    for chunk in read_event_frames(records, _parse_mapping_rules(mapping), now_us=get_current_time_us()):
        sample_size = max(MAX_SAMPLED_REJECTS - rejected_count, 0)
        sample = itertools.islice(chunk.iter_rejected_records(), sample_size)
        notes += [f"rejected {record.origin}: {record.reason}" for record in sample]
        rejected_count += len(chunk.rejected)
        filtered_count += chunk.filtered
        frames.append(chunk.frame)
    summary = (
        f"of {records.height:,} rows, {rejected_count:,} were rejected and {filtered_count:,} matched nothing"
    )
    events = pl.concat(frames)
    if events.is_empty():
        raise InputError(f"the mapping produced no events: {summary}")
    if rejected_count:
        notes.append(summary)
    return _select_populated_columns(events)


def _select_populated_columns(events: pl.DataFrame) -> pl.DataFrame:
    """Return the columns that have a value, ordered by first occurrence, like the keys of JSON records."""
    first_rows = {column.name: column.is_not_null().arg_max() or 0 for column in events if column.count()}
    return events[sorted(first_rows, key=first_rows.__getitem__)]


def _parse_counting_settings(settings: dict[str, Any]) -> tuple[Rules, int | None]:
    """Return the rules and the as-of time. The environment is ignored, since the step cache cannot track it."""
    if "live_recipe" in settings:
        raise SettingError("live_recipe is not supported in a step; put its steps before this one")
    rules = parse_settings({name: value for name, value in settings.items() if name != "as_of"}).rules
    if "as_of" not in settings:
        return rules, None
    return rules, parse_time_argument("as_of", str(settings["as_of"]), rules.zone)


def _aggregate_events(events: Sequence[pl.DataFrame], settings: dict[str, Any]) -> LoadResult:
    result = aggregate_files(events, *_parse_counting_settings(settings))
    STEP_NOTES.get().extend(result.list_warnings())
    return result


@validate_arguments_with(_parse_counting_settings)
def compute_transitions(*events: pl.DataFrame, **settings: Any) -> pl.DataFrame:
    """Return the unretracted records of the `transitions` topic, with a column per segment and held property."""
    shard = _aggregate_events(events, settings).shard
    assert shard is not None
    return build_transition_frame(shard)


@validate_arguments_with(_parse_counting_settings)
def fit_funnel_models(*events: pl.DataFrame, **settings: Any) -> pl.DataFrame:
    """Return a row per funnel. The input is events, since transitions omit the people who are still pending."""
    snapshot = _aggregate_events(events, settings).snapshot
    models = [fit_model(snapshot, funnel) for funnel in snapshot.rules.funnels]
    return pl.DataFrame(
        {"funnel": model.funnel, "passes_check": model.passes_check, "model": model.to_json().decode()}
        for model in models
    )


def _load_model(models: pl.DataFrame, funnel: str | None) -> FunnelModel:
    """Return the model of `funnel`, or the first model if `funnel` is None."""
    require_columns(models, ["funnel", "model"])
    documents = dict(zip(models["funnel"].cast(pl.String), models["model"], strict=True))
    if (document := documents.get(funnel or next(iter(documents), None))) is None:
        raise SettingError(f"there is no funnel {funnel!r}; choose one of: {', '.join(documents)}")
    return FunnelModel.from_json(document)


def sample_durations(
    models: pl.DataFrame,
    *,
    samples: Annotated[int, Field(ge=1, le=MAX_OUTPUT_ROWS // MAX_STEPS)] = 10_000,
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0,
    funnel: str | None = None,
) -> pl.DataFrame:
    """Return `samples` durations from the KDE of each transition that has observations."""
    model = _load_model(models, funnel)
    parameters = build_simulation_parameters(model, np.array([POOLED_SEGMENT]), np.ones(1))
    frames = []
    for step_index, (source, target) in enumerate(itertools.pairwise(model.steps)):
        # With one seed for all steps, the durations in a row would be at the same quantile.
        durations_s = (
            sample_step_durations(parameters, step_index, samples, seed + step_index) * model.window_s
        )
        frame = pl.DataFrame({"funnel": model.funnel, "from": source, "to": target, "wait_s": durations_s})
        frames.append(frame if model.fits[step_index].moves else frame.clear())
    return pl.concat(frames)


def _parse_scenario(arguments: dict[str, Any]) -> Scenario:
    return Scenario.parse({name: value for name, value in arguments.items() if name != "each"})


@validate_arguments_with(_parse_scenario)
def simulate_users(models: pl.DataFrame, *, each: ColumnNames = (), **scenario_fields: Any) -> pl.DataFrame:
    """Return a row per simulated user, with one simulation per combination of values of the segments `each`."""
    scenario = _parse_scenario(scenario_fields)
    model = _load_model(models, scenario.funnel)
    if unknown_segments := set(each) - set(model.dimensions):
        raise SettingError(
            f"the model is not segmented by {min(unknown_segments)!r}; add it to the `by` of fit_kde"
        )
    # Segment 0 pools the segments that are too small to be fitted separately.
    segment_values = (
        [model.segment_values[index - 1] for index in Simulator(model, scenario).segments if index]
        if each
        else [{}]
    )
    filters = sorted({tuple((name, (values[name],)) for name in each) for values in segment_values})
    if len(filters) * scenario.what_if_users > MAX_OUTPUT_ROWS:
        raise SettingError(
            f"{len(filters)} simulation(s) of {scenario.what_if_users:,} users exceed the limit of "
            f"{MAX_OUTPUT_ROWS:,} rows; reduce `users`"
        )
    scenarios = (
        scenario.model_copy(
            update={"where": scenario.where | dict(segment_filter), "seed": (scenario.seed + index) % 2**63}
        )
        for index, segment_filter in enumerate(filters)
    )
    return pl.concat(generate_simulated_users(Simulator(model, variant)).collect() for variant in scenarios)


FUNNEL_TRANSFORMS: dict[str, RecipeFunction] = {
    "map_events": map_events,
    "transitions": compute_transitions,
    "fit_kde": fit_funnel_models,
    "sample_kde": sample_durations,
    "plot_waits": plot_durations,
    "simulate": simulate_users,
}
