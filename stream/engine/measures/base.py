"""The interface between the fold and its measures."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from stream.columnar.jit import Ints
from stream.columnar.string_dictionary import StringDictionary
from stream.common.timezones import get_time_zone_converter
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSet
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.delta import Delta
from stream.engine.state.attribute_sets import AttributeSets
from stream.engine.state.orders import Orders
from stream.engine.state.timelines import Timelines


class FunnelMatches(NamedTuple):
    """The matches of some people at one history version, with one matrix per funnel (see `matching/layout.py`)."""

    timelines: Timelines
    orders: Orders
    users: list[Ints]
    journeys: list[Ints]
    # The timeline row of each journey's entry event.
    entry_rows: list[Ints]


class MatchChanges(NamedTuple):
    """The difference between two `FunnelMatches` of the same people."""

    users: list[Delta]
    journeys: list[Delta]
    duplicate_count: int


class Measure(ABC):
    """Maintain some aggregate tables.

    The contribution of a row must depend on that row alone, so that retracting the row cancels it exactly.
    """

    # A measure that lists its tables is skipped if all of them are omitted.
    tables: ClassVar[tuple[TableSchema, ...]] = ()

    def __init__(self, rules: Rules, attribute_sets: AttributeSets, dictionary: StringDictionary) -> None:
        self.rules = rules
        self.attribute_sets = attribute_sets
        self.dictionary = dictionary
        self.time_zone = get_time_zone_converter(rules.zone)

    def extract_facts(self, matches: FunnelMatches) -> list[Ints]:
        """Return matrices of additional fact rows derived from `matches`, each sorted by person and time."""
        return []

    @abstractmethod
    def aggregate_changes(
        self, changes: MatchChanges, fact_deltas: list[Delta], aggregates: AggregateSet
    ) -> None:
        """Apply `changes` to `aggregates`. `fact_deltas` has the delta of each matrix from `extract_facts`."""
