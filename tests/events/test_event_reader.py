import csv
import gzip
import io
import json
import os
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.config.rules import Rules
from stream.errors import InputError
from stream.events.readers import csv as csv_reader
from stream.events.readers import dataframe, format_detection, text_blocks
from stream.events.readers.event_reader import (
    DEFAULT_TOPICS,
    MAX_REJECTED_TEXT_BYTES,
    read_events,
    read_records,
)

HEADER = "user_id,timestamp,event\n"
PLAIN_CSV = HEADER + "7,2025-03-01 15:04:00,session\n8,2025-03-13 00:00:00,lead\n"
TYPED_FRAME = pl.DataFrame(
    {
        "who": [7.0, 7.0, 7.0, None, 8.0, None],
        "anonymous_id": [None, None, None, "v1", "v1", None],
        "at": [datetime(2025, 3, day, 10, 0, 0, 250_000) for day in (1, 1, 2, 3, 30, 5)],  # noqa: DTZ001
        "what": pl.Series(
            ["lead", "lead", "purchase", "ad_click", 'say "hi",\né', "x"], dtype=pl.Categorical
        ),
        "product": [None, None, "iPad", None, None, None],
        "ad": [None, None, None, "Ad\\1", None, None],
        "value": [None, None, Decimal("19.90"), None, None, None],
        "cost": [None, None, None, 1e-05, None, None],
        "paid": [True, True, False, None, True, True],
        "seats": [1.0, 1.0, 2.5, float("nan"), None, 3.0],
        "note": ["a", "b", None, "d", "e", "f"],
    }
)
SETTINGS = {
    "mapping": {"user": "who", "time": "at", "event": "what"},
    "by": "paid,seats",
    "zone": "Europe/Paris",
}
FORMATS = ["csv", "ndjson", "parquet", "csv.gz", "ndjson.gz", "parquet.gz"]


def write_frame(frame, file_format, write_file):
    buffer = io.BytesIO()
    getattr(frame, "write_" + file_format.removesuffix(".gz"))(buffer)
    return write_file(
        gzip.compress(buffer.getvalue()) if file_format.endswith(".gz") else buffer.getvalue(), "events"
    )


@pytest.fixture(params=["default chunks", "tiny chunks"])
def chunking(request, monkeypatch):
    if request.param == "tiny chunks":
        monkeypatch.setattr(format_detection, "_PREFIX_BYTES", 16)
        monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 7)
        monkeypatch.setattr(dataframe, "CHUNK_ROWS", 1)
        monkeypatch.setattr(csv_reader, "_MAX_CHUNK_ROWS", 1)


@pytest.fixture(scope="module")
def typed_rows(driver):
    return driver.read_source(TYPED_FRAME, **SETTINGS)[0]


def test_typed_columns_are_read_by_value(typed_rows):
    assert [(row.person, row.time.hour, row.amount) for row in typed_rows] == [
        *[("u7", 9, 0), ("u7", 9, 0), ("u7", 9, 19_900_000), ("av1", 9, 10)],
        *[("av1", 8, 0), ("u8", 8, 0)],
    ]
    assert typed_rows[0].attributes == {"type": "signup_state", "state": "lead", "paid": "true", "seats": "1"}


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_format_and_chunk_size_gives_the_same_events(
    driver, write_file, typed_rows, file_format, chunking
):
    rows, rejected = driver.read_source(write_frame(TYPED_FRAME, file_format, write_file), **SETTINGS)
    assert rows == typed_rows
    location = {"csv": "line 8", "ndjson": "line 6", "parquet": "row 6"}[file_format.removesuffix(".gz")]
    assert [record.origin.split(", ")[-1] for record in rejected] == [location]


def test_pandas_frames_give_the_same_events(driver, typed_rows):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(TYPED_FRAME.to_dict(as_series=False))
    assert driver.read_source(frame, **SETTINGS)[0] == typed_rows
    frame["at"] = frame["at"].dt.tz_localize("Europe/Paris")
    assert driver.read_source(frame.convert_dtypes().set_index("at"), **SETTINGS)[0] == typed_rows


