import json

import numpy as np
import polars as pl
import pytest

from stream.columnar.string_array import StringArray
from stream.config.rules import Rules
from stream.events.decode import Decoder
from stream.events.marking import mark_segment

TIMESTAMP = "2025-03-01T10:00:00.000Z"
LANDING_URL = "https://shop.test/spring/?utm_source=news&utm_medium=email&utm_campaign=Spring+sale%21#top"


def build_segment_record(message_type, **members):
    message = {
        "type": message_type,
        "anonymousId": "v",
        "messageId": "m",
        "timestamp": TIMESTAMP,
        "channel": "browser",
    }
    return mark_segment(StringArray.from_strings([json.dumps(message | members)])).to_bytes()[0]


def get_attributes(rows):
    return [row.attributes for row in rows if row.attributes]


def build_state(name, **extra_fields):
    return {"type": "signup_state", "state": name, **extra_fields}


def test_segment_track_becomes_a_state_with_properties(driver):
    track = build_segment_record(
        "track", event="Signed Up", properties={"plan": "pro", "state": "CA", "company": {"id": 1}}
    )
    rows, rejected = driver.decode_records(track, by="plan")
    assert (get_attributes(rows), rejected) == ([build_state("Signed Up", plan="pro")], {})
    assert rows[0].person == "av"


def test_segment_names_and_paths_map_to_states(driver):
    mapping = {"sources": "segment", "preset": "segment", "states": {"signed up": "lead"}}
    rows, _ = driver.decode_records(
        build_segment_record(
            "track", event="Signed Up", context={"page": {"url": "https://shop.test/plans/a"}}
        ),
        build_segment_record("page", properties={"url": "https://shop.test/plans/a?x=1"}),
        build_segment_record("page", name="Home", properties={"path": "/"}),
        build_segment_record("page"),
        mappings=[mapping | {"pages": {"/plans/*": "opportunity"}}],
    )
    assert [attributes["state"] for attributes in get_attributes(rows)] == [
        "lead",
        "opportunity",
        "Home",
        "page",
    ]


def test_segment_page_with_campaign_tags_is_also_a_click(driver):
    campaign = {"name": "fall", "source": "google", "medium": "cpc", "content": "banner"}
    rows, _ = driver.decode_records(
        build_segment_record("page", properties={"url": LANDING_URL}),
        build_segment_record("page", context={"campaign": campaign}),
        build_segment_record("track", event="Scrolled", context={"campaign": campaign}),
    )
    assert get_attributes(rows)[3:] == [
        {"type": "ad_click", "ad": "Spring sale!", "campaign": "Spring sale!", "channel": "email"}
        | {"landing_page": "/spring"},
        {"type": "ad_click", "ad": "banner", "campaign": "fall", "channel": "cpc"},
    ]
    assert rows[0].event_key != rows[3].event_key


def test_segment_order_gives_one_purchase_per_product(driver):
    products = [
        {"product_id": 'a"],{', "price": 19.99, "quantity": 3},
        {"sku": "b", "price": "5"},
        {"sku": "b", "price": 0.5, "quantity": 1.5},
    ]
    order = {"order_id": "o", "revenue": 70, "currency": "eur"}
    rows, rejected = driver.decode_records(
        build_segment_record("track", event="Order Completed", properties=order | {"products": products}),
        build_segment_record("track", event="order completed", properties=order | {"products": []}),
    )
    purchases = [row for row in rows if row.attributes["type"] == "purchase"]
    assert [(row.attributes["product"], row.amount, row.attributes["currency"]) for row in purchases] == [
        ('a"],{', 59_970_000, "EUR"),
        ("b", 5_000_000, "EUR"),
        ("b", 750_000, "EUR"),
        ("(none)", 70_000_000, "EUR"),
    ]
    assert len({row.event_key for row in purchases}) == len({row.order_key for row in purchases}) == 4
    assert not rejected


def test_segment_identify_links_ids(driver):
    rows, rejected = driver.decode_records(build_segment_record("identify", userId=7))
    assert ([(row.person, row.other, row.attributes) for row in rows], rejected) == ([("av", "u7", None)], {})


def test_segment_messages_share_a_topic_with_native_events(driver):
    native = json.dumps(build_state("lead", user_id=1, timestamp=TIMESTAMP)).encode()
    records = [
        build_segment_record("track"),
        native,
        build_segment_record("identify"),
        b"{",
        build_segment_record("track", event="a"),
    ]
    decoded = Decoder(Rules()).decode_json(StringArray.from_bytes(records), np.full(5, driver.now_us))
    assert (decoded.record_count, len(decoded.events), decoded.filtered) == (5, 2, 1)
    assert [rejection.index for rejection in decoded.rejected] == [0, 3]
    assert decoded.rejected[0].reason == "event is missing (for the event 'state')"
    assert (decoded.times_us < driver.now_us).tolist() == [False, True, False, False, True]


def test_mark_segment_marks_only_non_empty_objects():
    marked = mark_segment(StringArray.from_strings([' {\n "a":1}', "{}", 'x"a":1}', ""])).to_list()
    assert marked == ['{"$mapping":"segment","a":1}', "{}", 'x"a":1}', ""]


