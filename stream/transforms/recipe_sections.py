"""Parsing that batch and live recipes share: the `configs`, `steps` and `checks` sections, and user modules."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from stream.config.yaml_loader import YamlNode, load_yaml
from stream.transforms.builtin_checks import BUILTIN_CHECKS
from stream.transforms.checks import DataCheck, Severity
from stream.transforms.errors import RecipeError
from stream.transforms.function_binding import (
    BoundFunction,
    RecipeFunction,
    UserModule,
    bind_function,
    load_user_module,
    parse_call,
)

MAX_RECIPE_BYTES = 2**20
MAX_RECIPE_STEPS = 1_000

YamlFields = dict[str, YamlNode]


class StepDefinition(NamedTuple):
    """A step as written. `fields` includes the recipe's configs, which the step's fields override."""

    name: str
    node: YamlNode
    fields: YamlFields


class RecipeSections:
    """A recipe file whose `configs` may contain `config_keys`. All methods raise `RecipeError`."""

    def __init__(self, path: Path, config_keys: Collection[str]) -> None:
        self.root = load_yaml(path, error_type=RecipeError, max_bytes=MAX_RECIPE_BYTES)
        self._sections = self.root.get_fields("a recipe", ("configs", "steps", "checks"))
        self._recipe_directory = path.parent
        self._config_keys = config_keys
        self._user_modules: dict[Path, UserModule] = {}
        self.configs = self._get_configs(self._sections)

    def parse_steps(self, step_keys: Collection[str]) -> list[StepDefinition]:
        """Return the steps, which may set `step_keys` and configs. An unnamed step takes its transform's name."""
        section = self._sections.get("steps")
        if section is None:
            return []
        entries = (
            section.value.items()
            if isinstance(section.value, dict)
            else (("", node) for node in section.get_items())
        )
        steps: dict[str, StepDefinition] = {}
        for step_number, (key, node) in enumerate(entries, 1):
            if step_number > MAX_RECIPE_STEPS:
                raise node.create_error(f"a recipe may have at most {MAX_RECIPE_STEPS:,} steps")
            fields = node.get_fields("a step", ("name", *step_keys, "configs", *self._config_keys))
            name = fields["name"].get_text("`name`") if "name" in fields else key
            if name in steps:
                raise node.create_error(f"the step on line {steps[name].node.line} is also named {name!r}")
            if not name:
                name = parse_call(fields["transform"], "transform").name if "transform" in fields else "step"
                if name in steps:
                    name += f"-{step_number}"
            steps[name] = StepDefinition(name, node, self.configs | self._get_configs(fields) | fields)
        return list(steps.values())

    def get_local_directory(self, fields: YamlFields) -> Path:
        """Return `local_dir`, resolved against the recipe's directory."""
        name = fields["local_dir"].get_text("`local_dir`") if "local_dir" in fields else ""
        if "://" in name:
            raise fields["local_dir"].create_error(
                "`local_dir` must be a local directory; use `data_dir` for a URL"
            )
        return self._recipe_directory / Path(name).expanduser()

    def bind_call(
        self, fields: YamlFields, key: str, builtins: Mapping[str, RecipeFunction]
    ) -> BoundFunction:
        """Return the function at `fields[key]`, where `key` is "transform", "reader" or "writer"."""
        call = parse_call(fields[key], key)
        return bind_function(call, builtins, self._load_user_modules(fields, "transform_files"))

    def parse_shared_checks(self) -> tuple[DataCheck, ...]:
        """Return the top-level checks, which apply to every step."""
        return self._parse_checks(self._sections.get("checks"), self.configs, is_shared=True)

    def parse_step_checks(self, fields: YamlFields) -> tuple[DataCheck, ...]:
        return self._parse_checks(fields.get("checks"), fields, is_shared=False)

    def _parse_checks(
        self, section: YamlNode | None, fields: YamlFields, *, is_shared: bool
    ) -> tuple[DataCheck, ...]:
        user_modules = self._load_user_modules(fields, "check_files")
        items = section.get_items() if section else ()
        return tuple(_parse_check(item, user_modules, is_shared=is_shared) for item in items)

    def _get_configs(self, fields: YamlFields) -> YamlFields:
        return fields["configs"].get_fields("`configs`", self._config_keys) if "configs" in fields else {}

    def _load_user_modules(self, fields: YamlFields, key: str) -> tuple[UserModule, ...]:
        """Return the modules listed at `fields[key]`. Each file is executed once per recipe."""
        modules = []
        for node in fields[key].get_items() if key in fields else ():
            path = self.get_local_directory(fields) / node.get_text(f"each item of `{key}`")
            if path not in self._user_modules:
                self._user_modules[path] = load_user_module(path, node)
            modules.append(self._user_modules[path])
        return tuple(modules)


def _parse_check(item: YamlNode, user_modules: tuple[UserModule, ...], *, is_shared: bool) -> DataCheck:
    fields = item.get_fields("a check", ("function", "severity")) if isinstance(item.value, dict) else {}
    if fields and "function" not in fields:
        raise item.create_error("a check needs `function: name`")
    call = parse_call(fields.get("function", item), "check")
    severity_node = call.argument_nodes.pop("severity", fields.get("severity"))
    if severity_node and severity_node.value not in ("warn", "fail"):
        raise severity_node.create_error("`severity` must be warn or fail")
    severity: Severity = "warn" if severity_node and severity_node.value == "warn" else "fail"
    function = bind_function(call, BUILTIN_CHECKS, user_modules)
    if arity_error := function.find_arity_error(1):
        raise call.node.create_error(arity_error)
    return DataCheck(function, severity, is_shared)


def get_description(fields: YamlFields) -> str:
    return fields["description"].get_text("`description`") if "description" in fields else ""
