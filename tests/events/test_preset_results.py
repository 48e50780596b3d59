"""Channels, revenue and people, as reported from each vendor's export without a configured preset."""

import json
from collections import Counter

import polars as pl
import pytest

import stream
from stream.config.rules import Rules
from stream.events.readers.event_reader import read_records

START_S = 1_740_823_200
SITE = "https://www.shop.test/"


@pytest.fixture
def write_records(write_file):
    return lambda *records: write_file("\n".join(map(json.dumps, records)), "events.jsonl")


def get_reached(path, steps, **settings):
    report = stream.report(path, steps=steps, **settings)
    assert report.events.rejected == 0
    return [step.reached for step in report.funnels[0].steps]


def get_revenue_by_product(path, **settings):
    report = stream.report(path, steps="purchase,purchase", **settings)
    assert report.events.rejected == 0
    return {ad.product: float(ad.revenue) for ad in report.ads if ad.revenue}


def get_credited_values(path, **settings):
    channels = stream.attribute(path, model="last", **settings).channels
    return {row.channel: row.value for row in channels if row.conversions}


def build_message(minute, message_type="track", event=None, **properties):
    message = {"type": message_type, "event": event, "anonymousId": "v", "properties": properties}
    return message | {"messageId": f"m{minute}", "timestamp": START_S + 60 * minute}


def build_order(minute, event="Order Completed", **properties):
    return build_message(minute, event=event, **{"order_id": "o", "currency": "USD"} | properties)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("?gclid=x", ("google", "cpc")),
        ("?a=1&GBRAID=x", ("google", "cpc")),
        ("#wbraid=x", ("google", "cpc")),
        ("?msclkid=x&utm_campaign=Brand", ("Brand", "cpc")),
        ("?ttclid=x&utm_medium=Paid_Social", ("tiktok", "paid_social")),
        ("?UTM_Source=%C3%89clair", ("éclair", "éclair")),
        ("#/plans?utm_source=News&utm_medium=Email", ("news", "email")),
        ("?a=1#/plans?b=2&amp;utm_source=news", ("news", "news")),
        ("?utm_medium=email", ("email", "email")),
        ("?utm_source=s&utm_campaign=%E9t%E9+%E2%82%AC", ("été €", "s")),
        ("?utm_source=s&utm_campaign=20%deal", ("20%deal", "s")),
        ("?utm_source=&gclid=&fbclid=x&not_utm_source=s", None),
    ],
)
def test_url_tags_and_click_ids_make_a_click(driver, suffix, expected):
    page = build_message(0, "page", url=SITE + suffix)
    rows, rejected = driver.decode_records(page, mapping={"preset": "segment"})
    clicks = [(row.attributes["ad"], row.attributes["channel"]) for row in rows[1:]]
    assert (clicks, rejected) == ([expected] if expected else [], {})


@pytest.mark.parametrize(
    ("url", "referrer", "expected"),
    [
        (SITE, "https://www.google.co.uk/", "organic"),
        (SITE, "android-app://com.google.android.googlequicksearchbox", "organic"),
        (SITE, "https://uk.search.yahoo.com/search?p=hats", "organic"),
        (SITE, "https://l.facebook.com/", "social"),
        (SITE, "https://T.CO/abc", "social"),
        (SITE, "https://mail.google.com/", "referral"),
        (SITE, "https://myshop.test/", "referral"),
        ("https://shop.co.uk/", "https://blog.co.uk/", "referral"),
        ("https://a.myshopify.com/", "https://b.myshopify.com/", "referral"),
        ("https://www.shop.co.uk/", "http://blog.shop.co.uk:8080/a", None),
        (SITE, "https://shop.test?a=1", None),
        (SITE, "https://help.partner.test/", None),
        (SITE, "https://checkout.stripe.com/", None),
        (SITE, "https://www.paypal.com/", None),
        (SITE, "https://accounts.google.com/", None),
        (SITE, "$direct", None),
        (SITE + "?gclid=x", "https://www.google.com/", None),
    ],
)
def test_untagged_visit_from_another_site_has_a_channel(driver, url, referrer, expected):
    page = build_message(0, "page", url=url, referrer=referrer)
    rows, rejected = driver.decode_records(
        page, mapping={"preset": "segment", "site_hosts": "*.Partner.test"}
    )
    assert (rows[0].attributes.get("channel"), rejected) == (expected, {})


