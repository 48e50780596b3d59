import json

import pytest


@pytest.fixture(autouse=True)
def path_table(tmp_path):
    (tmp_path / "paths.csv").write_text("path,conversions,value,nulls\n[red]a\x1b > b,2,8.0,1\n")


def test_path_table_result_is_printed_as_json_or_escaped_text(run_main):
    arguments = ("attribute", "--paths", "paths.csv", "--order", "2")
    _, stdout, _ = run_main(*arguments, "--json")
    channels = json.loads(stdout)["channels"]
    assert [(row["conversions"], row["value"]) for row in channels] == [pytest.approx((1, 4))] * 2
    _, stdout, _ = run_main(*arguments)
    assert "[red]a\\x1b" in stdout


def test_event_flags_are_rejected_with_path_table(run_main):
    status, _, stderr = run_main(
        "attribute", "--paths", "paths.csv", "--half-life", "1d", "--as-of", "2026-01-01"
    )
    assert status == 1
    assert "leave out: --as-of, --half-life" in stderr
