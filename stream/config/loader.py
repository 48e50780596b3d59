"""Loading of settings. Flags override FUNNELSTREAM_* variables, which override the YAML file."""

import os
import re
from collections import abc
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stream.config.field_types import FrozenModel
from stream.config.funnel import Funnel
from stream.config.mapping import Mapping, Value
from stream.config.rules import Rules
from stream.config.settings import ConnectionSettings, Settings
from stream.config.yaml_loader import load_yaml
from stream.errors import SettingError, format_suggestion

ENVIRONMENT_PREFIX = "FUNNELSTREAM_"
# Top-level names that set a field of every funnel, or of `mapping`.
FUNNEL_SHORTHANDS = tuple(
    field.alias or name for name, field in Funnel.model_fields.items() if name != "name"
)
MAPPING_SHORTHANDS = ("user", "time", "event", "time_format", "preset", "columns")
_SETTING_NAMES = (*Settings.model_fields, *FUNNEL_SHORTHANDS, *MAPPING_SHORTHANDS)


def load_settings(config: str | Path | None = None, **flags: Any) -> Settings:
    """Return the settings from the file `config`, the environment and `flags`, ignoring flags that are None.

    Raise `SettingError` if a setting is unknown or invalid.
    """
    return parse_settings(collect_setting_values(config, **flags))


def collect_setting_values(config: str | Path | None = None, **flags: Any) -> dict[str, Any]:
    """Return the merged, unvalidated values that `load_settings` would parse."""
    config = config or os.environ.get(f"{ENVIRONMENT_PREFIX}CONFIG")
    environment = {name: os.environ.get(ENVIRONMENT_PREFIX + name.upper()) or None for name in _SETTING_NAMES}
    sources = (_read_settings_file(Path(config)) if config else {}, environment, flags)
    values = {name: value for source in sources for name, value in source.items() if value is not None}
    for name in values:
        if name not in _SETTING_NAMES:
            is_mapping_field = name in Mapping.model_fields
            hint = (
                "; it belongs under `mapping`"
                if is_mapping_field
                else format_suggestion(name, _SETTING_NAMES)
            )
            raise SettingError(f"there is no setting {name!r}{hint}")
    return values


def parse_settings(values: abc.Mapping[str, Any]) -> Settings:
    """Return `values` as settings, without reading the environment. Raise `SettingError` if one is invalid."""
    values = dict(values)
    if values.get("data_dir") and not values.get("kafka") and not values.get("cassandra"):
        # A single process gains nothing from more shards.
        values.setdefault("shards", 1)
    with _translate_validation_errors():
        if funnel_overrides := _pop_values(values, FUNNEL_SHORTHANDS):
            funnels = Rules(funnels=values.get("funnels", [{}])).funnels
            values["funnels"] = [Funnel(**funnel.model_dump() | funnel_overrides) for funnel in funnels]
        if mapping_overrides := _pop_values(values, MAPPING_SHORTHANDS):
            values["mapping"] = dict(Rules(mapping=values.get("mapping", {})).mapping) | mapping_overrides
        return Settings(**values)


def parse_connection_settings(values: abc.Mapping[str, Any]) -> ConnectionSettings:
    """Return the connection settings among `values`. Raise `SettingError` if one of those is invalid."""
    with _translate_validation_errors():
        return ConnectionSettings(**_pop_values(dict(values), tuple(ConnectionSettings.model_fields)))


@contextmanager
def _translate_validation_errors() -> abc.Iterator[None]:
    try:
        yield
    except ValidationError as error:
        # Pydantic's message quotes the input, which may be a secret.
        raise SettingError(_format_validation_error(error)) from None


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()
    # A union reports one error per alternative. The deepest is from the alternative that the user intended.
    candidates = [detail for detail in details if detail["loc"][:1] == details[0]["loc"][:1]]
    detail = max(candidates, key=lambda item: (item["type"] == "extra_forbidden", len(item["loc"])))
    path = ".".join(str(part) for part in detail["loc"] if not re.search(r"\[|^constrained-", str(part)))
    if detail["type"] == "extra_forbidden":
        models = (
            (Mapping, Value)
            if path.startswith("mapping")
            else set(FrozenModel.__subclasses__()) - {Rules, ConnectionSettings}
        )
        known_names = sorted(name for model in models for name in model.model_fields)
        return f"there is no setting {path!r}{format_suggestion(str(detail['loc'][-1]), known_names)}"
    message = detail["msg"].removeprefix("Value error, ")
    return f"bad setting {path}: {message}" if path else f"bad setting: {message}"


def _pop_values(values: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: values.pop(name) for name in names if name in values}


def _read_settings_file(path: Path) -> dict[str, Any]:
    # Scalars stay strings, so that a step named `null` or the password `0123` is not reinterpreted.
    values = load_yaml(path).to_python(scalars="verbatim") or {}
    if not isinstance(values, dict):
        raise SettingError(f"{path} must contain settings as `name: value` lines")
    return {name: value for name, value in values.items() if value not in ("", "null", "~")}
