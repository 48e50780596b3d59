"""Extraction of paths, costs and landing pages from aggregates, and assembly of an attribution from them."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from stream.analytics.attribution.schema import (
    CONVERSION,
    NO_CONVERSION,
    START,
    UNATTRIBUTED,
    Attribution,
    ChannelCredit,
    ChannelTransition,
    Landing,
)
from stream.columnar.jit import Floats
from stream.common.time import to_datetime
from stream.config.rules import MISSING_VALUE
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.aggregates.table_schema import MILLION
from stream.engine.measures.attribution_paths import LANDING_PAGES, PATHS, TIME_DECAY_CREDIT, TOUCH_KEYS
from stream.errors import InputError
from stream.models.attribution.markov import compute_markov_credit, count_chain_transitions
from stream.models.attribution.paths import ChannelPaths, sum_rows_by_group
from stream.models.attribution.rule_based import compute_rule_based_credit
from stream.models.intervals import compute_wilson_interval

MAX_CURRENCIES = 200
_AMOUNT = (pl.col("whole") + pl.col("millionths") // MILLION) + pl.col("millionths") % MILLION / MILLION


@dataclass(frozen=True)
class AttributionData:
    """The input of the attribution models. A path table provides only `paths`."""

    paths: ChannelPaths
    as_of: datetime | None = None
    # Computed by the engine from click times. It has the shape that `compute_rule_based_credit` returns.
    time_decay_credit: Floats | None = None
    # By channel, then by currency.
    costs: dict[str, dict[str, float]] = field(default_factory=dict)
    landings: tuple[Landing, ...] = ()

    def build_attribution(self, model: str, order: int | None) -> Attribution:
        """Return the attribution under `model` and `order`, as `parse_model` returns them."""
        return Attribution(
            model=model,
            order=order,
            as_of=self.as_of,
            **self.totals,
            channels=self.compute_credits(model, order),
            transitions=self.transitions,
            landings=self.landings,
            notes=tuple(self.list_notes(model)),
        )

    @cached_property
    def totals(self) -> dict[str, Any]:
        """The fields of an `Attribution` that are sums over all paths."""
        conversions, *values = self.paths.outcomes.sum(axis=0).tolist()
        return {
            "conversions": conversions,
            "value": _get_single_amount(values),
            "value_by_currency": dict(zip(self.paths.currencies, values, strict=True)),
            "non_converting_paths": float(self.paths.non_conversions.sum()),
        }

    def compute_credits(self, model: str, order: int | None) -> tuple[ChannelCredit, ...]:
        """Return each channel's credit in descending order of conversions, followed by `UNATTRIBUTED`."""
        paths, removal_effects = self.paths, [None] * len(self.paths.channels)
        if order is not None:
            credit, effects = compute_markov_credit(paths, order)
            removal_effects = effects.tolist()
        elif model == "time-decay" and self.time_decay_credit is not None:
            credit = self.time_decay_credit
        else:
            credit = compute_rule_based_credit(paths, model)
        by_channel = dict(
            zip(paths.channels, zip(credit.tolist(), removal_effects, strict=True), strict=True)
        )
        # A channel that occurs only in the truncated middle of long paths has a cost but no credit.
        by_channel |= {
            name: ([0.0] * credit.shape[1], None) for name in sorted(self.costs.keys() - by_channel)
        }
        rows = [self._build_credit(name, outcomes, effect) for name, (outcomes, effect) in by_channel.items()]
        rows.sort(key=lambda row: -round(row.conversions, 9))
        if paths.unattributed.any():
            rows.append(self._build_credit(UNATTRIBUTED, paths.unattributed.tolist(), None))
        return tuple(rows)

    @cached_property
    def transitions(self) -> tuple[ChannelTransition, ...]:
        """The edges of the first-order chain, including those to its two absorbing states."""
        paths, chain = self.paths, count_chain_transitions(self.paths, 1)
        names = [START if channel < 0 else paths.channels[channel] for channel in chain.channels.tolist()]
        state_count, is_nonempty = len(names), paths.lengths > 0
        absorbed_counts = [
            np.bincount(chain.last_states, path_counts[is_nonempty], state_count)
            for path_counts in (paths.outcomes[:, 0], paths.non_conversions)
        ]
        names += [CONVERSION, NO_CONVERSION]
        sources = np.concatenate([chain.sources, np.arange(state_count), np.arange(state_count)])
        targets = np.concatenate([chain.targets, np.repeat([state_count, state_count + 1], state_count)])
        counts = np.concatenate([chain.counts, *absorbed_counts])
        outgoing_counts = np.bincount(sources, counts)
        return tuple(
            ChannelTransition(
                source=names[sources[edge]],
                target=names[targets[edge]],
                count=float(counts[edge]),
                share=float(counts[edge] / outgoing_counts[sources[edge]]),
            )
            for edge in np.lexsort((targets, sources))
            if counts[edge]
        )

    def list_notes(self, model: str | None) -> list[str]:
        """Return the caveats that apply to `model`, or those common to all models if it is None."""
        paths, notes = self.paths, []
        if self.time_decay_credit is None:
            if model == "time-decay":
                notes.append(
                    "a table of paths has no times, so each step back from the conversion halves the weight"
                )
            if model == "markov" and not paths.non_conversions.any():
                notes.append(
                    "the table has no non-converting paths; give their counts in a column named total_null"
                )
        elif not paths.outcomes[:, 0].any():
            notes.append("there are no purchase events, so there is nothing to attribute")
        elif not paths.channels:
            notes.append("there are no ad_click events or other touches, so every purchase is unattributed")
        if paths.channels == [MISSING_VALUE]:
            notes.append(
                "no click names a channel; choose another field with --attribute-by, such as campaign or ad"
            )
        if paths.currencies and (unmatched := sorted(self._cost_currencies - set(paths.currencies))):
            notes.append(
                f"costs in the currency {', '.join(unmatched)} have no return on spend, as no revenue is in it"
            )
        return notes

    @cached_property
    def _cost_currencies(self) -> set[str]:
        return {currency for costs in self.costs.values() for currency in costs}

    def _build_credit(
        self, channel: str, outcomes: list[float], removal_effect: float | None
    ) -> ChannelCredit:
        """Return the credit of `channel`. `outcomes` holds the conversions, and then the value in each currency."""
        conversions, costs = outcomes[0], self.costs.get(channel, {})
        values = dict(zip(self.paths.currencies, outcomes[1:], strict=True))
        returns = {
            currency: values[currency] / cost for currency, cost in costs.items() if currency in values
        }
        cost = _get_single_amount(list(costs.values())) if costs and len(self._cost_currencies) == 1 else None
        return ChannelCredit(
            channel=channel,
            conversions=conversions,
            value=_get_single_amount(outcomes[1:]),
            cost=cost,
            cost_per_conversion=cost / conversions if cost is not None and conversions > 1e-9 else None,
            return_on_spend=returns[next(iter(costs))] if returns and len(costs | values) == 1 else None,
            value_by_currency=values,
            cost_by_currency=costs,
            return_on_spend_by_currency=returns,
            removal_effect=removal_effect,
        )