def test_touch_is_credited_but_is_not_an_ad_click(write_records):
    path = write_records(
        build_message(0, "page", url=SITE, referrer="https://bing.com/", channel="web"),
        build_message(1, "page", url=SITE, referrer="https://pay.partner.test/", channel="web"),
        build_order(2, revenue=30),
    )
    assert get_credited_values(path) == {"referral": 30}
    assert get_credited_values(path, mapping={"site_hosts": ["partner.test"]}) == {"organic": 30}
    assert get_reached(path, "ad_click,purchase") == [0, 0]


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ([(0, "?gclid=x", "google.com"), (1, "cart", "google.com")], {"cpc": 80}),
        ([(0, "?gclid=x", "google.com"), (0, "cart", "google.com")], {"cpc": 80}),
        ([(0, "?gclid=x", "google.com"), (30, "a", "shop.test"), (60, "b", "google.com")], {"cpc": 80}),
        ([(0, "?gclid=x", "google.com"), (31, "cart", "google.com")], {"cpc": 40, "organic": 40}),
        ([(0, "?utm_medium=email", "mail.test"), (1, "cart", "google.com")], {"email": 40, "organic": 40}),
        ([(0, "", "t.co"), (1, "a", "google.com"), (2, "b", "t.co")], {"social": 40, "organic": 40}),
    ],
)
def test_referrer_repeated_in_a_session_is_not_a_touch(write_records, pages, expected):
    messages = [
        build_message(minute, "page", url=SITE + suffix, referrer=f"https://{host}/")
        | {"messageId": f"p{suffix}"}
        for minute, suffix, host in pages
    ]
    path = write_records(build_order(70, revenue=80), *reversed(messages))
    assert {row.channel: row.value for row in stream.attribute(path, model="linear").channels} == expected


def test_entry_that_repeats_a_referrer_has_the_channel_of_the_click(write_records):
    properties = {"distinct_id": "$device:d", "$referrer": "https://www.google.com/"}
    path = write_records(
        *(
            {
                "event": "$mp_web_page_view",
                "properties": properties | {"time": START_S + i, "$current_url": url},
            }
            for i, url in enumerate([f"{SITE}?gclid=x", f"{SITE}cart"])
        )
    )
    mapping = {"preset": "mixpanel", "pages": {"/cart": "cart"}}
    (segment,) = stream.report(path, steps="cart,paid", by="channel", mapping=mapping).funnels[0].segments
    assert segment.values == {"channel": "cpc"}


def test_page_view_that_is_not_a_touch_keeps_its_properties(driver):
    page = build_message(0, "page", url=SITE, referrer=SITE, channel="web", source="menu")
    rows, _ = driver.decode_records(page, mapping={"preset": "segment"}, by="source")
    assert (rows[0].attributes["channel"], rows[0].attributes["source"]) == ("web", "menu")


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("#/", "home"),
        ("?a=1#!/signup/?b=2", "signup"),
        ("app/#/billing", "billing"),
        ("#/plans/pro", "plans"),
        ("plans", "plans"),
        ("plans/pro#faq", "plans"),
        ("docs/", "index"),
        ("plans-old", "page"),
        ("#/other", "page"),
    ],
)
def test_pages_match_hash_routes_and_section_indexes(driver, suffix, expected):
    pages = {"/#/": "home", "/#/signup": "signup", "/app#/billing/*": "billing", "/plans/*": "plans"}
    mapping = {"preset": "segment", "pages": pages | {"/Docs": "index", "/docs/*": "docs"}}
    rows, _ = driver.decode_records(build_message(0, "page", url=SITE + suffix), mapping=mapping)
    assert rows[0].attributes["state"] == expected


PEN, INK = {"sku": "pen", "price": 10, "quantity": 2}, {"sku": "ink", "price": 70}


@pytest.mark.parametrize(
    ("products", "refund", "expected"),
    [
        ([{"sku": "pen"}, {"sku": "ink"}], None, {"(none)": 100}),
        ([PEN, {"sku": "ink"}], None, {"pen": 20, "(none)": 80}),
        ([PEN, INK], None, {"pen": 20, "ink": 70}),
        ([], {"revenue": 40}, {"(none)": 60}),
        ([], {"total": -40}, {"(none)": 60}),
        ([PEN, INK], {}, {}),
        ([PEN, INK], {"products": [PEN | {"quantity": 1}]}, {"pen": 10, "ink": 70}),
        ([PEN, INK], {"products": [{"sku": "ink"}]}, {"pen": 20}),
        ([{"sku": "pen"}], {"products": [{"sku": "pen"}], "total": 25}, {"(none)": 75}),
    ],
)
def test_order_revenue_is_net_of_refunds(write_records, products, refund, expected):
    refunds = [] if refund is None else [build_order(1, "Order Refunded", **refund)]
    path = write_records(build_order(0, revenue=100, products=products), *refunds)
    assert get_revenue_by_product(path) == expected


