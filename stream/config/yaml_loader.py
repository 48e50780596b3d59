"""The YAML loader for settings and recipes.

Nodes record their line numbers for error messages, and scalars such as `no`, `007` and `1:30` stay strings.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stream.errors import SettingError, format_suggestion

if TYPE_CHECKING:
    import yaml

# Counted after alias expansion, which can make a small file exponentially large.
MAX_YAML_NODES = 200_000
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
_JSON_LITERAL_PATTERN = re.compile(
    r"true|false|True|False|TRUE|FALSE|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?"
)


@dataclass(frozen=True)
class YamlNode:
    """A YAML value and its source position. The line of a mapping's value is the line of its key.

    The `subject` parameter of the accessors describes the value in their error messages.
    """

    file: str
    line: int
    value: dict[str, YamlNode] | list[YamlNode] | str | None
    is_quoted: bool = False
    # The source text of a null, such as "~".
    null_literal: str = ""
    error_type: type[SettingError] = SettingError

    def create_error(self, message: str) -> SettingError:
        """Return an error that prefixes `message` with this node's file and line."""
        return self.error_type(f"{self.file}, line {self.line}: {message}")

    def get_fields(self, subject: str, allowed_keys: Collection[str] | None = None) -> dict[str, YamlNode]:
        """Return the non-null entries of a mapping. Raise if a key is not in `allowed_keys`."""
        if not isinstance(self.value, dict):
            raise self.create_error(f"{subject} must be a mapping of `name: value` lines")
        for key, node in self.value.items():
            if allowed_keys is not None and key not in allowed_keys:
                hint = format_suggestion(key, allowed_keys) or f"; choose from: {', '.join(allowed_keys)}"
                raise node.create_error(f"{subject} has no key {key!r}{hint}")
        return {key: node for key, node in self.value.items() if node.value is not None}

    def get_items(self) -> list[YamlNode]:
        """Return the items of a sequence. Any other value is treated as a sequence of one."""
        return self.value if isinstance(self.value, list) else [self]

    def get_text(self, subject: str) -> str:
        """Return a scalar without surrounding whitespace. Raise if it is blank or not a scalar."""
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.create_error(f"{subject} must be a non-empty string")
        return self.value.strip()

    def to_python(self, *, scalars: Literal["verbatim", "nullable", "typed"]) -> Any:
        """Return the value as dicts, lists and scalars.

        With `scalars="verbatim"`, every scalar is a string. "nullable" converts nulls to None, and "typed" also
        converts unquoted JSON numbers and booleans.
        """
        if isinstance(self.value, dict):
            return {key: node.to_python(scalars=scalars) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.to_python(scalars=scalars) for node in self.value]
        if self.value is None:
            return self.null_literal if scalars == "verbatim" else None
        if scalars == "typed" and not self.is_quoted and _JSON_LITERAL_PATTERN.fullmatch(self.value):
            return json.loads(self.value.lower())
        return self.value


def load_yaml(
    path: Path, *, error_type: type[SettingError] = SettingError, max_bytes: int | None = None
) -> YamlNode:
    """Return the root node of the file `path`, with aliases and `<<` merges expanded.

    Raise `error_type` if the file is unreadable, malformed or larger than `max_bytes`. No message quotes a
    value from the file, since it may be a secret.
    """
    # Imported on first use, to keep it out of the startup time of commands that read no YAML.
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
        if max_bytes is not None and len(content) > max_bytes:
            raise error_type(f"{path} exceeds the size limit of {max_bytes:,} bytes")
        root = yaml.compose(content, yaml.BaseLoader)
        if root is None:
            return YamlNode(str(path), 1, {}, error_type=error_type)
        return _NodeConverter(str(path), error_type).convert_node(root)
    except OSError as error:
        raise error_type(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise error_type(_format_syntax_error(path, error)) from None
    except yaml.YAMLError:
        raise error_type(f"{path} is not UTF-8 text, or has a control character; save it as UTF-8") from None
    except RecursionError:
        raise error_type(f"{path} is nested too deeply, or has an alias inside its own anchor") from None


def _format_syntax_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
    # PyYAML puts any source text that it includes in quotes.
    reason = f" ({error.problem})" if error.problem and not re.search("['\"]", error.problem) else ""
    return (
        f"{path}, line {line}: not valid YAML at column {column}{reason}; "
        "indent with spaces, not tabs, and quote any value that starts with a symbol"
    )


class _NodeConverter:
    """Convert PyYAML's node graph to a tree of at most `MAX_YAML_NODES` nodes."""

    def __init__(self, file: str, error_type: type[SettingError]) -> None:
        self._file = file
        self._error_type = error_type
        self._node_count = 0

    def convert_node(self, source: yaml.Node) -> YamlNode:
        node = YamlNode(self._file, source.start_mark.line + 1, None, error_type=self._error_type)
        self._node_count += 1
        if self._node_count > MAX_YAML_NODES:
            raise node.create_error(f"the file expands to more than {MAX_YAML_NODES:,} values")
        if source.tag.startswith("!") or "python" in source.tag:
            raise node.create_error("YAML tags are not supported; quote a value that starts with `!`")
        if isinstance(source.value, str):
            is_quoted = bool(getattr(source, "style", None))
            if not is_quoted and source.value in _NULL_LITERALS:
                return replace(node, null_literal=source.value)
            return replace(node, value=source.value, is_quoted=is_quoted)
        if getattr(source, "id", None) == "sequence":
            return replace(node, value=[self.convert_node(item) for item in source.value])
        return replace(node, value=self._convert_entries(source.value))

    def _convert_entries(self, entries: list[tuple[yaml.Node, yaml.Node]]) -> dict[str, YamlNode]:
        fields: dict[str, YamlNode] = {}
        for key, value in entries:
            node = replace(self.convert_node(value), line=key.start_mark.line + 1)
            if not isinstance(key.value, str):
                raise node.create_error("a key must be a string")
            if key.value in fields:
                raise node.create_error(
                    f"duplicate key {key.value!r}, first set on line {fields[key.value].line}"
                )
            fields[key.value] = node
        for merged_node in fields.pop("<<").get_items() if "<<" in fields else ():
            fields = merged_node.get_fields("the value of `<<`") | fields
        return fields