def build_attribution_data(snapshot: AggregateSnapshot) -> AttributionData:
    """Return the attribution input in `snapshot`. Raise `InputError` if it has more than `MAX_CURRENCIES`."""
    normalize_names = pl.col(pl.String).str.strip_chars().replace("", MISSING_VALUE)
    # Sorted for determinism: floating-point sums depend on the row order, which is arbitrary.
    path_rows, decay_rows, click_rows = (
        snapshot.aggregates.get_frame(table).sort(table.keys).with_columns(normalize_names, amount=_AMOUNT)
        for table in (PATHS, TIME_DECAY_CREDIT, LANDING_PAGES)
    )
    has_amount = pl.col("amount") != 0
    currencies = sorted(
        {*path_rows.filter(has_amount)["currency"], *decay_rows.filter(has_amount)["currency"]}
    )
    if len(currencies) > MAX_CURRENCIES:
        raise InputError(
            f"attribution takes at most {MAX_CURRENCIES} currencies, and purchases have {len(currencies):,}, "
            f"such as {currencies[0][:80]!r}; check the values of their currency field"
        )

    def stack_outcomes(rows: pl.DataFrame, conversions: pl.Series) -> Floats:
        values = (rows["amount"] * (rows["currency"] == currency) for currency in currencies)
        return np.column_stack([conversions.cast(pl.Float64), *values])

    paths = ChannelPaths.from_channel_lists(
        path_rows.select(pl.concat_list(TOUCH_KEYS).list.head(pl.col("length"))).to_series(),
        currencies,
        stack_outcomes(path_rows, path_rows["conversions"]),
        path_rows["nulls"].cast(pl.Float64).to_numpy(),
    )
    time_decay_credit = sum_rows_by_group(
        decay_rows["channel"].cast(pl.Enum(paths.channels)).to_physical().to_numpy(),
        stack_outcomes(decay_rows, decay_rows["shares"] / MILLION),
        len(paths.channels),
    )
    as_of = None if snapshot.as_of_us is None else to_datetime(snapshot.as_of_us)
    return AttributionData(
        paths, as_of, time_decay_credit, _sum_costs(click_rows), _build_landings(click_rows)
    )


def _sum_costs(click_rows: pl.DataFrame) -> dict[str, dict[str, float]]:
    sums = click_rows.group_by("channel", "currency").agg(pl.sum("whole", "millionths"))
    costs: dict[str, dict[str, float]] = {}
    for channel, currency, cost in sorted(sums.select("channel", "currency", _AMOUNT).iter_rows()):
        if cost:
            costs.setdefault(channel, {})[currency] = cost
    return costs


def _build_landings(click_rows: pl.DataFrame) -> tuple[Landing, ...]:
    """Return the landing pages in descending order of clicks, or () if no click has one."""
    if (click_rows["landing_page"] == MISSING_VALUE).all():
        return ()
    sums = click_rows.group_by("landing_page", "channel").agg(pl.sum("clicks", "conversions"))
    return tuple(
        Landing(
            page,
            channel,
            clicks,
            conversions,
            conversions / clicks,
            *compute_wilson_interval(conversions, clicks),
        )
        for page, channel, clicks, conversions in sums.sort(
            -pl.col("clicks"), "landing_page", "channel"
        ).rows()
    )


def _get_single_amount(amounts_by_currency: list[float]) -> float | None:
    """Return the only amount, 0 if there is none, or None if there are several currencies."""
    return sum(amounts_by_currency, 0.0) if len(amounts_by_currency) < 2 else None