@pytest.mark.parametrize("file_format", ["csv.gz", "parquet"])
def test_standard_input_can_be_a_pipe(driver, write_file, typed_rows, monkeypatch, file_format):
    reader, writer = os.pipe()
    os.write(writer, write_frame(TYPED_FRAME, file_format, write_file).read_bytes())
    os.close(writer)
    with open(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert driver.read_source("-", **SETTINGS)[0] == typed_rows


@pytest.mark.parametrize("file_format", FORMATS[:3])
@pytest.mark.parametrize("mapping", [SETTINGS["mapping"], {}])
def test_native_records_decode_to_the_same_events(driver, write_file, typed_rows, file_format, mapping):
    (chunk,) = read_records(
        write_frame(TYPED_FRAME, file_format, write_file), Rules(**SETTINGS), now_us=driver.now_us
    )
    assert driver.decode_records(*chunk.records.to_bytes(), **SETTINGS | {"mapping": mapping}) == (
        typed_rows,
        {},
    )
    assert chunk.keys.to_list() == ["7", "7", "7", "v1", "8"]
    topics = [DEFAULT_TOPICS[event_type] for event_type in chunk.types]
    assert topics == ["signup-states", "signup-states", "purchases", "ad-clicks", "signup-states"]
    assert (chunk.record_count, len(list(chunk.iter_rejected_records()))) == (6, 1)
    first_record = json.loads(chunk.records.to_bytes()[0])
    assert (first_record["timestamp"], first_record["note"]) == ("2025-03-01T09:00:00.250Z", "a")


@pytest.mark.parametrize("file_format", ["ndjson", "parquet"])
def test_nested_columns_are_retained_in_records_but_missing_as_segments(driver, write_file, file_format):
    path = write_frame(
        pl.DataFrame({"user_id": [1], "timestamp": [1], "event": ["a"], "geo": [{"x": [1]}]}),
        file_format,
        write_file,
    )
    (chunk,) = read_records(path, Rules(), now_us=driver.now_us)
    assert json.loads(chunk.records.to_bytes()[0])["geo"] == {"x": [1]}
    [row], _ = driver.read_source(path, by="geo")
    assert "geo" not in row.attributes


def test_identical_rows_get_distinct_ids_that_are_stable_across_exports(driver, typed_rows):
    keys = [row.event_key for row in typed_rows if row.attributes]
    assert len(set(keys)) == 5
    overlap, _ = driver.read_source(TYPED_FRAME[1:].reverse(), **SETTINGS | {"by": "note"})
    assert {row.event_key for row in overlap if row.attributes} == set(keys) - {keys[1]}


def test_derived_id_matches_golden_value(driver, write_file):
    (chunk,) = read_records(write_file(PLAIN_CSV), Rules(), now_us=driver.now_us)
    assert json.loads(chunk.records.to_bytes()[0])["event_id"] == "66bcd18b5732f901"


def test_dates_use_the_configured_zone_and_zoned_timestamps_keep_theirs(driver):
    frame = pl.DataFrame({"user_id": [1], "event": ["a"], "timestamp": [date(2025, 3, 1)]})
    zoned = frame.with_columns(pl.col("timestamp").cast(pl.Datetime("ns")).dt.replace_time_zone("Asia/Tokyo"))
    rows, _ = driver.read_source([frame, zoned], zone="Europe/Paris")
    assert [row.time for row in rows] == [datetime(2025, 2, 28, hour, tzinfo=UTC) for hour in (23, 15)]


def test_rounded_float_id_is_rejected(driver):
    rows, rejected = driver.read_source(
        pl.DataFrame({"user_id": [9e15, 9.1e15, 1e19], "event": "a", "timestamp": 1})
    )
    assert [row.person for row in rows] == ["u9000000000000000"]
    assert ["rounded number" in record.reason for record in rejected] == [True, True]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace(",", ";").rstrip(),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", " , ").replace("\n", ",\n\n"),
        PLAIN_CSV.replace("user_id,timestamp,event", '"User ID",TimeStamp ,EVENT') + ",,\n  \n",
        'sep=,\nExport of "March, 2025\nEvent,all\n\n' + PLAIN_CSV,
        HEADER + "7.0,01/03/2025 15:04,session\n8,13/03/2025,lead\n",
        HEADER + "7,3/1/2025 3:04:00 PM,session\n8,3/13/2025 12:00 am,lead\n",
        HEADER + "7,2025/03/01 16:04 +01:00,session\n8,13 Mar 2025,lead\n",
        HEADER + '7,"Sat, 01 Mar 2025 15:04:00 GMT",session\n8,"March 13, 2025",lead\n',
    ],
)
def test_csv_dialects_and_date_formats_give_the_same_events(driver, write_file, text):
    assert driver.read_source(write_file(text)) == driver.read_source(write_file(PLAIN_CSV))


def test_locale_amounts_are_parsed_unless_ambiguous(driver, write_file):
    values = ["12,5", "1.234,50", "1,234.5", "1\xa0234,5", "1,234"]
    path = write_file(
        "user_id;timestamp;event;product;value\n" + "".join(f"7;1;purchase;x;{value}\n" for value in values)
    )
    rows, rejected = driver.read_source(path)
    assert [row.amount for row in rows] == [12_500_000, *[1_234_500_000] * 3, 0]
    assert not rejected
    (chunk,) = read_records(path, Rules(), now_us=driver.now_us)
    assert driver.decode_records(*chunk.records.to_bytes()) == (rows, {})


@pytest.mark.parametrize(
    ("time", "time_format", "expected"),
    [
        ("01/03/2025", "%d/%m/%Y", "2025-03-01"),
        ("01/03/2025 10:30", "%m/%d/%Y %H:%M", "2025-01-03T10:30"),
        ("01/03/2025 10:30:00.5", "%d/%m/%Y %H:%M:%S.%f", "2025-03-01T10:30:00.5"),
        ("45717.4375", "excel", "2025-03-01T10:30"),
        ("45717", "epoch", "1970-01-01T12:41:57"),
        ("20250301", "%Y%m%d", "2025-03-01"),
    ],
)
def test_ambiguous_timestamp_requires_time_format(driver, write_file, time, time_format, expected):
    path = write_file(f"{HEADER}7,{time},lead\n")
    with pytest.raises(InputError, match=f"'{time}'.*mapping.time_format"):
        driver.read_source(path)
    (row,), _ = driver.read_source(path, mapping={"time_format": time_format})
    assert row.time == datetime.fromisoformat(expected).replace(tzinfo=UTC)


