import json
import subprocess
import sys
from pathlib import Path

import fsspec
import polars as pl
import pytest
from markdown_it import MarkdownIt

from stream.recipes.scheduler import RecipeRunError
from stream.transforms.errors import RecipeError

USER_CODE_CONFIG = "configs: {transform_files: user_code.py, check_files: user_code.py}\n"
# The steps are listed in reverse dependency order.
CHAINED_RECIPE = f"""{USER_CODE_CONFIG}
steps:
  last: {{transform: {{name: add, amount: 10}}, in: middle.csv, out: last.csv}}
  middle: {{transform: {{name: filter, where: n > 0}}, in: a.csv, out: middle.csv}}
  independent: {{transform: unique, in: b.csv, out: independent.csv}}
"""
ADD_FUNCTION = "def add(frame, amount):\n    return frame.with_columns(n=frame['n'] + amount)\n"


def get_statuses(report):
    return {step.name: step.status for step in report.steps}


def get_executed_steps(report):
    return {step.name for step in report.steps if step.status == "ran"}


def run_failing_recipe(run_recipe, *arguments, **options):
    with pytest.raises(RecipeRunError) as failure:
        run_recipe(*arguments, **options)
    return failure.value.log


def test_user_function_may_have_unresolvable_annotations(run_recipe, tmp_path):
    code = "def top(frame: pl.DataFrame, count: int) -> pl.DataFrame:\n    return frame.head(count)\n"
    run_recipe(
        USER_CODE_CONFIG + "steps: {top: {transform: {name: top, count: 2}, in: a.csv, out: top.csv}}", code
    )
    assert pl.read_csv(tmp_path / "top.csv").height == 2


@pytest.mark.parametrize("declares_type", [False, True])
@pytest.mark.parametrize(
    ("step_type", "function", "inputs", "row_counts"),
    [
        ("0f1", "lambda: rows(5)", [], [5]),
        ("0fM", "lambda: (rows(5), rows(6))", [], [5, 6]),
        ("1f1", "lambda a: a.lazy().head(2)", ["a.csv"], [2]),
        ("1fM", "lambda a: (a.head(n) for n in (2, 1))", ["a.csv"], [2, 1]),
        ("Mf1", "lambda a, b: b", ["a.csv", "b.csv"], [1]),
        ("Mf1", "lambda frames: pl.concat(frames)", ["a.csv", "b.csv"], [4]),
        ("MfM", "lambda frame: pl.concat([frame, frame])", ["a.csv", "b.csv"], [6, 2]),
        ("MbM", "lambda a, b: [b, a]", ["a.csv", "b.csv"], [1, 3]),
        ("MbM", "lambda *frames: [*frames, rows(7)]", ["a.csv", "b.csv"], [3, 1, 7]),
    ],
)
def test_step_type_maps_inputs_and_outputs_by_position(
    run_recipe, tmp_path, step_type, function, inputs, row_counts, declares_type
):
    outputs = [f"{number}.parquet" for number in range(len(row_counts))]
    step = {"transform": "f", "in": inputs, "out": outputs, "type": step_type if declares_type else None}
    code = f"import polars as pl\nrows = lambda n: pl.DataFrame({{'n': range(n)}})\nf = {function}"
    assert run_recipe(f"{USER_CODE_CONFIG}steps: [{json.dumps(step)}]", code).steps[0].type == step_type
    assert [pl.read_parquet(tmp_path / name).height for name in outputs] == row_counts


