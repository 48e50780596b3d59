"""Terminal rendering of a report. Long lists are truncated to their largest rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from math import ceil

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stream.analytics.report.schema import AdResult, FunnelReport, Report, StepRevenue, Trend
from stream.cli.output import escape_unprintable, format_seconds, format_share
from stream.cli.render.tables import (
    MAX_ROWS,
    MODEL_FLAG_MESSAGES,
    create_table,
    render_name,
    render_omitted_counts,
)
from stream.common.time import format_duration, load_time_zone
from stream.config.funnel import INTERRUPTED
from stream.config.rules import MISSING_VALUE

_MAX_WIDTH = 110
_AD_WIDTH, _PRODUCT_WIDTH, _REVENUE_WIDTH = 18, 14, 18
# The total width of the numeric columns in the step table and in the segment table.
_STEP_NUMBERS_WIDTH, _SEGMENT_NUMBERS_WIDTH = 36, 56
_MAX_NEXT_EVENTS = 3
_MAX_PERIODS = 62
_PERIOD_FORMATS = {"hour": "%Y-%m-%d %H:%M %z", "day": "%a %Y-%m-%d", "week": "%Y-%m-%d", "month": "%Y-%m"}


def render_report(report: Report, width: int) -> RenderableType:
    """Return `report` laid out for a terminal of `width` columns."""
    width = min(width, _MAX_WIDTH)
    blocks: list[RenderableType] = [_render_headline(report)]
    for funnel in report.funnels:
        blocks += [
            "",
            *_render_funnel_title(funnel),
            _render_steps(funnel, width),
            "",
            _render_outcomes(funnel),
        ]
        if any(drop_off.next for drop_off in funnel.drop_offs):
            blocks += ["", _render_drop_offs(funnel, width)]
        if funnel.segments:
            blocks += ["", *_render_segments(funnel, width)]
        if funnel.trend and funnel.trend.periods:
            blocks += ["", *_render_trend(funnel.trend)]
    if report.ads:
        blocks += ["", *_render_ads(report.ads, width)]
    return Group(*blocks)


def _render_headline(report: Report) -> Text:
    events = report.events
    line = f"{events.read:,} events read, {events.duplicate:,} duplicate, {events.rejected:,} rejected"
    if events.filtered:
        line += f", {events.filtered:,} filtered out"
    if report.as_of:
        line += (
            f"\nAs of {report.as_of.astimezone(load_time_zone(report.zone)):%Y-%m-%d %H:%M:%S} {report.zone}"
        )
    if report.from_day or report.to_day:
        line += f", for entries from {report.from_day or 'the start'} to {report.to_day or 'now'}"
    return Text(line, "dim")


def _render_funnel_title(funnel: FunnelReport) -> Iterator[Text]:
    window = format_duration(timedelta(seconds=funnel.window_s))
    yield Text.assemble(
        (escape_unprintable(funnel.name), "bold"), (f"  {funnel.count}, within {window}", "dim")
    )
    if funnel.options:
        yield Text(escape_unprintable("; ".join(funnel.options)), "dim")


def _render_steps(funnel: FunnelReport, width: int) -> Table:
    revenues = {step.position: _render_revenue([step]) for step in funnel.revenue if step.revenue_by_currency}
    table = create_table(["Step", ""], ["Reached", "Of all", "Of prior", *(["Revenue"] if revenues else [])])
    names = [render_name(step.name, width // 4) for step in funnel.steps]
    name_width = max(len("Step"), *(name.cell_len for name in names))
    bar_width = max(width - name_width - _STEP_NUMBERS_WIDTH - (_REVENUE_WIDTH if revenues else 0), 4)
    previous_required_step = None
    for position, (name, step) in enumerate(zip(names, funnel.steps, strict=True), 1):
        bar_length = ceil(bar_width * step.reached / (funnel.entered or 1))
        table.add_row(
            name,
            ProgressBar(1, 1, bar_length, finished_style="cyan") if bar_length else "",
            f"{step.reached:,}",
            format_share(step.reached, funnel.entered),
            format_share(step.reached, previous_required_step.reached) if previous_required_step else "",
            *([revenues[position]] if position in revenues else []),
        )
        if position not in funnel.optional_steps:
            previous_required_step = step
    return table


def _render_outcomes(funnel: FunnelReport) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right"):
        table.add_column(justify=justify, no_wrap=True)
    for label, style, count, note in (
        ("Converted", "green", funnel.converted, _describe_time_to_convert(funnel)),
        ("Pending", "yellow", funnel.pending, _describe_forecast(funnel)),
        ("Lost", "red", funnel.lost, _describe_losses(funnel)),
    ):
        table.add_row(Text(label, style), f"{count:,}", format_share(count, funnel.entered), Text(note))
    return table


def _describe_time_to_convert(funnel: FunnelReport) -> str:
    durations = funnel.time_to_convert_s
    median, mean, p90 = map(format_seconds, (durations.median, durations.mean, durations.p90))
    return f"median {median}, mean {mean}, 90% within {p90}" if funnel.converted else ""


def _describe_forecast(funnel: FunnelReport) -> str:
    if not funnel.pending:
        return ""
    if funnel.unmodelled:
        return f"no forecast for a funnel with {funnel.unmodelled}"
    if (forecast := funnel.forecast) is None:
        return "too little data for a forecast"
    line = (
        f"forecast: {forecast.expected:,.0f} will convert (90%: {forecast.low:,.0f} to {forecast.high:,.0f})"
    )
    return "\n".join([line, *(MODEL_FLAG_MESSAGES.get(flag, flag) for flag in forecast.flags)])


def _describe_losses(funnel: FunnelReport) -> str:
    phrases, exits = [f"{funnel.timed_out:,} timed out"], dict(funnel.exits)
    if INTERRUPTED in exits:
        phrases.append(f"{exits.pop(INTERRUPTED):,} interrupted")
    if exits:
        exit_counts = ", ".join(f"{escape_unprintable(name)} {count:,}" for name, count in exits.items())
        phrases.append(f"{sum(exits.values()):,} exited ({exit_counts})")
    return ", ".join(phrases)


def _render_drop_offs(funnel: FunnelReport, width: int) -> Table:
    table = create_table(["Lost after", "What they did next"], ["Did nothing", "Lost"])
    for drop_off in funnel.drop_offs:
        next_events = (
            f"{render_name(event.name, width // 5)} {format_share(event.count, drop_off.lost)}"
            for event in drop_off.next[:_MAX_NEXT_EVENTS]
        )
        table.add_row(
            render_name(drop_off.step, width // 4),
            Text(", ".join(next_events) or "-"),
            format_share(drop_off.nothing, drop_off.lost),
            f"{drop_off.lost:,}",
        )
    return table


def _render_segments(funnel: FunnelReport, width: int) -> Iterator[RenderableType]:
    name_width = max(width - _SEGMENT_NUMBERS_WIDTH, 8)
    table = create_table(
        [render_name(" / ".join(funnel.segments[0].values), name_width)],
        ["Entered", "Converted", "Rate", "Pending", "Lost", "Median"],
    )
    for segment in funnel.segments[:MAX_ROWS]:
        table.add_row(
            render_name(" / ".join(segment.values.values()), name_width),
            f"{segment.entered:,}",
            f"{segment.converted:,}",
            format_share(segment.converted, segment.entered),
            f"{segment.pending:,}",
            f"{segment.lost:,}",
            format_seconds(segment.time_to_convert_s.median),
        )
    yield table
    yield from render_omitted_counts(segments=len(funnel.segments) - MAX_ROWS)


def _render_trend(trend: Trend) -> Iterator[RenderableType]:
    table = create_table(
        [f"{trend.count.capitalize()} by {trend.every}"], ["Entered", "Converted", "Rate", "Pending", "Lost"]
    )
    for period in trend.periods[-_MAX_PERIODS:]:
        table.add_row(
            period.start.strftime(_PERIOD_FORMATS[trend.every]),
            f"{period.entered:,}",
            f"{period.converted:,}",
            format_share(period.converted, period.entered),
            f"{period.pending:,}",
            f"{period.lost:,}",
        )
    yield table
    yield from render_omitted_counts(periods=len(trend.periods) - _MAX_PERIODS)


def _render_ads(results: tuple[AdResult, ...], width: int) -> Iterator[RenderableType]:
    """Yield a matrix of the most active ads by as many of the best-selling products as fit in `width`."""
    # Keyed by (company, ad), then by product.
    results_by_ad: dict[tuple[str, str], dict[str, AdResult]] = defaultdict(dict)
    purchase_counts: Counter[str] = Counter()
    click_counts = {}
    for result in results:
        results_by_ad[result.company, result.ad][result.product] = result
        click_counts[result.company, result.ad] = result.clicks
        purchase_counts[result.product] += result.purchases
    sold_products = +purchase_counts
    event_counts = {
        key: click_counts[key] + sum(result.purchases for result in by_product.values())
        for key, by_product in results_by_ad.items()
    }
    top_ads = sorted(results_by_ad, key=lambda key: -event_counts[key])[:MAX_ROWS]
    top_ads.sort(key=lambda key: -click_counts[key])
    revenues = {key: _render_revenue(results_by_ad[key].values()) for key in top_ads}

    revenue_width = max(
        len("Revenue"), *(line.cell_len for text in revenues.values() for line in text.split())
    )
    free_width = width - revenue_width - len(f"{max(click_counts.values()):6,}") - 4
    max_products = max((free_width - _AD_WIDTH) // _PRODUCT_WIDTH, 1)
    products = [product for product, _ in sold_products.most_common(max_products)]
    name_width = max(free_width - _PRODUCT_WIDTH * len(products), _AD_WIDTH)
    companies = {company for company, _ in results_by_ad} - {MISSING_VALUE}
    only_company = escape_unprintable(min(companies)) if len(companies) == 1 else None

    yield Text.assemble(("Ads", "bold"), ("  conversions, and their share of clicks", "dim"))
    table = create_table(
        [render_name(f"{only_company} ad" if only_company else "Ad", name_width)],
        ["Clicks", *(render_name(product, _PRODUCT_WIDTH - 2) for product in products), "Revenue"],
    )
    for company, ad in top_ads:
        click_count = click_counts[company, ad]
        name = ad if click_count > 0 else "(no click)"
        if company != MISSING_VALUE and not only_company:
            name += f" / {company}"
        table.add_row(
            render_name(name, name_width),
            f"{click_count:,}" if click_count > 0 else "-",
            *(_render_sales(results_by_ad[company, ad].get(product)) for product in products),
            revenues[company, ad],
        )
    yield table
    yield from render_omitted_counts(
        ads=len(results_by_ad) - MAX_ROWS, products=len(sold_products) - len(products)
    )


def _render_sales(result: AdResult | None) -> Text:
    if result is None:
        return Text("-", "dim")
    if result.rate is None:
        return Text(f"{result.purchases:,} sold")
    return Text.assemble(f"{result.conversions:,} ", (f"{result.rate:5.1%}", "cyan"))


def _render_revenue(results: Iterable[AdResult | StepRevenue]) -> Text:
    sums_by_suffix: dict[str, Decimal] = defaultdict(Decimal)
    for result in results:
        for currency, amount in result.revenue_by_currency.items():
            sums_by_suffix["" if currency == MISSING_VALUE else f" {render_name(currency, 5)}"] += amount
    lines = [f"{amount:,.2f}{suffix}" for suffix, amount in sorted(sums_by_suffix.items())]
    return Text("\n".join(lines if len(lines) <= 3 else [f"{len(lines):,} currencies"]) or "-")