def test_malformed_row_is_rejected_with_its_line_number_and_does_not_affect_others(
    driver, write_file, chunking
):
    text = (
        HEADER
        + '1,1,"two\nlines"\n2,1,a,b\n\n3,1,"open\n4,1,5" disk\n5,1,"x"y\n6,1,"""ok"""\n7,1,"a\n8,1,b\n9,'
    )
    rows, rejected = driver.read_source(write_file(text.replace('5" disk', 'five" disk')))
    assert [(row.person, row.attributes["state"]) for row in rows] == [
        *[("u1", "two\nlines"), ("u4", 'five" disk'), ("u6", '"ok"'), ("u8", "b")]
    ]
    assert [(record.origin.split("line ")[-1], record.text) for record in rejected] == [
        *[("4", b"2,1,a,b"), ("6", b'3,1,"open'), ("8", b'5,1,"x"y'), ("10", b'7,1,"a'), ("12", b"9,")]
    ]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.text('ab,"\r\n\t é\\', max_size=20), max_size=5), st.sampled_from([0, csv.QUOTE_ALL]))
def test_csv_round_trips_through_python_writer(driver, tmp_path_factory, states, quoting):
    path, states = tmp_path_factory.getbasetemp() / "written.csv", [f"<{state}>" for state in states]
    with path.open("w", newline="", encoding="utf-8") as file:
        table = [("state", "user_id", "timestamp"), *((state, 1, 1) for state in states)]
        csv.writer(file, quoting=quoting).writerows(table)
    assert [row.attributes["state"] for row in driver.read_source(path)[0]] == states


@pytest.mark.parametrize(
    ("header", "line"), [(HEADER, "1,1,%s\n"), ("\n", '{"user_id":1,"timestamp":1,"event":"%s"}\n')]
)
def test_oversized_line_is_rejected_and_truncated(driver, write_file, header, line):
    rows, (record,) = driver.read_source(
        write_file(header + line % "a" + line % ("x" * 9_000_000) + line % "b")
    )
    assert [row.attributes["state"] for row in rows] == ["a", "b"]
    assert record.origin.endswith("line 3")
    assert ("larger than 1 MB" in record.reason, len(record.text)) == (True, MAX_REJECTED_TEXT_BYTES)


@pytest.mark.parametrize("file_format", FORMATS[:3])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"by": "device"}, r"no column 'device' \(given as --by\)"),
        (
            {"mapping": {"user": "case", "time": "at", "event": "what"}},
            r"no column 'case' \(given as --user\)",
        ),
        ({"mapping": {}}, r"no timestamp column \(name another with --time\)"),
    ],
)
def test_missing_column_error_lists_the_existing_columns(driver, write_file, file_format, overrides, message):
    with pytest.raises(InputError, match=message + ".*its columns are: who, anonymous_id, at, what"):
        driver.read_source(write_frame(TYPED_FRAME, file_format, write_file), **SETTINGS | overrides)


def test_segment_column_is_required_in_only_one_file(driver, write_file):
    paths = [write_file(PLAIN_CSV), write_file("user_id,timestamp,event,device\n1,1,a,tv\n", "more.csv")]
    for order in (paths, paths[::-1]):
        assert len(driver.read_source(order, by="device")[0]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (PLAIN_CSV.encode("utf-16"), "save it as UTF-8"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-12], "corrupt or truncated"),
        (b"PAR1 and no more", "corrupt or truncated"),
        (b"PK\x03\x04 not a workbook", "zip archive"),
        (b"user_id,User ID,timestamp,timestamp\n", "2 columns named 'timestamp'"),
        (bytes(range(128)), "has no user_id"),
        (bytes(range(256)), "is not UTF-8 text"),
        (b"\x28\xb5\x2f\xfd\x00", "not with gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_raises_input_error(driver, write_file, content, message):
    with pytest.raises(InputError, match=message):
        driver.read_source(write_file(content))


def test_missing_file_error_names_the_file(driver, tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        driver.read_source(tmp_path / "absent.csv")


def test_progress_increases_to_one(driver, write_file, monkeypatch):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 10_000)
    fractions = []
    chunks = read_events(
        write_file(HEADER + "1,1,a\n" * 9000), Rules(), now_us=driver.now_us, progress=fractions.append
    )
    assert sum(chunk.decoded.record_count for chunk in chunks) == 9000
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < 0.5 < fractions[-1] == 1


def test_one_column_can_fill_several_fields(driver, write_file):
    value = "x" * 4000
    rows, _ = driver.read_source(write_file(HEADER + f"1,1,{value}\n" * 50), by="event,Event,EVENT")
    assert rows[-1].attributes == {"type": "signup_state"} | dict.fromkeys(
        ["state", "event", "Event", "EVENT"], value
    )
