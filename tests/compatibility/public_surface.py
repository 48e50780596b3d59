"""Lists the public names, one on each line. `python -m tests.compatibility.public_surface` prints them."""

import annotationlib
import inspect
import json
import pkgutil
import re
import tempfile
from pathlib import Path

import typer.main

import stream
from stream.cli import app
from stream.config.settings import Settings
from tests.compatibility.data_directory import (
    SETTINGS_PATH,
    extract_data_directory,
    run_json_command,
    run_server,
)

ROOT = Path(__file__).resolve().parents[2]
DOCUMENTED_IMPORTS = [
    *(f"stream:{name}" for name in stream.__all__),
    *(f"stream:TransitionsApp.{name}" for name in ("agent", "main", "run", "stop")),
    "stream:Report.to_dict",
    *(f"stream.events.models:{name}" for name in ("SignupState", "AdClick", "Purchase", "Identify")),
    "stream.traffic:Traffic",
    "stream.traffic:Traffic.events",
    "stream.models.alerts:alerts_in",
    "stream.events.decode:Decoder",
    "stream.events.decode:Decoder.decode_json",
    "stream.events.marking:mark_segment",
]


def list_commands(command=None, path="funnelstream"):
    command = command or typer.main.get_command(app)
    yield f"command {path}"
    for parameter in command.params:
        names = "/".join([*parameter.opts, *parameter.secondary_opts])
        label = names if names.startswith("-") else "ARGUMENT"
        yield f"command {path} {label} default={parameter.default!r} required={parameter.required}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, f"{path} {name}")


def list_imports():
    for path in DOCUMENTED_IMPORTS:
        value = pkgutil.resolve_name(path)
        yield f"import {path}"
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        parameters = inspect.signature(value, annotation_format=annotationlib.Format.STRING).parameters
        for index, parameter in enumerate(parameters.values()):
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                yield f"import {path} parameter {index} {parameter.name}"
            elif parameter.kind == parameter.KEYWORD_ONLY:
                yield f"import {path} keyword {parameter.name}"


def list_schema(node, path):
    """Yield every leaf of a JSON Schema or OpenAPI document, except its wording."""
    if isinstance(node, dict) and node:
        for key, value in node.items():
            if not (key in ("description", "summary", "title") and isinstance(value, str)):
                yield from list_schema(value, f"{path}/{key}")
    elif isinstance(node, list) and node:
        for item in node:
            name = item.get("name", "") if isinstance(item, dict) else ""
            yield from list_schema(item, f"{path}[{name}]")
    else:
        yield f"{path} = {json.dumps(node)}"


def list_settings():
    schema = Settings.model_json_schema()

    def inline_references(node):
        """Class names are not part of a settings file."""
        if isinstance(node, list):
            return [inline_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        target = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        if "$ref" in node and node["$ref"] not in visited:
            visited.add(node["$ref"])
            node = node | target
        return {key: inline_references(value) for key, value in node.items() if key not in ("$ref", "$defs")}

    visited = set()
    yield from list_schema(inline_references(schema), "settings ")


def list_keys(node, path):
    if isinstance(node, dict):
        for key, value in node.items():
            yield f"{path}.{key}"
            yield from list_keys(value, f"{path}.{key}")
    elif isinstance(node, list):
        for item in node:
            yield from list_keys(item, path)


def list_outputs(scratch_directory):
    """Yield the keys of each command's JSON, the OpenAPI document and the metric names."""
    data_directory = extract_data_directory(scratch_directory)
    stored = ["--data-dir", data_directory, "--config", SETTINGS_PATH]
    with run_server(data_directory) as client:
        yield from list_schema(client.get("/openapi.json").json(), "openapi ")
        for name in re.findall(r"^# TYPE (\S+)", client.get("/metrics").text, re.MULTILINE):
            yield f"metric {name}"
        for arguments in [
            ["report", *stored, "--trend", "week"],
            ["forecast", *stored],
            ["backtest", ROOT / "examples" / "events.csv", "--window", "7d"],
            ["waits", *stored],
            ["simulate", *stored],
            ["attribute", *stored],
            ["chances", *stored],
            ["explain", "u5", *stored],
            ["status", *stored],
            ["audit", *stored],
            ["generations", *stored],
            ["dead-letters", "list", *stored],
            ["forget", "u7", *stored],
            ["replay", *stored, "--window", "20d", "--switch"],
        ]:
            yield from list_keys(run_json_command(*arguments), f"json {arguments[0]} ")


def list_public_surface(scratch_directory):
    lines = {*list_commands(), *list_imports(), *list_settings(), *list_outputs(scratch_directory)}
    for path in (ROOT / "schemas").glob("*.json"):
        lines.update(list_schema(json.loads(path.read_text()), f"schema {path.name} "))
    return sorted(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(*list_public_surface(Path(directory)), sep="\n")
