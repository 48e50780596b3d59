"""The attribution view: each channel's credit under every model."""

from dataclasses import dataclass, field
from datetime import datetime

from stream.analytics.attribution.schema import ChannelCredit, Landing
from stream.analytics.attribution.summary import build_attribution_summary, truncate_summary
from stream.engine.aggregates.aggregate_set import AggregateSnapshot

# Bounds the size of the response.
MAX_ATTRIBUTION_ROWS = 200


@dataclass(frozen=True)
class AttributionView:
    """If nothing could be attributed, `notes` gives the reason."""

    notes: tuple[str, ...]
    as_of: datetime | None = None
    conversions: float = 0
    value_by_currency: dict[str, float] = field(default_factory=dict)
    models: dict[str, tuple[ChannelCredit, ...]] = field(default_factory=dict)
    landings: tuple[Landing, ...] = ()


def build_attribution_view(snapshot: AggregateSnapshot) -> AttributionView:
    """Return the attribution summary of `snapshot`, with at most `MAX_ATTRIBUTION_ROWS` rows in each list."""
    summary = truncate_summary(build_attribution_summary(snapshot), MAX_ATTRIBUTION_ROWS)
    return AttributionView(
        notes=summary.notes,
        as_of=summary.as_of,
        conversions=summary.conversions,
        value_by_currency=summary.value_by_currency,
        models=summary.models,
        landings=summary.landings,
    )
