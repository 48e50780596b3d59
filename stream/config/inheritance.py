"""Complete a command's setting values with the rules that a data directory or a cluster has stored."""

from collections.abc import Collection, Mapping
from typing import Any

from stream.config.loader import FUNNEL_SHORTHANDS, MAPPING_SHORTHANDS
from stream.config.rules import Rules
from stream.errors import SettingError, format_suggestion

MAPPING_SETTINGS = ("mapping", "mappings", *MAPPING_SHORTHANDS)
# The stored form of `live_recipe` is `live_steps`, which is not set by users.
_RESETTABLE_NAMES = sorted(
    {*Rules.model_fields, *FUNNEL_SHORTHANDS, *MAPPING_SHORTHANDS, "inputs", "live_recipe"} - {"live_steps"}
)


def validate_reset_names(reset_names: Collection[str]) -> None:
    """Raise `SettingError` if one of `reset_names` is not a stored setting."""
    for name in reset_names:
        if name not in _RESETTABLE_NAMES:
            hint = (
                format_suggestion(name, _RESETTABLE_NAMES) or f"; choose from: {', '.join(_RESETTABLE_NAMES)}"
            )
            raise SettingError(f"--reset {name!r} is not a stored setting{hint}")


def inherit_stored_values(
    values: Mapping[str, Any], rules: Rules, inputs: tuple[str, ...], reset_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return `values`, plus each setting of the stored `rules` and `inputs` that is not in `reset_names`.

    Raise `SettingError` if `values` would give several stored funnels the same steps.
    """

    def omit_reset_fields(fields: Mapping[str, Any], resettable_names: Collection[str]) -> dict[str, Any]:
        omitted_names = set(reset_names).intersection(resettable_names)
        return {name: value for name, value in fields.items() if name not in omitted_names}

    stored_values = dict(rules) | {
        "funnels": [omit_reset_fields(funnel.model_dump(), FUNNEL_SHORTHANDS) for funnel in rules.funnels],
        "mapping": omit_reset_fields(dict(rules.mapping), MAPPING_SHORTHANDS),
        "live_steps": None if "live_recipe" in reset_names else rules.live_steps,
        "inputs": inputs,
    }
    inherited_values = omit_reset_fields(stored_values, _RESETTABLE_NAMES)
    inherits_funnels = "funnels" in inherited_values and "funnels" not in values
    has_distinct_steps = len({funnel.definitions for funnel in rules.funnels}) > 1
    if inherits_funnels and has_distinct_steps and ("steps" in values or "steps" in reset_names):
        raise SettingError(
            f"`steps` would apply to every stored funnel ({', '.join(funnel.name for funnel in rules.funnels)}); "
            "list `funnels` in --config to change one, or add --reset funnels to replace them with one funnel"
        )
    return inherited_values | dict(values)
