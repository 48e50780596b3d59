import json

import pytest

from stream.transforms.errors import RecipeError

VALID_RECIPE = "steps:\n  - {name: first, transform: unique, in: a.csv, out: first.csv}\n"


@pytest.mark.parametrize(
    ("extra_yaml", "line", "expected_message"),
    [
        ("stepz: []", 3, "did you mean 'steps'"),
        ("steps: []", 3, "first set on line 1"),
        ("  - {transform: uniqe, in: a.csv, out: x.csv}", 3, "did you mean 'unique'"),
        ("  - in: a.csv\n    out: x.csv\n    transform:\n      name: sort\n      bye: n", 7, "mean 'by'"),
        ("  - {transform: sort, in: a.csv, out: x.csv}", 3, "missing a required"),
        ("  - {transform: {name: filter, where: 'n >'}, in: a.csv, out: x.csv}", 3, "not an SQL expression"),
        ("  - {transform: unique, in: a.csv}", 3, "needs `out`"),
        ("  - {transform: unique, in: a.csv, out: x.doc}", 3, "cannot infer the format"),
        ("  - {transform: unique, in: a.csv, out: ./a.csv}", 3, "also the step's input"),
        ("  - {transform: unique, in: a.csv, out: first.csv}", 3, "already written by 'first'"),
        ("  - {transform: unique, in: firsd.csv, out: x.csv}", 3, "did you mean 'first.csv'"),
        ("  - {name: first, transform: unique, in: a.csv, out: x.csv}", 3, "also named 'first'"),
        ("  - transform: unique\n    in: a.csv\n    out: x.csv\n    type: Mf1", 6, "is 1f1"),
        ("  - {transform: unique, in: [a.csv, b.csv], out: x.csv}", 3, "with 2 input"),
        ("  - {transform: unique, in: [a.csv, b.csv], out: [x.csv, y.csv], type: MbM}", 3, "with 2 input"),
        (
            "  - {transform: {name: split, by: n, values: [1, 2]}, in: a.csv, out: x.csv}",
            3,
            "returns 2 output",
        ),
        (
            "  - in: a.csv\n    out: x.csv\n    transform:\n      name: fit_kde\n      window: soon",
            7,
            "window",
        ),
        ("  - {transform: {name: simulate, users: -1}, in: a.csv, out: x.csv}", 3, "users"),
        (
            "  - {transform: unique, in: y.csv, out: x.csv}\n  - {transform: unique, in: x.csv, out: y.csv}",
            3,
            "dependency cycle",
        ),
        ("checks:\n  - function: count_uniques", 4, "id_name"),
        ("checks:\n  - function: {name: get_dim, min_rows: many}", 4, "'many'"),
        ("checks:\n  - function: {name: date_range, date_field: d, min: 1/2/2026}", 4, "2026-01-31"),
        ("checks:\n  - function: get_dim\n    severity: loud", 5, "warn or fail"),
        ("configs:\n  data_dir: nothing://x", 4, "not known"),
        ("configs:\n  transform_files: absent.py", 4, "cannot read"),
        ("checks: !!python/object/apply:os.getcwd []", 3, "tag"),
        ("checks: a: b", 3, "not valid YAML"),
    ],
)
def test_invalid_recipe_reports_line_before_any_step_runs(
    run_recipe, tmp_path, extra_yaml, line, expected_message
):
    with pytest.raises(RecipeError, match=f"recipe.yaml, line {line}: .*{expected_message}"):
        run_recipe(VALID_RECIPE + extra_yaml)
    assert not (tmp_path / "first.csv").exists()
    [log_path] = (tmp_path / "logs").glob("*.json")
    assert f"line {line}" in json.loads(log_path.read_text())["error"]


def test_error_lists_every_invalid_step(run_recipe):
    with pytest.raises(RecipeError, match=r"line 3: .*'one'.*\n.*line 4: .*'two'"):
        run_recipe(VALID_RECIPE + "  - {transform: one, out: x.csv}\n  - {transform: two, out: y.csv}")


def test_syntax_error_in_user_module_reports_line(run_recipe):
    with pytest.raises(RecipeError, match=r"user_code\.py, line 2: SyntaxError"):
        run_recipe(VALID_RECIPE + "configs: {transform_files: user_code.py}", code="x = 1\ndef broken(:\n")


def test_alias_expansion_is_bounded(run_recipe):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(RecipeError, match="more than 200,000 values"):
        run_recipe("\n".join(["a0: &a0 x", *levels]))
