import json
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter
import yaml

import stream
from stream.analytics.loading import load_source
from stream.cli.commands.init import run_init
from stream.cli.config_generator import generate_config
from stream.config.loader import load_settings
from stream.errors import InputError, SettingError
from stream.events.readers import format_detection
from stream.events.readers import json as json_reader

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
EVENTS = [
    {"user_id": "007", "timestamp": "2025-03-01 15:04:00", "event": 'a "}] b'},
    {"user_id": "12345678901234567890", "timestamp": "2025-03-13 00:00:00", "event": "lead"},
]
CSV_TEMPLATE = "user_id,timestamp,event\n{},2025-03-01,a\n"


@pytest.fixture
def expected(driver, write_file):
    return driver.read_source(write_file("\n".join(map(json.dumps, EVENTS)), "plain.jsonl"))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(EVENTS),
        json.dumps(EVENTS, indent=2),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS),
    ],
)
@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
def test_json_document_is_read_in_any_layout(driver, write_file, expected, monkeypatch, text, block_bytes):
    monkeypatch.setattr(json_reader, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(format_detection, "_PREFIX_BYTES", 16)
    assert driver.read_source(write_file(text, "events.json")) == expected


@pytest.mark.parametrize(("removed_bytes", "complete_items"), [(1, 2), (2, 1), (9, 1)])
def test_truncated_json_array_is_reported(driver, write_file, expected, removed_bytes, complete_items):
    rows, rejected = driver.read_source(write_file(json.dumps(EVENTS)[:-removed_bytes], "events.json"))
    assert rows == expected[0][:complete_items]
    assert [(record.origin[-6:], "truncated" in record.reason) for record in rejected] == [
        (f"item {complete_items + 1}", True)
    ]


def test_workbook_is_read_from_the_sheets_that_have_events(driver, expected, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("Notes").write_row(0, 0, ["some", "words", "about", "it"])
        for name, event in zip(("Early", "Late"), EVENTS, strict=True):
            sheet = workbook.add_worksheet(name)
            sheet.write(1, 0, "Signups")
            sheet.write_row(2, 0, ["User ID", "Timestamp", "Event"])
            sheet.write_row(
                4, 0, [event["user_id"], datetime.fromisoformat(event["timestamp"]), event["event"]]
            )
        sheet = workbook.add_worksheet("Rounded")
        sheet.write_row(0, 0, ["User ID", "Timestamp", "Event"])
        sheet.write_row(2, 0, [1234567890123450000, "2025-03-01", "a"])
    rows, [rejected] = driver.read_source(tmp_path / "a.xlsx")
    assert rows == expected[0]
    assert rejected.origin.endswith("sheet 'Rounded', row 3")
    assert "rounded number" in rejected.reason


def test_spreadsheet_error_cell_is_reported_as_an_invalid_amount(driver, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(1, 2, ["user_id", "timestamp", "type", "product", "Value"])
        for row in (2, 3):
            sheet.write_row(row, 2, ["1234567890123456789", "2025-03-01", "purchase", "hat", 2.5])
        sheet.write_formula(3, 6, "=1/0", None, "#DIV/0!")
    [row, _], _ = driver.read_source(tmp_path / "a.xlsx")
    assert (row.person, row.amount) == ("u1234567890123456789", 2_500_000)
    [error] = load_source(tmp_path / "a.xlsx").snapshot.field_errors
    assert "row 4: value '#ERROR' is not an amount" in error.example


def test_event_name_similar_to_a_step_gives_a_warning(write_file):
    names = ["Sign up", "sign_up.", "sign_up.", "signed", "payed"]
    path = write_file("user_id,timestamp,event\n" + "".join(f"1,2025-03-01,{name}\n" for name in names))
    missing_step, similar_name = load_source(path, steps="sign up,paid").list_warnings()
    assert missing_step.endswith("did you mean 'payed'?")
    assert similar_name.startswith("2 event(s) named 'sign_up.' do not match 'sign up'")


def test_warning_escapes_names_that_render_like_a_step(write_file):
    names = ["sign up", "sign\xa0up", "caf\xe9", "cafe\u0301"]
    path = write_file("user_id,timestamp,event\n" + "".join(f"1,2025-03-01,{name}\n" for name in names))
    [space] = load_source(path, steps="sign up,caf\xe9").list_warnings()
    assert "named 'sign\\xa0up' do not match 'sign up'" in space


def test_column_named_state_can_be_renamed(write_file):
    path = write_file("user_id,timestamp,event,state\n1,2025-03-01,a,Ohio\n1,2025-03-02,b,Ohio\n")
    renamed = stream.report(path, steps="a,b", by="region", mapping={"fields": {"region": "state"}})
    assert renamed.funnels[0].segments[0].values == {"region": "Ohio"}


def test_as_of_time_before_all_events_is_shown_as_parsed(write_file):
    [warning] = load_source(
        write_file("user_id,timestamp,event\n1,2025-03-01,a\n"), as_of="20250331"
    ).list_warnings()
    assert "up to the as-of time, 1970-08-23" in warning


def test_lazy_frame_is_read(write_file):
    path = write_file("user_id,timestamp,event\n1,2025-03-01,a\n1,2025-03-02,b\n")
    assert stream.report(pl.scan_csv(path), steps="a,b").funnels[0].converted == 1


def test_duplicate_setting_is_rejected(write_file):
    with pytest.raises(SettingError, match="line 3: duplicate key 'user', first set on line 2"):
        load_settings(write_file("mapping:\n  user: a\n  user: b\n", "settings.yaml"))


def test_directories_and_globs_expand_to_data_files(driver, write_file, tmp_path):
    (tmp_path / "old").mkdir()
    for user, name in enumerate(["b.csv", "a[1].csv", "old/part-0", "_SUCCESS", ".hidden.csv", "notes.md"]):
        write_file(CSV_TEMPLATE.format(user), name)
    write_file("", "empty.csv")
    for source, expected_ids in (("", ["u1", "u0", "u2"]), ("*.csv", ["u1", "u0"]), ("a[1].csv", ["u1"])):
        assert [row.person for row in driver.read_source(tmp_path / source)[0]] == expected_ids
    with pytest.raises(InputError, match=r"there are no .* files at"):
        driver.read_source(tmp_path / "*.json")


def test_headerless_file_requires_column_names(driver, write_file):
    path = write_file("7;2025-03-01;a, b\n8;2025-03-01;c\n")
    rows, rejected = driver.read_source(path, mapping={"columns": "user,time,event"})
    assert ([(row.person, row.attributes["state"]) for row in rows], rejected) == (
        [("u7", "a, b"), ("u8", "c")],
        [],
    )
    with pytest.raises(InputError, match="if it has no header, name its columns with --columns"):
        driver.read_source(path)


@pytest.mark.parametrize(
    "text",
    [
        "Customer ID,ts,Event Name,state\n7,2025-03-01,a,CA\n",
        '{"distinct_id": 7, "time": "2025-03-01", "action": "a"}',
        '{"userId": 7, "anonymousId": "v", "createdAt": "2025-03-01", "event": "a"}',
    ],
)
def test_common_column_names_are_inferred(driver, write_file, text):
    row = driver.read_source(write_file(text, "events"))[0][-1]
    assert (row.person, row.time.day, row.attributes["state"]) == ("u7", 1, "a")


def test_ambiguous_column_is_not_inferred(driver, write_file):
    with pytest.raises(InputError, match="name another with --time"):
        driver.read_source(write_file("user,created_at,occurred_at,event\n7,2025-03-01,2025-03-02,a\n"))


def get_step_counts(funnel):
    return [step.reached for step in funnel.steps]


def test_init_writes_settings_that_count_the_file(write_file, tmp_path):
    rows = ["1,2025-03-02,yes,tv", "1,2025-03-01,no: [a],tv", "2,2025-03-01,no: [a],pc"]
    path, config = write_file("\n".join(["Lead ID,When,What,Device", *rows])), tmp_path / "settings.yaml"
    run_init([str(path)], config)
    assert get_step_counts(stream.report(path, config=config).funnels[0]) == [2, 1]
    assert "# by: [Device]" in config.read_text()
    with pytest.raises(SettingError, match="exists already"):
        run_init([str(path)], config)


def test_init_maps_one_row_per_person_to_step_times(write_file):
    paths = [
        write_file("n,lead_id,seen_at\n1,a,2025-03-01\n2,b,2025-03-01\n", "a.csv"),
        write_file("lead_id,won_date\na,2025-03-02\n", "b.csv"),
    ]
    settings = yaml.safe_load(generate_config(list(map(str, paths))))
    assert settings["steps"] == ["seen", "won"]
    assert get_step_counts(stream.report(paths, **settings).funnels[0]) == [2, 1]


@pytest.mark.skipif(not DATA_DIRECTORY.exists(), reason="the Olist files are not part of the project")
@pytest.mark.parametrize("window", ["30d", "90d", "500d"])
def test_olist_funnel_agrees_with_clickhouse(window):
    cases = json.loads((DATA_DIRECTORY / "expected-funnels.json").read_text())
    [case] = [case for case in cases if (case["dataset"], case["window"]) == ("olist", window)]
    mappings = [
        {"sources": "*leads.csv", "user": "mql_id", "step_times": {"lead": "first_contact_date"}},
        {"sources": "*deals.csv", "user": "mql_id", "step_times": {"won": "won_date"}},
    ]
    [funnel] = stream.report(
        DATA_DIRECTORY / "olist-*.csv", mappings=mappings, steps="lead,won", window=window, by="origin"
    ).funnels
    assert get_step_counts(funnel) == case["users_reaching_step"]
    by_origin = {
        segment.values["origin"].replace("(none)", ""): get_step_counts(segment)
        for segment in funnel.segments
    }
    assert by_origin == case["users_reaching_step_by_origin"]
