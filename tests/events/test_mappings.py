import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream.columnar.string_array import StringArray
from stream.config.loader import load_settings
from stream.config.rules import Rules
from stream.errors import InputError, SettingError
from stream.events.decode import Decoder
from stream.events.field_table import MAX_ARRAY_ITEMS
from stream.events.readers.event_reader import read_records
from stream.events.validation.pipeline import ValidationPipeline

TIMESTAMP = "2025-03-01T10:00:00Z"
BASE_RECORD = {"user_id": 1, "timestamp": TIMESTAMP}


def get_attribute_values(rows, field="state"):
    return [row.attributes.get(field) for row in rows if row.attributes]


def evaluate_value(driver, value, *records):
    """Return the result of the mapping expression `value` for each of `records`."""
    records = [BASE_RECORD | {"event": "e"} | record for record in records]
    rows, rejected = driver.decode_records(*records, by="x", mapping={"fields": {"x": value}})
    assert not rejected
    return get_attribute_values(rows, "x")


@pytest.mark.parametrize(
    ("value", "record", "expected"),
    [
        ("a.b.c", {"a": {"z": [{"b": 1}], "b": {"c": 'q"é'}, "c": 2}, "c": 3}, 'q"é'),
        ("a.b", {"a.b": "flat"}, "flat"),
        ("a.b", {"a": '{"b": "in text"}'}, "in text"),
        ("a.b", {"a": [{"b": 1}], "b": 2}, None),
        (["a", "b", "c"], {"a": None, "b": " ", "c": "third"}, "third"),
        (["a", {"constant": "other"}], {}, "other"),
        ("a[1].b", {"a": [{"b": '\\"}'}, {"b": "\n2"}]}, "2"),
        (
            "a[k=plan].v.s",
            {"a": [{"k": "x"}, {"k": "plan", "v": {"s": 1}}, {"k": "plan", "v": {"s": 2}}]},
            "1",
        ),
        ("a[k=plan].v", {"a": "no list"}, None),
        ({"field": "a", "table": {"M": "mobile", "*": "star"}}, {"a": " m "}, "mobile"),
        ({"field": "a", "table": {"M": "mobile", "*": "star"}}, {"a": "tv"}, "tv"),
        ({"field": "a", "table": {"n/a": ""}}, {"a": "N/A"}, None),
        ({"field": "a", "patterns": {"*": "any", "ab*": "long", "a*": "short"}}, {"a": "abc"}, "long"),
        ({"field": "a", "patterns": {"b*": "b"}}, {"a": "abc"}, None),
        ({"field": "a", "where": {"b": True}}, {"a": "x", "b": False}, None),
        ({"field": "a", "times": "b"}, {"a": "0.1", "b": 30}, "3"),
    ],
)
def test_value_expression_is_evaluated(driver, value, record, expected):
    assert evaluate_value(driver, value, record) == [expected]


@given(st.text("ab*", min_size=1, max_size=6), st.lists(st.text("abB", min_size=1, max_size=6), min_size=1))
def test_patterns_agree_with_fnmatch(driver, pattern, texts):
    results = evaluate_value(
        driver, {"field": "a", "patterns": {pattern: "y"}}, *({"a": text} for text in texts)
    )
    assert results == ["y" if fnmatchcase(text.lower(), pattern) else None for text in texts]


@given(st.lists(st.text("aZz@[`{é", min_size=1, max_size=20), min_size=1))
def test_table_lookup_ignores_only_ascii_letter_case(driver, texts):
    table = {text.lower(): str(number) for number, text in enumerate(texts[::2])}
    results = evaluate_value(driver, {"field": "a", "table": table}, *({"a": text} for text in texts))
    assert results == [table.get(text.lower(), text) for text in texts]


def test_url_parts_agree_with_urllib(driver):
    urls = [
        *(
            "https://a.test",
            "https://a.test/?q=1",
            "https://a.test?q=/x",
            "//a.test/b/c/#d?q=1",
            "/caf%C3%A9+",
        ),
        *("/a?qq=1&q=b+c%26%zz%4&r=2", "/a?q", "/a?r=1#q=2", "b/c?r=http://a.test/d&q=1#e"),
    ]
    records, parts = [{"a": url} for url in urls], list(map(urlsplit, urls))
    paths = [unquote(part.path).rstrip("/") or "/" for part in parts]
    assert evaluate_value(driver, {"field": "a", "url_part": "path"}, *records) == paths
    queries = [
        dict(parse_qsl(part.fragment.split("?")[-1]) + parse_qsl(part.query)).get("q") for part in parts
    ]
    assert evaluate_value(driver, {"field": "a", "url_part": "?q"}, *records) == queries


