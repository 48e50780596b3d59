"""The result types of an attribution. Their field names are the keys of its JSON form."""

from dataclasses import dataclass
from datetime import datetime

UNATTRIBUTED = "(unattributed)"
START, CONVERSION, NO_CONVERSION = "(start)", "(conversion)", "(no conversion)"


@dataclass(frozen=True, slots=True)
class ChannelCredit:
    """One channel's credit and cost. A field that would mix currencies or divide by zero is None."""

    channel: str
    conversions: float
    value: float | None
    cost: float | None
    cost_per_conversion: float | None
    return_on_spend: float | None
    value_by_currency: dict[str, float]
    cost_by_currency: dict[str, float]
    return_on_spend_by_currency: dict[str, float]
    # For the Markov model, the share of attributed conversions that would be lost without the channel.
    removal_effect: float | None


@dataclass(frozen=True, slots=True)
class ChannelTransition:
    """An edge of the first-order Markov chain. `share` is its fraction of the transitions from `source`."""

    source: str
    target: str
    count: float
    share: float


@dataclass(frozen=True, slots=True)
class Landing:
    """A landing page's clicks. `conversions` counts last clicks before a purchase; the rate has a 90% interval."""

    landing_page: str
    channel: str
    clicks: int
    conversions: int
    rate: float
    rate_low: float
    rate_high: float


@dataclass(frozen=True, slots=True)
class Attribution:
    """One model's attribution. The conversions and values of `channels` sum to `conversions` and `value`."""

    model: str
    # None unless `model` is `markov`.
    order: int | None
    # None for a path table, and before the first event.
    as_of: datetime | None
    conversions: float
    value: float | None
    value_by_currency: dict[str, float]
    non_converting_paths: float
    channels: tuple[ChannelCredit, ...]
    transitions: tuple[ChannelTransition, ...]
    landings: tuple[Landing, ...]
    # Caveats about the input data.
    notes: tuple[str, ...]
