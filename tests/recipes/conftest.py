from textwrap import dedent

import pytest

import stream


@pytest.fixture
def write_file(tmp_path):
    def write_dedented(name, text):
        path = tmp_path / name
        path.write_text(dedent(text).removeprefix("\n"))
        return path

    return write_dedented


@pytest.fixture
def run_recipe(write_file, tmp_path):
    """Run a recipe in a directory with `a.csv` and `b.csv`. Without `recipe`, run the previous one again."""
    write_file("a.csv", "id,n,day\n007,1,2026-01-01\n8,2,2026-01-05\n8,,2026-01-03\n")
    write_file("b.csv", "id,n,day\nN/A,4,2026-02-01\n")

    def write_and_run(recipe=None, code=None, **options):
        if code:
            write_file("user_code.py", code)
        if recipe:
            write_file("recipe.yaml", recipe)
        return stream.pipe(tmp_path / "recipe.yaml", **options)

    return write_and_run