def test_filtered_records_are_counted_and_not_validated(driver):
    mapping = {"where": {"env": ["prod", ""]}, "unless": {"email": "*@shop.test", "bot": True}}
    overrides = [
        {},
        {"env": "PROD"},
        {"env": "dev", "timestamp": "bad"},
        {"email": "a@shop.test"},
        {"bot": True},
    ]
    records = StringArray.from_strings(
        json.dumps(BASE_RECORD | {"event": "e"} | override) for override in overrides
    )
    decoded = Decoder(Rules(mapping=mapping)).decode_json(records, np.full(5, driver.now_us))
    assert (decoded.record_count, len(decoded.events), decoded.filtered, decoded.rejected) == (5, 2, 3, [])


def test_pages_that_match_no_pattern_are_filtered(driver):
    urls = ["https://a.test/", "/Pricing/?plan=1", "/about", "/item/7/buy"]
    pages = {"/": "session", "/pricing/": "lead", "/item/*/buy": "complete"}
    rows, rejected = driver.decode_records(
        *(BASE_RECORD | {"to": url} for url in urls), mapping={"url": "to", "pages": pages}
    )
    assert (get_attribute_values(rows), rejected) == (["session", "lead", "complete"], {})


def test_step_times_give_one_event_per_column_and_reject_only_the_invalid_one(driver, write_file):
    path = write_file(
        "user_id,event_id,Seen,Paid\n1,a,2025-03-01,2025-03-02\n2,b,2025-03-01,\n3,c,2025-03-01,soon\n"
    )
    rows, rejected = driver.read_source(path, mapping={"step_times": {"visit": "seen", "pay": "paid"}})
    assert [(row.person, row.attributes["state"], row.time.day) for row in rows] == [
        *((person, "visit", 1) for person in ("u1", "u2", "u3")),
        ("u1", "pay", 2),
    ]
    assert len({row.event_key for row in rows}) == 4
    assert [(record.origin[-6:], record.reason[:25]) for record in rejected] == [
        ("line 4", "paid 'soon' is not a time")
    ]


def test_misspelled_table_column_raises_input_error(driver, write_file):
    with pytest.raises(InputError, match=r"no column 'payed' \(named in the mapping\).*did you mean 'paid'"):
        driver.read_source(
            write_file("user_id,paid\n1,2025-03-01\n"), mapping={"step_times": {"pay": "payed"}}
        )


def test_oversized_list_is_rejected_and_invalid_factor_clears_the_amount(driver):
    fields = {
        "type": {"constant": "purchase"},
        "product": "a[].p",
        "value": {"field": "a[].v", "times": "a[].n"},
    }
    lists = [[{"p": 1}] * (MAX_ARRAY_ITEMS + 1), [{"p": 2, "v": 1, "n": "two"}], [{"p": 3}, "stray"]]
    rows, rejected = driver.decode_records(
        *(BASE_RECORD | {"a": items} for items in lists), mapping={"fields": fields}
    )
    assert get_attribute_values(rows, "product") == ["2", "3"]
    assert "more than 10,000 items" in rejected[0]
    assert rows[0].amount == 0


def test_mapping_is_selected_by_topic_or_file_name(driver, write_file):
    mappings = [{"sources": ["signups", "*.tsv"], "fields": {"event": {"constant": "lead"}}}]
    decoder, record = Decoder(Rules(mappings=mappings)), json.dumps(BASE_RECORD | {"event": "native"})
    for topic, state in (("signups", "lead"), ("shop.signups", "lead"), ("old-signups", "native")):
        decoded = decoder.decode_json(StringArray.from_strings([record]), np.full(1, driver.now_us), topic)
        assert get_attribute_values(driver.unpack_events(decoded.events, Rules())) == [state]
    files = [
        write_file(f"user_id\ttimestamp\tevent\n1\t{TIMESTAMP}\tnative\n", name)
        for name in ("a.tsv", "a.txt")
    ]
    assert get_attribute_values(driver.read_source(files, mappings=mappings)[0]) == ["lead", "native"]


