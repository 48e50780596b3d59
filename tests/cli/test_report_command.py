import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from rich.cells import cell_len

import stream
from stream.traffic import Traffic, encode_json_lines
from tests.support.event_builders import make_click, make_purchase, make_state, to_frame

SHOP_CSV = "who,at,page\nana,2026-01-05,cart\nbo,someday,cart\nana,2026-01-06,paid\n"
SHOP_FLAGS = ("--user", "who", "--time", "at", "--event", "page", "--steps", "cart,paid")


@pytest.fixture(autouse=True)
def shop_path(tmp_path):
    path = tmp_path / "shop.csv"
    path.write_text(SHOP_CSV)
    return path


@pytest.mark.slow
def test_json_from_standard_input_matches_python_api():
    events = Traffic(people=300).events()
    command = [sys.executable, "-m", "stream", "report", "-", "--json", "--by", "device", "--by", "hour"]
    process = subprocess.run(command, input=encode_json_lines(events), capture_output=True, check=True)
    assert json.loads(process.stdout) == stream.report(events, by=["device", "hour"]).to_dict()
    assert process.stderr == b""


def test_rejected_record_goes_to_stderr_and_rejects_file(run_main, tmp_path):
    status, stdout, stderr = run_main(
        "report", "shop.csv", *SHOP_FLAGS, "--json", "--rejects", "rejects.jsonl"
    )
    document = json.loads(stdout)
    assert (status, document["as_of"]) == (0, "2026-01-06T00:00:00Z")
    assert document["events"] == {"read": 3, "duplicate": 0, "rejected": 1, "filtered": 0}
    assert document["funnels"][0]["steps"] == [{"name": "cart", "reached": 1}, {"name": "paid", "reached": 1}]
    assert "shop.csv, line 3: at 'someday' is not a" in stderr
    reject = json.loads((tmp_path / "rejects.jsonl").read_text())
    assert (reject["origin"], reject["record"]) == ("shop.csv, line 3", "bo,someday,cart")


def test_rejects_file_is_complete_when_stderr_is_truncated(run_main, shop_path, tmp_path):
    shop_path.write_text(SHOP_CSV + "cy,never,cart\n" * 200)
    _, _, stderr = run_main("report", "shop.csv", *SHOP_FLAGS, "--rejects", "rejects.jsonl")
    assert len(stderr.splitlines()) == 11
    assert len((tmp_path / "rejects.jsonl").read_text().splitlines()) == 201


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give a file of events, "),
        (("absent.csv",), "cannot read absent.csv"),
        ((".",), "./shop.csv has no user_id"),
        (("shop.csv",), "its columns are: who, at, page"),
        (("shop.csv", *SHOP_FLAGS, "--by", "colour"), "no column 'colour'"),
        (("shop.csv", "--window", "soon"), "'soon' is not a duration"),
        (("shop.csv", "--as-of", "soon"), "--as-of 'soon' is not a time"),
        (("shop.csv", "--from", "soon"), "'soon' is not a day"),
        (("shop.csv", "--from", "2026-02-01", "--to", "2026-01-01"), "ends before it starts"),
        (("shop.csv", "--cassandra", "127.0.0.1:1"), "not both"),
        (("--cassandra", "127.0.0.1:1", "--as-of", "2026-01-01"), "--as-of is for files"),
        (("shop.csv", *SHOP_FLAGS, "--rejects", "./shop.csv"), "would overwrite the input"),
    ],
)
def test_usage_error_prints_one_line_and_exits_with_1(run_main, shop_path, arguments, message):
    status, stdout, stderr = run_main("report", *arguments)
    assert (status, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert message in stderr
    assert shop_path.read_text() == SHOP_CSV


def test_markup_and_control_characters_in_names_are_not_interpreted(run_main):
    name = "[red]:cat:\x1b[2J"
    events = [
        make_state("ana", name, 0),
        make_state("ana", "a", 0, device=name),
        make_state("ana", "b", 1),
        make_click("ana", name, 0, company=name),
        make_purchase("ana", "[/b]\x07", 1, value="1", currency="\x1bc"),
    ]
    to_frame(events).write_ndjson("events.jsonl")
    _, stdout, stderr = run_main("report", "events.jsonl", "--steps", "a,b,[/c]", "--by", "device")
    assert stdout.count(r"[red]:cat:\x1b[2J") >= 2
    assert "[/c]" in stdout
    assert all(line.isprintable() for line in (stdout + stderr).split("\n"))


@pytest.mark.parametrize("width", [80, 120])
def test_many_segments_and_ads_are_truncated_to_fit_terminal(run_main, monkeypatch, width):
    events = []
    for index in range(2_000):
        user, name = f"u{index}", f"{index}{'長' * 60}"
        events += [
            make_click(user, name, 0, company=name),
            make_state(user, "a", 1),
            make_purchase(user, name, 2, value="1e9"),
        ]
    to_frame(events).write_ndjson("events.jsonl")
    monkeypatch.setenv("COLUMNS", str(width))
    _, stdout, _ = run_main("report", "events.jsonl", "--steps", "a,purchase", "--by", "ad")
    assert len(stdout.splitlines()) < 60
    assert max(map(cell_len, stdout.splitlines())) <= width
    assert "986 more segments" in stdout
    assert "1,985 more ads" in stdout
    assert stdout.count("1,000,000,000.00") == 15


def test_version_flag_prints_version(run_main):
    assert run_main("--version") == (0, f"funnelstream {version('funnelstream')}\n", "")


def list_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-m", "stream", *arguments],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.slow
def test_commands_do_not_import_unused_libraries(shop_path):
    assert not list_imported_modules("--help") & {"numpy", "polars", "pydantic"}
    modules = list_imported_modules("report", shop_path, *SHOP_FLAGS)
    assert "numba" in modules
    assert not modules & {
        "faust",
        "aiokafka",
        "cassandra",
        "scipy.stats",
        "stream.transforms.live_recipe",
        "stream.store",
    }
