"""Parquet as data platforms write it.

The files in `data/` have types that Polars cannot write. DuckDB wrote `duckdb.parquet`, and PyArrow the others.
"""

import json
import uuid
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest

import stream
from stream.config.rules import Rules
from stream.errors import InputError
from stream.events.readers.event_reader import read_records

DATA_DIRECTORY = Path(__file__).parent / "data"
NOW_US = 1_800_000_000_000_000
UUID = "cfcd2084-95d5-65ef-66e7-dff9f98764da"


def read_native_records(source, **settings):
    chunks = read_records(source, Rules(**settings), now_us=NOW_US)
    return [json.loads(record) for chunk in chunks for record in chunk.records.to_list()]


def write_events(path, user_id="u", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {"user_id": [user_id], "event": "a", "ts": "2025-01-05T09:30:00Z"} | columns
    pl.DataFrame(columns).write_parquet(path, compression="uncompressed", statistics=False)
    return path


def test_int96_is_utc_in_any_zone():
    [record] = read_native_records(DATA_DIRECTORY / "int96.parquet", zone="America/New_York")
    assert (record["user_id"], record["timestamp"]) == ("u", "2026-01-05T09:30:00Z")
    assert datetime.fromisoformat(record["context"]["l"][0]) == datetime(2026, 1, 5, 9, 30, tzinfo=UTC)


def test_int64_timestamp_without_a_zone_is_local(tmp_path):
    path = write_events(
        tmp_path / "e.parquet", ts=pl.Series(["2026-01-05 09:00:00"]).str.to_datetime(time_unit="ns")
    )
    assert read_native_records(path, zone="America/New_York")[0]["timestamp"] == "2026-01-05T14:00:00Z"


def test_duckdb_types_are_read():
    [record] = read_native_records(DATA_DIRECTORY / "duckdb.parquet")
    # The bytes of this UUID are also valid text.
    assert record["user_id"] == "61626364-6566-6768-696a-6b6c6d6e6f70"
    assert record["properties"] == {"device": "mobile"}
    assert [record["context"][name] for name in ("id", "raw", "l")] == [UUID, "ff00", [UUID]]
    assert record["m2"] == {"1": "ff"}


def test_bignumeric_is_read_exactly():
    records = read_native_records(DATA_DIRECTORY / "bignumeric.parquet")
    assert [record["value"] for record in records] == ["12.5", "-0.25"]


def test_binary_values_are_text_uuids_or_hexadecimal():
    user_ids = ["zoë😀".encode(), b"sixteen-letter-s", uuid.UUID(UUID).bytes, b"\xff\x00"]
    frame = pl.DataFrame({"user_id": user_ids, "event": "a", "timestamp": 1_700_000_000})
    expected = ["zoë😀", "sixteen-letter-s", UUID, "ff00"]
    assert [record["user_id"] for record in read_native_records(frame)] == expected


def test_hive_partitions_are_columns(driver, tmp_path):
    write_events(tmp_path / "date=2025-01-05/city=S%C3%A3o Paulo%2FSP/part-0.snappy.parquet", 1)
    write_events(tmp_path / "date=2025-01-05/city=__HIVE_DEFAULT_PARTITION__/000000_0", "2", added=1.5)
    write_events(tmp_path / "date=2025-01-06/city=ignored/part-0.parquet", 3.0, city="Oslo")
    for marker in (
        "_temporary/0/part-0.parquet",
        "_delta_log/0.checkpoint.parquet",
        "_metadata",
        ".part-0.crc",
    ):
        write_events(tmp_path / marker, "uncommitted")
    expected = [("1", "São Paulo/SP"), ("2", None), ("3", "Oslo")]
    for source in (tmp_path, tmp_path / "**/*0*"):
        rows, _ = driver.read_source(source, by=["city"])
        assert [(row.person[1:], row.attributes.get("city")) for row in rows] == expected
    assert [(record["user_id"], record.get("city")) for record in read_native_records(tmp_path)] == expected


def test_event_name_can_be_a_partition(tmp_path):
    for name, time_s in (("cart", 1_700_000_000), ("paid", 1_700_000_060)):
        (directory := tmp_path / f"event_name={name}").mkdir()
        pl.DataFrame({"user_id": [1], "timestamp": time_s}).write_parquet(directory / "0.parquet")
    assert [step.reached for step in stream.report(tmp_path, steps="cart,paid").funnels[0].steps] == [1, 1]


def test_rejected_row_has_the_columns_that_no_setting_needs(driver, tmp_path):
    _, [rejected] = driver.read_source(write_events(tmp_path / "e.parquet", ts="soon", note="keep"))
    assert json.loads(rejected.text) == {"user_id": "u", "event": "a", "ts": "soon", "note": "keep"}


def test_corrupt_column_stops_the_run_only_if_it_is_read(driver, tmp_path):
    path = tmp_path / "events.parquet"
    frame = pl.DataFrame({"user_id": ["u"], "event": "a", "ts": 1_700_000_000, "score": 1.5})
    frame.write_parquet(path, compression="uncompressed", statistics=False)
    # In the last data page header, the encoding follows a value count of 1. Polars panics at an unknown encoding.
    before, header, after = path.read_bytes().rpartition(b"\x2c\x15\x02\x15")
    path.write_bytes(before + header + b"\x7e" + after[1:])
    assert len(driver.read_source(path)[0]) == 1
    assert len(driver.read_source(path, mapping={"time": "user_id"})[1]) == 1
    with pytest.raises(InputError, match=r"cannot read .*events\.parquet"):
        driver.read_source(path, by=["score"])


@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.5, 0.999])
def test_truncated_file_in_a_directory_stops_the_run(driver, tmp_path, retained_fraction):
    content = write_events(tmp_path / "a.parquet").read_bytes()
    (tmp_path / "b.parquet").write_bytes(content[: int(len(content) * retained_fraction)])
    with pytest.raises(InputError, match=r"b\.parquet"):
        driver.read_source(tmp_path)


def test_timestamp_beyond_the_year_9999_rejects_only_its_row(driver):
    times = pl.Series([1_700_000_000_000_000, 1 << 62]).cast(pl.Datetime("us", "UTC"))
    rows, rejected = driver.read_source(pl.DataFrame({"user_id": "u", "event": "a", "timestamp": times}))
    assert (len(rows), len(rejected)) == (1, 1)
