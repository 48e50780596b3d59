"""Channel paths and their outcomes: the input of every attribution model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Floats, Ints


@dataclass(frozen=True)
class ChannelPaths:
    """A ragged array of paths. `touches` concatenates them as indexes into `channels`. A path may be empty."""

    channels: list[str]
    currencies: list[str]
    touches: Ints
    lengths: Ints
    # One row per path: its conversions, then its revenue in each of `currencies`.
    outcomes: Floats
    # The number of times that each path ended without a conversion.
    non_conversions: Floats

    @classmethod
    def from_channel_lists(
        cls, channel_lists: pl.Series, currencies: list[str], outcomes: Floats, non_conversions: Floats
    ) -> Self:
        """Return the paths in `channel_lists`. Names are stripped of whitespace, and blank names are dropped."""
        lengths = channel_lists.list.len().fill_null(0).to_numpy().astype(np.int64)
        raw_touches = channel_lists.filter(lengths > 0).explode().fill_null("")
        raw_names = raw_touches.unique()
        names = raw_names.str.strip_chars()
        channels = names.filter(names != "").unique().sort()
        channel_ids = names.cast(pl.Enum(channels), strict=False).to_physical().cast(pl.Int64).fill_null(-1)
        touches = channel_ids.to_numpy()[raw_touches.cast(pl.Enum(raw_names)).to_physical().to_numpy()]
        if (channel_ids < 0).any():
            path_indexes = np.repeat(np.arange(len(lengths)), lengths)[touches >= 0]
            touches, lengths = touches[touches >= 0], np.bincount(path_indexes, minlength=len(lengths))
        return cls(channels.to_list(), currencies, touches, lengths, outcomes, non_conversions)

    @cached_property
    def path_indexes(self) -> Ints:
        """The index of each touch's path."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def positions(self) -> Ints:
        """The index of each touch within its path."""
        positions: Ints = np.arange(len(self.touches)) - np.repeat(
            self.end_offsets - self.lengths, self.lengths
        )
        return positions

    @cached_property
    def end_offsets(self) -> Ints:
        """The exclusive end of each path in `touches`."""
        return np.cumsum(self.lengths)

    @property
    def unattributed(self) -> Floats:
        """The total outcomes of the empty paths."""
        outcomes: Floats = self.outcomes[self.lengths == 0].sum(axis=0)
        return outcomes


def sum_rows_by_group(groups: Array, rows: Floats, group_count: int) -> Floats:
    """Return the sum of `rows` for each of `group_count` groups. `groups` is each row's group index.

    >>> sum_rows_by_group(np.array([1, 1]), np.array([[1.0, 2.0], [3.0, 4.0]]), 2).tolist()
    [[0.0, 0.0], [4.0, 6.0]]
    """
    return np.stack([np.bincount(groups, column, group_count) for column in rows.T], axis=1, dtype=np.float64)
