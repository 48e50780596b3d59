"""The preset for the BigQuery export of Google Analytics 4, from web and app streams."""

from dataclasses import replace
from typing import Any

from stream.events.mapping.presets.channels import CLICK_ID_SOURCES, UTM_TAGS, PageView
from stream.events.mapping.presets.common import PURCHASE, STATE, Settings, replace_present
from stream.events.mapping.presets.orders import NO_PRODUCT, Order

_PLACEHOLDERS = ("(not set)", "(none)", "(direct)", "(organic)", "(referral)", "(data deleted)", "<Other>")
_STORE_EVENTS = [
    "in_app_purchase",
    "app_store_subscription_convert",
    "app_store_subscription_renew",
    "app_store_refund",
]
# Each of these may carry the tags of a session's click.
_CLICK_EVENTS = ["page_view", "session_start", "first_open", "firebase_campaign", "campaign_details"]
# A row has no id. These are its values that a JSON and a Parquet export write alike.
_ROW_ID = {
    "field": "event_timestamp",
    "hash_with": [
        *("event_name", "user_pseudo_id", "user_id", "stream_id", "event_bundle_sequence_id"),
        *("batch_page_id", "batch_ordering_id", "batch_event_index", "ecommerce.transaction_id"),
        "event_params[].key",
        [f"event_params[].value.{kind}_value" for kind in ("string", "int", "double")],
        *(f"items[].{key}" for key in ("item_id", "item_name", "item_variant", "quantity")),
    ],
}


def _list_parameter_paths(key: str, *kinds: str) -> list[str]:
    return [f"event_params[key={key}].value.{kind}_value" for kind in kinds or ("string",)]


def _ignore_placeholders(*paths: Any) -> list[Any]:
    return [{"field": path, "table": dict.fromkeys(_PLACEHOLDERS, "")} for path in paths]


def _build_traffic_tag(tag: str) -> Settings:
    """Return the export's own value of the UTM `tag`, whether the traffic is paid or not."""
    paths: list[Any] = [f"collected_traffic_source.manual_{tag.replace('campaign', 'campaign_name')}"]
    paths += _list_parameter_paths(tag)
    if tag != "content":
        # `traffic_source` describes how the user was acquired, and is repeated on all their events.
        path = f"traffic_source.{tag.replace('campaign', 'name')}"
        paths += [{"field": path, "where": {"event_name": "first_open"}}]
    return {"field": _ignore_placeholders(paths)}


def _build_channel_events(site_hosts: tuple[str, ...], url: list[str]) -> dict[str, Settings]:
    tags = {tag: _build_traffic_tag(tag) for tag in UTM_TAGS}
    is_organic, is_referral = (
        {"field": [tags["medium"]], "patterns": {medium: medium}} for medium in ("organic", "referral")
    )
    # The export may label a visit with a `gclid` as organic, so such tags must not hide the click id.
    paid_tags = {tag: [value | {"without": [is_organic, is_referral]}] for tag, value in tags.items()}
    gclid = ["collected_traffic_source.gclid", *_list_parameter_paths("gclid")]
    ads_campaign = "session_traffic_source_last_click.google_ads_campaign.campaign_name"
    paid_tags["campaign"] += [{"field": _ignore_placeholders(ads_campaign), "requires": gclid}]
    referrer = _list_parameter_paths("page_referrer")
    is_referrer_ignored = {
        "field": _list_parameter_paths("ignore_referrer", "string", "int"),
        "patterns": {"true": "true", "1": "true"},
    }
    page_view = PageView(
        where={"event_name": "page_view"},
        url=url,
        referrer={"field": referrer, "without": is_referrer_ignored},
        site_hosts=site_hosts,
        fallback_tags=paid_tags,
        click_sources=[replace_present(gclid, CLICK_ID_SOURCES["gclid"])],
    )
    click_fields = page_view.build_click_fields()
    # The export repeats the tags on several events of a session, so these share one id.
    click_id = {
        "field": [*_list_parameter_paths("ga_session_id", "int"), "event_timestamp"],
        "hash_with": ["user_pseudo_id", *(click_fields[name] for name in ("source", "channel", "ad"))],
    }
    source = tags["source"] | {"where": page_view.where, "without": [referrer, click_fields["ad"]]}
    search_engine = {"field": [source], "requires": is_organic, "convert": "lowercase"}
    referring_host = page_view.select_external_host({"field": [source], "requires": is_referral})
    touch_fields = page_view.build_touch_fields(
        (search_engine, replace_present(search_engine, "organic")),
        (referring_host, {"field": [referring_host], "convert": "channel"}),
    )
    return {
        "state": {"fields": STATE, "prefer": touch_fields},
        "click": {
            "where": {"event_name": _CLICK_EVENTS},
            "fields": click_fields | {"event_id": click_id},
            "needs": "ad",
        },
    }


def _build_order_events() -> dict[str, Settings]:
    value = _list_parameter_paths("value", "double", "float", "int", "string")
    item_value = ["items[].item_revenue", {"field": "items[].price", "times": "items[].quantity"}]
    order = Order(
        where={"event_name": ["purchase", "ecommerce_purchase"]},
        order_id=_ignore_placeholders(
            "ecommerce.transaction_id", _list_parameter_paths("transaction_id", "string", "int")
        ),
        product=[],
        value=["ecommerce.purchase_revenue", *value],
        items_path="items",
        item_product=_ignore_placeholders("items[].item_id", "items[].item_name"),
        item_value=item_value,
    )
    refund = replace(
        order,
        where={"event_name": ["refund", "purchase_refund"]},
        value=["ecommerce.refund_value", *value],
        item_value=["items[].item_refund", *item_value],
    )
    # The SDK logs a store's amounts as integer millionths. An event that the app logs has whole units.
    is_logged_by_app = {"field": _list_parameter_paths("firebase_event_origin"), "patterns": {"app": "true"}}
    millionths = [*_list_parameter_paths("value", "int"), *_list_parameter_paths("price", "int")]
    store_fields = {
        "product": [*_list_parameter_paths("product_id"), NO_PRODUCT],
        "value": [{"field": millionths, "without": is_logged_by_app, "times": "0.000001"}, *value],
        "is_refund": {"field": "event_name", "patterns": {"app_store_refund": "true"}},
    }
    return {
        **order.build_purchase_events(_ROW_ID),
        **refund.build_refund_events(),
        "store": {"where": {"event_name": _STORE_EVENTS}, "fields": PURCHASE | store_fields},
    }


def build_ga4_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for GA4 events. A referrer in `site_hosts` is internal."""
    url = _list_parameter_paths("page_location")
    return {
        "fields": {
            "user_id": "user_id",
            "anonymous_id": "user_pseudo_id",
            "event_id": _ROW_ID,
            "timestamp": "event_timestamp",
            "event": "event_name",
            "url": {"field": url, "where": {"event_name": "page_view"}},
            "product": _ignore_placeholders("items[0].item_id", "items[0].item_name"),
        },
        "properties": [
            *_list_parameter_paths("<name>", "string", "int", "double"),
            *(f"user_properties[key=<name>].value.{kind}_value" for kind in ("string", "int")),
            "<name>",
        ],
        "events": _build_channel_events(site_hosts, url) | _build_order_events(),
    }