def test_items_without_an_order_id_are_one_order(write_records):
    path = write_records(build_order(0, order_id=None, products=[PEN, INK]))
    assert get_reached(path, "purchase,purchase") == [1, 0]


def test_replaced_item_event_has_no_remainder(write_records):
    path = write_records(build_order(0, revenue=5, products=[{"sku": "pen", "cost": 5}]))
    item_fields = {"product": "properties.products[].sku", "value": "properties.products[].cost"}
    events = {"item": {"fields": {"type": {"constant": "purchase"}} | item_fields}}
    assert get_revenue_by_product(path, mapping={"preset": "segment", "events": events}) == {"pen": 5}


def test_segment_alias_chain_is_one_person(write_records):
    aliases = [
        build_message(minute, "alias") | {"anonymousId": None, "previousId": previous_id, "userId": user_id}
        for minute, previous_id, user_id in [(1, "v", "lead"), (2, "lead", "u")]
    ]
    paid = build_message(3, event="paid") | {"anonymousId": None, "userId": "u"}
    assert get_reached(write_records(build_message(0, event="visit"), *aliases, paid), "visit,paid") == [1, 1]


def test_sent_records_keep_touches_refunds_and_aliases(driver, write_records):
    path = write_records(
        build_message(0, "page", url=SITE, referrer="https://bing.com/"),
        build_order(1, revenue=100, products=[PEN, {"sku": "ink"}]),
        build_order(2, "Order Refunded"),
        build_message(3, "alias") | {"previousId": "lead", "userId": "u"},
    )
    (chunk,) = read_records(path, Rules(), now_us=driver.now_us)
    sent_rows, rejected = driver.decode_records(*chunk.records.to_bytes())
    assert (Counter(map(repr, sent_rows)), rejected) == (Counter(map(repr, driver.read_source(path)[0])), {})


BROWSER = {"$is_identified": False, "$device_id": "v"}


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("links", "payer_id", "expected"),
    [
        ([], "v", [1, 1]),
        ([], "u", [1, 0]),
        ([("$identify", "u", {"$anon_distinct_id": "v"})], "u", [1, 1]),
        ([("$identify", "u", {"$anon_distinct_id": "v"})], "v", [1, 1]),
        ([("$create_alias", "v", {"alias": "u"} | BROWSER)], "u", [1, 1]),
        ([("$create_alias", "u", {"alias": "v"})], "u", [1, 1]),
        (
            [("$identify", "u", {"$anon_distinct_id": "v"}), ("$merge_dangerously", "w", {"alias": "u"})],
            "w",
            [1, 1],
        ),
    ],
)
def test_posthog_ids_are_one_person(write_records, links, payer_id, expected, is_captured):
    records = [
        {"uuid": f"e{index}", "event": event, "timestamp": START_S + index, "properties": properties}
        | ({"properties": properties | {"distinct_id": person}} if is_captured else {"distinct_id": person})
        for index, (event, person, properties) in enumerate(
            [("visit", "v", BROWSER), *links, ("paid", payer_id, {})]
        )
    ]
    assert get_reached(write_records(*records), "visit,paid") == expected


def test_posthog_repeated_referrer_does_not_replace_the_click(write_records):
    referrer = {"$referrer": "https://www.google.com/"}
    events = [
        ("$pageview", referrer | {"$current_url": SITE + "?gclid=x"}),
        ("$pageview", referrer | {"$current_url": SITE + "cart", "$session_entry_gclid": "x"}),
        ("Order Completed", {"revenue": 5}),
    ]
    records = (
        {"event": event, "distinct_id": "v", "timestamp": START_S + index, "properties": BROWSER | properties}
        for index, (event, properties) in enumerate(events)
    )
    assert get_credited_values(write_records(*records)) == {"cpc": 5}


DEVICE = {"distinct_id": "$device:d", "$device_id": "d"}


