"""How amounts, dates, text and invalid optional fields are read, from files and from topics alike."""

import asyncio
import csv
import io
import json
from dataclasses import asdict
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

import stream
from stream.broker import open_broker
from stream.client.status import read_status
from stream.config.rules import Rules
from stream.errors import InputError
from stream.events.models import MODELS
from stream.events.readers import conventions, dataframe
from stream.events.readers.event_reader import read_events, read_records
from stream.events.readers.topic_sample import list_unobserved_paths
from tests.support.polling import wait_until
from tests.support.threaded_server import ThreadedServer

EVENT = {"user_id": "ana", "timestamp": "2025-01-06T10:00:00Z"}
PURCHASE = EVENT | {"type": "purchase", "product": "pen"}
NFC, NFD = "t\xe9l", "te\u0301l"


def format_csv(records, separator=","):
    file = io.StringIO()
    writer = csv.DictWriter(
        file, list({key: None for record in records for key in record}), delimiter=separator
    )
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


def format_json_lines(records):
    return "\n".join(map(json.dumps, records))


def list_amounts(rows):
    return [Decimal(row.amount) / 10**6 for row in rows]


def list_field_errors(driver, source, **settings):
    chunks = read_events(source, Rules(**settings), now_us=driver.now_us)
    return [error for chunk in chunks for error in chunk.list_field_errors()]


def count_segments(report):
    segments = report.funnels[0].segments
    return {
        next(iter(segment.values.values())): [step.reached for step in segment.steps] for segment in segments
    }


@pytest.fixture(params=["topic", "csv", "jsonl", "send"])
def read_rows(request, driver, write_file):
    """Return a function that decodes records through one kind of source, none of which may be rejected."""

    def read_rows(records, **settings):
        if request.param == "topic":
            rows, rejected = driver.decode_records(*records, **settings)
        elif request.param == "csv":
            rows, rejected = driver.read_source(write_file(format_csv(records)), **settings)
        elif request.param == "jsonl":
            rows, rejected = driver.read_source(write_file(format_json_lines(records), "e.jsonl"), **settings)
        else:
            [chunk] = read_records(write_file(format_csv(records)), Rules(**settings), now_us=driver.now_us)
            rows, rejected = driver.decode_records(*chunk.records.to_bytes(), **settings)
        assert not rejected
        return rows

    return read_rows


AMOUNTS = [
    ("$1,299.00", "1299", "USD"),
    ("$1,299", "1299", "USD"),
    ("(5.00)", "-5", None),
    ("($5.00)", "-5", "USD"),
    ("-$5", "-5", "USD"),
    ("5-", "-5", None),
    ("\u22125.00", "-5", None),
    ("19.99 USD", "19.99", "USD"),
    ("$5 CAD", "5", "CAD"),
    ("€5", "5", "EUR"),
    ("5,- €", "5", "EUR"),
    ("1\u202f299,00\xa0€", "1299", "EUR"),
    ("CHF 1'299.50", "1299.5", "CHF"),
    ("R$ 1.234,56", "1234.56", "BRL"),
    ("Rs.1,23,456", "123456", None),
    ("1.234.567", "1234567", None),
    ("12,5 zł", "12.5", "PLN"),
    ("$ -", "0", "USD"),
    ("'-10.00", "-10", None),
    ('="3.50"', "3.5", None),
    ("US $5.00", "5", "USD"),
]


def test_formatted_amounts_are_parsed_with_their_currency(read_rows):
    rows = read_rows([PURCHASE | {"value": text} for text, _, _ in AMOUNTS])
    actual = [
        (amount, row.attributes.get("currency")) for amount, row in zip(list_amounts(rows), rows, strict=True)
    ]
    assert actual == [(Decimal(amount), currency) for _, amount, currency in AMOUNTS]


def test_models_parse_formatted_amounts():
    for text, amount, currency in AMOUNTS:
        event = MODELS["purchase"].model_validate(PURCHASE | {"value": text})
        assert (event.value, event.currency) == (Decimal(amount), currency)


def test_currency_field_has_priority_over_the_symbol(read_rows):
    [row] = read_rows([PURCHASE | {"value": "$5", "currency": "cad"}])
    assert row.attributes["currency"] == "CAD"


