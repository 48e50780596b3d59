"""The preset for PostHog's events, as exported or as captured."""

from stream.events.mapping.presets.channels import CLICK_ID_SOURCES, PageView
from stream.events.mapping.presets.common import STATE, Settings, build_alias_event, build_identify_event
from stream.events.mapping.presets.orders import ECOMMERCE_PRODUCT_PATHS, build_ecommerce_events

# In cookieless mode, every browser sends one placeholder, which PostHog's server replaces.
_DISTINCT_ID = ["distinct_id", {"field": "properties.distinct_id", "table": {"$posthog_cookieless": ""}}]
_ALIAS_EVENTS = ["$create_alias", "$merge_dangerously"]
_PERSON_EVENTS = ["$identify", *_ALIAS_EVENTS, "$set", "$groupidentify"]


def _select_distinct_id(**properties: str) -> Settings:
    where = {f"properties.${key}": pattern for key, pattern in properties.items()}
    return {"field": _DISTINCT_ID, "where": where}


def build_posthog_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for PostHog events. A referrer in `site_hosts` is internal."""
    # The browser library repeats a session's referrer and campaign properties on its later pages. So the referrer
    # is read only on a page load, in a session that did not start with a click.
    campaign_keys = ("utm_source", *CLICK_ID_SOURCES)
    later_page_keys = ["$prev_pageview_pathname", *(f"$session_entry_{key}" for key in campaign_keys)]
    page_view = PageView(
        where={"event": "$pageview"},
        url="properties.$current_url",
        referrer={
            "field": ["properties.$referrer", "properties.$referring_domain"],
            "without": [f"properties.{key}" for key in (*later_page_keys, *campaign_keys)],
        },
        site_hosts=site_hosts,
        parameters_path="properties",
    )
    # Older browser libraries omit `$is_identified`. Server libraries also omit `$device_id`, and may send either id.
    user_id = [_select_distinct_id(is_identified="true"), _select_distinct_id(is_identified="", user_id="*")]
    unclassified_id = _select_distinct_id(is_identified="", user_id="", device_id="")
    # An alias is symmetric, but the person is reported under its `user_id`.
    visitor_id = _select_distinct_id(is_identified="false")
    alias_user_id = [{"field": "properties.alias", "requires": visitor_id}, _DISTINCT_ID]
    return {
        "fields": {
            "user_id": user_id,
            "anonymous_id": _DISTINCT_ID,
            "event_id": "uuid",
            "timestamp": ["timestamp", "properties.$time"],
            "event": "event",
            "url": {"field": page_view.url, "where": page_view.where},
            "product": ECOMMERCE_PRODUCT_PATHS,
        },
        "properties": ["properties.<name>", "properties.$<name>"],
        "events": {
            "state": {
                "unless": {"event": _PERSON_EVENTS},
                "fields": STATE,
                "prefer": page_view.build_touch_fields(),
            },
            "click": page_view.build_click_event(),
            "identify": build_identify_event(
                {"event": "$identify"}, user_id=_DISTINCT_ID, anonymous_id="properties.$anon_distinct_id"
            ),
            "identify_self": build_identify_event({"event": "$identify"}, user_id=_DISTINCT_ID),
            "alias": build_alias_event(
                {"event": _ALIAS_EVENTS}, alias_user_id, [visitor_id, "properties.alias"]
            ),
            "alias_self": build_alias_event({}, unclassified_id, unclassified_id)
            | {"unless": {"event": _PERSON_EVENTS}},
            **build_ecommerce_events("uuid"),
        },
    }