def build_posthog_record(event, distinct_id, **properties):
    return {
        "uuid": event,
        "event": event,
        "distinct_id": distinct_id,
        "timestamp": TIMESTAMP,
        "properties": properties,
    }


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_posthog_distinguishes_visitors_from_users(driver, write_file, encode):
    records = [
        build_posthog_record(
            "$pageview", "v", **{"$is_identified": False, "$current_url": LANDING_URL, "$browser": "Firefox"}
        ),
        build_posthog_record("old visitor", "v", **{"$device_id": "v", "utm_source": "news"}),
        build_posthog_record("old user", "7", **{"$device_id": "v", "$user_id": "7"}),
        build_posthog_record("server", "7"),
        build_posthog_record("$identify", "7", **{"$anon_distinct_id": "v", "$is_identified": True}),
        build_posthog_record("$set", "7"),
    ]
    lines = (json.dumps(record | {"properties": encode(record["properties"])}) for record in records)
    rows, rejected = driver.read_source(write_file("\n".join(lines), "export.jsonl"), by="browser")
    assert [
        (row.person, row.attributes.get("state") or row.attributes["ad"]) for row in rows if not row.other
    ] == [
        ("av", "$pageview"),
        ("av", "old visitor"),
        ("u7", "old user"),
        ("a7", "server"),
        ("av", "Spring sale!"),
    ]
    assert {(row.person, row.other) for row in rows} >= {("av", "u7"), ("a7", "u7")}
    assert (get_attributes(rows)[0]["browser"], rejected) == ("Firefox", [])


@pytest.mark.parametrize("file_format", ["ndjson", "parquet"])
def test_ga4_reads_parameters_and_items(driver, tmp_path, file_format):
    def build_record(name, parameters, **extra_fields):
        event_params = [
            {"key": key, "value": {"string_value": None, "int_value": None, value_type: value}}
            for (key, value_type), value in parameters.items()
        ]
        common = {
            "event_timestamp": "1740823200000000",
            "user_pseudo_id": "12.34",
            "device": {"category": "tv"},
        }
        return common | {"event_name": name, "event_params": event_params, "items": []} | extra_fields

    items = [
        {"item_id": "(not set)", "item_name": "Hat", "price": 4.5, "quantity": "2", "item_revenue": None},
        {"item_id": "s1", "item_name": "Sock", "price": 9.0, "quantity": "1", "item_revenue": 8.0},
    ]
    records = [
        build_record(
            "page_view", {("tier", "int_value"): "2", ("page_location", "string_value"): LANDING_URL}
        ),
        build_record(
            "purchase", {("currency", "string_value"): "USD"}, items=items, ecommerce={"transaction_id": "t"}
        ),
    ]
    getattr(pl.DataFrame(records), f"write_{file_format}")(tmp_path / file_format)
    mapping = {"preset": "ga4", "pages": {"/spring": "session"}}
    rows, rejected = driver.read_source(tmp_path / file_format, by="tier,device.category", mapping=mapping)
    assert get_attributes(rows)[0] == build_state("session", tier="2", **{"device.category": "tv"})
    assert [(row.attributes["type"], row.attributes.get("product"), row.amount) for row in rows[1:]] == [
        ("signup_state", "Hat", 0),
        ("ad_click", None, 0),
        ("purchase", "Hat", 9_000_000),
        ("purchase", "s1", 8_000_000),
    ]
    assert (rows[-1].attributes["currency"], rows[0].time.isoformat()[:13], rejected) == (
        "USD",
        "2025-03-01T10",
        [],
    )


def build_snowplow_line(event, extra_fields):
    # Column indexes in Snowplow's enriched format: event, event_id, domain_userid and derived_tstamp.
    fields = {5: event, 6: event, 15: "v", 124: "2025-03-01 10:00:00.000"} | extra_fields
    return "\t".join(fields.get(position, "") for position in range(131)).encode()


def test_snowplow_lines_are_read_from_files_and_topics_in_utc(driver, write_file):
    lines = [
        build_snowplow_line(
            "page_view", {29: "https://shop.test/", 30: '"Best" hats', 47: "cpc", 51: "fall"}
        ),
        build_snowplow_line("page_ping", {}),
        build_snowplow_line("struct", {54: "subscribe"}),
        build_snowplow_line("unstruct", {126: "sign_up", 58: '{"data": {"data": {"plan": "pro"}}}'}),
        build_snowplow_line("transaction_item", {67: "o", 68: "hat", 71: "4.50", 72: "2", 112: "GBP"}),
        b"cut\toff",
    ]
    settings = {"zone": "Asia/Tokyo", "by": "plan"}
    rows, rejected = driver.read_source(write_file(b"\n".join(lines), "part-0000"), **settings)
    assert get_attributes(rows) == [
        *(build_state("page_view"), build_state("subscribe"), build_state("sign_up", plan="pro")),
        {"type": "ad_click", "ad": "fall", "campaign": "fall", "channel": "cpc", "landing_page": "/"},
        {"type": "purchase", "product": "hat", "currency": "GBP"},
    ]
    assert (rows[-1].amount, rows[0].time.hour) == (9_000_000, 10)
    assert driver.decode_records(*lines, mapping={"preset": "snowplow"}, **settings) == (
        rows,
        {5: rejected[0].reason},
    )
