"""Prometheus metrics, from the ingestion counters and the monitor's latest snapshot. Their names are public."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream.common.time import MIN_TIME_US, SECOND_US
from stream.web.ingest.write_queue import IngestQueue
from stream.web.pipeline_monitor import PipelineMonitor, PipelineSnapshot


class MetricsCollector(Collector):
    """`status_counts` has the number of ingestion responses with each HTTP status."""

    def __init__(self, queue: IngestQueue, monitor: PipelineMonitor, status_counts: Counter[int]) -> None:
        self._queue = queue
        self._monitor = monitor
        self._status_counts = status_counts

    def collect(self) -> Iterator[Metric]:
        queue, monitor = self._queue, self._monitor
        yield from PROCESS_COLLECTOR.collect()
        is_ready = not (queue.unready_reason or monitor.unready_reason)
        yield GaugeMetricFamily("funnelstream_ready", "Whether /healthz returns 200.", float(is_ready))
        yield _add_samples(
            CounterMetricFamily("funnelstream_intake_requests", "Ingestion requests.", labels=["status"]),
            {str(status): count for status, count in self._status_counts.items()},
        )
        yield _add_samples(
            CounterMetricFamily(
                "funnelstream_intake_events", "Events that this server has stored.", labels=["outcome"]
            ),
            {"accepted": queue.accepted_count, "rejected": queue.rejected_count},
        )
        yield GaugeMetricFamily(
            "funnelstream_intake_queue_bytes",
            "Size of the request bodies that are being received or are waiting to be written.",
            queue.queued_bytes,
        )
        if monitor.snapshot:
            yield from _collect_agent_metrics(monitor.snapshot, monitor.lag)


def _collect_agent_metrics(snapshot: PipelineSnapshot, total_lag: int) -> Iterator[Metric]:
    progress = snapshot.progress
    track_states = [shard.track for shard in progress.shards]
    stored_version_sum = sum(snapshot.stored_versions)
    units = "Input records for route and track, aggregate publications for count"
    yield _add_samples(
        CounterMetricFamily(
            "funnelstream_agent_work", f"{units}, models for refit, forecasts for simulate.", labels=["agent"]
        ),
        {
            "route": sum(progress.positions.values()),
            "track": sum(state.read_count for state in track_states),
            "count": stored_version_sum,
            "refit": snapshot.model_count,
            "simulate": snapshot.forecast_count,
        },
    )
    yield _add_samples(
        GaugeMetricFamily("funnelstream_agent_lag", f"{units}.", labels=["agent"]),
        {
            "route": progress.input_lag,
            "track": total_lag - progress.input_lag,
            "count": max(0, sum(state.version for state in track_states) - stored_version_sum),
        },
    )
    rejected_count = sum(state.rejected_count for state in track_states)
    yield CounterMetricFamily("funnelstream_rejected", "Rejected records, from any producer.", rejected_count)
    yield GaugeMetricFamily("funnelstream_generation", "The live generation.", progress.generation.number)
    if (as_of_us := min(state.as_of_us for state in track_states)) != MIN_TIME_US:
        yield GaugeMetricFamily(
            "funnelstream_as_of_seconds", "The as-of time of the counts.", as_of_us / SECOND_US
        )


def _add_samples(
    family: CounterMetricFamily | GaugeMetricFamily, value_by_label: Mapping[str, int]
) -> Metric:
    for label, value in value_by_label.items():
        family.add_metric([label], value)
    return family