def test_step_reruns_only_if_inputs_code_arguments_or_outputs_change(run_recipe, write_file, tmp_path):
    assert get_executed_steps(run_recipe(CHAINED_RECIPE, ADD_FUNCTION)) == {"middle", "last", "independent"}
    assert pl.read_csv(tmp_path / "last.csv")["n"].to_list() == [11, 12]
    assert set(get_statuses(run_recipe()).values()) == {"unchanged"}
    assert get_executed_steps(run_recipe(CHAINED_RECIPE.replace("10", "20"))) == {"last"}
    assert get_executed_steps(run_recipe(code=ADD_FUNCTION.replace("+", "*"))) == {"last"}
    write_file("a.csv", "id,n\n1,5\n")
    assert get_executed_steps(run_recipe()) == {"middle", "last"}
    # The output is rebuilt with identical content, so its dependents stay up to date.
    write_file("middle.csv", "corrupted")
    assert get_executed_steps(run_recipe()) == {"middle"}
    assert get_executed_steps(run_recipe(only="independent", force=True)) == {"independent"}


def test_failed_step_reports_user_line_keeps_old_outputs_and_resumes(run_recipe, tmp_path):
    recipe = CHAINED_RECIPE + "  after: {transform: unique, in: last.csv, out: after.csv}"
    run_recipe(recipe, ADD_FUNCTION)
    previous_output = (tmp_path / "last.csv").read_text()
    report = run_failing_recipe(run_recipe, code="def add(frame, amount):\n    return frame['absent']\n")
    assert "'last'" in report.error
    assert "user_code.py, line 2: ColumnNotFoundError" in report.error
    assert get_statuses(report) == {
        "middle": "unchanged",
        "independent": "unchanged",
        "last": "failed",
        "after": "blocked",
    }
    assert (tmp_path / "last.csv").read_text() == previous_output
    assert get_executed_steps(run_recipe(code=ADD_FUNCTION.replace("+", "-"))) == {"last", "after"}


def test_step_writes_all_outputs_or_none(run_recipe, tmp_path):
    (tmp_path / "y.csv").mkdir()
    report = run_failing_recipe(
        run_recipe, "steps: [{transform: unique, in: [a.csv, b.csv], out: [x.csv, y.csv]}]"
    )
    assert "cannot write" in report.error
    assert not [*tmp_path.glob("x.csv*"), *tmp_path.glob("*.tmp")]


def test_independent_steps_run_concurrently(run_recipe):
    code = """
        import threading
        barrier = threading.Barrier(2)
        def synchronize(frame):
            barrier.wait(30)
            return frame
    """
    steps = "steps: [{transform: synchronize, in: a.csv, out: x.csv}, {transform: synchronize, in: b.csv, out: y.csv}]"
    assert get_executed_steps(run_recipe(USER_CODE_CONFIG + steps, code)) == {"synchronize", "synchronize-2"}


def test_only_option_runs_one_step_and_requires_its_inputs(run_recipe):
    with pytest.raises(RecipeError, match="run the step 'middle' first"):
        run_recipe(CHAINED_RECIPE, ADD_FUNCTION, only="last")
    assert get_statuses(run_recipe(only="middle")) == {
        "middle": "ran",
        "independent": "not run",
        "last": "not run",
    }


def run_check(run_recipe, check, code=None):
    recipe = f"{USER_CODE_CONFIG}steps: [{{transform: concatenate, in: [a.csv, b.csv], out: x.csv, checks: [{check}]}}]"
    try:
        report = run_recipe(recipe, code or "pass")
    except RecipeRunError as failure:
        report = failure.log
    [result] = report.steps[0].outputs[0].checks
    assert (report.status == "failed") == (result.verdict == "failed")
    return result


