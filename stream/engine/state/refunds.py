"""Subtract refunds from the lines of their orders."""

from typing import Any

from stream.columnar.jit import Array, Ints, kernel, subkernel
from stream.engine.aggregates.table_schema import EMPTY_STRING_ID
from stream.events.batch import FULL_REFUND

# The columns of a refund. AMOUNT is not positive, and LINE is a timeline row of its order, or NO_LINE.
PERSON, TIME, ATTRIBUTE_SET, AMOUNT, HISTORY_ROW, LINE = range(6)
NO_LINE = -1


@subkernel
def _is_currency_compatible(line_currency: int, refund_currency: int) -> bool:
    return line_currency == refund_currency or EMPTY_STRING_ID in (line_currency, refund_currency)


@subkernel
def _refund_in_full(rows: Array, lines: Ints) -> Any:
    """Subtract all that remains of `lines`, and return the refunded amount."""
    amount = 0
    for line in lines:
        remainder = max(rows[line].amount, 0)
        rows[line].amount -= remainder
        amount = max(amount - remainder, FULL_REFUND)
    return amount


@subkernel
def _refund_in_proportion(rows: Array, lines: Ints, amount: int) -> None:
    """Add `amount` to `lines`, in proportion to what remains of each, or to the last if nothing remains."""
    total_weight, cumulative_weight, previous_amount = 0.0, 0.0, 0
    for line in lines:
        total_weight += max(rows[line].amount, 0)
    for line in lines:
        cumulative_weight += max(rows[line].amount, 0)
        # Cumulative sums are rounded, so the parts sum to exactly `amount`.
        cumulative_amount = amount
        if cumulative_weight < total_weight:
            cumulative_amount = round(cumulative_weight / total_weight * amount)
        elif not total_weight and line != lines[-1]:
            continue
        rows[line].amount += cumulative_amount - previous_amount
        previous_amount = cumulative_amount


@kernel
def apply_refunds(
    rows: Array,
    is_continuation: Array,
    products: Ints,
    refund_products: Ints,
    currencies: Ints,
    refund_currencies: Ints,
    refunds: Ints,
    lines: Ints,
    is_other_currency: Array,
) -> None:
    """Subtract each of `refunds` from the amounts in `rows`, and resolve each AMOUNT that is `FULL_REFUND`.

    A refund's LINE is its order's first line on entry, and the first line that it applies to on return. It applies
    to the lines of its product, or to all lines if the order has none. If they are all in other currencies, it is
    not subtracted, and its `is_other_currency` is set. `products` and `currencies` are by row, and
    `refund_products` and `refund_currencies` by refund. `lines` is scratch space.
    """
    for i, refund in enumerate(refunds):
        start, product, is_full = refund[LINE], refund_products[i], refund[AMOUNT] == FULL_REFUND
        if is_full:
            refund[AMOUNT] = 0
        if start == NO_LINE:
            continue
        end, has_product = start, False
        while end == start or (end < len(rows) and is_continuation[end]):
            has_product |= product != EMPTY_STRING_ID and products[end] == product
            end += 1
        line_count = 0
        for line in range(start, end):
            if not has_product or products[line] == product:
                if products[refund[LINE]] != product and has_product:
                    refund[LINE] = line
                if is_full or _is_currency_compatible(currencies[line], refund_currencies[i]):
                    lines[line_count] = line
                    line_count += 1
        if not is_full:
            _refund_in_proportion(rows, lines[:line_count], refund[AMOUNT])
            is_other_currency[i] = line_count == 0
        elif has_product or product == EMPTY_STRING_ID:
            refund[AMOUNT] = _refund_in_full(rows, lines[:line_count])
