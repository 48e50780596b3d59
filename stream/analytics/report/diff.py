"""Comparison of the report metrics of two aggregate snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from stream.analytics.date_range import ALL_DATES
from stream.analytics.report.ads import build_ad_results
from stream.analytics.report.funnel import build_funnel_report
from stream.analytics.report.schema import FunnelCounts
from stream.common.time import to_datetime
from stream.engine.aggregates.aggregate_set import AggregateSnapshot

MetricValue = int | float | Decimal | str | None
# The report section, the keys within it, and then the metric's name.
MetricPath = tuple[str, ...]

_SECTION_ORDER = ("events", "funnel", "ad", "segment")


@dataclass(frozen=True)
class MetricDifference:
    figure: MetricPath
    # None if that snapshot lacks the metric.
    live: MetricValue
    replayed: MetricValue


def diff_snapshots(live: AggregateSnapshot, replayed: AggregateSnapshot) -> list[MetricDifference]:
    """Return the metrics whose values differ between `live` and `replayed`, grouped by report section."""
    live_metrics, replayed_metrics = dict(_iter_metrics(live)), dict(_iter_metrics(replayed))
    differences = [
        MetricDifference(path, live_metrics.get(path), replayed_metrics.get(path))
        for path in replayed_metrics | live_metrics
        if live_metrics.get(path) != replayed_metrics.get(path)
    ]
    return sorted(differences, key=lambda difference: _SECTION_ORDER.index(difference.figure[0]))


def _iter_metrics(snapshot: AggregateSnapshot) -> Iterator[tuple[MetricPath, MetricValue]]:
    as_of = None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us)
    yield ("events", "read"), snapshot.read_count
    yield ("events", "rejected"), snapshot.rejected_count
    yield ("events", "as_of"), as_of.isoformat().replace("+00:00", "Z") if as_of else None
    for funnel in snapshot.rules.funnels:
        report = build_funnel_report(snapshot, funnel, ALL_DATES, None)
        yield from _iter_count_metrics(("funnel", funnel.name), report)
        for segment in report.segments:
            label = ", ".join(f"{name}={value}" for name, value in sorted(segment.values.items()))
            yield from _iter_count_metrics(("segment", funnel.name, label), segment)
    for ad in build_ad_results(snapshot.aggregates, ALL_DATES):
        prefix = ("ad", ad.company, ad.ad)
        yield (*prefix, "clicks"), ad.clicks
        yield (*prefix, ad.product, "conversions"), ad.conversions
        yield (*prefix, ad.product, "purchases"), ad.purchases
        for currency, revenue in ad.revenue_by_currency.items():
            yield (*prefix, ad.product, f"revenue {currency}".strip()), revenue


def _iter_count_metrics(prefix: MetricPath, counts: FunnelCounts) -> Iterator[tuple[MetricPath, MetricValue]]:
    for position, step in enumerate(counts.steps, 1):
        yield (*prefix, f"{position}. {step.name}"), step.reached
    for name in ("converted", "pending", "exited", "timed_out"):
        yield (*prefix, name), getattr(counts, name)
    yield (*prefix, "mean seconds to convert"), counts.time_to_convert_s.mean
