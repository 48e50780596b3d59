"""Loading of the aggregates that every analysis starts from: computed from events, or read from a store.

snapshot = load_source(["january.csv", "february.csv"], steps="cart,paid", by="device").snapshot
snapshot = load_source(cassandra="127.0.0.1:9042", count="journeys").snapshot
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from stream.analytics.config_warnings import find_config_warnings
from stream.analytics.event_days import EventDayCounter
from stream.common.time import MIN_TIME_US, get_current_time_us
from stream.config.encoding import DEFAULT_ENCODING
from stream.config.funnel import CountMode
from stream.config.loader import collect_setting_values, parse_connection_settings
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet, AggregateSnapshot
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.queries.outlying_entries import list_outlier_warnings
from stream.engine.segment_key import decode_segment_key, encode_segment_key
from stream.engine.shard import Shard
from stream.errors import InputError, SettingError
from stream.events.parsers.time_argument import parse_time_argument
from stream.events.readers.event_reader import ProgressCallback, RejectedRecord, read_events
from stream.events.readers.format_detection import EventSource
from stream.events.transform_decoder import LiveTransform
from stream.events.validation.field_errors import FieldError, merge_field_errors
from stream.transforms.settings_loader import parse_settings_with_recipe

MAX_SAMPLED_REJECTS = 10
# The history's final size is extrapolated, and its capacity reserved, once it has this many rows.
_SIZE_ESTIMATE_ROWS = 100_000

# One or more files or data frames, or None for the stored aggregates of a cluster or a data directory.
Sources = EventSource | Sequence[EventSource] | None
RejectCallback = Callable[[RejectedRecord], object]


@dataclass(frozen=True)
class LoadResult:
    """Aggregates, with the by-products of computing them from events."""

    snapshot: AggregateSnapshot[AggregateSet]
    # The event histories. None for stored aggregates, whose histories only the workers have.
    shard: Shard | None = None
    # The first `MAX_SAMPLED_REJECTS` of `snapshot.rejected_count` records.
    rejects: tuple[RejectedRecord, ...] = ()
    # Trends count journeys unless the top-level `count` setting, which applies to all funnels, is set.
    trend_count: CountMode = "journeys"
    # Messages that name the records with outlying timestamps.
    outlier_warnings: tuple[str, ...] = ()

    def list_warnings(self, check_funnels: bool = True) -> list[str]:
        """Return messages about invalid fields, outliers and, for files, rejected records and unmatched settings."""
        field_messages = [error.format_message() for error in self.snapshot.field_errors]
        outlier_warnings = list(
            self.outlier_warnings or (list_outlier_warnings(self.snapshot) if check_funnels else ())
        )
        if self.shard is None:
            return field_messages + outlier_warnings
        messages = [f"rejected {reject.origin}: {reject.reason}" for reject in self.rejects]
        if unlisted_count := self.snapshot.rejected_count - len(messages):
            messages.append(f"rejected {unlisted_count:,} more; --rejects FILE writes them all")
        messages += field_messages
        return (
            messages
            + outlier_warnings
            + find_config_warnings(self.shard, self.snapshot.as_of_us, check_funnels)
        )


def load_source(
    source: Sources = None,
    *,
    as_of: str | float | date | None = None,
    generation: int | str | None = None,
    config: str | Path | None = None,
    progress: ProgressCallback | None = None,
    on_reject: RejectCallback | None = None,
    omitted_tables: Collection[TableSchema] = (),
    **overrides: Any,
) -> LoadResult:
    """Return the aggregates of the events in `source`, or the stored aggregates if `source` is None.

    `overrides` take precedence over the settings in the environment and in the `config` file. `omitted_tables` are
    those that the caller will not read, so they need not be computed.
    """
    values = collect_setting_values(config, **overrides)
    trend_count = values.get("count", "journeys")
    if source is None:
        if as_of is not None:
            raise SettingError("--as-of is for files; stored aggregates are as of the workers' clock")
        return LoadResult(_read_stored_aggregates(values, generation), trend_count=trend_count)
    if generation is not None:
        raise SettingError("--generation is for a cluster or a data directory; omit it to count files")
    settings = parse_settings_with_recipe(values)
    rules = settings.rules
    result = aggregate_files(
        source,
        rules,
        None if as_of is None else parse_time_argument("--as-of", str(as_of), rules.zone),
        progress=progress,
        on_reject=on_reject,
        omitted_tables=omitted_tables,
        transform=settings.get_live_transform(rules),
        encoding=settings.encoding,
    )
    return replace(result, trend_count=trend_count)


def aggregate_files(
    source: EventSource | Sequence[EventSource],
    rules: Rules,
    as_of_us: int | None = None,
    *,
    progress: ProgressCallback | None = None,
    on_reject: RejectCallback | None = None,
    omitted_tables: Collection[TableSchema] = (),
    transform: LiveTransform | None = None,
    encoding: str = DEFAULT_ENCODING,
) -> LoadResult:
    """Return the aggregates of the events in `source` up to `as_of_us`, under `rules` and ignoring the environment.

    `as_of_us` defaults to the latest event time that is no outlier. Raise `InputError` if every record is rejected.
    """
    shard = Shard(rules, omitted_tables=omitted_tables)
    read_count = rejected_count = filtered_count = 0
    max_event_time_us = MIN_TIME_US
    rejects: list[RejectedRecord] = []
    day_counter = EventDayCounter()
    field_errors: list[FieldError] = []
    sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else source
    chunks = read_events(
        sources,
        rules,
        now_us=get_current_time_us(),
        progress=progress,
        transform=transform,
        encoding=encoding,
    )
    for chunk in chunks:
        decoded = chunk.decoded
        events = decoded.events
        if as_of_us is not None:
            events = events.take(np.flatnonzero(events.rows["time_us"] <= as_of_us))
        day_counter.add_rows(events.rows, chunk)
        previous_end_row = shard.history.end_row
        shard.add_local_events(events)
        if previous_end_row < _SIZE_ESTIMATE_ROWS <= shard.history.end_row and chunk.fraction_done:
            shard.history.reserve_growth(2 / chunk.fraction_done)
        read_count += decoded.record_count
        rejected_count += len(decoded.rejected)
        filtered_count += decoded.filtered
        field_errors += chunk.list_field_errors()
        max_event_time_us = max(max_event_time_us, decoded.max_event_time_us)
        for reject in chunk.iter_rejected_records():
            if len(rejects) < MAX_SAMPLED_REJECTS:
                rejects.append(reject)
            elif on_reject is None:
                break
            if on_reject is not None:
                on_reject(reject)
    if 0 < read_count == rejected_count and max_event_time_us == MIN_TIME_US:
        raise InputError(f"every record was rejected; the first is {rejects[0].origin}: {rejects[0].reason}")
    max_window_us = max(funnel.window_us for funnel in rules.funnels)
    outliers = day_counter.find_outliers(shard.history.rows["time_us"], max_window_us)
    if outliers.last_inlier_time_us is not None:
        max_event_time_us = min(max_event_time_us, outliers.last_inlier_time_us)
    if as_of_us is None and max_event_time_us != MIN_TIME_US:
        as_of_us = max_event_time_us
    if as_of_us is not None:
        shard.advance_in_parallel(shard.get_latest_version(as_of_us))
    snapshot = AggregateSnapshot(
        rules,
        shard.aggregates,
        as_of_us,
        read_count,
        rejected_count,
        filtered_count,
        field_errors=merge_field_errors(field_errors),
    )
    return LoadResult(snapshot, shard, tuple(rejects), outlier_warnings=outliers.warnings)


def _read_stored_aggregates(
    values: dict[str, Any], generation: int | str | None
) -> AggregateSnapshot[AggregateSet]:
    if generation is not None and not (str(generation).isdecimal() and int(generation)):
        raise SettingError(f"--generation {generation!r} is not a number from `funnelstream generations`")
    # The other settings may be valid only together with the stored rules.
    settings = parse_connection_settings(values)
    if not settings.cassandra and not settings.is_embedded:
        raise SettingError(
            "give a file of events, a server's --data-dir, or a cluster's address with --cassandra HOST:PORT"
        )
    # Imported here so that analyses of files do not pay for the store's imports.
    from stream.store.aggregate_reader import load_aggregates

    if settings.is_embedded:
        from stream.client.restored_broker import validate_store_follows_broker

        validate_store_follows_broker(settings)
    return apply_query_settings(load_aggregates(settings, int(generation) if generation else None), values)


def apply_query_settings(
    stored: AggregateSnapshot[AggregateSet], values: dict[str, Any]
) -> AggregateSnapshot[AggregateSet]:
    """Return `stored` under the setting `values`, which may select the count mode and a subset of the dimensions.

    Raise `SettingError` if `values` change any other rule.
    """
    requested = parse_settings_with_recipe(dict(stored.rules) | values)
    is_subset = set(requested.by) <= set(stored.rules.by)
    available_rules = stored.rules.model_copy(update={"by": requested.by}) if is_subset else stored.rules
    if differences := requested.find_rule_differences(available_rules):
        raise SettingError(
            f"the stored aggregates were computed under other rules: {'; '.join(differences)}. "
            "Omit the setting, or report from files"
        )
    if requested.by == stored.rules.by:
        return replace(stored, rules=requested.rules)

    def project_segment_key(segment_key: str) -> str:
        segment = decode_segment_key(segment_key)
        return encode_segment_key({name: segment[name] for name in requested.by})

    aggregates = stored.aggregates.map_string_key("segment", project_segment_key)
    return replace(stored, rules=requested.rules, aggregates=aggregates)
