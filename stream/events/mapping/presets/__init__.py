"""Built-in mappings for the exports of analytics products, in the same form as a user's settings."""

from collections.abc import Callable
from functools import cache

from stream.config.mapping import Mapping, Preset
from stream.events.mapping.presets.amplitude import build_amplitude_preset
from stream.events.mapping.presets.common import Settings
from stream.events.mapping.presets.ga4 import build_ga4_preset
from stream.events.mapping.presets.mixpanel import build_mixpanel_preset
from stream.events.mapping.presets.posthog import build_posthog_preset
from stream.events.mapping.presets.segment import build_segment_preset
from stream.events.mapping.presets.snowplow import SNOWPLOW_COLUMNS, build_snowplow_preset

__all__ = ["SNOWPLOW_COLUMNS", "build_preset"]

_BUILDERS: dict[Preset, Callable[[tuple[str, ...]], Settings]] = {
    "segment": build_segment_preset,
    "posthog": build_posthog_preset,
    "ga4": build_ga4_preset,
    "snowplow": build_snowplow_preset,
    "mixpanel": build_mixpanel_preset,
    "amplitude": build_amplitude_preset,
}


@cache
def build_preset(name: Preset, site_hosts: tuple[str, ...]) -> Mapping:
    """Return the mapping of the preset `name`, in which `site_hosts` are not referrers."""
    return Mapping(**_BUILDERS[name](site_hosts))
