"""Conversion probabilities of pending people: the funnel model's prior, adjusted by a naive Bayes classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Floats, Ints
from stream.common.time import SECOND_US, to_datetime
from stream.config.funnel import CountMode, Funnel
from stream.config.rules import MISSING_VALUE
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.matching.layout import CONVERTED, PENDING
from stream.engine.measures.outcomes import JOURNEYS, MODES, OUTCOMES
from stream.engine.measures.traits import DURATION_BANDS, TRAITS, to_duration_bands
from stream.engine.queries.outlying_entries import OutlyingEntries
from stream.engine.queries.pending_people import get_trait_column_name
from stream.engine.segment_key import decode_segment_key, encode_segment_key
from stream.models.fitting import fit_model
from stream.models.funnel_model import MIN_TRANSITIONS, FunnelModel
from stream.models.naive_bayes import ConditionalRates, PendingFeatures, train_classifier
from stream.models.numeric import scatter_add
from stream.models.survival.pending_groups import Pending

# A property value is listed if its rate differs from the overall rate by more than this many standard errors.
_MIN_Z_SCORE = 2
_TIME_BUCKETS_PER_WINDOW = 64


@dataclass(frozen=True, slots=True)
class Association:
    """The conversion rate of the journeys that enter with a property value. `lift` is `rate` / the overall rate."""

    property: str
    value: str
    entered: int
    rate: float
    lift: float


@dataclass(frozen=True, slots=True, eq=False)
class Chances:
    """Each pending person's conversion probability, and the property values associated with converting."""

    as_of: datetime | None
    funnel: str
    count: CountMode
    pending: int
    # The sum of the probabilities. With too little data this is None, and so is every probability.
    expected: float | None
    # In descending order of chance: user_id, anonymous_id, chance, step, waited_s, entered, window_ends, properties.
    people: pl.DataFrame
    # In descending order of lift.
    properties: tuple[Association, ...]
    notes: tuple[str, ...]


class _Property(NamedTuple):
    """A segment dimension or a trait, dictionary-encoded."""

    name: str
    values: list[str]
    # The step durations of ended journeys, counted by [step, duration band, converted, value id].
    ended_counts: Floats
    # The value id of each pending row.
    value_ids: Ints


def score_pending_people(snapshot: AggregateSnapshot, funnel: Funnel, pending: pl.DataFrame) -> Chances:
    """Return the probabilities for `pending`, the rows of `list_pending_people` from all shards in any order."""
    outliers = OutlyingEntries(snapshot, funnel)
    is_inlier = pl.col("moved_us").is_between(*outliers.inlier_range_us)
    pending = pending.filter(is_inlier).sort("mode", "is_user", "id")
    properties = _build_properties(outliers.exclude_outliers(), funnel, pending)
    dimension_count = len(snapshot.rules.by)
    is_journey, is_counted = (pending["mode"].to_numpy() == mode for mode in (JOURNEYS, MODES[funnel.count]))
    model = fit_model(snapshot, funnel)
    probabilities, associations, notes = None, [], []
    if not model.has_enough_data:
        notes.append(f"there are no chances until every step has been taken {MIN_TRANSITIONS} times")
    else:
        if model.history_s < model.window_s:
            notes.append("the history is shorter than the window, so the chances leave out slow conversions")
        features, get_band_priors = _build_features(model, snapshot.rules.by, pending, properties)
        journeys = features.take(is_journey)
        classifier = train_classifier(
            [prop.ended_counts for prop in properties],
            journeys,
            lambda band: get_band_priors(band)[is_journey],
            dimension_count,
        )
        probabilities = classifier.predict_probabilities(features.take(is_counted))
        entry_rates = classifier.rates.get((0, 0), ())
        for prop, rates, value_ids in zip(properties, entry_rates, journeys.value_ids, strict=True):
            associations += _find_associations(prop, rates, value_ids)
    for trait in properties[dimension_count:]:
        if trait.values == [MISSING_VALUE]:
            notes.append(f"no event that enters the funnel has a value for the trait {trait.name!r}")
    return Chances(
        as_of=None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us),
        funnel=funnel.name,
        count=funnel.count,
        pending=int(is_counted.sum()),
        expected=None if probabilities is None else float(probabilities.sum()),
        people=_build_people_frame(pending, is_counted, probabilities, properties, model),
        properties=tuple(sorted(associations, key=lambda association: -association.lift)),
        notes=tuple(notes),
    )


def _build_properties(snapshot: AggregateSnapshot, funnel: Funnel, pending: pl.DataFrame) -> list[_Property]:
    """Return the segment dimensions, followed by the traits."""
    trait_rows = snapshot.aggregates.get_frame(TRAITS, funnel.name)
    segment_rows = trait_rows.filter(pl.col("trait") == "").rename({"value": "segment"})
    if segment_rows.is_empty():
        # Without traits, segments are used only for the associations, and the outcome counts suffice for those.
        has_ended = (pl.col("mode") == JOURNEYS) & (pl.col("outcome") != PENDING)
        segment_rows = snapshot.aggregates.get_frame(OUTCOMES, funnel.name).filter(has_ended)
        segment_rows = segment_rows.with_columns(step=0, band=0, converted=pl.col("outcome") == CONVERTED)
    segment_keys = pl.concat([segment_rows["segment"], pending["segment"]]).unique()
    segments = [decode_segment_key(key) for key in segment_keys]

    def build_property(name: str, ended_rows: pl.DataFrame, pending_values: pl.Series) -> _Property:
        all_values = pl.concat([ended_rows["value"], pending_values]).replace("", MISSING_VALUE)
        values, value_ids = _encode_dictionary(all_values)
        indexes = (ended_rows[key].cast(pl.Int64).to_numpy() for key in ("step", "band", "converted"))
        shape = (len(funnel.steps) - 1, len(DURATION_BANDS), 2, len(values))
        ended_counts = scatter_add(
            shape, (*indexes, value_ids[: ended_rows.height]), ended_rows["count"].to_numpy()
        )
        return _Property(name, values, ended_counts, value_ids[ended_rows.height :])

    properties = []
    for name in snapshot.rules.by:
        value = pl.col("segment").replace(
            segment_keys, pl.Series([segment[name] for segment in segments], dtype=pl.String)
        )
        properties.append(
            build_property(name, segment_rows.with_columns(value=value), pending.select(value).to_series())
        )
    for name in snapshot.rules.non_segment_traits:
        # Workers return no column for a trait that is one of their stored segment dimensions.
        if (column := get_trait_column_name(name)) in pending.columns:
            properties.append(
                build_property(name, trait_rows.filter(pl.col("trait") == name), pending[column])
            )
    return properties


