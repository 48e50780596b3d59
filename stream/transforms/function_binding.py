"""Resolution of the functions that a recipe names, validation of their arguments, and calls to them."""

import hashlib
import inspect
import json
import re
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import polars as pl
from pydantic import TypeAdapter, ValidationError

from stream.config.yaml_loader import YamlNode
from stream.errors import FunnelstreamError, format_suggestion
from stream.transforms.errors import MissingColumnError, RecipeStepError, UserAssertionError

RecipeFunction = Callable[..., Any]

# The warnings of the running step. Built-in functions append to the list.
STEP_NOTES: ContextVar[list[str]] = ContextVar("step_notes")

_MAX_MESSAGE_LENGTH = 500
_MAX_LISTED_COLUMNS = 40
_VALIDATOR_ATTRIBUTE = "argument_validator"


def get_signature(function: RecipeFunction) -> inspect.Signature:
    """Return the signature of `function`, tolerating annotations that only type checkers can resolve."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def validate_arguments_with[Decorated: RecipeFunction](
    validator: Callable[[dict[str, Any]], object],
) -> Callable[[Decorated], Decorated]:
    """Decorate a built-in so that `validator` is called with its arguments when the recipe is parsed.

    If `validator` returns an int, that is the built-in's number of outputs.
    """

    def attach_validator(function: Decorated) -> Decorated:
        setattr(function, _VALIDATOR_ATTRIBUTE, validator)
        return function

    return attach_validator


def compute_json_digest(value: object) -> str:
    """Return the hexadecimal SHA-256 of `value` as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def require_columns(frame: pl.DataFrame, names: Iterable[str]) -> None:
    """Raise `MissingColumnError` unless `frame` has all the columns `names`."""
    for name in names:
        if name not in frame.columns:
            listed_columns = ", ".join(frame.columns[:_MAX_LISTED_COLUMNS])
            hint = format_suggestion(name, frame.columns) or f"; the columns are: {listed_columns}"
            raise MissingColumnError(f"there is no column {name!r}{hint}")


@dataclass(frozen=True)
class UserModule:
    """An executed Python file. `digest` identifies the source that defined `functions`."""

    path: Path
    digest: str
    functions: Mapping[str, RecipeFunction]


def load_user_module(path: Path, node: YamlNode) -> UserModule:
    """Execute the file `path` and return its functions. Errors are reported at `node`, which names the file."""
    try:
        source = path.read_bytes().replace(b"\r\n", b"\n")
    except OSError as error:
        raise node.create_error(f"cannot read {path}: {error.strerror}") from None
    digest = hashlib.sha256(source).hexdigest()
    module = ModuleType(f"recipe_code_{digest[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        # An import could run stale cached bytecode that does not match the digest.
        exec(compile(source, path, "exec"), vars(module))
    except SyntaxError as error:
        raise node.create_error(f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}") from None
    except (Exception, SystemExit) as error:
        raise node.create_error(_format_exception(error, [path])) from None
    functions = {
        name: value for name, value in vars(module).items() if callable(value) and not inspect.isclass(value)
    }
    return UserModule(path, digest, functions)


def _format_exception(error: BaseException, user_paths: Sequence[Path]) -> str:
    """Return `error` on one line, prefixed with its innermost traceback position in `user_paths`."""
    filenames = set(map(str, user_paths))
    user_frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in filenames
    ]
    # Polars appends a blank line and the query plan to its message.
    message = " ".join(str(error).strip().partition("\n\n")[0].split())[:_MAX_MESSAGE_LENGTH]
    if not user_frames:
        return f"{type(error).__name__}: {message}"
    frame = user_frames[-1]
    return f"{frame.filename}, line {frame.lineno}: {type(error).__name__}: {message or frame.line}"