@pytest.mark.parametrize(
    ("check", "figures", "satisfied_bound", "violated_bound"),
    [
        ("get_dim", {"rows": 4, "columns": 3}, "min_rows: 4", "max_rows: 3"),
        ("count_uniques, id_name: id", {"distinct": 3, "repeats": 1}, "min: 3", "max_repeats: 0"),
        ("count_missing_cols", {"missing": {"n": 1}}, "max_share: 0.25", "max: 0"),
        ("date_range, date_field: day", {"last": "2026-02-01"}, "min: 2026-01-01", "max: 2026-01-31"),
        ("column_types", {"id": "String", "n": "Int64"}, "expected: {n: int}", "expected: {id: int}"),
        ("has_text_nas", {"columns": {"id": 1}}, "max: 1", "max: 0"),
    ],
)
def test_builtin_check_verdict_depends_on_bounds_and_severity(
    run_recipe, check, figures, satisfied_bound, violated_bound
):
    described = run_check(run_recipe, f"function: {{name: {check}}}")
    assert figures.items() <= described.figures.items()
    bounds = (satisfied_bound, f"{violated_bound}, severity: warn", violated_bound)
    verdicts = [run_check(run_recipe, f"function: {{name: {check}, {bound}}}").verdict for bound in bounds]
    assert [described.verdict, *verdicts] == ["described", "passed", "warned", "failed"]


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("return {'mean': frame['n'].to_numpy().mean()}", "described"),
        ("return frame.height == rows", "passed"),
        ("return (frame['id'].to_numpy() == '8').all()", "failed"),
        ("assert frame.is_empty(), 'no'", "failed"),
    ],
)
def test_user_check_return_value_determines_verdict(run_recipe, body, verdict):
    code = f"def user_check(frame, rows):\n    {body}"
    assert (
        run_check(run_recipe, "function: {name: user_check, arguments: {rows: 4}}", code).verdict == verdict
    )


def test_failed_check_prevents_output_and_is_not_cached(run_recipe, tmp_path):
    recipe = "steps: [{transform: unique, in: a.csv, out: x.csv}]\nchecks: [function: {name: get_dim, max_rows: 1}]"
    assert "above 1" in run_failing_recipe(run_recipe, recipe).error
    assert not (tmp_path / "x.csv").exists()
    assert run_recipe(no_checks=True).steps[0].outputs[0].checks == []
    assert "above 1" in run_failing_recipe(run_recipe).error
    (tmp_path / "a.csv").unlink()
    assert "above 1" in run_failing_recipe(run_recipe, checks_only=True).error
    assert run_recipe(recipe.replace("1}", "3}"), checks_only=True).steps[0].status == "checked"


def test_shared_check_that_applies_to_no_output_is_noted(run_recipe):
    report = run_recipe(
        "steps: [{transform: unique, in: a.csv, out: x.csv}]\nchecks: [function: {name: count_uniques, id_name: idd}]"
    )
    assert "did you mean 'id'" in report.notes[0]


def test_step_overrides_configs_and_reads_from_url(run_recipe, write_file, tmp_path):
    (tmp_path / "other").mkdir()
    write_file("other/reverse.py", "def reverse(frame):\n    return frame.reverse()")
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(f"{url}/in.dat", b"x;y\n1;a\n2;b\n")
    recipe = f"""
        configs: {{data_dir: "{url}", reader: {{name: csv, separator: ";"}}, writer: parquet}}
        steps:
          - {{transform: unique, in: in.dat, out: middle}}
          - transform: reverse
            in: middle
            out: end
            local_dir: other
            transform_files: [reverse.py]
            configs: {{reader: parquet, writer: jsonl}}
    """
    run_recipe(recipe)
    assert fsspec.filesystem("memory").cat_file(f"{url}/end") == b'{"x":2,"y":"b"}\n{"x":1,"y":"a"}\n'
    assert get_executed_steps(run_recipe()) == set()


def test_table_transforms_compose_across_file_formats(run_recipe, tmp_path):
    run_recipe("""
        steps:
          - {transform: {name: split, by: id, values: [007], rest: true}, in: a.csv, out: [x.parquet, y.parquet]}
          - {transform: {name: aggregate, by: id, columns: {total: sum(n)}}, in: y.parquet, out: sums.parquet}
          - {transform: {name: join, on: id, how: left}, in: [a.csv, sums.parquet], out: joined.json}
          - {transform: {name: derive, columns: {twice: 2 * total}}, in: joined.json, out: derived.tsv.gz}
          - {transform: {name: sort, by: day, descending: true}, in: derived.tsv.gz, out: sorted.jsonl}
          - {transform: {name: rename, columns: {id: who}}, in: sorted.jsonl, out: renamed.csv}
          - {transform: {name: select, columns: [who, twice]}, in: renamed.csv, out: end.csv}
    """)
    assert (tmp_path / "end.csv").read_text() == "who,twice\n8,4\n8,4\n007,\n"


