"""The request parameters of the read API. Each `alias` is the public name."""

from datetime import date
from typing import Annotated, Self

from fastapi import Depends, Query
from pydantic import model_validator

from stream.analytics.date_range import DateRange
from stream.config.funnel import CountMode
from stream.models.simulation.scenario import Scenario
from stream.web.views.filters import ViewFilters

MAX_SIMULATED_USERS = 1_000_000

FunnelParameter = Annotated[str | None, Query(alias="funnel", description="By default, the first funnel.")]
CountParameter = Annotated[
    CountMode | None, Query(alias="count", description="Whether to count users or journeys.")
]


async def _parse_date_range(
    first_day: Annotated[date | None, Query(alias="from", description="The first day of entry.")] = None,
    last_day: Annotated[date | None, Query(alias="to", description="The last day of entry.")] = None,
) -> DateRange:
    return DateRange.parse(first_day, last_day)


DateRangeParameter = Annotated[DateRange, Depends(_parse_date_range)]


async def _parse_filters(
    date_range: DateRangeParameter,
    funnel_name: FunnelParameter = None,
    count_mode: CountParameter = None,
    segments: Annotated[tuple[str, ...], Query(alias="segment", description="NAME=VALUE. Repeatable.")] = (),
) -> ViewFilters:
    # Sorted, so that equivalent requests share a cache entry.
    return ViewFilters(funnel_name, count_mode, date_range, tuple(sorted(segments)))


FiltersParameter = Annotated[ViewFilters, Depends(_parse_filters)]


class ServedScenario(Scenario, defer_build=False):
    """A scenario that is small enough to simulate within a request."""

    @model_validator(mode="after")
    def _check_user_count(self) -> Self:
        if self.max_users > MAX_SIMULATED_USERS:
            raise ValueError(
                f"a server simulates at most {MAX_SIMULATED_USERS:,} users; use the simulate command for more"
            )
        return self
