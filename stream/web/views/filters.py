"""The dashboard's filters: funnel, count mode, dates of entry and segments."""

from dataclasses import dataclass, replace

import polars as pl

from stream.analytics.date_range import ALL_DATES, DateRange
from stream.analytics.report.trend import filter_segments
from stream.config.funnel import CountMode, Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.aggregates.table_schema import TableSchema
from stream.errors import SettingError
from stream.web.cache.aggregate_cache import LazyAggregates, replace_aggregates


@dataclass(frozen=True)
class ViewFilters:
    # None selects the first funnel.
    funnel_name: str | None = None
    # None selects the funnel's configured mode.
    count_mode: CountMode | None = None
    date_range: DateRange = ALL_DATES
    # Each is NAME=VALUE. An entry must match every name, with any of that name's values.
    segments: tuple[str, ...] = ()

    def apply(self, snapshot: AggregateSnapshot) -> tuple[AggregateSnapshot, Funnel]:
        """Return `snapshot` restricted to `segments`, and the selected funnel with `count_mode` applied.

        The caller applies `date_range`. Never fit a model from the result: tables with no segment key are unfiltered.
        """
        funnel = override_count_mode(snapshot.rules.get_funnel(self.funnel_name), self.count_mode)
        values_by_dimension = self._parse_segments()

        def load_frame(table: TableSchema, funnel_name: str) -> pl.DataFrame:
            frame = snapshot.aggregates.get_frame(table, funnel_name)
            if "segment" not in table.keys:
                return frame
            return filter_segments(frame, snapshot.rules.by, values_by_dimension)

        filtered = replace_aggregates(snapshot, LazyAggregates(load_frame))
        return replace(filtered, unfiltered_aggregates=snapshot.aggregates), funnel

    def _parse_segments(self) -> dict[str, list[str]]:
        values_by_dimension: dict[str, list[str]] = {}
        for segment in self.segments:
            dimension, separator, value = segment.partition("=")
            if not separator:
                raise SettingError(f"segment {segment!r} has no value; use NAME=VALUE, such as device=mobile")
            values_by_dimension.setdefault(dimension, []).append(value)
        return values_by_dimension


def override_count_mode(funnel: Funnel, count_mode: CountMode | None) -> Funnel:
    """Return a copy of `funnel` that counts by `count_mode`, unless that is None."""
    return funnel.model_copy(update={"count": count_mode or funnel.count})


def override_rules(snapshot: AggregateSnapshot, **overrides: object) -> AggregateSnapshot:
    """Return `snapshot` with `overrides` applied to its rules.

    This is valid only for rules that affect how aggregates are read: count modes, and a subset of the dimensions.
    """
    return replace(snapshot, rules=snapshot.rules.model_copy(update=overrides))