@pytest.mark.parametrize(
    ("visitor", "link", "expected"),
    [
        (DEVICE, ("login", {"distinct_id": "u", "$device_id": "d", "$user_id": "u"}), [1, 1]),
        ({"$device_id": "d"}, ("login", {"$device_id": "d", "$user_id": "u"}), [1, 1]),
        ({"distinct_id": "d", "$device_id": "d"}, ("login", {"$device_id": "d", "$user_id": "u"}), [1, 1]),
        ({"distinct_id": "d"}, ("$identify", {"$identified_id": "u", "$anon_id": "d"}), [1, 1]),
        (DEVICE, ("$identify", {"distinct_id": "u", "$anon_distinct_id": "$device:d"}), [1, 1]),
        (DEVICE, ("$create_alias", {"distinct_id": "$device:d", "alias": "u"}), [1, 1]),
        ({"distinct_id": 7}, ("$merge", {"$distinct_ids": [7, "u"]}), [1, 1]),
        (DEVICE, ("login", {"distinct_id": "u", "$device_id": "other", "$user_id": "u"}), [1, 0]),
    ],
)
def test_mixpanel_ids_are_one_person(write_records, visitor, link, expected):
    # Events with one `$insert_id` are distinct if their names or times differ.
    records = (
        {"event": event, "properties": ids | {"time": 1000 * (START_S + index), "$insert_id": "i"}}
        for index, (event, ids) in enumerate([("visit", visitor), link, ("paid", {"distinct_id": "u"})])
    )
    assert get_reached(write_records(*records), "visit,paid") == expected


@pytest.mark.parametrize(("url", "expected"), [(None, [1, 1]), (SITE, [1, 0])])
def test_campaign_properties_apply_only_without_a_url(write_records, url, expected):
    properties = DEVICE | {"time": START_S, "utm_source": "news", "$current_url": url}
    landing = properties | {"time": START_S - 1, "$current_url": SITE + "?gclid=x"}
    path = write_records(
        *({"event": "$mp_web_page_view", "properties": view} for view in (landing, properties))
    )
    assert get_reached(path, "ad_click,ad_click") == expected


def test_mixpanel_copies_count_once(write_records):
    visit = {"event": "visit", "properties": DEVICE | {"time": START_S, "$insert_id": "i"}}
    assert get_reached(write_records(visit, visit), "visit,visit") == [1, 0]


def build_amplitude_event(device_id, minute, event_type, **properties):
    ids = {"user_id": "u", "device_id": device_id, "amplitude_id": 1, "event_id": 1}
    time = f"2025-03-01 10:0{minute}:00.000000"
    return ids | {"event_time": time, "event_type": event_type, "event_properties": properties}


def test_amplitude_event_counter_is_not_an_id(write_records):
    visit = build_amplitude_event("phone", 0, "visit")
    path = write_records(visit, visit, build_amplitude_event("laptop", 1, "paid"))
    assert (get_reached(path, "visit,paid"), get_reached(path, "visit,visit")) == ([1, 1], [1, 0])


def test_amplitude_revenue_is_credited_to_its_click(write_records):
    revenue = {"$productId": "gems", "$price": 4, "$quantity": 3}
    path = write_records(
        build_amplitude_event(
            "d", 0, "[Amplitude] Page Viewed", **{"[Amplitude] Page Location": SITE + "?gclid=x"}
        ),
        build_amplitude_event("d", 1, "revenue_amount", **revenue),
        build_amplitude_event(
            "d", 2, "revenue_amount", **revenue | {"$quantity": 1, "$revenueType": "Refund"}
        ),
    )
    assert get_credited_values(path) == {"cpc": 8}


def build_ga4_row(minute, name, parameters=None, **columns):
    kinds = {str: "string_value", int: "int_value", float: "double_value"}
    event_params = [
        {"key": key, "value": dict.fromkeys(kinds.values()) | {kinds[type(value)]: value}}
        for key, value in ({"ga_session_id": 1} | (parameters or {})).items()
    ]
    common = {"event_timestamp": (START_S + 60 * minute) * 10**6, "user_pseudo_id": "1.2"}
    return common | {"event_name": name, "event_params": event_params} | columns


def test_ga4_copies_count_once_across_formats(write_records, tmp_path):
    row = build_ga4_row(0, "add_to_cart", {"label": 'é"'})
    pl.DataFrame([row]).write_parquet(tmp_path / "events.parquet")
    steps = "add_to_cart,add_to_cart"
    assert get_reached([write_records(row, row), tmp_path / "events.parquet"], steps) == [1, 0]
    assert get_reached(write_records(row, row | {"batch_event_index": 2}), steps) == [1, 1]
    assert get_reached(write_records(row, build_ga4_row(0, "add_to_cart", {"label": "b"})), steps) == [1, 1]


