"""The preset for Snowplow's enriched events."""

from stream.events.mapping.presets.channels import UTM_TAGS, PageView
from stream.events.mapping.presets.common import PURCHASE, STATE, TRUE, Settings
from stream.events.mapping.presets.orders import NO_PRODUCT
from stream.events.models import NIL_UUID

_SNOWPLOW_HEADER = """
    app_id platform etl_tstamp collector_tstamp dvce_created_tstamp event event_id txn_id name_tracker v_tracker
    v_collector v_etl user_id user_ipaddress user_fingerprint domain_userid domain_sessionidx network_userid
    geo_country geo_region geo_city geo_zipcode geo_latitude geo_longitude geo_region_name ip_isp
    ip_organization ip_domain ip_netspeed page_url page_title page_referrer page_urlscheme page_urlhost
    page_urlport page_urlpath page_urlquery page_urlfragment refr_urlscheme refr_urlhost refr_urlport
    refr_urlpath refr_urlquery refr_urlfragment refr_medium refr_source refr_term mkt_medium mkt_source mkt_term
    mkt_content mkt_campaign contexts se_category se_action se_label se_property se_value unstruct_event
    tr_orderid tr_affiliation tr_total tr_tax tr_shipping tr_city tr_state tr_country ti_orderid ti_sku ti_name
    ti_category ti_price ti_quantity pp_xoffset_min pp_xoffset_max pp_yoffset_min pp_yoffset_max useragent
    br_name br_family br_version br_type br_renderengine br_lang br_features_pdf br_features_flash
    br_features_java br_features_director br_features_quicktime br_features_realplayer br_features_windowsmedia
    br_features_gears br_features_silverlight br_cookies br_colordepth br_viewwidth br_viewheight os_name
    os_family os_manufacturer os_timezone dvce_type dvce_ismobile dvce_screenwidth dvce_screenheight doc_charset
    doc_width doc_height tr_currency tr_total_base tr_tax_base tr_shipping_base ti_currency ti_price_base
    base_currency geo_timezone mkt_clickid mkt_network etl_tags dvce_sent_tstamp refr_domain_userid
    refr_dvce_tstamp derived_contexts domain_sessionid derived_tstamp event_vendor event_name event_format
    event_version event_fingerprint true_tstamp
"""
SNOWPLOW_COLUMNS = tuple(_SNOWPLOW_HEADER.split())
_ECOMMERCE_SCHEMA = "iglu:com.snowplowanalytics.snowplow.ecommerce/{}/*"


def _build_ecommerce_events(
    action: str, amount_key: str, **extra_fields: Settings
) -> tuple[Settings, Settings]:
    """Return the events for each product entity of the e-commerce `action`, and for an action without any."""
    where = {"event_name": "snowplow_ecommerce_action", "unstruct_event.data.data.type": action}
    entity = f"contexts.data[schema={_ECOMMERCE_SCHEMA.format(action)}].data"
    product_schema = _ECOMMERCE_SCHEMA.format("product")
    fields = {"order_id": f"{entity}.transaction_id", "currency": f"{entity}.currency"} | extra_fields
    item_fields = {
        "product": ["contexts.data[].data.id", NO_PRODUCT],
        "value": {"field": "contexts.data[].data.price", "times": "contexts.data[].data.quantity"},
    }
    return (
        {
            "where": where | {"contexts.data[].schema": product_schema},
            "fields": PURCHASE | fields | item_fields,
        },
        {
            "where": where,
            "unless": {f"contexts.data[schema={product_schema}].schema": "*"},
            "fields": PURCHASE | fields | {"product": NO_PRODUCT, "value": f"{entity}.{amount_key}"},
        },
    )


def build_snowplow_preset(site_hosts: tuple[str, ...]) -> Settings:
    """Return the mapping settings for Snowplow events. A referrer in `site_hosts` is internal."""
    page_view = PageView(
        where={"event": "page_view"},
        url="page_url",
        referrer={
            "field": "page_referrer",
            "without": {"field": "refr_medium", "patterns": {"internal": "true"}},
        },
        site_hosts=site_hosts,
        tags={tag: [f"mkt_{tag}"] for tag in UTM_TAGS},
        click_sources=[{"field": "mkt_network", "requires": "mkt_clickid"}],
    )
    product, transaction = _build_ecommerce_events("transaction", "revenue")
    refund_product, refund = _build_ecommerce_events("refund", "refund_amount", is_refund=TRUE)
    return {
        "columns": SNOWPLOW_COLUMNS,
        "zone": "UTC",
        "fields": {
            "user_id": "user_id",
            # Anonymous tracking omits `domain_userid` and zeroes `network_userid`, but may keep the session.
            "anonymous_id": [
                "domain_userid",
                {"field": "network_userid", "table": {NIL_UUID: ""}},
                "domain_sessionid",
            ],
            "event_id": "event_id",
            "timestamp": ["derived_tstamp", "collector_tstamp"],
            "event": ["se_action", "event_name", "event"],
            "url": {"field": page_view.url, "where": page_view.where},
        },
        "properties": ["<name>", "unstruct_event.data.data.<name>"],
        "events": {
            "state": {
                "unless": {"event": ["page_ping", "transaction_item"]},
                "fields": STATE,
                "prefer": page_view.build_touch_fields(),
            },
            "click": page_view.build_click_event(),
            "item": {
                "where": {"event": "transaction_item"},
                "fields": PURCHASE
                | {
                    "product": ["ti_sku", "ti_name", NO_PRODUCT],
                    "value": {"field": "ti_price", "times": "ti_quantity"},
                    "order_id": "ti_orderid",
                    "currency": "ti_currency",
                },
            },
            "product": product,
            "transaction": transaction,
            "refund_product": refund_product,
            "refund": refund,
        },
    }