@dataclass(frozen=True)
class BoundFunction:
    """A recipe function with its keyword arguments."""

    name: str
    function: RecipeFunction
    arguments: Mapping[str, Any]
    # The arguments before validation, which are JSON-serializable.
    raw_arguments: Mapping[str, Any]
    # Empty for a built-in function.
    user_modules: tuple[UserModule, ...] = ()
    output_count: int | None = None

    @property
    def identity(self) -> object:
        """The name, arguments and code digests. Stored rules contain a hash of this, so it must not change."""
        return [self.name, self.raw_arguments, [module.digest for module in self.user_modules]]

    @property
    def input_parameters(self) -> list[inspect.Parameter]:
        """The leading positional parameters that `arguments` does not bind."""
        parameters = []
        for parameter in get_signature(self.function).parameters.values():
            is_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            if is_keyword or parameter.name in self.arguments:
                break
            parameters.append(parameter)
        return parameters

    def find_arity_error(self, input_count: int) -> str | None:
        """Return an error message if the function cannot be called with `input_count` inputs."""
        try:
            get_signature(self.function).bind(*[None] * input_count, **self.arguments)
        except TypeError as error:
            return f"{self.name} cannot be called with {input_count} input(s) and these arguments: {error}"
        return None

    def __call__(self, *inputs: object) -> Any:
        """Return the result, with lazy frames collected and multiple outputs as a list.

        Every failure is raised as a `FunnelstreamError`.
        """
        try:
            result = self.function(*inputs, **self.arguments)
            if isinstance(result, list | tuple) or inspect.isgenerator(result):
                return [_collect_if_lazy(output) for output in result]
            return _collect_if_lazy(result)
        # PanicException is not a subclass of Exception.
        except (Exception, SystemExit, pl.exceptions.PanicException) as error:
            if isinstance(error, FunnelstreamError) and not self.user_modules:
                raise
            user_paths = [module.path for module in self.user_modules]
            message = _format_exception(error, user_paths)
            # A lazy frame fails after its function has returned, so the traceback has no user frame.
            if user_paths and not message.startswith(tuple(map(str, user_paths))):
                message = self._format_definition_position() + message
            error_type = UserAssertionError if isinstance(error, AssertionError) else RecipeStepError
            raise error_type(message) from None

    def _format_definition_position(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""


def _collect_if_lazy(value: object) -> object:
    return value.collect() if isinstance(value, pl.LazyFrame) else value


class ParsedCall(NamedTuple):
    """A call as written in a recipe. `kind` is "transform", "reader", "writer" or "check"."""

    node: YamlNode
    kind: str
    name: str
    argument_nodes: dict[str, YamlNode]


def parse_call(node: YamlNode, kind: str) -> ParsedCall:
    """Return the call in `node`: `name`, `{name: ..., argument: ...}` or `{name: ..., arguments: {...}}`."""
    if not isinstance(node.value, dict):
        return ParsedCall(node, kind, node.get_text(f"a {kind}"), {})
    fields = dict(node.value)
    if "name" not in fields:
        raise node.create_error(f"the {kind} needs a `name`, as in {{name: function_name, argument: value}}")
    name = fields.pop("name").get_text("`name`")
    nested_fields = fields.pop("arguments").get_fields("`arguments`") if "arguments" in fields else {}
    return ParsedCall(node, kind, name, nested_fields | fields)


def bind_function(
    call: ParsedCall, builtins: Mapping[str, RecipeFunction], user_modules: tuple[UserModule, ...]
) -> BoundFunction:
    """Return the function of `call`, with its arguments validated.

    A function in `user_modules` shadows one in `builtins`.
    """
    defining_modules = [module for module in user_modules if call.name in module.functions]
    if len({id(module.functions[call.name]) for module in defining_modules}) > 1:
        raise call.node.create_error(
            f"{call.name!r} is defined in both {defining_modules[0].path} and {defining_modules[-1].path}; "
            "rename one"
        )
    if defining_modules:
        return _bind_user_function(call, defining_modules[0].functions[call.name], user_modules)
    if call.name in builtins:
        return _bind_builtin(call, builtins[call.name])
    known_names = [*builtins, *(name for module in user_modules for name in module.functions)]
    files_key = "check_files" if call.kind == "check" else "transform_files"
    hint = format_suggestion(call.name, known_names) or (
        f"; the built-ins are {', '.join(builtins)}, and user-defined functions come from `{files_key}`"
    )
    raise call.node.create_error(f"there is no {call.kind} {call.name!r}{hint}")


def _bind_user_function(
    call: ParsedCall, function: RecipeFunction, user_modules: tuple[UserModule, ...]
) -> BoundFunction:
    arguments, raw_arguments = {}, {}
    for key, node in call.argument_nodes.items():
        expects_string = _get_annotation(call, function, key) in (str, "str")
        arguments[key] = node.to_python(scalars="nullable" if expects_string else "typed")
        raw_arguments[key] = node.to_python(scalars="typed")
    return BoundFunction(call.name, function, arguments, raw_arguments, user_modules)


def _bind_builtin(call: ParsedCall, function: RecipeFunction) -> BoundFunction:
    nodes = call.argument_nodes
    arguments = {key: _parse_argument(nodes[key], key, _get_annotation(call, function, key)) for key in nodes}
    raw_arguments = {key: node.to_python(scalars="nullable") for key, node in nodes.items()}
    validator = getattr(function, _VALIDATOR_ATTRIBUTE, None)
    try:
        validator_result = validator(arguments) if validator else None
    except FunnelstreamError as error:
        # Report the line of the first argument that the message mentions.
        mentioned = (node for key, node in nodes.items() if re.search(rf"\b{re.escape(key)}\b", str(error)))
        raise next(mentioned, call.node).create_error(f"{call.name}: {error}") from None
    output_count = validator_result if isinstance(validator_result, int) else None
    return BoundFunction(call.name, function, arguments, raw_arguments, output_count=output_count)


def _get_annotation(call: ParsedCall, function: RecipeFunction, key: str) -> Any:
    """Return the annotation of the parameter `key`. Raise if `function` does not accept it."""
    parameters = get_signature(function).parameters
    if key in parameters:
        return parameters[key].annotation
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return Any
    raise call.argument_nodes[key].create_error(
        f"{call.name} has no argument {key!r}{format_suggestion(key, parameters)}"
    )


def _parse_argument(node: YamlNode, key: str, annotation: Any) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(node.to_python(scalars="nullable"))
    except ValidationError as error:
        detail = error.errors()[0]
        is_date = detail["type"].startswith("date_")
        message = "write a date as 2026-01-31" if is_date else detail["msg"].removeprefix("Value error, ")
        raise node.create_error(f"invalid argument {key} ({detail['input']!r:.60}): {message}") from None
