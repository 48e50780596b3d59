"""The settings that determine the counts. A generation stores them, and rejects a worker whose rules differ."""

from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from stream.common.time import load_time_zone
from stream.config.field_types import Duration, FrozenModel, Name, Names, validate_unique_names
from stream.config.funnel import MAX_DIMENSIONS, Funnel
from stream.config.mapping import MAX_MAPPINGS, SEGMENT_PRESET, Mapping
from stream.errors import SettingError

MAX_FUNNELS = 64
MAX_SHARDS = 1024

MISSING_VALUE = "(none)"

# The descriptive fields that histories store under any configuration.
CORE_FIELDS = ("type", "state", "ad", "company", "campaign", "channel", "product", "currency")
# Where a mapping reads one of these fields from elsewhere, a setting that names it means the source's own column.
# Histories store that column under the second name.
SHADOW_PROPERTIES = {"type": "(type)", "state": "(state)"}
CLOCK_DIMENSIONS = ("weekday", "hour")
CLICK_DIMENSIONS = ("campaign", "channel", "ad")


class LiveSteps(FrozenModel):
    """The stored identity of a live recipe's transforms: a hash of their code and arguments, never the code."""

    digest: str
    # The properties that the transforms read, in addition to those that histories store.
    reads: tuple[str, ...] = ()


class Rules(FrozenModel):
    """Funnels, segments, attribution options and input mappings. The JSON form is a stored format."""

    funnels: tuple[Funnel, ...] = Field(default=(Funnel(),), min_length=1, max_length=MAX_FUNNELS)
    by: Names = Field(default=(), max_length=MAX_DIMENSIONS)
    zone: Annotated[str, AfterValidator(lambda name: load_time_zone(name).key)] = "UTC"
    lookback: Duration = timedelta(days=30)
    # Attribution: the click fields for the channel and the landing page, and the half-life of time decay.
    attribute_by: Name = "channel"
    landing_page: Name = "landing_page"
    half_life: Duration = timedelta(days=7)
    # The properties, in addition to `by`, that predict a person's conversion probability.
    traits: Names = Field(default=(), max_length=MAX_DIMENSIONS)
    # A file or topic uses the first of `mappings` whose `sources` match it, or else `mapping`.
    mapping: Mapping = Mapping()
    mappings: tuple[Mapping, ...] = Field(default=(), max_length=MAX_MAPPINGS)
    shards: int = Field(default=8, ge=1, le=MAX_SHARDS)
    # Derived from the `live_recipe` setting when the host attaches that recipe.
    live_steps: LiveSteps | None = None

    @model_validator(mode="after")
    def _validate_rules(self) -> Self:
        validate_unique_names("funnel", [funnel.name for funnel in self.funnels])
        validate_unique_names("segment", list(self.by))
        validate_unique_names("trait", list(self.traits))
        property_count = len({name for funnel in self.funnels for name in funnel.properties})
        if property_count > MAX_DIMENSIONS:
            raise ValueError(
                f"`where` and `hold` may use at most {MAX_DIMENSIONS} properties in total, not {property_count}"
            )
        if self.mapping.sources or not all(mapping.sources for mapping in self.mappings):
            raise ValueError(
                "each of `mappings` names its files or topics in `sources`; `mapping` must not set `sources`"
            )
        return self

    def get_funnel(self, name: str | None = None) -> Funnel:
        """Return the funnel `name`, or the first if `name` is None. Raise `SettingError` if it is unknown."""
        for funnel in self.funnels:
            if name in (None, funnel.name):
                return funnel
        funnel_names = ", ".join(funnel.name for funnel in self.funnels)
        raise SettingError(f"there is no funnel {name!r}; choose one of: {funnel_names}")

    def get_mapping(self, source: str) -> Mapping:
        """Return the mapping for the file or topic `source`."""
        return next((mapping for mapping in self.mappings if mapping.matches_source(source)), self.mapping)

    @property
    def segment_mapping(self) -> Mapping:
        """The mapping for messages posted to the Segment-compatible API."""
        for mapping in self.mappings:
            if SEGMENT_PRESET in mapping.sources:
                return mapping
        return self.mapping if self.mapping.preset == SEGMENT_PRESET else Mapping(preset=SEGMENT_PRESET)

    @property
    def decoding_rules(self) -> Self:
        """These rules, extended so that decoding also extracts the properties that the live steps read."""
        if self.live_steps is None:
            return self
        return self.model_copy(update={"traits": self.traits + self.live_steps.reads})

    @property
    def properties(self) -> tuple[str, ...]:
        """The fields that histories must store in addition to `CORE_FIELDS`."""
        entry_properties = (name for name in self.by + self.traits if name not in CLOCK_DIMENSIONS)
        step_properties = sorted(name for funnel in self.funnels for name in funnel.properties)
        names = dict.fromkeys((*entry_properties, self.attribute_by, self.landing_page, *step_properties))
        return tuple(SHADOW_PROPERTIES.get(name, name) for name in names if name not in CORE_FIELDS[2:])

    @property
    def non_segment_traits(self) -> tuple[str, ...]:
        return tuple(name for name in self.traits if name not in self.by)

    @property
    def attribute_fields(self) -> tuple[str, ...]:
        """The fields of an event's attribute set, in stored order."""
        return CORE_FIELDS + self.properties

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return the values that affect the counts. `count` is excluded, since both modes are always stored."""
        field_names = set(Rules.model_fields)
        return self.model_dump(mode="json", include=field_names, exclude={"funnels": {"__all__": {"count"}}})
