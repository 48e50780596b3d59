"""Parsing and validation of a batch recipe. No step runs here."""

import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any
from zipfile import BadZipFile

from fsspec.registry import get_filesystem_class

from stream.common.file_system import FileLocation, join_location
from stream.config.yaml_loader import YamlNode
from stream.errors import FunnelstreamError
from stream.recipes.file_formats import (
    READERS,
    WRITERS,
    compress_content,
    decompress_content,
    detect_file_format,
)
from stream.recipes.funnel_transforms import FUNNEL_TRANSFORMS
from stream.recipes.step_arity import StepArity, infer_step_arity
from stream.transforms.checks import DataCheck
from stream.transforms.errors import RecipeError, RecipeStepError
from stream.transforms.function_binding import BoundFunction, RecipeFunction
from stream.transforms.recipe_sections import RecipeSections, StepDefinition, YamlFields, get_description
from stream.transforms.table_transforms import TABLE_TRANSFORMS

CONFIG_KEYS = ("reader", "writer", "local_dir", "data_dir", "transform_files", "check_files")
BUILTIN_TRANSFORMS = TABLE_TRANSFORMS | FUNNEL_TRANSFORMS

_STEP_KEYS = ("description", "transform", "in", "out", "checks", "type")
# The suffixes of other formats that files of each format commonly have. Plain text may have any suffix.
_AMBIGUOUS_SUFFIXES = {
    "csv": (".txt", ".tsv"),
    "tsv": (".txt", ".csv"),
    "jsonl": (".txt", ".json"),
    "text": ("",),
}


@dataclass(frozen=True)
class RecipeFile:
    """An input or output of a step."""

    location: FileLocation
    node: YamlNode
    # None for an output with a user-defined writer, unless the step also sets `reader`.
    reader: BoundFunction | None
    # None for an input.
    writer: BoundFunction | None = None

    def decode_content(self, content: bytes) -> Any:
        try:
            if self.reader is None:
                raise RecipeStepError("its writer is user-defined, so `reader` must be set too")
            return self.reader(decompress_content(self.location.name, content))
        except (FunnelstreamError, OSError, EOFError, zlib.error, BadZipFile) as error:
            raise RecipeStepError(f"cannot read {self.location.name}: {error}") from None

    def encode_output(self, output: object) -> bytes:
        assert self.writer is not None
        buffer = io.BytesIO()
        try:
            self.writer(output, buffer)
        except FunnelstreamError as error:
            raise RecipeStepError(f"cannot write {self.location.name}: {error}") from None
        return compress_content(self.location.name, buffer)


@dataclass(frozen=True)
class RecipeStep:
    name: str
    node: YamlNode
    description: str
    transform: BoundFunction
    arity: StepArity
    inputs: tuple[RecipeFile, ...]
    outputs: tuple[RecipeFile, ...]
    checks: tuple[DataCheck, ...]
    # The names of the steps that write this step's inputs.
    dependencies: tuple[str, ...] = ()


def parse_steps(sections: RecipeSections) -> list[RecipeStep]:
    """Return the steps in topological order. Raise one `RecipeError` with the first error of every step."""
    steps, error_messages = [], []
    shared_checks = sections.parse_shared_checks()
    for definition in sections.parse_steps(_STEP_KEYS):
        try:
            steps.append(_parse_step(sections, definition, shared_checks))
        except RecipeError as error:
            error_messages.append(str(error))
    if error_messages:
        raise RecipeError("\n".join(dict.fromkeys(error_messages)))
    if not steps:
        raise sections.root.create_error("the recipe has no `steps`")
    return _sort_topologically(steps)


def _parse_step(
    sections: RecipeSections, definition: StepDefinition, shared_checks: tuple[DataCheck, ...]
) -> RecipeStep:
    name, node, fields = definition
    for required_key in ("transform", "out"):
        if required_key not in fields or not fields[required_key].value:
            raise node.create_error(f"the step {name!r} needs `{required_key}`")
    transform = sections.bind_call(fields, "transform", BUILTIN_TRANSFORMS)
    input_nodes = fields["in"].get_items() if "in" in fields else ()
    inputs = tuple(_parse_input(sections, fields, item) for item in input_nodes)
    outputs = tuple(_parse_output(sections, fields, item) for item in fields["out"].get_items())
    arity = infer_step_arity(node, fields.get("type"), transform, len(inputs), len(outputs))
    checks = shared_checks + sections.parse_step_checks(fields)
    return RecipeStep(name, node, get_description(fields), transform, arity, inputs, outputs, checks)


