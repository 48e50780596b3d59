"""The ad section of a report: clicks, conversions and revenue by ad and product."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from stream.analytics.date_range import DateRange
from stream.analytics.report.schema import AdResult
from stream.config.rules import MISSING_VALUE
from stream.engine.aggregates.aggregate_set import AggregateSource
from stream.engine.aggregates.table_schema import MILLION
from stream.engine.measures.ad_credit import CLICKS, SALES
from stream.models.intervals import compute_wilson_interval


class _CurrencySales(NamedTuple):
    currency: str
    conversions: int
    purchases: int
    units: int
    millionths: int


def build_ad_results(aggregates: AggregateSource, date_range: DateRange) -> tuple[AdResult, ...]:
    """Return the results in `date_range`, sorted by company, ad and product."""
    fill_missing = pl.col("^(company|product|currency)$").replace("", MISSING_VALUE)
    click_rows, sale_rows = (
        date_range.filter_rows(aggregates.get_frame(table)).with_columns(fill_missing)
        for table in (CLICKS, SALES)
    )
    click_sums = click_rows.group_by("company", "ad").agg(pl.sum("clicks"))
    click_counts = {(company, ad): count for company, ad, count in click_sums.iter_rows()}

    sales: dict[tuple[str, str, str], list[_CurrencySales]] = defaultdict(list)
    for row in (
        sale_rows.group_by("company", "ad", "product", "currency").agg(pl.sum(*SALES.sums)).iter_rows()
    ):
        sales[row[:3]].append(_CurrencySales(*row[3:]))
    for company, ad in click_counts.keys() - {key[:2] for key in sales}:
        sales[company, ad, MISSING_VALUE] = []
    return tuple(_build_ad_result(*key, click_counts.get(key[:2], 0), sales[key]) for key in sorted(sales))


def _build_ad_result(
    company: str, ad: str, product: str, clicks: int, sales: list[_CurrencySales]
) -> AdResult:
    conversions, purchases = sum(sale.conversions for sale in sales), sum(sale.purchases for sale in sales)
    revenue, revenue_by_currency = sum_revenue((sale.currency, sale.units, sale.millionths) for sale in sales)
    rates = (
        (conversions / clicks, *compute_wilson_interval(conversions, clicks))
        if clicks
        else (None, None, None)
    )
    return AdResult(
        company,
        ad or MISSING_VALUE,
        product,
        clicks,
        conversions,
        purchases,
        revenue,
        revenue_by_currency,
        *rates,
    )


def sum_revenue(sums: Iterable[tuple[str, int, int]]) -> tuple[Decimal | None, dict[str, Decimal]]:
    """Return the total revenue and the non-zero revenue by currency, from `(currency, units, millionths)` sums.

    The total is None if it would mix currencies.
    """
    amounts = ((currency, units * MILLION + millionths) for currency, units, millionths in sorted(sums))
    by_currency = {currency: Decimal(amount) / MILLION for currency, amount in amounts if amount}
    return sum(by_currency.values(), Decimal()) if len(by_currency) < 2 else None, by_currency
