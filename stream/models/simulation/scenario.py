"""The input of a simulation: the population to sample, and the what-if changes to apply."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, model_validator

from stream.config.field_types import FrozenModel, Name
from stream.config.funnel import MAX_DIMENSIONS, MAX_STEPS
from stream.errors import SettingError

MAX_USERS = 1_000_000_000
# The `simulate` agent also publishes forecasts, so one request is limited to about a second of work.
MAX_CLUSTER_USERS = 10_000_000
_MAX_DIMENSION_VALUES = 4_096

DimensionValue = Annotated[str, StringConstraints(max_length=2_000)]
DimensionValues = Annotated[
    tuple[DimensionValue, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value),
    Field(min_length=1, max_length=_MAX_DIMENSION_VALUES),
]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Factor = Annotated[float, Field(ge=0, le=1_000, allow_inf_nan=False)]
Speed = Annotated[float, Field(ge=0.001, le=1_000, allow_inf_nan=False)]
DimensionShares = Annotated[
    dict[DimensionValue, Share], Field(min_length=1, max_length=_MAX_DIMENSION_VALUES)
]


class Scenario(FrozenModel):
    """A simulation, with an optional what-if to compare with it. A transition is named by its target step."""

    funnel: Name | None = Field(None, description="The funnel to simulate. The default is the first.")
    users: int = Field(100_000, ge=1, le=MAX_USERS, description="The number of users who enter.")
    seed: int = Field(0, ge=0, lt=2**63)
    where: dict[Name, DimensionValues] = Field(
        {}, max_length=MAX_DIMENSIONS, description="The values to include, by dimension."
    )
    rates: dict[Name, Share] = Field({}, max_length=MAX_STEPS, description="New transition rates, by step.")
    rate_factors: dict[Name, Factor] = Field(
        {}, max_length=MAX_STEPS, description="Multipliers of the transition rates, by step."
    )
    speeds: dict[Name, Speed] = Field(
        {}, max_length=MAX_STEPS, description="Speed factors, by step. 2 halves the time to reach the step."
    )
    traffic: Factor = Field(1, description="A multiplier of the number of users who enter.")
    mix: dict[Name, DimensionShares] = Field(
        {},
        max_length=1,
        description="New shares for some values of one dimension. The other values divide the remainder.",
    )

    @model_validator(mode="after")
    def _validate_totals(self) -> Self:
        if self.max_users > MAX_USERS:
            raise ValueError(f"users times traffic must be at most {MAX_USERS:,}, not {self.max_users:,}")
        for dimension, shares in self.mix.items():
            if (total := sum(shares.values())) > 1 + 1e-9:
                raise ValueError(
                    f"the mix shares of {dimension!r} add up to {total:.10g}, which is more than 1"
                )
        return self

    @property
    def what_if_users(self) -> int:
        return round(self.users * self.traffic)

    @property
    def max_users(self) -> int:
        return max(self.users, self.what_if_users)

    @property
    def has_changes(self) -> bool:
        return bool(self.rates or self.rate_factors or self.speeds or self.mix or self.traffic != 1)

    @classmethod
    def parse(cls, fields: bytes | dict[str, Any]) -> Self:
        """Return the scenario in `fields`, a dictionary or JSON. Raise `SettingError` for the first invalid field."""
        try:
            return cls.model_validate(fields) if isinstance(fields, dict) else cls.model_validate_json(fields)
        except ValidationError as error:
            first_error = error.errors()[0]
            message = first_error["msg"].removeprefix("Value error, ")
            if location := ".".join(map(str, first_error["loc"]))[:200]:
                raise SettingError(
                    f"invalid simulation {location}: {message} (got {first_error['input']!r:.60})"
                ) from None
            raise SettingError(f"invalid simulation: {message}") from None


class Request(Scenario):
    """A scenario that is sent to a running cluster. The reply has the same `id`."""

    id: Annotated[str, StringConstraints(max_length=200)] | None = None

    @model_validator(mode="after")
    def _validate_cluster_limit(self) -> Self:
        if self.max_users > MAX_CLUSTER_USERS:
            raise ValueError(
                f"a request may simulate at most {MAX_CLUSTER_USERS:,} users, not {self.max_users:,}; "
                "use the simulate command for more"
            )
        return self
