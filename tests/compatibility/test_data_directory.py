"""A data directory written by release c16c75c opens whole and continues counting."""

import json

import pytest

from tests.compatibility.data_directory import (
    V1_DIRECTORY,
    extract_data_directory,
    run_json_command,
    run_server,
)
from tests.support.polling import wait_until

pytestmark = pytest.mark.integration


def select_released_fields(actual, released):
    """Return `actual` without the fields that `released` lacks, and without sampled forecasts."""
    if isinstance(actual, dict) and isinstance(released, dict):
        keys = (actual.keys() & released.keys()) - {"forecast"}
        return {key: select_released_fields(actual[key], released[key]) for key in keys}
    if isinstance(actual, list) and isinstance(released, list) and len(actual) == len(released):
        return list(map(select_released_fields, actual, released, strict=True))
    return actual


def assert_report_equals(report, file_name):
    released = json.loads((V1_DIRECTORY / file_name).read_text())
    assert select_released_fields(report, released) == select_released_fields(released, released)


def test_stored_totals_are_readable_without_a_server(tmp_path):
    (report,) = run_json_command("report", "--data-dir", extract_data_directory(tmp_path))
    assert_report_equals(report, "report.json")


@pytest.mark.parametrize("has_store", [True, False], ids=["with_store", "log_only"])
def test_server_continues_from_the_stored_checkpoints(tmp_path, has_store):
    data_directory = extract_data_directory(tmp_path)
    if not has_store:
        (data_directory / "store.sqlite").unlink()
    expected = json.loads((V1_DIRECTORY / "report-continued.json").read_text())
    with run_server(data_directory) as client:
        client.post(
            "/api/events", content=(V1_DIRECTORY / "more-events.jsonl").read_bytes()
        ).raise_for_status()
        wait_until(
            lambda: client.get("/api/report").json().get("as_of") == expected["as_of"],
            "the posted events to be counted",
            timeout_s=180,
        )
        (audit,) = run_json_command("audit", "--deep", "--data-dir", data_directory)
    assert audit["difference_count"] == 0
    (report,) = run_json_command("report", "--data-dir", data_directory)
    assert_report_equals(report, "report-continued.json")
