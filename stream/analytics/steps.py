"""The definition of reaching a step, which reports, trends and the counter tables must agree on."""

from typing import overload

import polars as pl


@overload
def has_reached_step(depth: int, skipped: int, step_index: int) -> bool: ...
@overload
def has_reached_step(depth: pl.Expr, skipped: pl.Expr, step_index: int) -> pl.Expr: ...
def has_reached_step(depth: int | pl.Expr, skipped: int | pl.Expr, step_index: int) -> bool | pl.Expr:
    """Return whether an entry reached the step at the zero-based `step_index`.

    `depth` is the one-based position of its furthest step, and `skipped` is the bitmask of the optional steps that
    it skipped. Both are integers, or both are Polars expressions.

    >>> [has_reached_step(3, 0b010, step_index) for step_index in range(4)]
    [True, False, True, False]
    """
    return (depth > step_index) & ((skipped & (1 << step_index)) == 0)
