"""Funnel definitions: steps, their property conditions, and the matching options."""

import unicodedata
from datetime import timedelta
from functools import cached_property
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from stream.common.time import format_duration, to_microseconds
from stream.config.field_types import (
    Duration,
    FrozenModel,
    Name,
    Names,
    Values,
    split_comma_separated,
    validate_unique_names,
)

MAX_STEPS = 32
MAX_EXITS = 30
MAX_DIMENSIONS = 16

TIMED_OUT = "(timed out)"
INTERRUPTED = "(interrupted)"

CountMode = Literal["users", "journeys"]
Ordering = Literal["loose", "strict", "any"]


def normalize_step_name(name: str) -> str:
    """Return the form of `name` in which steps and events are compared.

    >>> normalize_step_name(" Lead ")
    'lead'
    """
    return unicodedata.normalize("NFC", name.strip()).casefold()


class Condition(FrozenModel):
    """A predicate on an event property. A bare value or list is shorthand for `is`."""

    model_config = ConfigDict(serialize_by_alias=True, allow_inf_nan=False)

    one_of: Values | None = Field(default=None, alias="is")
    none_of: Values | None = Field(default=None, alias="not")
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"is": value}

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("give a value, or any of: is, not, above, at_least, below, at_most")
        return self

    def format_condition(self, property_name: str) -> str:
        """Return this condition on `property_name` as text.

        >>> Condition.model_validate({"not": [0, 1], "at_most": 5}).format_condition("seats")
        'seats not 0 or 1, seats at most 5'
        """
        return ", ".join(
            f"{property_name} {operator.replace('_', ' ')} "
            + (" or ".join(operand) if isinstance(operand, tuple) else str(operand).removesuffix(".0"))
            for operator, operand in self.model_dump(exclude_none=True).items()
        )


class Step(FrozenModel):
    """A funnel step. A bare name is shorthand for a step that matches events of that name."""

    name: Name | None = None
    # The event names that match. The default is `name`.
    event: Values | None = None
    where: dict[Name, Condition] = Field(default={}, max_length=MAX_DIMENSIONS)
    optional: bool = False
    # The maximum time since the previous step.
    within: Duration | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"name": value}

    @model_validator(mode="after")
    def _validate_name_or_event(self) -> Self:
        if not (self.name or self.event):
            raise ValueError("a step needs a name or an event")
        return self

    @model_serializer(mode="wrap")
    def _serialize_as_shorthand(self, serialize: SerializerFunctionWrapHandler) -> Any:
        set_fields = {field: value for field, value in serialize(self).items() if value}
        return self.name if list(set_fields) == ["name"] else set_fields

    def __hash__(self) -> int:
        return hash(self.label)

    @property
    def events(self) -> tuple[str, ...]:
        return self.event or (self.label,)

    @property
    def normalized_events(self) -> frozenset[str]:
        return frozenset(map(normalize_step_name, self.events))

    @property
    def label(self) -> str:
        """The display name: `name`, or else a description of the events and conditions."""
        if self.name:
            return self.name
        conditions = ", ".join(condition.format_condition(name) for name, condition in self.where.items())
        return " or ".join(self.events) + (f" ({conditions})" if conditions else "")


