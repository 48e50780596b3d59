"""A funnel's aggregates as arrays, as of the snapshot's time or of an earlier backtest origin.

Aggregate rows are unordered. Every sum over unsorted rows is of integers and therefore exact, so a file and a
cluster give bit-identical models.

A backtest origin is an index: its time is the index times `TimeScales.backtest_interval_us`.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.arrays import expand_counts
from stream.columnar.jit import Array, Floats, Ints
from stream.common.time import DAY_US, HOUR_US
from stream.config.funnel import CountMode, Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.measures.outcomes import MODES
from stream.engine.measures.step_durations import (
    ADVANCED,
    BACKTEST_STATES,
    CENSORED,
    OPEN_STEP_DURATIONS,
    PENDING_ENTRIES,
    STEP_DURATIONS,
)
from stream.engine.measures.time_bins import (
    BLOCK_BITS,
    FULL_WINDOW_BIN,
    TIME_BUCKET_BITS,
    compute_time_scales,
    to_coarse_bins,
    to_duration_bins,
)
from stream.engine.queries.outlying_entries import OutlyingEntries
from stream.models.numeric import scatter_add
from stream.models.survival.distributions import to_durations
from stream.models.survival.pending_groups import Pending

# Older observations are assigned to the oldest of these periods.
_MAX_PERIODS = 256
# Each of the latest `_RECENT_BUCKETS` time buckets is split into `_SLICES_PER_BUCKET` slices.
_RECENT_BUCKETS = 4
_SLICES_PER_BUCKET = 8

type _Columns = dict[str, Array]


class BacktestState(NamedTuple):
    """The journeys that were pending at an origin, and their cumulative conversions at each later origin."""

    pending: Pending
    cumulative_conversions: Floats


class TrainingData:
    """The closed and open step durations of `funnel` in `snapshot`, without those of outlying entries."""

    def __init__(self, snapshot: AggregateSnapshot, funnel: Funnel) -> None:
        self.snapshot, self.funnel = OutlyingEntries(snapshot, funnel).exclude_outliers(), funnel
        self.scales = compute_time_scales(funnel.window_us)
        self.as_of_us = snapshot.as_of_us or 0
        self.step_count = len(funnel.steps) - 1
        self._quantum = self.scales.quantum_us / funnel.window_us
        self._closed = _to_columns(self.get_frame(STEP_DURATIONS))
        self._open, self._date_correction = self._read_open_durations()
        start_periods = np.concatenate([self._closed["began"], self._open["began"]])
        self._last_period = max(self.as_of_us // self.scales.period_us, start_periods.max(initial=-(2**40)))
        self.first_period = int(start_periods.min(initial=self._last_period))

    def get_frame(self, table: TableSchema) -> pl.DataFrame:
        """Return the funnel's rows of `table`."""
        return self.snapshot.aggregates.get_frame(table, self.funnel.name)

    @cached_property
    def pending_frame(self) -> pl.DataFrame:
        return self.get_frame(PENDING_ENTRIES)

    @property
    def origins(self) -> range:
        """The backtest origins that lie strictly inside the history."""
        interval_us = self.scales.backtest_interval_us
        first_origin = self.first_period * self.scales.period_us // interval_us + 1
        return range(first_origin, -(-self.as_of_us // interval_us))

    def get_period_range(self, origin: int | None) -> tuple[int, int]:
        """Return the first and last period of `count_durations(origin)`."""
        periods_per_interval = self.scales.backtest_interval_us // self.scales.period_us
        last = self._last_period if origin is None else origin * periods_per_interval - 1
        return max(self.first_period, last + 1 - _MAX_PERIODS), last

    def count_transitions_by_end_period(self, origin: int | None, coarse_bin_mask: Floats) -> Floats:
        """Return the transitions whose durations are in `coarse_bin_mask`, by (step, end period)."""
        (first, last), closed = self.get_period_range(origin), self._closed
        counts = closed["count"] * coarse_bin_mask.take(to_coarse_bins(closed["bin"]), mode="clip")
        counts *= (closed["ending"] == ADVANCED) & (first <= closed["ended"]) & (closed["ended"] <= last)
        indexes = (closed["step"], np.clip(closed["ended"], first, last) - first)
        return scatter_add((self.step_count, last + 1 - first), indexes, counts)

    def count_durations(self, origin: int | None = None) -> Floats:
        """Return counts by (outcome, step, start period, bin), as they were at `origin` if it is not None.

        Open durations are censored at their elapsed time.
        """
        (first, last), closed, open_rows = self.get_period_range(origin), self._closed, self._open
        shape = (CENSORED + 1, self.step_count, last + 1 - first, FULL_WINDOW_BIN + 1)
        closed_periods = np.clip(closed["began"], first, last) - first
        open_periods = np.clip(open_rows["began"], first, last) - first
        observed = closed["count"] if origin is None else closed["count"] * (closed["ended"] <= last)
        counts = scatter_add(
            shape, (closed["ending"], closed["step"], closed_periods, closed["bin"]), observed
        )
        if origin is None:
            indexes = (open_rows["step"], open_periods, to_duration_bins(open_rows["elapsed"]))
            counts[CENSORED] += scatter_add(shape[1:], indexes, open_rows["count"])
            return counts
        # For a duration that was open at the origin only the start period is known, so assume a uniform start.
        closed_later = (closed["count"] - observed) * (closed["began"] <= last)
        still_open = open_rows["count"] * (open_rows["began"] <= last)
        censored = scatter_add(shape[1:3], (closed["step"], closed_periods), closed_later)
        censored += scatter_add(shape[1:3], (open_rows["step"], open_periods), still_open)
        bin_shares = self._censoring_bin_shares[: shape[2]]
        counts[CENSORED, :, -len(bin_shares) :] += censored[:, -len(bin_shares) :, None] * bin_shares[::-1]
        return counts

    def build_backtest_state(self, origin: int) -> BacktestState:
        """Return the journeys that were pending at `origin`, with their later conversions."""
        is_at_origin = self._backtest_states["cut"] == origin
        states = {name: column[is_at_origin] for name, column in self._backtest_states.items()}
        # `BACKTEST_STATES` omits durations that are still open, so rewind those to the origin and group them.
        open_rows, origin_us = self._open, origin * self.scales.backtest_interval_us
        open_elapsed = open_rows["elapsed"] - (self.as_of_us - origin_us) / self.funnel.window_us
        open_elapsed -= self._date_correction
        started = np.flatnonzero(open_rows["began"] * self.scales.period_us < origin_us)
        coarse_bins = to_coarse_bins(to_duration_bins(open_elapsed[started]))
        group_keys = open_rows["step"][started] * FULL_WINDOW_BIN + coarse_bins
        _, first_rows, groups = np.unique(group_keys, return_index=True, return_inverse=True)
        sizes, elapsed_sums, used_sums = (
            np.concatenate(
                [state_sums, np.bincount(groups, open_values[started] * open_rows["count"][started])]
            )
            for state_sums, open_values in (
                (states["count"], np.ones(len(open_elapsed))),
                (states["waited"] * self._quantum, open_elapsed),
                (states["used"] * self._quantum, open_rows["used"]),
            )
        )
        steps = np.concatenate([states["step"], open_rows["step"][started][first_rows]])
        elapsed = np.maximum(elapsed_sums / sizes - self._date_correction, 0)
        remaining = 1 - elapsed - used_sums / sizes
        pending = Pending(np.zeros_like(steps), steps, elapsed, remaining, sizes.astype(np.float64))
        conversions = np.bincount(states["converted_by"], states["count"] * (states["converted_by"] > 0), 1)
        return BacktestState(pending, np.cumsum(conversions))

    def build_pending_groups(
        self, segment_index_expr: pl.Expr, mode: CountMode, days: tuple[int, int] | None = None
    ) -> Pending:
        """Return the pending users or journeys, according to `mode`.

        `segment_index_expr` maps the `segment` column to indexes. `days` is an inclusive range of local entry days.
        """
        frame = self.pending_frame.lazy().filter(pl.col("mode") == MODES[mode])
        if days is not None:
            frame = frame.filter(pl.col("day").is_between(*days))
        keys = ("step", "block", "used_eighths", "segment")
        sums = (
            frame.with_columns(segment=segment_index_expr).group_by(keys).agg(pl.col("count", "used").sum())
        )
        rows = _to_columns(sums.filter(pl.col("count") > 0).sort(keys).collect())
        # A block is too coarse to give an elapsed time, so split it like the open journeys in its time buckets.
        block_keys, row_blocks = np.unique(
            rows["block"] * self.step_count + rows["step"], return_inverse=True
        )
        slice_blocks, slice_elapsed, slice_shares = self._split_blocks(block_keys)
        slice_offsets = np.searchsorted(slice_blocks, np.arange(len(block_keys) + 1))
        row_indexes, positions = expand_counts(np.diff(slice_offsets)[row_blocks])
        slices = slice_offsets[row_blocks[row_indexes]] + positions
        used = (rows["used"] / rows["count"] * self._quantum)[row_indexes]
        return Pending(
            segment=rows["segment"][row_indexes].astype(np.int64),
            step=rows["step"][row_indexes],
            elapsed=slice_elapsed[slices],
            remaining=np.maximum(1 - slice_elapsed[slices] - used, 0),
            sizes=rows["count"][row_indexes] * slice_shares[slices],
        )

    def _split_blocks(self, block_keys: Ints) -> tuple[Ints, Floats, Floats]:
        """Split each block into slices by coarse bin. A key in `block_keys` is `block * step_count + step`.

        Return each slice's index in `block_keys`, its mean elapsed time, and its share of the block.
        """
        open_rows = self._open
        row_keys = (open_rows["tick"] >> BLOCK_BITS - TIME_BUCKET_BITS) * self.step_count + open_rows["step"]
        is_requested, empty_keys = np.isin(row_keys, block_keys), block_keys[~np.isin(block_keys, row_keys)]
        # A user's attempt need not be a journey, so a block may have no open journeys. Use its midpoint.
        ages = self.as_of_us / self.scales.quantum_us - (empty_keys // self.step_count << BLOCK_BITS)
        midpoints = np.maximum(ages + np.maximum(ages - 2**BLOCK_BITS, 0), 0) / 2 * self._quantum
        blocks = np.searchsorted(block_keys, np.concatenate([row_keys[is_requested], empty_keys]))
        elapsed = np.concatenate([open_rows["elapsed"][is_requested], midpoints])
        counts = np.concatenate([open_rows["count"][is_requested], np.ones(len(empty_keys))])
        slice_keys, slices = np.unique(
            blocks * FULL_WINDOW_BIN + to_coarse_bins(to_duration_bins(elapsed)), return_inverse=True
        )
        slice_blocks, sizes = slice_keys // FULL_WINDOW_BIN, np.bincount(slices, counts)
        mean_elapsed = np.bincount(slices, counts * elapsed) / sizes
        return slice_blocks, mean_elapsed, sizes / np.bincount(slice_blocks, sizes)[slice_blocks]

    def _read_open_durations(self) -> tuple[_Columns, float]:
        """Return the open durations, and the correction for date-only timestamps that their `elapsed` includes."""
        frame = self.get_frame(OPEN_STEP_DURATIONS).filter(pl.col("count") > 0)
        rows = _to_columns(frame.sort(OPEN_STEP_DURATIONS.keys))
        quantum_us, bucket_quanta = self.scales.quantum_us, 2**TIME_BUCKET_BITS
        mean_offsets = rows["offset"] / rows["count"] + 0.5
        bucket_ages = (self.as_of_us - rows["tick"] * bucket_quanta * quantum_us) / quantum_us
        elapsed_quanta = np.maximum(bucket_ages - mean_offsets, 0)
        has_dates_only = self._has_dates_only(elapsed_quanta * quantum_us)
        # Date-only timestamps cover the whole last day, so an elapsed time lies between two whole days.
        date_correction = has_dates_only * DAY_US / 2 / self.funnel.window_us
        # A recent bucket's mean would misrepresent fast steps, so distribute its journeys around that mean.
        is_sliced = (
            (elapsed_quanta < _RECENT_BUCKETS * bucket_quanta)
            & (rows["count"] >= _SLICES_PER_BUCKET)
            & (not has_dates_only)
        )
        slice_counts = np.where(is_sliced, _SLICES_PER_BUCKET, 1)
        row_indexes, positions = expand_counts(slice_counts)
        radii = np.minimum(np.minimum(mean_offsets, bucket_quanta - mean_offsets), elapsed_quanta) * is_sliced
        slice_offsets = radii[row_indexes] * ((2 * positions + 1) / _SLICES_PER_BUCKET - 1)
        columns = {
            **{name: rows[name][row_indexes] for name in OPEN_STEP_DURATIONS.keys},
            "count": (rows["count"] / slice_counts)[row_indexes],
            "used": (rows["used"] / rows["count"] * self._quantum)[row_indexes],
            "elapsed": (elapsed_quanta[row_indexes] + slice_offsets) * self._quantum + date_correction,
        }
        return columns, date_correction

    def _has_dates_only(self, elapsed_us: Floats) -> bool:
        """Return whether `elapsed_us` and the closed durations imply timestamps with no time of day."""
        remainders_us = np.abs((elapsed_us + DAY_US / 2) % DAY_US - DAY_US / 2)
        # A daylight saving transition adds or removes an hour.
        is_whole_days = np.minimum(remainders_us, np.abs(remainders_us - HOUR_US)) <= self.scales.quantum_us
        transition_bins = self._closed["bin"][self._closed["ending"] == ADVANCED]
        is_intraday = (transition_bins > 0) & (
            to_durations(transition_bins) * self.funnel.window_us < DAY_US / 2
        )
        return bool(is_whole_days.all() and (elapsed_us > DAY_US / 2).any() and not is_intraday.any())

    @cached_property
    def _backtest_states(self) -> _Columns:
        return _to_columns(
            self.get_frame(BACKTEST_STATES).filter(pl.col("count") > 0).sort(BACKTEST_STATES.keys)
        )

    @cached_property
    def _censoring_bin_shares(self) -> Floats:
        """For each period before an origin, latest first, the share of its open durations in each bin."""
        period = self.scales.period_us / self.funnel.window_us
        min_ages = np.arange(int(np.ceil(1 / period)))[:, None] * period
        bin_edges = to_durations(np.arange(FULL_WINDOW_BIN + 2))
        cdfs = np.clip((np.minimum(bin_edges, 1) - min_ages) / np.minimum(period, 1 - min_ages), 0, 1)
        shares: Floats = np.diff(cdfs)
        return shares


def _to_columns(frame: pl.DataFrame) -> _Columns:
    return {column.name: column.to_numpy() for column in frame}
