"""Query one person's events and how they are counted. The results come from the same fold as the aggregates."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import msgspec
import numpy as np

from stream.columnar.jit import Array, Ints
from stream.columnar.string_array import StringArray
from stream.columnar.string_dictionary import NO_STRING_ID
from stream.common.time import MIN_TIME_US, to_datetime
from stream.config.field_types import Money
from stream.engine.aggregates.table_schema import MILLION
from stream.engine.matching import layout
from stream.engine.matching.last_click import NO_CLICK
from stream.engine.matching.visits import mark_visits
from stream.engine.measures import ad_credit, step_revenue
from stream.engine.measures.base import FunnelMatches
from stream.engine.segment_key import decode_segment_key
from stream.engine.shard import Shard
from stream.engine.state import refunds
from stream.engine.state.attribute_sets import PURCHASE
from stream.engine.state.event_history import FIRST_ROW, EventHistory
from stream.engine.state.timelines import build_timelines
from stream.events.batch import FULL_REFUND, NO_PERSON_ID, decode_attribute_sets

# Only the latest this many events, journeys and purchases are listed, which bounds the result for a bot.
MAX_LISTED_ITEMS = 10_000
_OUTCOME_NAMES = {layout.PENDING: "pending", layout.CONVERTED: "converted", layout.TIMED_OUT: "timed out"}


@dataclass(frozen=True)
class HistoryEvent:
    timestamp: datetime
    # The nonempty fields among those that the history stores.
    fields: dict[str, str]
    # A purchase's value or a click's cost. For a full refund, the amount that remained of its order.
    amount: Money
    # The anonymous id or the alias that the event was forwarded from, if any.
    anonymous_id: str | None
    duplicate: bool
    refund: bool = False
    # Whether the event is a touch for attribution, though no ad click.
    touch: bool = False


@dataclass(frozen=True)
class StepPurchase:
    position: int
    value: Money
    currency: str | None


@dataclass(frozen=True)
class FunnelEntry:
    """How a user or a journey is counted in a funnel."""

    entered: datetime
    segment: dict[str, str]
    depth: int
    # "pending", "converted", "timed out" or "exited".
    outcome: str
    exit: str | None
    # The start time and the last step time of the converted or open attempt.
    started: datetime | None
    moved: datetime | None
    # If pending, the last time at which the attempt can advance from its current step.
    open_until: datetime | None
    # The 1-based positions of the skipped optional steps.
    skipped: list[int]
    # The value of the held property.
    held: str | None
    # If lost, the name of the first event after the last step.
    next_event: str | None
    revenue: list[StepPurchase]


@dataclass(frozen=True)
class JourneyEntry(FunnelEntry):
    step_times: list[datetime | None]
    lost: datetime | None


@dataclass(frozen=True)
class FunnelHistory:
    name: str
    user: FunnelEntry | None
    journeys: list[JourneyEntry]
    journey_count: int


@dataclass(frozen=True)
class PurchaseCredit:
    # The time of the order, which is that of its earliest line.
    purchased: datetime
    product: str
    # Net of refunds.
    value: Money
    # The next three describe the credited click, if there is one.
    clicked: datetime | None
    company: str | None
    ad: str | None
    # Whether this is the first purchase of `product` that is credited to that click.
    conversion: bool


@dataclass(frozen=True)
class RefundCredit:
    refunded: datetime
    # Zero if nothing remained of the order, and otherwise negative.
    value: Money
    currency: str | None
    # The time of the refunded order, and the ad that it is credited to, if there are any.
    purchased: datetime | None
    ad: str | None


@dataclass(frozen=True)
class PersonHistory:
    as_of: datetime | None
    event_count: int
    events: list[HistoryEvent]
    funnels: list[FunnelHistory]
    credits: list[PurchaseCredit]
    refunds: tuple[RefundCredit, ...] = ()


def build_person_history(shard: Shard, person_id: str) -> PersonHistory:
    """Return the history of the prefixed `person_id`. The long histories of `shard` must be flushed."""
    history, as_of_us = shard.history, shard.current_version.as_of_us
    people = history.ids.find_ids(StringArray.from_strings([person_id]))
    people = people[people != NO_STRING_ID]
    matches = shard.fold.match_funnels(people, shard.current_version)
    event_rows = _find_event_rows(history, people)
    listed_rows = event_rows[-MAX_LISTED_ITEMS:]
    refund_rows = matches.orders.refunds[:, refunds.HISTORY_ROW]
    is_duplicate = ~np.isin(listed_rows, np.concatenate([matches.timelines.rows["previous"], refund_rows]))
    events = history.rows.take(listed_rows)
    refunded_amounts = dict(zip(refund_rows, matches.orders.refunds[:, refunds.AMOUNT], strict=True))
    is_refund = (events["amount"] < 0) & (
        history.attribute_sets.event_types[events["attribute_set_id"]] == PURCHASE
    )
    for i in np.flatnonzero(events["amount"] == FULL_REFUND):
        events["amount"][i] = refunded_amounts.get(listed_rows[i], 0)
    purchase_facts = _list_purchase_facts(shard, matches)
    visit_rows = matches.timelines.rows["previous"][mark_visits(matches.timelines, history.attribute_sets)]
    return PersonHistory(
        as_of=None if as_of_us == MIN_TIME_US else to_datetime(as_of_us),
        event_count=len(event_rows),
        events=_build_events(shard, events, is_duplicate, is_refund, np.isin(listed_rows, visit_rows)),
        funnels=[_build_funnel_history(shard, matches, i) for i in range(len(shard.rules.funnels))],
        credits=_build_credits(
            shard, purchase_facts[~matches.orders.is_refund[_find_purchase_rows(shard, matches)]]
        ),
        refunds=_build_refunds(shard, matches, purchase_facts),
    )


def handle_history_query(shard: Shard, person_id: bytes) -> bytes:
    """Return the result of `build_person_history` as MessagePack."""
    return msgspec.msgpack.encode(build_person_history(shard, person_id.decode()))


def _find_event_rows(history: EventHistory, people: Ints) -> Ints:
    """Return the row indexes of the events of `people` in timeline order, including duplicates."""
    row_indexes = history.find_rows(people, np.full(len(people), FIRST_ROW))
    rows = history.rows.take(row_indexes)
    # Without these keys, the timeline of a copy of the rows is not deduplicated.
    rows["event_key"] = rows["order_key"] = 0
    copy = EventHistory(history.attribute_sets, None)
    copy.append_rows(copy.encode_events(history.to_events(rows)))
    timeline = build_timelines(copy, np.flatnonzero(copy.people["length"]), copy.end_row).rows
    event_rows: Ints = row_indexes[timeline["previous"] - FIRST_ROW]
    # Among events with equal timestamps, the counted ones precede the duplicates.
    counted_rows = build_timelines(history, people, history.end_row).rows["previous"]
    return event_rows[np.lexsort((~np.isin(event_rows, counted_rows), timeline["time_us"]))]


def _decode_fields(shard: Shard, set_ids: Ints) -> list[dict[str, str]]:
    names = shard.rules.attribute_fields
    columns = decode_attribute_sets(shard.history.attribute_sets.strings.take(set_ids), len(names))
    rows = zip(*(column.to_list() for column in columns), strict=True)
    return [{name: value for name, value in zip(names, row, strict=True) if value} for row in rows]


def _to_decimal(millionths: int) -> Decimal:
    return Decimal(int(millionths)) / MILLION


def _build_events(
    shard: Shard, rows: Array, is_duplicate: Array, is_refund: Array, is_visit: Array
) -> list[HistoryEvent]:
    source_ids = shard.history.ids.strings.take(rows["other"].clip(min=0)).to_list()
    return [
        HistoryEvent(
            timestamp=to_datetime(row["time_us"]),
            fields=fields,
            amount=_to_decimal(row["amount"]),
            anonymous_id=None if row["other"] == NO_PERSON_ID else source_id[1:],
            duplicate=duplicate,
            refund=refund,
            touch=touch,
        )
        for row, fields, source_id, duplicate, refund, touch in zip(
            rows,
            _decode_fields(shard, rows["attribute_set_id"]),
            source_ids,
            is_duplicate.tolist(),
            is_refund.tolist(),
            is_visit.tolist(),
            strict=True,
        )
    ]


def _build_funnel_history(shard: Shard, matches: FunnelMatches, funnel_index: int) -> FunnelHistory:
    funnel, attribute_sets = shard.rules.funnels[funnel_index], shard.history.attribute_sets
    users, journeys = matches.users[funnel_index], matches.journeys[funnel_index]
    purchase_matcher = step_revenue.StepPurchaseMatcher(matches, attribute_sets, funnel, funnel_index)

    def decode_string(string_id: int) -> str:
        return shard.aggregates.dictionary.strings.take(np.array([string_id])).to_list()[0]

    def build_purchase(fact: Ints) -> StepPurchase:
        currency_id = attribute_sets.get_string_ids("currency")[fact[step_revenue.CURRENCY_SET]]
        return StepPurchase(
            position=int(fact[step_revenue.STEP]) + 1,
            value=_to_decimal(fact[step_revenue.AMOUNT]),
            currency=decode_string(currency_id) or None,
        )

    def build_entry(row: Ints) -> FunnelEntry:
        outcome, has_attempt = int(row[layout.OUTCOME]), row[layout.STEPS_TAKEN] > 0
        return FunnelEntry(
            entered=to_datetime(row[layout.ENTERED]),
            segment=decode_segment_key(decode_string(row[layout.SEGMENT])),
            depth=int(row[layout.DEPTH]),
            outcome=_OUTCOME_NAMES.get(outcome, "exited"),
            exit=None if outcome in _OUTCOME_NAMES else funnel.exit_outcomes[outcome - layout.FIRST_EXIT],
            started=to_datetime(row[layout.STARTED]) if has_attempt else None,
            moved=to_datetime(row[layout.LAST_STEP_TIME]) if has_attempt else None,
            open_until=to_datetime(row[layout.DEADLINE]) if outcome == layout.PENDING else None,
            skipped=[step + 1 for step in range(len(funnel.steps)) if row[layout.SKIPPED] >> step & 1],
            held=decode_string(row[layout.HELD_VALUE]) or None,
            next_event=decode_string(row[layout.NEXT_EVENT]) or None,
            revenue=[build_purchase(fact) for fact in purchase_matcher.find_purchases(row[None])],
        )

    def build_journey(row: Ints) -> JourneyEntry:
        entry, step_times_us = build_entry(row), row[layout.STEP_TIMES :][: row[layout.DEPTH]]
        return JourneyEntry(
            **vars(entry),
            step_times=[
                None if position in entry.skipped else to_datetime(time_us)
                for position, time_us in enumerate(step_times_us, 1)
            ],
            lost=to_datetime(row[layout.LOST]) if row[layout.OUTCOME] >= layout.TIMED_OUT else None,
        )

    return FunnelHistory(
        name=funnel.name,
        user=build_entry(users[0]) if len(users) else None,
        journeys=[build_journey(row) for row in journeys[-MAX_LISTED_ITEMS:]],
        journey_count=len(journeys),
    )


def _find_purchase_rows(shard: Shard, matches: FunnelMatches) -> Ints:
    set_ids = matches.timelines.rows["attribute_set_id"]
    return np.flatnonzero(shard.history.attribute_sets.event_types[set_ids] == PURCHASE)


def _list_purchase_facts(shard: Shard, matches: FunnelMatches) -> Ints:
    """Return the ad credit fact of each row of `_find_purchase_rows`."""
    attribute_sets = shard.history.attribute_sets
    measure = ad_credit.AdCreditMeasure(shard.rules, attribute_sets, shard.aggregates.dictionary)
    fact_rows, _ = measure.extract_facts(matches)
    return fact_rows.compress(
        attribute_sets.event_types[fact_rows[:, ad_credit.ATTRIBUTE_SET]] == PURCHASE, axis=0
    )


def _build_refunds(shard: Shard, matches: FunnelMatches, purchase_facts: Ints) -> tuple[RefundCredit, ...]:
    facts_by_line = dict(zip(_find_purchase_rows(shard, matches), purchase_facts, strict=True))
    listed_refunds, credits = matches.orders.refunds[-MAX_LISTED_ITEMS:], []
    refund_fields = _decode_fields(shard, listed_refunds[:, refunds.ATTRIBUTE_SET])
    for refund, fields in zip(listed_refunds, refund_fields, strict=True):
        purchased = ad = None
        if (fact := facts_by_line.get(refund[refunds.LINE])) is not None:
            purchased = to_datetime(fact[ad_credit.TIME])
            if fact[ad_credit.CLICK_ATTRIBUTE_SET] != NO_CLICK:
                ad = _decode_fields(shard, fact[[ad_credit.CLICK_ATTRIBUTE_SET]])[0].get("ad")
        refunded, value = to_datetime(refund[refunds.TIME]), _to_decimal(refund[refunds.AMOUNT])
        credits.append(RefundCredit(refunded, value, fields.get("currency"), purchased, ad))
    return tuple(credits)


def _build_credits(shard: Shard, purchase_facts: Ints) -> list[PurchaseCredit]:
    fact_rows = purchase_facts[-MAX_LISTED_ITEMS:]
    is_credited = fact_rows[:, ad_credit.CLICK_ATTRIBUTE_SET] != NO_CLICK
    clicks = iter(_decode_fields(shard, fact_rows[is_credited, ad_credit.CLICK_ATTRIBUTE_SET]))
    purchases = _decode_fields(shard, fact_rows[:, ad_credit.ATTRIBUTE_SET])
    credits = []
    for fact, purchase, has_click in zip(fact_rows, purchases, is_credited, strict=True):
        click = next(clicks) if has_click else {}
        credits.append(
            PurchaseCredit(
                purchased=to_datetime(fact[ad_credit.TIME]),
                product=purchase["product"],
                value=_to_decimal(fact[ad_credit.AMOUNT]),
                clicked=to_datetime(fact[ad_credit.CLICK_TIME]) if has_click else None,
                company=click.get("company"),
                ad=click.get("ad"),
                conversion=bool(fact[ad_credit.IS_CONVERSION]),
            )
        )
    return credits