def test_csv_round_trip_preserves_ids_and_formulas(run_recipe, write_file, tmp_path):
    write_file("a.csv", "zip,long,said,n\r\n\r\n01234,123456789012345678901,=1+1,-5\r\n\r\n")
    run_recipe(
        "steps: [{transform: unique, in: a.csv, out: x.csv}, {transform: unique, in: x.csv, out: y.parquet}]"
    )
    assert "'=1+1,-5" in (tmp_path / "x.csv").read_text()
    assert pl.read_parquet(tmp_path / "y.parquet").rows() == [("01234", "123456789012345678901", "=1+1", -5)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"a,b,c\n1,2,3\n4,5\n6,7,8", "line 3 has 2"),
        (b'a,b\n1,"2', "line 2 is truncated"),
        ("a,b\n1,2\n".encode("utf-16"), "set the reader's `encoding`"),
    ],
)
def test_malformed_csv_is_rejected(run_recipe, tmp_path, content, expected_message):
    (tmp_path / "a.csv").write_bytes(content)
    assert (
        expected_message
        in run_failing_recipe(run_recipe, "steps: [{transform: unique, in: a.csv, out: x.csv}]").error
    )


def test_report_escapes_markdown_and_redacts_credentials(run_recipe, tmp_path):
    markup = "<img src=x> [a](b) *c* _d_ `e` | f &amp; ~~g~~"
    step = {
        "name": '```\n"] # h',
        "description": f"1. {markup}",
        "transform": "leak",
        "in": str(tmp_path / "a.csv"),
        "out": "x.csv",
        "data_dir": "memory://ana:hunter2@host/data?signature=sesame",
    }
    code = "def leak(frame):\n    raise OSError('hunter2 was refused at ftp://bo:swordfish@host/x?key=abcd')"
    report = run_failing_recipe(run_recipe, f"{USER_CODE_CONFIG}steps: [{json.dumps(step)}]", code)
    markdown, document = (Path(name).read_text() for name in report.files)
    for secret in ("hunter2", "sesame", "swordfish", "abcd"):
        assert secret not in markdown + document + report.error
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inline_tokens = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline_tokens} == {"text", "strong_open", "strong_close"}
    assert f"1. {markup}" in [token.content for token in inline_tokens]
    assert [token.info for token in tokens if token.type == "fence"] == ["mermaid"]


@pytest.mark.slow
def test_cli_reports_user_error_without_traceback(write_file):
    write_file("user_code.py", "def make():\n    return 1 / 0\n")
    recipe = write_file("recipe.yaml", USER_CODE_CONFIG + "steps: [{transform: make, out: x.csv}]")
    command = [sys.executable, "-m", "stream", "recipe", "run", recipe, "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, json.loads(process.stdout)["steps"][0]["status"]) == (1, "failed")
    [line] = process.stderr.splitlines()
    assert "user_code.py, line 2: ZeroDivisionError" in line


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_csv_reader_detects_separator(run_recipe, write_file, tmp_path, separator):
    write_file("a.csv", f"x{separator}y\n1{separator}2\n")
    run_recipe("steps: [{transform: unique, in: a.csv, out: x.parquet}]")
    assert pl.read_parquet(tmp_path / "x.parquet").to_dicts() == [{"x": 1, "y": 2}]


def test_csv_reader_rejects_wrong_configured_separator(run_recipe):
    recipe = "steps: [{transform: unique, in: a.csv, out: x.json, reader: {name: csv, separator: ;}}]"
    assert 'separator: ","' in run_failing_recipe(run_recipe, recipe).error
