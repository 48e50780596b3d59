"""Settings with their live recipe attached, which `config` cannot load because it runs user code."""

from typing import Any

from stream.config.loader import parse_settings
from stream.config.settings import Settings


def parse_settings_with_recipe(values: dict[str, Any]) -> Settings:
    """Return the settings in `values`, with their live recipe attached if they name one.

    Raise `SettingError` if `values` are invalid, and `RecipeError` if the recipe is.
    """
    settings = parse_settings(values)
    if settings.live_recipe is None:
        return settings
    # Imported here so that runs without a live recipe do not pay for the transforms' imports.
    from stream.transforms.live_recipe import attach_live_recipe

    return attach_live_recipe(settings)
