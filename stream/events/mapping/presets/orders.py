"""Purchases and refunds, from an event that may list its items."""

from dataclasses import dataclass
from typing import Any

from stream.events.mapping.presets.common import PURCHASE, TRUE, Settings, replace_present

NO_PRODUCT = {"constant": "(none)"}
# A glob pattern for the JSON text of a list that contains an object.
_HAS_ITEMS = "[*{*"


@dataclass(frozen=True)
class Order:
    """Where a source has the values of an order or a refund. The `item_` values iterate over `items_path`."""

    where: Settings
    order_id: list[Any]
    product: list[Any]
    value: list[Any]
    items_path: str
    item_product: list[Any]
    item_value: list[Any]

    def build_purchase_events(self, event_id: Any) -> dict[str, Settings]:
        """Return the purchases of the order. `event_id` groups the items of an order that has no id."""
        item, remainder, order = self._build_events({})
        for event in (item, remainder):
            event["fields"]["order_id"] = [*self.order_id, event_id]
        return {"item": item, "item_remainder": remainder, "order": order}

    def build_refund_events(self) -> dict[str, Settings]:
        """Return the refunds of the order. One without a value refunds all of its product, or of its order."""
        item, remainder, order = self._build_events({"is_refund": TRUE})
        # If the refund has a total, then `remainder` covers the items that have no price.
        item["fields"]["is_refund"] = [
            replace_present(self.item_value, "true"),
            TRUE | {"without": self.value},
        ]
        return {
            "refund_item": item | {"needs": "is_refund"},
            "refund_item_remainder": remainder,
            "refund": order,
        }

    def _build_events(self, extra_fields: Settings) -> tuple[Settings, Settings, Settings]:
        """Return the events for each item, for the value of the items without a price, and for an empty list."""

        def build_event(product: list[Any], value: Any, **settings: Any) -> Settings:
            fields = {"order_id": self.order_id, "product": [*product, NO_PRODUCT], "value": value}
            return {"where": self.where, "fields": PURCHASE | fields | extra_fields, **settings}

        return (
            build_event(self.item_product, self.item_value),
            build_event([], {"field": self.value, "minus_items": self.item_value}, needs="value"),
            build_event(self.product, self.value, unless={self.items_path: _HAS_ITEMS}),
        )


ECOMMERCE_PRODUCT_PATHS = ["properties.product_id", "properties.sku", "properties.product"]


def build_ecommerce_events(event_id: Any) -> dict[str, Settings]:
    """Return the purchases and refunds of Segment's e-commerce specification, which other products follow too."""

    def describe_order(verb: str) -> Order:
        return Order(
            where={"event": [f"Order {verb}", f"order_{verb}", f"Order{verb}", f"{verb} Order"]},
            order_id=["properties.order_id", "properties.orderId"],
            product=ECOMMERCE_PRODUCT_PATHS,
            value=[f"properties.{key}" for key in ("revenue", "total", "value")],
            items_path="properties.products",
            item_product=[
                f"properties.products[].{key}" for key in ("product_id", "productId", "sku", "id", "name")
            ],
            item_value=[{"field": "properties.products[].price", "times": "properties.products[].quantity"}],
        )

    purchases = describe_order("Completed").build_purchase_events(event_id)
    return purchases | describe_order("Refunded").build_refund_events()