def test_schema_registry_prefix_is_skipped(driver):
    rows, rejected = driver.decode_records(
        b"\0\0\0\0{" + json.dumps(BASE_RECORD | {"event": "e"}).encode(), b"\0\0\0\0\1\2a"
    )
    assert (get_attribute_values(rows), rejected) == (["e"], {1: "the record is not a JSON object"})


@pytest.mark.parametrize("invalid_value", [{"path": "/"}, "x" * 5000])
def test_invalid_property_is_missing(driver, invalid_value):
    record = BASE_RECORD | {"event": "e", "landing_page": invalid_value, "plan": invalid_value}
    assert driver.decode_records(record, traits="plan")[0][0].attributes == {
        "type": "signup_state",
        "state": "e",
    }
    assert driver.decode_records(record, by="landing_page") == driver.decode_records(record)


def read_native_records(driver, source, **settings):
    chunks = read_records(source, Rules(**settings), now_us=driver.now_us)
    return [record for chunk in chunks for record in chunk.records.to_bytes()]


@pytest.mark.parametrize("file_format", ["ndjson", "parquet"])
def test_native_records_are_not_mapped_again(driver, tmp_path, file_format):
    order = {"who": {"id": 1}, "at": "01/03/2025", "kind": "order", "channel": "api", "os": {"name": "x"}}
    getattr(pl.DataFrame([order | {"lines": [{"sku": "a", "sum": 2}] * 2}]), f"write_{file_format}")(
        tmp_path / file_format
    )
    purchase_fields = {"type": {"constant": "purchase"}, "product": "lines[].sku", "value": "lines[].sum"}
    mapping = {
        **{"user": "who.id", "time": "at", "time_format": "%d/%m/%Y", "where": {"kind": "order"}},
        "fields": {
            "system": "os.name",
            "channel": {"constant": ""},
        },
        "events": {"paid": {"fields": {"event": "kind"}}, "bought": {"fields": purchase_fields}},
    }
    expected, _ = driver.read_source(tmp_path / file_format, mapping=mapping, by="system")
    assert [(row.amount, row.attributes["system"]) for row in expected] == [(0, "x"), *[(2_000_000, "x")] * 2]
    assert driver.decode_records(
        *read_native_records(driver, tmp_path / file_format, mapping=mapping), mapping=mapping, by="system"
    ) == (
        expected,
        {},
    )


def test_keys_of_records_sent_from_a_table_match_segments_after_normalization(driver, write_file):
    path = write_file(f"user_id,timestamp,event,Device,Plan Name,État\n1,{TIMESTAMP},e,tv,pro,neuf\n")
    by = "device,plan_name,état"
    assert (
        driver.decode_records(*read_native_records(driver, path), by=by)[0]
        == driver.read_source(path, by=by)[0]
    )
    assert get_attribute_values(
        driver.decode_records(BASE_RECORD | {"event": "e", "Device": "tv"}, by=by)[0], "device"
    ) == [None]


def test_documented_examples_are_valid(write_file):
    examples = re.findall(
        r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/mappings.md").read_text(), re.S
    )
    assert examples
    for example in examples:
        rules = load_settings(write_file(example, "settings.yaml")).rules
        assert ValidationPipeline(rules, (*rules.mappings, rules.mapping)[0]).executor


def test_mappings_change_the_fingerprint_and_round_trip_through_json():
    rules = Rules(mappings=[{"sources": "a", "fields": {"x": ["a", {"field": "b", "table": {"c": "d"}}]}}])
    assert {Rules.model_validate_json(rules.model_dump_json())} == {rules}
    assert rules.compute_fingerprint() != Rules().compute_fingerprint()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mapping": {"step_time": {}}}, "no setting 'mapping.step_time'; did you mean 'step_times'"),
        (
            {"mapping": {"fields": {"x": ["a", {"constnt": 1}]}}},
            "x.field.1.constnt'; did you mean 'constant'",
        ),
        ({"funnels": [{"windw": "1d"}]}, "did you mean 'window'"),
        ({"pages": {}}, "belongs under `mapping`"),
        ({"mappings": [{"user": "a"}]}, "names its files or topics in `sources`"),
        ({"mapping": {"fields": {"x": "a[].b", "y": "c[].d"}}}, "only one list, not a and c"),
    ],
)
def test_invalid_mapping_raises_setting_error(settings, message):
    with pytest.raises(SettingError, match=message):
        load_settings(**settings)
