from pathlib import Path

from stream.cli.schema_export import write_schema_files

SCHEMAS_DIRECTORY = Path(__file__).parents[2] / "schemas"


def read_files(directory):
    return {path.name: path.read_text(encoding="utf-8") for path in directory.iterdir()}


def test_published_schemas_are_up_to_date(tmp_path):
    write_schema_files(tmp_path)
    assert read_files(SCHEMAS_DIRECTORY) == read_files(tmp_path), (
        "run: python -m stream.cli.schema_export schemas"
    )