def _encode_dictionary(strings: pl.Series) -> tuple[list[str], Ints]:
    """Return the sorted distinct values of `strings`, and each element's index among them."""
    values = strings.unique().sort()
    return values.to_list(), strings.cast(pl.Enum(values)).to_physical().to_numpy().astype(np.int64)


def _build_features(
    model: FunnelModel, dimensions: tuple[str, ...], pending: pl.DataFrame, properties: list[_Property]
) -> tuple[PendingFeatures, Callable[[int], Floats]]:
    """Return the features of `pending`, and a function from a duration band to their priors at that band's start."""
    stored_keys, key_ids = _encode_dictionary(pending["segment"])
    # A query may select fewer dimensions than the shards store.
    projected_keys = (
        encode_segment_key({name: segment[name] for name in dimensions})
        for segment in map(decode_segment_key, stored_keys)
    )
    segments, window_us = model.get_segment_indexes(projected_keys)[key_ids], model.window_us
    depths, last_step_us = pending["steps_taken"].to_numpy(), pending["moved_us"].to_numpy()
    row_count = len(depths)
    elapsed_us = np.maximum(model.as_of_us - last_step_us, 0)
    allowed_us = pending["started_us"].to_numpy() + window_us - last_step_us
    bands = pending["ended_waits"].to_numpy().T.copy()
    bands[depths - 1, np.arange(row_count)] = to_duration_bands(elapsed_us, window_us)
    value_ids = np.array([prop.value_ids for prop in properties], np.int64).reshape(
        len(properties), row_count
    )
    elapsed, allowed = elapsed_us / window_us, allowed_us / window_us
    _, priors = model.score_pending(
        Pending(segments, depths - 1, elapsed, allowed - elapsed, np.ones(row_count))
    )

    # Band priors are only training weights, so rows with a similar allowed time can share one value.
    bucket_us = -(-window_us // _TIME_BUCKETS_PER_WINDOW)
    group_keys = (segments * len(model.steps) + depths) * (
        _TIME_BUCKETS_PER_WINDOW + 1
    ) + allowed_us // bucket_us
    _, first_rows, group_ids = np.unique(group_keys, return_index=True, return_inverse=True)
    # Bands start one microsecond early, so that zero-duration transitions are still ahead in the first.
    band_priors = [
        model.forecast_distributions.compute_conversion_probabilities(
            segments[first_rows],
            depths[first_rows] - 1,
            np.full(len(first_rows), band_start),
            allowed[first_rows] - band_start,
        )
        for band_start in DURATION_BANDS - 1 / window_us
    ]
    return PendingFeatures(depths - 1, elapsed, bands, value_ids, priors), lambda band: band_priors[band][
        group_ids
    ]


def _find_associations(
    prop: _Property, rates: ConditionalRates, pending_value_ids: Ints
) -> list[Association]:
    entered_counts = prop.ended_counts[0].sum(axis=(0, 1)) + np.bincount(
        pending_value_ids, minlength=len(prop.values)
    )
    standard_errors = np.sqrt(rates.overall * (1 - rates.overall) / rates.effective_sizes)
    associations = []
    for value_id in np.flatnonzero(np.abs(rates.by_value - rates.overall) > _MIN_Z_SCORE * standard_errors):
        rate = float(rates.by_value[value_id])
        associations.append(
            Association(
                prop.name, prop.values[value_id], int(entered_counts[value_id]), rate, rate / rates.overall
            )
        )
    return associations


def _build_people_frame(
    pending: pl.DataFrame,
    row_mask: Array,
    probabilities: Floats | None,
    properties: list[_Property],
    model: FunnelModel,
) -> pl.DataFrame:
    timestamp_type = pl.Datetime("us", "UTC")
    people = pending.filter(row_mask).select(
        user_id=pl.when("is_user").then("id"),
        anonymous_id=pl.when(~pl.col("is_user")).then("id"),
        chance=pl.lit(None, pl.Float64) if probabilities is None else pl.Series(probabilities),
        step=pl.lit(pl.Series(model.steps)).gather(pl.col("steps_taken") - 1),
        waited_s=((model.as_of_us - pl.col("moved_us")).clip(0) / SECOND_US).round(6),
        entered=pl.col("entered_us").cast(timestamp_type),
        window_ends=(pl.col("started_us") + model.window_us).cast(timestamp_type),
    )
    for prop in properties:
        column = f"property:{prop.name}" if prop.name in people.columns else prop.name
        people = people.with_columns(
            pl.Series(column, prop.values, pl.String).gather(prop.value_ids[row_mask])
        )
    return people.sort("chance", descending=True, maintain_order=True)
