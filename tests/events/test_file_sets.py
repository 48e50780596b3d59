"""Directories of CSV and JSON files: partition columns, and mapped columns that only some files have."""

import json

import polars as pl
import pytest

import stream
from stream.config.rules import Rules
from stream.errors import InputError
from stream.events.readers.event_reader import read_records

NOW_US = 1_800_000_000_000_000
PLAN_MAPPING = {"fields": {"plan": "tier"}}


def write_event(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pl.DataFrame({"user_id": ["u"], "ts": 1_700_000_000} | columns)
    (frame.write_csv if path.suffix == ".csv" else frame.write_ndjson)(path)


def count_reached(source, **settings):
    return [step.reached for step in stream.report(source, steps="a,b", **settings).funnels[0].steps]


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_partitions_are_columns(driver, tmp_path, suffix):
    write_event(tmp_path / f"date=2023-11-14/event=a/os=i%2FOS/part-0.{suffix}")
    write_event(tmp_path / f"date=2023-11-14/event=b/os=__HIVE_DEFAULT_PARTITION__/part-0.{suffix}")
    write_event(tmp_path / f"date=2023-11-14/event=c/os=ignored/part-0.{suffix}", os="linux")
    expected = ["i/OS", None, "linux"]
    assert count_reached(tmp_path) == [1, 1]
    assert [row.attributes.get("os") for row in driver.read_source(tmp_path, by=["os"])[0]] == expected
    chunks = read_records(tmp_path, Rules(), now_us=NOW_US)
    records = [json.loads(record) for chunk in chunks for record in chunk.records.to_list()]
    assert [(record["state"], record.get("os")) for record in records] == list(
        zip("abc", expected, strict=True)
    )


@pytest.mark.parametrize("directory", ["type=raw", "state=CA", "step=load"])
@pytest.mark.parametrize("column", ["event", "action"])
def test_partition_does_not_replace_the_event_column(tmp_path, directory, column):
    for name in "ab":
        write_event(tmp_path / directory / f"{name}.csv", **{column: name})
    assert count_reached(tmp_path) == [1, 1]


def test_glob_can_select_directories_with_an_ignored_prefix(tmp_path):
    write_event(tmp_path / "_stage1/a.csv", event="a")
    write_event(tmp_path / "_stage2/b.csv", event="b")
    assert count_reached(tmp_path / "_stage*/*.csv") == [1, 1]


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_json_file_may_lack_a_mapped_column_that_another_file_has(tmp_path, suffix):
    write_event(tmp_path / "a.json", event="a")
    write_event(tmp_path / f"b.{suffix}", event="b", tier="pro")
    assert count_reached(tmp_path, mapping=PLAN_MAPPING) == [1, 1]
    chunks = read_records(tmp_path, Rules(mapping=PLAN_MAPPING), now_us=NOW_US)
    assert sum(chunk.records.size for chunk in chunks) == 2


def test_no_record_is_sent_if_the_mapping_names_an_absent_key(tmp_path):
    write_event(tmp_path / "a.json", event="a")
    with pytest.raises(InputError, match="no column 'tier'"):
        next(read_records(tmp_path, Rules(mapping=PLAN_MAPPING), now_us=NOW_US))