@pytest.mark.parametrize("chunk_rows", [1, 2, 100])
@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["2.400", "3.000", "7", "19,99"], ["2400", "3000", "7", "19.99"]),
        (["19,99", "7", "2.400", "1,250"], ["19.99", "7", "2400", "1.25"]),
        (["1,299", "7", "2.400", "25.00"], ["1299", "7", "2.4", "25"]),
        (["2.400", "19,99", "7", "19.99"], ["0", "19.99", "7", "19.99"]),
        (["2.400", "1,299"], ["2.4", "0"]),
    ],
)
def test_decimal_mark_is_independent_of_chunk_boundaries(driver, monkeypatch, chunk_rows, texts, expected):
    monkeypatch.setattr(dataframe, "CHUNK_ROWS", chunk_rows)
    frame = pl.DataFrame([PURCHASE | {"value": text} for text in texts])
    assert list_amounts(driver.read_source(frame)[0]) == list(map(Decimal, expected))
    assert ["ambiguous" in error.example for error in list_field_errors(driver, frame)] == [True] * (
        "0" in expected
    )


@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_evidence_after_the_lookahead_limit_is_ignored(driver, monkeypatch, chunk_rows):
    monkeypatch.setattr(dataframe, "CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(conventions, "MAX_LOOKAHEAD_RECORDS", 2)
    frame = pl.DataFrame([PURCHASE | {"value": text} for text in ("1,299", "7", "2.50")])
    assert list_amounts(driver.read_source(frame)[0]) == [0, 7, 2.5]


def test_three_decimals_are_ambiguous_between_semicolons(driver, write_file):
    [error] = list_field_errors(driver, write_file(format_csv([PURCHASE | {"value": "2.400"}], ";")))
    assert "line 2: value '2.400' is ambiguous" in error.example


def test_decimal_mark_setting_decides_ambiguous_amounts(read_rows):
    assert list_amounts(read_rows([PURCHASE | {"value": "2.400"}], mapping={"decimal_mark": ","})) == [2400]


def test_send_publishes_json_amounts_under_the_file_convention(driver, write_file):
    path = write_file(format_json_lines(PURCHASE | {"value": text} for text in ("2.400", "1,5 €")), "e.jsonl")
    [chunk] = read_records(path, Rules(), now_us=driver.now_us)
    assert driver.decode_records(*chunk.records.to_bytes())[0] == driver.read_source(path)[0]


def test_factors_apply_to_formatted_amounts(read_rows, driver, write_file):
    mapping = {"fields": {"value": {"field": "price", "times": "qty"}}}
    records = [PURCHASE | {"price": price, "qty": 3} for price in ("$4.50", "4.5", "1.125")]
    assert list_amounts(read_rows(records, mapping=mapping)) == [13.5, 13.5, 3.375]
    path = write_file(format_csv([PURCHASE | {"price": price, "qty": 2} for price in ("2.400", "1,5")]))
    assert list_amounts(driver.read_source(path, mapping=mapping)[0]) == [4800, 3]


@pytest.mark.parametrize("factor", [0.01, "1e-2"])
def test_factor_can_be_a_constant(read_rows, factor):
    mapping = {"fields": {"value": {"field": "amount", "times": factor}}}
    assert list_amounts(read_rows([PURCHASE | {"amount": 1089}], mapping=mapping)) == [Decimal("10.89")]


@pytest.mark.parametrize(("factor", "expected"), [(1.075, "11.2875"), ("1e-2", "0.105")])
def test_constant_factor_is_independent_of_the_decimal_mark(read_rows, factor, expected):
    mapping = {"fields": {"value": {"field": "net", "times": factor}}}
    assert list_amounts(read_rows([PURCHASE | {"net": "10,50"}], mapping=mapping)) == [Decimal(expected)]


def test_value_falls_back_to_its_aliases(read_rows):
    members = [{"value": 1, "revenue": 9}, {"revenue": "$2"}, {"amount": 3}, {"price": 2, "quantity": 2}]
    assert list_amounts(read_rows([PURCHASE | extra for extra in members])) == [1, 2, 3, 4]


def test_price_is_multiplied_by_qty(read_rows):
    assert list_amounts(read_rows([PURCHASE | {"price": "$2.50", "qty": 2}])) == [5]


@pytest.mark.parametrize(
    "columns",
    [
        {"Order Total": 8},
        {"order_total": 8, "price": 3},
        {"order_id": 1, "order_total": 65, "line_total": 8},
        {"order_id": 1, "order_total": 65, "price": 4, "quantity": 2},
        {"UnitPrice": 4, "Qty": 2},
        {"Lineitem price": "4,00", "Lineitem quantity": 2},
    ],
)
def test_file_value_column_is_inferred(driver, write_file, columns):
    assert list_amounts(driver.read_source(write_file(format_csv([PURCHASE | columns])))[0]) == [8]


def format_order_lines(column, amounts_by_order):
    return format_csv(
        [
            PURCHASE | {"order_id": order, "product": f"item {line}", column: amount}
            for order, amounts in enumerate(amounts_by_order)
            for line, amount in enumerate(amounts)
        ]
    )


@pytest.mark.parametrize(
    ("column", "amounts"), [("Order Total", [[65, 65], [9]]), ("total", [[65, 65], [9, 9, 9], [7, 7]])]
)
def test_order_total_repeated_in_each_line_is_an_error(driver, write_file, column, amounts):
    with pytest.raises(InputError, match=f"'{column}' is the same in every line of an order, such as '0'"):
        driver.read_source(write_file(format_order_lines(column, amounts)))


@pytest.mark.parametrize(
    ("column", "amounts"),
    [("order_total", [[65], [9]]), ("total", [[5, 5], [5, 5], [5, 5]]), ("total", [[1, 1], [2, 2], [3, 4]])],
    ids=["one_line_each", "flat_price", "line_totals"],
)
def test_totals_that_can_belong_to_lines_are_read(driver, write_file, column, amounts):
    events = driver.read_source(write_file(format_order_lines(column, amounts)))[0]
    assert list_amounts(events) == [amount for order in amounts for amount in order]


def test_missing_or_invalid_value_is_not_replaced_by_another_column(read_rows):
    assert list_amounts(read_rows([PURCHASE | {"value": "oops", "revenue": 25}])) == [0]
    records = [PURCHASE | {"paid": paid, "total": 65} for paid in (65, "")]
    assert list_amounts(read_rows(records, mapping={"fields": {"value": "paid"}})) == [65, 0]


def test_placeholder_currency_is_missing(read_rows):
    records = [PURCHASE | {"value": "€5", "currency": text} for text in ("NULL", "\\N", "n/a")]
    assert [row.attributes["currency"] for row in read_rows(records)] == ["EUR"] * 3
    assert MODELS["purchase"].model_validate(records[0]).currency == "EUR"


def test_missing_product_and_ad_take_defaults(read_rows):
    clicks = [{"campaign": "spring", "channel": "social"}, {"channel": "social"}, {}]
    records = [
        EVENT | {"event": "purchase", "value": 25},
        *(EVENT | {"event": "ad_click"} | c for c in clicks),
    ]
    purchase, *rows = read_rows(records)
    assert (purchase.attributes["product"], purchase.amount) == ("(none)", 25_000_000)
    assert [row.attributes["ad"] for row in rows] == ["spring", "social", "(unnamed)"]


def test_invalid_refund_value_is_not_a_full_refund(read_rows):
    assert read_rows([PURCHASE | {"value": "oops", "is_refund": True, "order_id": 1}]) == []


TIMESTAMPS = [
    "Mon, 06 Jan 2025 10:00:00 GMT",
    "06-JAN-25 10.00.00.000000 AM",
    "06JAN2025:10:00:00",
    "6.1.2025 10.00 Uhr",
    "Jan 6, 2025 @ 10:00:00.000",
    "Mon Jan 06 2025 11:00:00 GMT+0100 (Central European Standard Time)",
    "Mon Jan  6 10:00:00 UTC 2025",
    "2025-01-06 02:00:00 PST",
    "2025-01-06 10:00:00 +0000 UTC",
    "2025-01-06 11:00 Europe/Paris",
    "2025-01-06T11:00:00+01:00[Europe/Paris]",
    "Jan 6, 2025, 10:00\u202fAM",
    "January 6th, 2025 at 10 a.m.",
    "06-Jan-25 10:00",
    "06/Jan/2025:10:00:00 +0000",
    "06.01.2025 10:00",
    "2025年1月6日 10:00",
    "20250106100000",
    "1736157600000000000",
    "/Date(1736157600000)/",
]


def test_common_date_formats_are_parsed(read_rows):
    records = [PURCHASE | {"timestamp": text} for text in TIMESTAMPS]
    assert [row.time for row in read_rows(records)] == [datetime(2025, 1, 6, 10, tzinfo=UTC)] * len(records)


def test_ambiguous_timestamps_are_named(driver):
    records = [PURCHASE | {"timestamp": text} for text in ("01/02/2025", "2025-01-06 18:00 CST")]
    assert ["is ambiguous" in reason for reason in driver.decode_records(*records)[1].values()] == [
        True,
        True,
    ]
    [row], _ = driver.decode_records(records[1], zone="Asia/Shanghai")
    assert row.time.hour == 10


def test_date_order_is_decided_by_a_later_chunk(driver, monkeypatch):
    monkeypatch.setattr(dataframe, "CHUNK_ROWS", 1)
    frame = pl.DataFrame([PURCHASE | {"timestamp": text} for text in ("1/2/25", "13/2/25")])
    assert [row.time.month for row in driver.read_source(frame)[0]] == [2, 2]
    with pytest.raises(InputError, match="row 1: cannot determine whether dates such as '1/2/25'"):
        driver.read_source(frame.head(1))


def test_invalid_optional_fields_are_reported_and_change_no_total(write_file):
    records = [
        EVENT | {"type": "ad_click", "ad": "x", "cost": "NaN", "plan": {"a": 1}},
        EVENT | {"type": "ad_click", "user_id": "bo", "cost": "free", "plan": "x" * 5000, "event_id": True},
        PURCHASE | {"timestamp": "2025-01-06T11:00:00Z"},
    ]
    path, warnings = write_file(format_json_lines(records), "events.jsonl"), []
    report = stream.report(path, steps="ad_click,purchase", by="plan", on_warning=warnings.append)
    assert count_segments(report) == {"(none)": [2, 1]}
    assert [(error.field, error.count) for error in report.field_errors] == [
        ("cost", 2),
        ("event_id", 1),
        ("plan", 2),
    ]
    assert "cost in 2 event(s)" in warnings[0]
    assert "line 1: cost 'NaN' is not an amount" in warnings[0]


@pytest.mark.integration
def test_server_reports_field_errors_and_stores_only_masked_examples(tmp_path):
    with ThreadedServer(tmp_path / "data") as server:
        response = server.client.post(
            "api/events", json=[PURCHASE | {"value": "ana@x.io 12"}, PURCHASE]
        ).json()
        [error] = response["field_errors"]
        assert (response["accepted"], error["field"], error["count"]) == (2, "value", 1)
        assert "'ana@x.io 12'" in error["example"]

        def assert_error_is_stored():
            stored_errors = server.client.get("api/report").json().get("field_errors")
            assert stored_errors == [
                error | {"example": error["example"].replace("ana@x.io 12", "xxx@x.xx 99")}
            ]
            status = asyncio.run(read_status(open_broker(server.context.settings)))
            assert list(map(asdict, status.field_errors)) == stored_errors

        wait_until(assert_error_is_stored)


@pytest.mark.parametrize("mapping", [{}, {"properties": "<name>"}])
def test_list_is_one_segment_and_matches_a_filter_by_element(write_file, mapping):
    flags = {"ana": ["beta", "dark"], "bo": "beta", "cy": ["dark"], "di": []}
    records = [EVENT | {"user_id": user, "state": "a", "flags": value} for user, value in flags.items()]
    mapping = mapping and mapping | {"user": "user_id", "time": "timestamp", "event": "state"}
    path = write_file(format_json_lines(records), "events.jsonl")

    def list_segments(first_step):
        options = {"by": "flags", "mapping": mapping, "on_warning": lambda _: None}
        return set(count_segments(stream.report(path, steps=[first_step, "b"], **options)))

    assert list_segments("a") == {'["beta","dark"]', "beta", '["dark"]', "(none)"}
    assert list_segments({"name": "a", "where": {"flags": "beta"}}) == {'["beta","dark"]', "beta"}
    assert list_segments({"name": "a", "where": {"flags": {"not": "dark"}}}) == {"beta", "(none)"}


@pytest.mark.parametrize("setting", [NFC, NFD])
def test_text_is_compared_in_nfc(write_file, setting):
    records = [EVENT | {"user_id": text, "state": text, "device": text} for text in (NFC, NFD)]
    steps = [{"name": setting, "where": {"device": setting}}, "b"]
    report = stream.report(
        write_file(format_csv(records)), steps=steps, by="device", on_warning=lambda _: None
    )
    assert count_segments(report) == {NFC: [2, 0]}


@pytest.mark.parametrize("mapping", [{}, {"event": "state"}])
def test_properties_beyond_the_column_masks_are_validated(read_rows, mapping):
    names = [f"p{index:02}" for index in range(49)]
    steps = [{"name": "a", "where": dict.fromkeys(names[33:], "x")}, "b"]
    settings = {
        "by": names[:16],
        "traits": names[16:32],
        "attribute_by": names[32],
        "funnels": [{"steps": steps}],
    }
    record = (
        EVENT | {"state": "a"} | {name: f" {name} " for name in names} | {"p47": "x" * 5000, "p48": "TRUE"}
    )
    [row] = read_rows([record], mapping=mapping, **settings)
    assert [row.attributes.get(name) or None for name in ("state", *names)] == [
        "a",
        *names[:47],
        None,
        "true",
    ]


def test_factor_applies_to_a_property_beyond_the_column_masks(driver):
    names = [f"p{index:02}" for index in range(48)]
    steps = [{"name": "a", "where": dict.fromkeys(names[32:], "x")}, "b"]
    settings = {"by": names[:16], "traits": names[16:32], "funnels": [{"steps": steps}]}
    mapping = {"fields": {"p47": {"field": "price", "times": 2}}}
    [row], _ = driver.decode_records(EVENT | {"state": "a", "price": "1.125"}, mapping=mapping, **settings)
    assert Decimal(row.attributes["p47"]) == Decimal("2.25")


@pytest.mark.parametrize("name", ["type", "state"])
def test_property_named_as_a_remapped_field_is_the_source_column(write_file, name):
    rows = [(1, "cart", "gift"), (2, "cart", ""), (1, "paid", "gift")]
    records = [EVENT | {"user_id": user, "action": action, name: value} for user, action, value in rows]
    report = stream.report(write_file(format_csv(records)), steps="cart,paid", by=name, event="action")
    assert count_segments(report) == {"gift": [1, 1], "(none)": [1, 0]}


@pytest.mark.parametrize(
    "mapping",
    [
        {"fields": {"value": {"field": "price", "times": "qty"}}},
        {"fields": {"value": {"field": "price", "where": {"qty": 1}}}},
        {"fields": {"value": "qty"}},
        {"where": {"qty": 1}},
    ],
)
def test_mapping_that_names_an_absent_column_is_an_error(driver, write_file, mapping):
    records = [PURCHASE | {"price": 4, "quantity": 3}]
    for path in (write_file(format_csv(records)), write_file(format_json_lines(records), "events.jsonl")):
        with pytest.raises(InputError, match="no column 'qty'"):
            driver.read_source(path, mapping=mapping)
    [message] = list_unobserved_paths(
        {"orders": [format_json_lines(records).encode()]}, Rules(mapping=mapping)
    )
    assert "no column 'qty'" in message


def test_inferred_json_keys_are_not_required(driver, write_file):
    record = {"anonymousId": "x", "timestamp": 1, "event": "a"}
    [row], _ = driver.read_source(write_file(format_json_lines([record]), "events.jsonl"))
    assert row.person == "ax"
