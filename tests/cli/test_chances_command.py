import json

import polars as pl
import pytest

from stream.traffic import Traffic

ARGUMENTS = ("chances", "events.csv", "--traits", "device")


@pytest.fixture(autouse=True)
def events_file(tmp_path):
    Traffic(people=3_000, seed=6).events().write_csv(tmp_path / "events.csv")


def test_output_does_not_overwrite_input(run_main):
    status, _, stderr = run_main(*ARGUMENTS, "--output", "events.csv")
    assert status == 1
    assert "would overwrite the input" in stderr


def test_export_matches_json_output(run_main, tmp_path):
    _, stdout, _ = run_main(*ARGUMENTS, "--output", "out.parquet")
    assert "desktop" in stdout
    _, stdout, _ = run_main(*ARGUMENTS, "--json")
    exported = pl.read_parquet(tmp_path / "out.parquet")
    assert [row["chance"] for row in json.loads(stdout)["people"]] == exported["chance"].to_list()
