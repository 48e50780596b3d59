"""Check a cluster's connections, permissions and retention, and sample its inputs. Nothing is modified."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

import numpy as np

from stream.admin.provision import resolve_generation
from stream.analytics.config_warnings import find_config_warnings
from stream.broker.kafka import acls
from stream.broker.kafka.broker import KafkaBroker
from stream.client.bootstrap import list_required_topics
from stream.columnar.string_array import StringArray
from stream.common.time import format_duration, get_current_time_us, to_datetime
from stream.config.rules import Rules
from stream.config.settings import Settings
from stream.engine.shard import Shard
from stream.errors import FunnelstreamError
from stream.events.batch import USER_PREFIX, EventBatch, decode_attribute_sets
from stream.events.readers.topic_sample import list_unobserved_paths
from stream.events.transform_decoder import create_decoder
from stream.events.validation.field_errors import FieldError, summarize_invalid_values
from stream.protocol.catalog import Generation
from stream.protocol.receipt_times import compute_receipt_times
from stream.protocol.records import TopicPartition
from stream.protocol.topics import TopicSpec
from stream.store.cassandra import CassandraStore

# The number of records sampled from the end of each input topic.
SAMPLE_RECORD_COUNT = 1000
_MIN_SAMPLE_PER_PARTITION = 10
_MAX_EXAMPLES = 3
# About 3,000 years. A longer retention is unlimited in practice.
_MAX_FINITE_RETENTION_MS = 10**14
_PROVISION_HINT = "a worker creates them if it has permission; otherwise run `funnelstream provision`"

_Level = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class PreflightFinding:
    level: _Level
    about: str
    message: str


@dataclass(frozen=True)
class InputSample:
    topic: str
    read: int
    rejected: int
    # A few accepted events, with the fields that would be stored.
    events: list[dict[str, str | datetime]]
    # The most frequent rejection reasons, with their record counts.
    reasons: dict[str, int]
    # The invalid optional fields of accepted events.
    field_errors: tuple[FieldError, ...] = ()


@dataclass
class PreflightResult:
    findings: list[PreflightFinding] = field(default_factory=list)
    samples: list[InputSample] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        return any(finding.level == "failed" for finding in self.findings)

    def add_finding(self, level: _Level, about: str, message: str) -> None:
        self.findings.append(PreflightFinding(level, about, message))


async def run_preflight(settings: Settings) -> PreflightResult:
    """Check whichever of Kafka and Cassandra `settings` configure. Server errors are returned as findings."""
    result = PreflightResult()
    if settings.kafka:
        try:
            await _check_kafka(settings, KafkaBroker(settings), result)
        except FunnelstreamError as error:
            result.add_finding("failed", "Kafka", str(error))
    if settings.cassandra:
        level, message = await asyncio.to_thread(_check_cassandra, settings)
        result.add_finding(level, "Cassandra", message)
    return result


def _check_cassandra(settings: Settings) -> tuple[_Level, str]:
    try:
        with CassandraStore(settings) as store:
            if missing_tables := store.find_missing_tables():
                return "warning", f"connected; {', '.join(missing_tables)} are missing: {_PROVISION_HINT}"
            store.verify_permissions()
            return "ok", f"connected; may read and write every table of {store.keyspace}"
    except FunnelstreamError as error:
        return "failed", str(error)


async def _check_kafka(settings: Settings, broker: KafkaBroker, result: PreflightResult) -> None:
    generation = await resolve_generation(settings, broker)
    result.add_finding("ok", "Kafka", "connected")
    if differences := settings.find_rule_differences(generation.rules):
        result.add_finding(
            "warning", "rules", f"a worker would reject these settings: {'; '.join(differences)}"
        )

    topics = list_required_topics(broker.names, generation)
    partition_counts = await broker.get_partition_counts(topic.name for topic in topics)
    missing_topics = [topic.name for topic in topics if topic.name not in partition_counts]
    # A worker would create a misspelled input topic, and then count nothing.
    for name in (name for name in settings.inputs if name in missing_topics):
        result.add_finding("failed", "topics", f"input {name} does not exist, or this user may not access it")
    if missing_topics:
        message = f"{', '.join(missing_topics)} are missing or inaccessible: {_PROVISION_HINT}"
        result.add_finding("warning", "topics", message)
    for name, shard_count, _ in broker.names.list_generation_topics(
        generation.number, generation.rules.shards
    ):
        if (partition_count := partition_counts.get(name, shard_count)) != shard_count:
            message = f"{name} has {partition_count} partitions, but there are {shard_count} shards"
            result.add_finding("failed", "topics", message)

    worker_acls = acls.build_worker_acls(broker.names, generation.inputs)
    missing_permissions = await acls.find_missing_permissions(broker, worker_acls, partition_counts)
    for permission in missing_permissions:
        result.add_finding("failed", "rights", f"this user lacks {permission}")
    if not missing_permissions:
        message = f"has a worker's permissions on {len(partition_counts)} topics, its groups and transactions"
        result.add_finding("ok", "rights", message)

    configs = await acls.read_topic_configs(broker, partition_counts)
    result.findings += [
        PreflightFinding(level, "retention", message)
        for topic in topics
        if topic.name in partition_counts
        for level, message in _check_retention(settings, generation, topic, configs.get(topic.name))
    ] or [PreflightFinding("ok", "retention", "no required records will expire")]

    existing_inputs = [name for name in generation.inputs if name in partition_counts]
    await _sample_inputs(settings, broker, generation.rules, existing_inputs, result)


def _check_retention(
    settings: Settings, generation: Generation, topic: TopicSpec, config: Mapping[str, str] | None
) -> Iterator[tuple[_Level, str]]:
    """Yield a problem if `config` lets Kafka delete records of `topic` that are still needed."""
    if config is None:
        yield "warning", f"cannot check {topic.name} without the DescribeConfigs permission"
        return
    if topic.retention_ms or not (limit := _describe_retention_limit(config)):
        return
    if topic.name in generation.inputs:
        if not settings.archive:
            hint = "no archive is set, so a replay will lack the expired records; set `archive`"
            yield "warning", f"{topic.name} {limit}, and {hint}"
    elif topic.name.rpartition(".")[2] not in ("transitions", "dead-letters"):
        hint = "set cleanup.policy=delete, retention.ms=-1 and retention.bytes=-1"
        yield "failed", f"{topic.name} {limit}, but needs unlimited retention; {hint}"
    elif "compact" in config["cleanup.policy"]:
        yield "failed", f"{topic.name} {limit}; set cleanup.policy=delete"


def _describe_retention_limit(config: Mapping[str, str]) -> str | None:
    if "compact" in config["cleanup.policy"]:
        return "is compacted"
    if 0 <= (retention_ms := int(config["retention.ms"])) < _MAX_FINITE_RETENTION_MS:
        return f"retains records for {format_duration(timedelta(milliseconds=retention_ms))}"
    if (retention_bytes := int(config["retention.bytes"])) >= 0:
        return f"retains {retention_bytes:,} bytes per partition"
    return None


async def _sample_inputs(
    settings: Settings, broker: KafkaBroker, rules: Rules, topics: list[str], result: PreflightResult
) -> None:
    """Decode the latest records of `topics` under `rules`, and add samples and findings to `result`."""
    decoder = create_decoder(rules, settings.get_live_transform(rules), require_transform=False)
    shard, records_by_topic = Shard(rules), {}
    for topic in topics:
        records, received_us = await _read_latest_records(broker, await broker.list_partitions([topic]))
        if not records:
            result.add_finding("warning", "inputs", f"{topic} is empty")
            continue
        decoded = decoder.decode_json(StringArray.from_bytes(records), np.array(received_us), topic)
        shard.add_events(decoded.events)
        read_count, rejected_count = len(records), len(decoded.rejected)
        reasons = dict(Counter(rejection.reason for rejection in decoded.rejected).most_common(_MAX_EXAMPLES))
        examples = _build_example_events(rules, decoded.events)
        field_errors = summarize_invalid_values(decoded.invalid_values)
        result.samples.append(InputSample(topic, read_count, rejected_count, examples, reasons, field_errors))
        result.add_finding(
            "failed" if rejected_count == read_count else "warning" if rejected_count else "ok",
            "inputs",
            f"{topic}: {read_count - rejected_count:,} of the last {read_count:,} records would be accepted",
        )
        for error in field_errors:
            result.add_finding("warning", "inputs", f"{topic}: {error.format_message()}")
        records_by_topic[topic] = records
    for message in list_unobserved_paths(records_by_topic, rules):
        result.add_finding("warning", "mapping", message)
    if shard.history.ids.size:
        for warning in find_config_warnings(shard, None):
            result.add_finding("warning", "sample", warning)


async def _read_latest_records(
    broker: KafkaBroker, partitions: list[TopicPartition]
) -> tuple[list[bytes], list[int]]:
    """Return about `SAMPLE_RECORD_COUNT` records from the ends of `partitions`, and their receipt times."""
    records: list[bytes] = []
    received_us: list[int] = []
    offset_ranges = await broker.get_offset_ranges(partitions)
    nonempty_ranges = {partition: offsets for partition, offsets in offset_ranges.items() if offsets}
    for partition, offsets in nonempty_ranges.items():
        sample_size = max(_MIN_SAMPLE_PER_PARTITION, SAMPLE_RECORD_COUNT // len(nonempty_ranges))
        async for batch in broker.read_batches(partition, offsets[-sample_size:]):
            records += batch.values.to_bytes()
            received_us += compute_receipt_times(batch.times_ms, get_current_time_us()).tolist()
    return records, received_us


def _build_example_events(rules: Rules, events: EventBatch) -> list[dict[str, str | datetime]]:
    rows = events.rows[events.rows["attribute_set_id"] >= 0][-_MAX_EXAMPLES:]
    attribute_sets = events.attribute_sets.take(rows["attribute_set_id"])
    columns = [
        column.to_list() for column in decode_attribute_sets(attribute_sets, len(rules.attribute_fields))
    ]
    person_ids = events.ids.take(rows["person"]).to_list()
    return [
        {
            "user_id" if person_id[0] == chr(USER_PREFIX) else "anonymous_id": person_id[1:],
            "timestamp": to_datetime(time_us),
        }
        | {name: value for name, value in zip(rules.attribute_fields, values, strict=True) if value}
        for person_id, time_us, *values in zip(person_ids, rows["time_us"], *columns, strict=True)
    ]
