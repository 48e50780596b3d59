"""The preset for Amplitude's exported events."""

from stream.events.mapping.presets.channels import PageView
from stream.events.mapping.presets.common import PURCHASE, STATE, Settings, build_identify_event
from stream.events.mapping.presets.orders import NO_PRODUCT

_IDENTITY_EVENTS = ["$identify", "$groupidentify"]


def build_amplitude_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for Amplitude events. A referrer in `site_hosts` is internal."""
    page_view = PageView(
        where={"event_type": ["[Amplitude] Page Viewed", "Page View"]},
        url=[f"event_properties.{key}" for key in ("[Amplitude] Page Location", "page_location")],
        # `referrer` is the document's, so it does not change when a single-page application navigates.
        referrer=[f"event_properties.{key}" for key in ("[Amplitude] Previous Page Location", "referrer")],
        site_hosts=site_hosts,
        parameters_path="event_properties",
    )
    time = ["event_time", "client_event_time", "time"]
    product = [f"event_properties.{key}" for key in ("$productId", "product_id", "product")]
    purchase_fields = {
        "product": [*product, "productId", NO_PRODUCT],
        "value": [
            "event_properties.$revenue",
            {"field": "event_properties.$price", "times": "event_properties.$quantity"},
            {"field": "price", "times": "quantity"},
            "revenue",
        ],
        "order_id": ["event_properties.order_id", "event_properties.orderId"],
        "is_refund": {
            "field": ["event_properties.$revenueType", "revenueType"],
            "patterns": {"refund*": "true"},
        },
    }
    return {
        "zone": "UTC",
        "fields": {
            "user_id": "user_id",
            "anonymous_id": "device_id",
            # `event_id` is a counter that each device starts again.
            "event_id": [
                *("uuid", "$insert_id", "insert_id"),
                {"field": "event_id", "hash_with": ["device_id", "event_type", time]},
            ],
            "timestamp": time,
            "event": "event_type",
            "url": {"field": page_view.url, "where": page_view.where},
            "product": product,
        },
        "properties": [
            "event_properties.<name>",
            "event_properties.$<name>",
            "user_properties.<name>",
            "<name>",
        ],
        "events": {
            "state": {
                "unless": {"event_type": _IDENTITY_EVENTS},
                "fields": STATE,
                "prefer": page_view.build_touch_fields(),
            },
            "click": page_view.build_click_event(),
            "identify": build_identify_event({"event_type": "$identify"}),
            "order": {"fields": PURCHASE | purchase_fields, "needs": "value"},
        },
    }
