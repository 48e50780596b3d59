"""Finds a purchase's value under the other names that it commonly has."""

from collections.abc import Sequence

import numpy as np

from stream.config.mapping import Value
from stream.events.field_table import FieldTable, normalize_header
from stream.events.mapping.operations import multiply_amounts

# A record with no `value` takes the first of these. `price` is multiplied by the first of `_QUANTITY_ALIASES`.
VALUE_ALIASES = ("revenue", "amount", "total", "price")
_QUANTITY_ALIASES = ("quantity", "qty")
VALUE_ALIAS_PATHS = (*VALUE_ALIASES, *_QUANTITY_ALIASES)
# Recognized in files only, where the column names are known before the records are parsed. In priority order.
_LINE_TOTALS = "line_total line_amount item_total item_revenue"
_ORDER_TOTALS = "order_value order_total order_amount order_revenue grand_total"
_OTHER_TOTALS = """
purchase_value purchase_amount purchase_revenue total_amount total_price total_value total_revenue transaction_amount
transaction_revenue transaction_value conversion_value payment_amount amount_paid sale_amount sales event_value
net_amount gross_amount subtotal amount_usd revenue_usd value_usd price_usd
"""
_UNIT_PRICES = "price unit_price item_price product_price lineitem_price"
_QUANTITIES = "quantity qty item_quantity product_quantity lineitem_quantity"


def infer_value(column_names: Sequence[str], *, maps_order_id: bool) -> Value | None:
    """Return the source of a purchase's value among `column_names`, or None if the native aliases apply."""
    names = {normalize_header(name): name for name in column_names}

    def find_column(candidates: str) -> str | None:
        return next(filter(None, map(names.get, map(normalize_header, candidates.split()))), None)

    if names.keys() & {"value", *VALUE_ALIASES[:-1]}:
        return None
    price, quantity = find_column(_UNIT_PRICES), find_column(_QUANTITIES)
    # An export with one row per line repeats the order's total in each row.
    has_lines = price and (maps_order_id or find_column("order_id"))
    if total := find_column(f"{_LINE_TOTALS} {'' if has_lines else _ORDER_TOTALS} {_OTHER_TOTALS}"):
        return Value(field=total)
    is_native = price == "price" and quantity in (None, *_QUANTITY_ALIASES)
    return Value(field=price, times=quantity) if price and not is_native else None


def find_total_column(column_names: Sequence[str]) -> str | None:
    """Return the column from which a purchase's value is inferred, if its name says that it is a total."""
    names = {normalize_header(name): name for name in column_names}
    if value := infer_value(column_names, maps_order_id=True):
        column = str(value.field)
    else:
        column = next(filter(None, map(names.get, ("value", *VALUE_ALIASES))), "")
    return column if "total" in column.casefold() or is_order_total(column) else None


def is_order_total(column_name: str) -> bool:
    """Return whether `column_name` names the amount of a whole order."""
    return normalize_header(column_name) in map(normalize_header, _ORDER_TOTALS.split())


def fill_values_from_aliases(fields: FieldTable, value_column: int, alias_columns: Sequence[int]) -> None:
    """Fill the empty fields of `value_column` from `alias_columns`, the columns of `VALUE_ALIAS_PATHS`."""
    *source_columns, quantity_column, qty_column = alias_columns
    for column in source_columns:
        if not fields.packed_ranges[:, column].any():
            continue
        is_missing = (fields.get_column(value_column).lengths == 0) & (fields.error_codes == 0)
        rows = np.flatnonzero(is_missing & (fields.get_column(column).lengths > 0))
        ranges = fields.packed_ranges[rows, column]
        if column == source_columns[-1]:
            has_quantity = fields.get_column(quantity_column, rows).lengths > 0
            factors = fields.packed_ranges[rows, np.where(has_quantity, quantity_column, qty_column)]
            ranges = multiply_amounts(fields, ranges, factors)
        fields.packed_ranges[rows, value_column] = ranges
        fields.flags[rows, value_column] = fields.flags[rows, column]