class Funnel(FrozenModel):
    """A sequence of steps to complete within `window` of the first."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: Name = "signup"
    definitions: Annotated[tuple[Step, ...], BeforeValidator(split_comma_separated)] = Field(
        default=("session", "lead", "opportunity", "complete"), alias="steps", validate_default=True
    )
    exits: Names = ()
    window: Duration = timedelta(days=30)
    count: CountMode = "users"
    ordering: Ordering = "loose"
    # A property that must have the same value in all steps of an attempt.
    hold: Name | None = None

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if not 2 <= len(self.definitions) <= MAX_STEPS:
            raise ValueError(f"a funnel must have 2 to {MAX_STEPS} steps, not {len(self.definitions)}")
        if len(self.exits) > MAX_EXITS:
            raise ValueError(f"a funnel may have at most {MAX_EXITS} exits, not {len(self.exits)}")
        step_names = {
            normalize_step_name(name) for step in self.definitions for name in (step.label, *step.events)
        }
        exit_names = [normalize_step_name(name) for name in self.exits]
        if reserved_names := {TIMED_OUT, INTERRUPTED} & {*step_names, *exit_names}:
            raise ValueError(f"the name {min(reserved_names)!r} is reserved")
        for name in self.exits:
            if normalize_step_name(name) in step_names:
                raise ValueError(f"{name!r} is both a step and an exit")
        validate_unique_names("exit", exit_names)
        return self

    @model_validator(mode="after")
    def _validate_step_options(self) -> Self:
        first_step, last_step = self.definitions[0], self.definitions[-1]
        if first_step.optional or last_step.optional:
            raise ValueError(
                "the first and last steps cannot be optional: they are the entry and the conversion"
            )
        if first_step.within:
            raise ValueError(
                "`within` is the time since the previous step, so the first step has none; use `window`"
            )
        for step in self.definitions:
            if self.ordering == "any" and (step.optional or step.within):
                raise ValueError(
                    f"with `ordering: any`, step {step.label!r} cannot be optional or have `within`; "
                    "remove that option, or choose another ordering"
                )
            if step.within and step.within > self.window:
                raise ValueError(
                    f"step {step.label!r} has `within: {format_duration(step.within)}`, which is longer than "
                    f"the funnel's window of {format_duration(self.window)}; increase `window`"
                )
        return self

    @cached_property
    def steps(self) -> tuple[str, ...]:
        """The step names in results. With `ordering: any`, each is a number of completed steps."""
        step_count = len(self.definitions)
        if self.ordering == "any":
            return tuple(f"{completed} of {step_count} steps" for completed in range(1, step_count + 1))
        return tuple(step.label for step in self.definitions)

    @property
    def exit_outcomes(self) -> tuple[str, ...]:
        """The outcomes, other than conversion, that end an attempt before its timeout."""
        return (*self.exits, INTERRUPTED) if self.ordering == "strict" else self.exits

    @property
    def window_us(self) -> int:
        return to_microseconds(self.window)

    @property
    def properties(self) -> tuple[str, ...]:
        """The event properties that `where` conditions and `hold` read."""
        condition_properties = (name for step in self.definitions for name in step.where)
        return (*condition_properties, self.hold) if self.hold else tuple(condition_properties)

    @cached_property
    def purchase_steps(self) -> tuple[int, ...]:
        """The indices of the steps that a purchase event can complete."""
        indices = tuple(i for i, step in enumerate(self.definitions) if "purchase" in step.normalized_events)
        return tuple(range(len(self.definitions))) if indices and self.ordering == "any" else indices

    @cached_property
    def is_sequential(self) -> bool:
        """Whether the fast matcher applies.

        It requires default options, no purchase before the last step, and steps that match either identical
        or disjoint sets of events.
        """
        return (
            self.ordering == "loose"
            and not self.unmodelled_feature
            and self.purchase_steps in ((), (len(self.definitions) - 1,))
            and all(
                (left.normalized_events, left.where) == (right.normalized_events, right.where)
                or left.normalized_events.isdisjoint(right.normalized_events)
                for left, right in combinations(self.definitions, 2)
            )
        )

    @property
    def unmodelled_feature(self) -> str | None:
        """A description of an option in use that the step duration models do not support, or None."""
        if self.hold:
            return "a held property"
        if any(step.within for step in self.definitions):
            return "a window per step"
        return "optional steps" if any(step.optional for step in self.definitions) else None

    @property
    def option_descriptions(self) -> tuple[str, ...]:
        """A description of each non-default matching option."""
        descriptions = []
        if self.ordering == "strict":
            descriptions.append("in strict order")
        elif self.ordering == "any":
            descriptions.append(f"in any order: {', '.join(step.label for step in self.definitions)}")
        if self.hold:
            descriptions.append(f"with the same {self.hold}")
        for step in self.definitions:
            if step.optional:
                descriptions.append(f"{step.label} is optional")
            if step.within:
                descriptions.append(f"{step.label} within {format_duration(step.within)} of the step before")
        return tuple(descriptions)
