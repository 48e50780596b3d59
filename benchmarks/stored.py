"""Read funnelstream's results from Cassandra in-process, which keeps the polling overhead low."""

from typing import NamedTuple

from benchmarks.peers.job import build_conversion_key
from benchmarks.workloads import JobResult
from stream.agents.leader.counter_reconciler import (
    ENTRY,
    NO_PRODUCT,
    compute_counter_values,
    read_all_counters,
)
from stream.analytics.report.builder import build_report
from stream.analytics.report.schema import Report
from stream.config.rules import MISSING_VALUE
from stream.protocol.aggregate_rows import (
    AGGREGATE_FORMAT,
    STATUS_KEY,
    RowFragment,
    decode_status,
    join_fragments,
)
from stream.store.aggregate_reader import read_aggregates
from stream.store.cql_schema import CONVERSION_RATE, TRANSITION_COUNTS


class PipelineCounts(NamedTuple):
    """The report without its forecasts, and the nonzero values of the counter tables."""

    report: Report
    counters: dict

    @classmethod
    def from_snapshot(cls, snapshot):
        counters = compute_counter_values(snapshot.rules, snapshot.aggregates)
        return cls(_build_report_without_forecasts(snapshot), _drop_zeros(counters))

    @classmethod
    def from_store(cls, store):
        return cls(
            _build_report_without_forecasts(read_aggregates(store)), _drop_zeros(read_all_counters(store))
        )

    def get_table_counters(self, table):
        return {key: count for key, count in self.counters.items() if key[0] == table.name}

    @property
    def job_result(self):
        """The subset of the counts that the peers also compute."""
        transitions = {
            (funnel, None if source == ENTRY else source, target): count
            for (_, funnel, source, target), count in self.get_table_counters(TRANSITION_COUNTS).items()
        }
        ads = {
            ad if product == NO_PRODUCT else build_conversion_key(ad, product): count
            for (_, _, ad, product), count in self.get_table_counters(CONVERSION_RATE).items()
            if ad != MISSING_VALUE
        }
        return JobResult(transitions, ads)


def count_stored_events(environment, shard_count):
    """Return the number of input records that the stored aggregates include, using one small query."""
    query = (
        f"SELECT data FROM {environment.connections.namespace}.totals "
        f"WHERE format = {AGGREGATE_FORMAT} AND generation = 1 "
        f"AND shard IN ({', '.join(map(str, range(shard_count)))}) AND tally = '{STATUS_KEY.table}'"
    )
    return sum(
        decode_status(join_fragments([RowFragment(STATUS_KEY, 0, 0, data)])).read_count
        for (data,) in environment.cql.execute(query)
    )


def read_transition_counters(store):
    return _drop_zeros(store.read_counters(TRANSITION_COUNTS.name))


def _build_report_without_forecasts(snapshot):
    return build_report(snapshot, get_forecast=lambda _: None)


def _drop_zeros(counters):
    return {key: count for key, count in counters.items() if count}
