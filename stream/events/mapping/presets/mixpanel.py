"""The preset for Mixpanel's events, as exported or imported, under the Original or the Simplified ID Merge."""

from typing import Any

from stream.events.mapping.presets.channels import PageView
from stream.events.mapping.presets.common import STATE, Settings, build_alias_event, build_identify_event
from stream.events.mapping.presets.orders import ECOMMERCE_PRODUCT_PATHS, build_ecommerce_events

_DEVICE_PREFIX = "$device:"
_IDENTITY_EVENTS = ["$identify", "$create_alias", "$merge"]
_PAGE_VIEW_EVENTS = ["$mp_web_page_view", "mp_page_view", "Page View", "Page Viewed", "page_view", "pageview"]


def _strip_device_prefix(*values: Any) -> Settings:
    return {"field": values, "strip_prefix": _DEVICE_PREFIX}


def build_mixpanel_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for Mixpanel events. A referrer in `site_hosts` is internal."""
    distinct_id, user_id, device_id = (
        f"properties.{key}" for key in ("distinct_id", "$user_id", "$device_id")
    )
    page_view = PageView(
        where={"event": _PAGE_VIEW_EVENTS},
        url="properties.$current_url",
        referrer="properties.$referrer",
        site_hosts=site_hosts,
        parameters_path="properties",
    )
    # A server library sends only `distinct_id`, which may be a user's or a visitor's.
    unclassified_id = {
        "field": distinct_id,
        "without": [user_id, {"field": distinct_id, "patterns": {f"{_DEVICE_PREFIX}*": "true"}}],
        "differs_from": device_id,
    }
    merged_ids = (
        _strip_device_prefix({"field": "properties.$distinct_ids", "convert": item})
        for item in ("last", "first")
    )
    # `$insert_id` identifies an event only together with its name and time.
    event_id = {"field": "properties.$insert_id", "hash_with": ["event", "properties.time"]}
    return {
        "zone": "UTC",
        "fields": {
            "user_id": user_id,
            "anonymous_id": _strip_device_prefix(distinct_id, device_id),
            "event_id": event_id,
            "timestamp": "properties.time",
            "event": "event",
            "url": {"field": page_view.url, "where": page_view.where},
            "product": ECOMMERCE_PRODUCT_PATHS,
        },
        "properties": ["properties.<name>", "properties.$<name>", "properties.mp_<name>"],
        "events": {
            "state": {
                "unless": {"event": _IDENTITY_EVENTS},
                "fields": STATE,
                "prefer": page_view.build_touch_fields(),
            },
            "click": page_view.build_click_event(),
            "device": build_identify_event({}, anonymous_id=_strip_device_prefix(device_id)),
            "identify": build_identify_event(
                {"event": "$identify"},
                user_id=["properties.$identified_id", user_id, distinct_id],
                anonymous_id=_strip_device_prefix("properties.$anon_id", "properties.$anon_distinct_id"),
            ),
            "alias": build_alias_event(
                {"event": "$create_alias"}, "properties.alias", _strip_device_prefix(distinct_id)
            ),
            "merge": build_alias_event({"event": "$merge"}, *merged_ids),
            "alias_self": build_alias_event({}, unclassified_id, unclassified_id)
            | {"unless": {"event": _IDENTITY_EVENTS}},
            **build_ecommerce_events(event_id),
        },
    }
