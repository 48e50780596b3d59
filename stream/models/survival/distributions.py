"""Step duration distributions by segment, and the conversion probabilities that follow from them.

A mass is the probability that a step ends in one bin with one outcome. A step's masses therefore sum to 1 minus
the probability of still being at the step when the window closes.
"""

from functools import cached_property

import numpy as np

from stream.columnar.jit import Array, Floats, Ints
from stream.engine.measures.step_durations import ADVANCED, EXITED
from stream.engine.measures.time_bins import (
    BINS_PER_COARSE_BIN,
    BINS_PER_DOUBLING,
    DOUBLINGS,
    FULL_WINDOW_BIN,
    FULL_WINDOW_COARSE_BIN,
    to_coarse_bins,
)
from stream.models.numeric import EPSILON, compute_prefix_sums, divide_or_zero, interpolate_rows

POOLED_SEGMENT = 0

# Integrals over the remaining time use Chebyshev nodes, which are dense at both ends, where the integrand is steep.
_QUADRATURE_EDGES = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2
_QUADRATURE_MIDPOINTS = (_QUADRATURE_EDGES[1:] + _QUADRATURE_EDGES[:-1]) / 2
# Probabilities are tabulated on a cubic grid of remaining times, so a lookup takes a cube root.
_GRID_INTERVALS = 48
_REMAINING_TIME_GRID = np.linspace(0, 1, _GRID_INTERVALS + 1) ** 3
_PERCENTILES = {"p10": 0.1, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p90": 0.9, "p99": 0.99}
_CHUNK_SIZE = 2_048
_COARSE_BIN_BY_BIN = to_coarse_bins(np.arange(FULL_WINDOW_BIN))


def to_bin_positions(durations: Array) -> Floats:
    """Return `durations` as fractional bin positions: bin `b` covers [b, b + 1). A negative duration maps to 0."""
    doublings = np.log2(np.clip(durations, 2.0**-DOUBLINGS, 1)) + DOUBLINGS
    positions: Floats = (doublings * BINS_PER_DOUBLING + 1) * (durations >= 0)
    return positions


def to_durations(positions: Array) -> Floats:
    """Return the durations at the fractional bin `positions`. This is the inverse of `to_bin_positions`.

    >>> to_durations(to_bin_positions(np.array([0.25, 1.0]))).tolist(), to_durations(np.array([0.5])).tolist()
    ([0.25, 1.0], [0.0])
    """
    durations: Floats = np.exp2((positions - 1) / BINS_PER_DOUBLING - DOUBLINGS) * (positions > 1)
    return durations


def sum_coarse_bins(values: Floats) -> Floats:
    """Return `values` with the last axis summed into coarse bins."""
    sums = values[..., np.r_[0, 1 : values.shape[-1] : BINS_PER_COARSE_BIN]]
    for offset in range(2, BINS_PER_COARSE_BIN + 1):
        sums[..., 1:FULL_WINDOW_COARSE_BIN] += values[..., offset::BINS_PER_COARSE_BIN]
    return sums


def compute_survival(hazards: Floats) -> Floats:
    """Return the probability of surviving to the start of each bin, from `hazards` by (outcome, ..., bin)."""
    survival = np.ones(hazards.shape[1:])
    np.cumprod(np.maximum(1 - hazards.sum(axis=0)[..., :-1], 0), axis=-1, out=survival[..., 1:])
    return survival


def compute_percentiles(masses: Floats, window_s: float) -> dict[str, float | None]:
    """Return the duration percentiles of one row of `masses`, in seconds. They are None if the row is empty."""
    cumulative = compute_prefix_sums(masses)
    if not cumulative[-1] > 1e-9:
        return dict.fromkeys(_PERCENTILES)
    targets = cumulative[-1] * np.array(list(_PERCENTILES.values()))
    bins = np.searchsorted(cumulative, targets) - 1
    durations_s = np.minimum(to_durations(bins + (targets - cumulative[bins]) / masses[bins]), 1) * window_s
    return dict(zip(_PERCENTILES, durations_s.round(6).tolist(), strict=True))


class DurationDistributions:
    """The cumulative incidence functions of every step and segment.

    `pooled_masses` is by (outcome, step, bin). `hazard_factors` multiplies its hazards, by (outcome, step, segment,
    coarse bin), starting at segment 1. Within a coarse bin, every segment has the pooled distribution's shape.
    """

    def __init__(self, pooled_masses: Floats, hazard_factors: Array | None = None) -> None:
        self.step_count = pooled_masses.shape[1]
        self._coarse_masses = sum_coarse_bins(pooled_masses)[:, :, None]
        if hazard_factors is not None:
            pooled_survival = 1 - compute_prefix_sums(self._coarse_masses.sum(axis=0))[..., :-1]
            hazards = divide_or_zero(self._coarse_masses, pooled_survival) * hazard_factors
            hazards /= np.maximum(hazards.sum(axis=0), 1)
            segment_masses = hazards * compute_survival(hazards)
            self._coarse_masses = np.concatenate([self._coarse_masses, segment_masses], axis=2)
        self._coarse_incidence = compute_prefix_sums(self._coarse_masses)
        positive_masses = pooled_masses + EPSILON
        # Each bin's share of its coarse bin. The prefix sums convert a bin position to a coarse bin position.
        self._bin_shares = positive_masses / sum_coarse_bins(positive_masses)[..., _COARSE_BIN_BY_BIN]
        self._coarse_positions = compute_prefix_sums(self._bin_shares)

    @property
    def rates(self) -> Floats:
        """The probability of each outcome within one window, by (outcome, step, segment)."""
        return self._coarse_incidence[..., -1]

    def compute_masses(self, segments: Ints) -> Floats:
        """Return the masses of `segments`, by (outcome, step, segment, bin)."""
        coarse_masses = self._coarse_masses[:, :, segments]
        return coarse_masses.take(_COARSE_BIN_BY_BIN, axis=-1) * self._bin_shares[:, :, None]

    def compute_cumulative_incidence(
        self, outcome: int, step: int, segments: Array | int, durations: Array
    ) -> Floats:
        """Return the probability that `step` ends with `outcome` within `durations`."""
        positions = interpolate_rows(self._coarse_positions[outcome, step], 0, to_bin_positions(durations))
        return interpolate_rows(self._coarse_incidence[outcome, step], segments, positions)

    def compute_conversion_probabilities(
        self, segments: Ints, steps: Ints, elapsed: Floats, remaining: Floats
    ) -> Floats:
        """Return the probabilities of converting within `remaining`, given survival for `elapsed` at `steps`."""
        probabilities = np.zeros(len(steps))
        for step in range(self.step_count):
            step_indexes = np.flatnonzero(steps == step)
            for start in range(0, len(step_indexes), _CHUNK_SIZE):
                chunk = step_indexes[start : start + _CHUNK_SIZE]
                chunk_segments, chunk_elapsed = segments[chunk], elapsed[chunk]
                advanced = self.compute_cumulative_incidence(ADVANCED, step, chunk_segments, chunk_elapsed)
                exited = self.compute_cumulative_incidence(EXITED, step, chunk_segments, chunk_elapsed)
                joint_probabilities = self._integrate_step(
                    step,
                    chunk_segments,
                    chunk_elapsed,
                    np.maximum(remaining[chunk], 0),
                    self._arrival_tables[step + 1],
                )
                probabilities[chunk] = joint_probabilities / np.maximum(1 - (advanced + exited), 1e-6)
        return np.clip(probabilities, 0, 1)

    @cached_property
    def _arrival_tables(self) -> dict[int, Floats | None]:
        """For each step, the conversion probability on arrival, by (segment, remaining time). None at the end."""
        tables: dict[int, Floats | None] = {self.step_count: None}
        segments = np.arange(self._coarse_incidence.shape[2])[:, None]
        for step in range(self.step_count - 1, 0, -1):
            # Starting just below 0 includes the mass of zero durations.
            tables[step] = self._integrate_step(
                step, segments, np.full(1, -EPSILON), _REMAINING_TIME_GRID + 2 * EPSILON, tables[step + 1]
            )
        return tables

    def _integrate_step(
        self, step: int, segments: Ints, elapsed: Floats, remaining: Floats, next_table: Floats | None
    ) -> Floats:
        """Return the unconditional probability of advancing after `elapsed` and converting within `remaining`."""
        segments, elapsed, remaining = segments[..., None], elapsed[..., None], remaining[..., None]
        edges = _QUADRATURE_EDGES[[0, -1]] if next_table is None else _QUADRATURE_EDGES
        masses = np.diff(
            self.compute_cumulative_incidence(ADVANCED, step, segments, elapsed + remaining * edges)
        )
        if next_table is not None:
            positions = np.cbrt(np.minimum(remaining, 1)) * (
                np.cbrt(1 - _QUADRATURE_MIDPOINTS) * _GRID_INTERVALS
            )
            masses *= interpolate_rows(next_table, segments, positions)
        probabilities: Floats = masses.sum(axis=-1)
        return probabilities