def _parse_input(sections: RecipeSections, fields: YamlFields, node: YamlNode) -> RecipeFile:
    location = _resolve_location(sections, fields, node)
    return RecipeFile(location, node, _select_codec(sections, fields, "reader", READERS, location, node))


def _parse_output(sections: RecipeSections, fields: YamlFields, node: YamlNode) -> RecipeFile:
    location = _resolve_location(sections, fields, node)
    writer = _select_codec(sections, fields, "writer", WRITERS, location, node)
    if writer.user_modules:
        reader = sections.bind_call(fields, "reader", READERS) if "reader" in fields else None
    else:
        reader = replace(writer, function=READERS[writer.name])
    return RecipeFile(location, node, reader, writer)


def _resolve_location(sections: RecipeSections, fields: YamlFields, node: YamlNode) -> FileLocation:
    base_directory, name = str(sections.get_local_directory(fields)), node.get_text("a file name")
    if "data_dir" in fields:
        base_directory = join_location(base_directory, fields["data_dir"].get_text("`data_dir`"))
    location = FileLocation.resolve(name, base_directory)
    if "://" in location.url:
        try:
            get_filesystem_class(location.url.partition("://")[0].partition("::")[0])
        except (ImportError, ValueError) as error:
            raise (node if "://" in name else fields["data_dir"]).create_error(str(error)) from None
    return location


def _select_codec(
    sections: RecipeSections,
    fields: YamlFields,
    key: str,
    builtins: Mapping[str, RecipeFunction],
    location: FileLocation,
    node: YamlNode,
) -> BoundFunction:
    """Return the "reader" or "writer" (`key`) for `location`.

    The configured function is used, unless it is a built-in and the file's suffix clearly names another format.
    """
    suffix_format = detect_file_format(location.name)
    if key in fields:
        codec = sections.bind_call(fields, key, builtins)
        if arity_error := codec.find_arity_error(1 if key == "reader" else 2):
            raise fields[key].create_error(arity_error)
        is_other_format = suffix_format in builtins and suffix_format != codec.name
        file_name = location.name.lower().removesuffix(".gz")
        is_ambiguous = file_name.endswith(_AMBIGUOUS_SUFFIXES.get(codec.name, ()))
        if codec.user_modules or not is_other_format or is_ambiguous:
            return codec
    if suffix_format not in builtins:
        suffixes = ", ".join(f".{name}" for name in builtins if name != "text")
        raise node.create_error(
            f"cannot infer the format of {location.name!r}; end its name with one of {suffixes}, or set `{key}`"
        )
    return BoundFunction(suffix_format, builtins[suffix_format], {}, {})


def _sort_topologically(steps: list[RecipeStep]) -> list[RecipeStep]:
    """Return `steps` with their `dependencies` set, each after those that it depends on."""
    producers: dict[FileLocation, str] = {}
    for step in steps:
        for output in step.outputs:
            location = output.location
            if location in producers:
                raise output.node.create_error(
                    f"{location.name} is already written by {producers[location]!r}"
                )
            if any(location == file.location for file in step.inputs):
                raise output.node.create_error(
                    f"{location.name} is also the step's input; write to another file"
                )
            producers[location] = step.name
    steps_by_name = {}
    for step in steps:
        names = dict.fromkeys(producers[file.location] for file in step.inputs if file.location in producers)
        steps_by_name[step.name] = replace(step, dependencies=tuple(names))
    try:
        sorter = TopologicalSorter({name: step.dependencies for name, step in steps_by_name.items()})
        return [steps_by_name[name] for name in sorter.static_order()]
    except CycleError as error:
        cycle = error.args[1]
        raise steps_by_name[cycle[0]].node.create_error(
            f"the steps have a dependency cycle: {' -> '.join(cycle)}"
        ) from None
