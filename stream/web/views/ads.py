"""The ads view: clicks and sales for each ad and product."""

from dataclasses import dataclass

from stream.analytics.date_range import DateRange
from stream.analytics.report.ads import build_ad_results
from stream.analytics.report.schema import AdResult
from stream.engine.aggregates.aggregate_set import AggregateSnapshot


@dataclass(frozen=True)
class AdsView:
    ads: tuple[AdResult, ...]


def build_ads_view(snapshot: AggregateSnapshot, date_range: DateRange) -> AdsView:
    """Return the results of the clicks in `date_range`."""
    return AdsView(build_ad_results(snapshot.aggregates, date_range))
