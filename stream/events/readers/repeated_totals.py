"""Detects an export that repeats each order's total in every line, whose sum would multiply the revenue."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stream.config.mapping import Mapping
from stream.errors import InputError
from stream.events.field_table import ORDER_ID_COLUMN, PRODUCT_COLUMN, VALUE_COLUMN
from stream.events.mapping.value_aliases import find_total_column, is_order_total
from stream.events.validation.pipeline import PreparedBatch
from stream.events.validation.validator import PURCHASE

# A column such as `total` may hold line totals, so it takes this many different repeated values to prove otherwise.
_MIN_REPEATED_TOTALS = 3


def raise_if_totals_repeat(
    source_name: str, column_names: Sequence[str], mapping: Mapping, batch: PreparedBatch
) -> None:
    """Raise `InputError` if the values of `batch` are inferred from a total that all lines of an order share.

    `mapping` is the configured one. If it maps `value`, that choice is trusted.
    """
    if mapping.preset or any("value" in event.fields for event in mapping.all_events):
        return
    if not (total_column := find_total_column(column_names)):
        return
    validation = batch.validation
    has_order_id = validation.used_columns >> ORDER_ID_COLUMN & 1 == 1
    rows = np.flatnonzero(has_order_id & (validation.types == PURCHASE))
    columns = {"order": ORDER_ID_COLUMN, "product": PRODUCT_COLUMN, "value": VALUE_COLUMN}
    lines = pl.DataFrame(
        {name: batch.fields.get_column(column, rows).to_bytes() for name, column in columns.items()},
        dict.fromkeys(columns, pl.Binary),
    )
    orders = (
        lines.filter(pl.col("value") != b"")
        .group_by("order", maintain_order=True)
        .agg(pl.first("value"), products=pl.n_unique("product"), values=pl.n_unique("value"))
        .filter(pl.col("products") > 1)
    )
    min_total_count = 1 if is_order_total(total_column) else _MIN_REPEATED_TOTALS
    if orders["value"].n_unique() >= min_total_count and (orders["values"] == 1).all():
        raise InputError(
            f"{source_name}: {total_column!r} is the same in every line of an order, such as "
            f"{orders['order'][0].decode()!r}, so it appears to be the order's total. Keep one row for each order, "
            "or set mapping.fields.value to the column with each line's amount"
        )