@pytest.mark.parametrize(
    ("name", "parameters", "columns", "expected"),
    [
        ("page_view", {}, {"collected_traffic_source": {"gclid": "x"}}, "cpc"),
        ("session_start", {}, {"collected_traffic_source": {"manual_medium": "Email"}}, "email"),
        ("page_view", {"gclid": "x", "source": "google", "medium": "organic"}, {}, "cpc"),
        ("page_view", {"source": "google", "medium": "organic", "campaign": "(organic)"}, {}, "organic"),
        ("page_view", {"source": "t.co", "medium": "referral"}, {}, "social"),
        ("page_view", {"page_referrer": "https://blog.test/"}, {}, "referral"),
        ("page_view", {"page_referrer": "https://blog.test/", "ignore_referrer": "false"}, {}, "referral"),
        ("firebase_campaign", {"source": "google", "medium": "cpc"}, {}, "cpc"),
        ("first_open", {}, {"traffic_source": {"source": "google", "medium": "cpc"}}, "cpc"),
    ],
)
def test_ga4_traffic_source_gives_the_channel(write_records, name, parameters, columns, expected):
    path = write_records(
        build_ga4_row(0, name, {"page_location": SITE} | parameters, **columns),
        build_ga4_row(1, "page_view", {"source": "(direct)", "medium": "(none)"}),
        build_ga4_row(2, "page_view", {"source": "paypal.com", "medium": "referral"}),
        build_ga4_row(3, "in_app_purchase", {"product_id": "gems", "value": 990_000}),
    )
    assert get_credited_values(path) == {expected: 0.99}
    assert get_reached(path, "ad_click,purchase")[0] == (expected in ("cpc", "email"))


def test_ga4_tags_repeated_in_a_session_are_one_click(write_records):
    tags = {"source": "google", "medium": "cpc"}
    rows = [build_ga4_row(minute, name, tags) for minute, name in enumerate(["session_start", "page_view"])]
    assert get_reached(write_records(*rows), "ad_click,ad_click") == [1, 0]
    next_session = build_ga4_row(59, "page_view", tags | {"ga_session_id": 2})
    assert get_reached(write_records(*rows, next_session), "ad_click,ad_click") == [1, 1]


def test_ga4_item_ids_do_not_depend_on_the_batch(driver):
    order = build_ga4_row(1, "purchase", items=[{"item_id": name, "price": 1} for name in "abc"])
    (alone, _), (batched, _) = (
        driver.decode_records(*records, mapping={"preset": "ga4"})
        for records in ([order], [build_ga4_row(0, "view_item", items=[{"item_id": "d"}]), order])
    )
    assert alone == batched[1:]
    assert len({row.event_key for row in alone}) == 4


def test_ga4_refund_lowers_revenue(write_records):
    order = {"transaction_id": "t", "purchase_revenue": 80}
    path = write_records(
        build_ga4_row(0, "purchase", ecommerce=order, items=[{"item_id": "hat"}]),
        build_ga4_row(1, "refund", ecommerce={"transaction_id": "t", "refund_value": 30}),
    )
    assert get_revenue_by_product(path) == {"(none)": 50}


def test_snowplow_ecommerce_actions_give_purchases_and_refunds(write_records):
    def build_action(action, *entities):
        contexts = [
            {"schema": f"iglu:com.snowplowanalytics.snowplow.ecommerce/{name}/jsonschema/1-0-0", "data": data}
            for name, data in entities
        ]
        return {
            "event": "unstruct",
            "event_name": "snowplow_ecommerce_action",
            "collector_tstamp": START_S + (action == "refund"),
            "domain_userid": None,
            "network_userid": "00000000-0000-0000-0000-000000000000",
            "domain_sessionid": "s",
            "unstruct_event": json.dumps({"data": {"data": {"type": action}}}),
            "contexts": json.dumps({"data": contexts}),
        }

    order = {"transaction_id": "t", "currency": "EUR"}
    path = write_records(
        build_action(
            "transaction", ("product", PEN | {"id": "pen"}), ("transaction", order | {"revenue": 24})
        ),
        build_action("refund", ("refund", order | {"refund_amount": 5})),
    )
    assert get_revenue_by_product(path) == {"pen": 15}
