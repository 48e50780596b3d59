"""The preset for messages of Segment's Tracking API."""

from stream.events.mapping.presets.channels import UTM_TAGS, PageView
from stream.events.mapping.presets.common import STATE, Settings, build_alias_event, build_identify_event
from stream.events.mapping.presets.orders import ECOMMERCE_PRODUCT_PATHS, build_ecommerce_events


def build_segment_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for Segment events. A referrer in `site_hosts` is internal."""
    page_view = PageView(
        where={"type": "page"},
        url=["properties.url", "context.page.url", "properties.path", "context.page.path"],
        query=["properties.search", "context.page.search"],
        referrer=["properties.referrer", "context.page.referrer"],
        site_hosts=site_hosts,
        tags={tag: [f"context.campaign.{tag.replace('campaign', 'name')}"] for tag in UTM_TAGS},
    )
    return {
        "fields": {
            "user_id": "userId",
            "anonymous_id": "anonymousId",
            "event_id": "messageId",
            "timestamp": ["timestamp", "originalTimestamp", "receivedAt"],
            "event": ["event", "name", {"field": "type", "patterns": {"page": "page", "screen": "screen"}}],
            "url": {"field": page_view.url, "where": page_view.where},
            "product": ECOMMERCE_PRODUCT_PATHS,
        },
        "properties": ["properties.<name>", "context.traits.<name>", "context.<name>"],
        "events": {
            "state": {
                "unless": {"type": ["identify", "alias", "group"]},
                "fields": STATE,
                "prefer": page_view.build_touch_fields(),
            },
            "click": page_view.build_click_event(),
            "identify": build_identify_event({"type": ["identify", "group", "alias"]}),
            "alias": build_alias_event({"type": "alias"}, "userId", "previousId"),
            **build_ecommerce_events("messageId"),
        },
    }
