"""Encodings, records that span lines, sparse workbooks and damaged files."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import xlsxwriter

import stream
from stream.cli.commands.init import run_init
from stream.errors import InputError, SettingError
from stream.events.readers import text_blocks
from stream.events.readers.xlsx_compaction import compact_workbook

CSV_TEXT = "user_id,timestamp,state,device\n1,1700000000,a,tél\n1,1700000060,b,tél\n"
RECORDS = [
    {"p": {"q": [1]}, "user_id": user_id, "timestamp": 1_700_000_000, "state": "é"} for user_id in "123"
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32", "mac-roman"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_csv_that_is_not_utf8_requires_encoding(write_file, monkeypatch, encoding, compress):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", 1001)
    path = write_file(compress(CSV_TEXT.replace("\n", "\n" * 3000).encode(encoding)))
    with pytest.raises(InputError, match=r"events\.csv is not UTF-8 text.* --encoding"):
        stream.report(path, steps="a,b")
    report = stream.report(path, steps="a,b", by="device", encoding=encoding)
    assert [step.reached for step in report.funnels[0].steps] == [1, 1]
    assert [segment.values for segment in report.funnels[0].segments] == [{"device": "tél"}]


def test_wrong_or_unknown_encoding_is_an_error(write_file):
    with pytest.raises(InputError, match=r"is not ASCII text .*0xc3 after '1,1700000000,a,t'"):
        stream.report(write_file(CSV_TEXT), encoding="ascii")
    with pytest.raises(SettingError, match="'base64' is not a text encoding"):
        stream.report(write_file(CSV_TEXT), encoding="base64")


def test_init_writes_the_encoding_that_it_was_given(write_file, tmp_path):
    path, config = write_file(CSV_TEXT.encode("cp1252")), tmp_path / "settings.yaml"
    with pytest.raises(InputError, match="--encoding"):
        run_init([str(path)], config)
    run_init([str(path)], config, "windows-1252")
    assert [step.reached for step in stream.report(path, config=config).funnels[0].steps] == [1, 1]


def test_path_table_is_read_in_its_encoding(write_file):
    path = write_file("path,conversions\ntélé,2\n".encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        stream.attribute(paths=path)
    assert [row.channel for row in stream.attribute(paths=path, encoding="cp1252").channels] == ["télé"]


@pytest.mark.parametrize("block_bytes", [7, 1 << 16])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join([LINES[0].replace("[1", "[1\n"), *LINES[1:]]),
        "\r\n".join([LINES[0].replace("]}", "]}\r\n\r\n"), *LINES[1:]]),
        "\n".join([LINES[0], json.dumps(RECORDS[1], indent=1), LINES[2].replace(", ", ",\n")]),
        "\n".join(line.replace(": {", ":\n{") for line in LINES),
        "".join(LINES),
        ",\n".join(LINES),
    ],
)
def test_json_records_can_span_or_share_lines(driver, write_file, monkeypatch, text, block_bytes):
    monkeypatch.setattr(text_blocks, "BLOCK_BYTES", block_bytes)
    assert driver.read_source(write_file(text, "events.json")) == driver.read_source(
        write_file("\n".join(LINES))
    )


def test_truncated_json_line_does_not_absorb_the_following_lines(driver, write_file):
    rows, rejected = driver.read_source(
        write_file("\n".join(['{"p":', LINES[0], LINES[1], '{"p":[', LINES[2]]))
    )
    assert [row.person for row in rows] == ["u1", "u2", "u3"]
    assert [record.origin[-6:] for record in rejected] == ["line 1", "line 4"]


@pytest.mark.parametrize("row_end", [",extra", ',"bad"quote'])
def test_malformed_csv_row_is_rejected_with_its_quoted_lines(driver, write_file, row_end):
    row = f'1,1,a,"pasted:\nghost,1,a,x\nend"{row_end}'
    rows, rejected = driver.read_source(write_file(f"user_id,timestamp,state,note\n{row}\n2,1,a,\n3,1\n"))
    assert [row.person for row in rows] == ["u2"]
    assert [(record.origin[-6:], record.text) for record in rejected] == [
        ("line 2", row.encode()),
        ("line 6", b"3,1"),
    ]


def test_empty_gzip_part_is_skipped_and_truncated_one_is_an_error(driver, write_file, tmp_path):
    content = gzip.compress(CSV_TEXT.encode())
    write_file(content, "part-0.csv.gz")
    write_file(gzip.compress(b""), "part-1.csv.gz")
    assert len(driver.read_source(tmp_path)[0]) == 2
    for size in range(len(content)):
        write_file(content[:size], "part-1.csv.gz")
        with pytest.raises(InputError, match=r"part-1\.csv\.gz"):
            driver.read_source(tmp_path)


def test_stray_cell_in_a_workbook_is_ignored(driver, tmp_path):
    # If the sheet is not compacted, this cell costs 1 GB and a failed assertion. XFD1048576 would abort the process.
    with xlsxwriter.Workbook(path := tmp_path / "events.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("B2", ["user_id", "timestamp", "state"])
        sheet.write_row("B3", ["1", "2025-01-01", "a"])
        sheet.write_row("B900", ["2", "never", "a"])
        sheet.write("AF1048576", "x")
    rows, [rejected] = driver.read_source(path)
    assert [row.person for row in rows] == ["u1"]
    assert rejected.origin.endswith("row 900")
    assert compact_workbook("", path.read_bytes())[1] == {"xl/worksheets/sheet1.xml": [2, 3, 900, 1_048_576]}


@pytest.mark.slow
def test_parsers_survive_damaged_input_under_bounds_checks():
    command = [sys.executable, "-m", "tests.fuzzing", "--iterations", "60"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
