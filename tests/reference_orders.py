"""The naive implementation of orders and refunds, for `reference.py`."""

from datetime import datetime
from decimal import Decimal

_MILLION = 10**6


def get_event_time(event):
    return datetime.fromisoformat(event["timestamp"])


def get_value(purchase):
    return Decimal(purchase.get("value", 0))


def is_refund(event):
    return event["type"] == "purchase" and (event.get("is_refund", False) or get_value(event) < 0)


def is_same_line(event, other):
    """Return whether `event` and `other` are the same line of one order."""
    return (
        all(
            line["type"] == "purchase" and line.get("order_id") and not is_refund(line)
            for line in (event, other)
        )
        and all(event.get(name) == other.get(name) for name in ("order_id", "product", "line"))
        and get_value(event) == get_value(other)
    )


def get_lines(event):
    """Return the lines of `event` if it is an order, and otherwise `[event]`."""
    return event.get("lines", [event])


def list_amounts(line):
    """Return `(currency, amount)` for the net value of `line`, and then for each refund in another currency."""
    return [(line.get("currency", ""), line["net_value"]), *line["other_refunds"]]


def resolve_orders(events):
    """Return the sorted `events` of one person with one event per order and no refunds, and the unmatched refunds.

    An order is its first line, with all of its lines under the key "lines".
    """
    history, orders, unmatched_refunds = [], [], []
    for event in events:
        if event["type"] != "purchase":
            history.append(event)
        elif not is_refund(event):
            if (order := _find_order_by_id(event, orders)) is None:
                order = event | {"lines": []}
                orders.append(order)
                history.append(order)
            line = event | {
                "timestamp": order["timestamp"],
                "net_value": get_value(event),
                "other_refunds": [],
            }
            order["lines"].append(line)
    for order in orders:
        if currencies := [line["currency"] for line in order["lines"] if line.get("currency")]:
            for event in (order, *order["lines"]):
                event["currency"] = event.get("currency") or currencies[0]
    for refund in filter(is_refund, events):
        order = _find_order_by_id(refund, orders)
        if order is None and ("value" in refund or "order_id" not in refund):
            order = _find_order_by_product(refund, orders)
        if order:
            _apply_refund(refund, order["lines"])
        elif "value" in refund:
            unmatched_refunds.append(refund | {"value": -abs(get_value(refund))})
    return history, unmatched_refunds


def _find_order_by_id(event, orders):
    matches = [
        order for order in orders if "order_id" in event and order.get("order_id") == event["order_id"]
    ]
    return matches[0] if matches else None


def _find_order_by_product(refund, orders):
    matches = [
        order
        for order in orders
        if get_event_time(order) <= get_event_time(refund)
        and any(line["product"] == refund["product"] for line in order["lines"])
    ]
    return matches[-1] if matches else None


def _apply_refund(refund, lines):
    product_lines = (
        lines
        if refund["product"] == "(none)"
        else [line for line in lines if line["product"] == refund["product"]]
    )
    if "value" not in refund:
        for line in product_lines:
            line["net_value"] = min(line["net_value"], 0)
        return
    lines, amount = product_lines or lines, -abs(get_value(refund))
    compatible_lines = [
        line for line in lines if len({line.get("currency"), refund.get("currency")} - {None}) < 2
    ]
    if not compatible_lines:
        lines[0]["other_refunds"].append((refund["currency"], amount))
        return
    weights = [float(max(line["net_value"], 0) * _MILLION) for line in compatible_lines]
    weights[-1] += not any(weights)
    total_weight, cumulative_weight, previous_amount = 0.0, 0.0, 0
    # `sum` compensates for rounding errors, which the engine does not.
    for weight in weights:
        total_weight += weight
    for line, weight in zip(compatible_lines, weights, strict=True):
        cumulative_weight += weight
        cumulative_amount = amount
        if cumulative_weight < total_weight:
            cumulative_amount = (
                Decimal(round(cumulative_weight / total_weight * int(amount * _MILLION))) / _MILLION
            )
        line["net_value"] += cumulative_amount - previous_amount
        previous_amount = cumulative_amount
