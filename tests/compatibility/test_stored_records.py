"""Records written by release c16c75c must decode to the same values.

Decoding ignores unknown keys and defaults missing ones, so a changed key would silently reset a checkpoint. Every
field below therefore has a distinct, non-default value. Never regenerate `v1/records.json`.
"""

import json
from pathlib import Path

import msgspec
import pytest

from stream.engine.aggregates.aggregate_set import RowKey
from stream.engine.aggregates.table_schema import TableSchema
from stream.engine.erasure import TOMBSTONE_FORMAT, ErasureRequest
from stream.protocol import codec
from stream.protocol.aggregate_rows import AGGREGATE_FORMAT, PublicationStatus, RowFragment
from stream.protocol.audit import AUDIT_FORMAT, AuditRequest, AuditResponse, Discrepancy, DiscrepancySummary
from stream.protocol.catalog import CATALOG_FORMAT, Catalog, Generation, StopOffsets
from stream.protocol.checkpoints import (
    CHECKPOINT_FORMAT,
    ROUTE_FORMAT,
    TRACK_FORMAT,
    Checkpoint,
    PlannedArchiveFile,
    RouteState,
    TrackState,
)
from stream.protocol.dead_letters import DeadLetter
from stream.protocol.model_records import ModelVersion
from stream.protocol.queries import QUERY_RESPONSE_FORMAT, QueryResponse
from stream.protocol.records import TopicPartition
from stream.protocol.shard_messages import (
    MESSAGE_FORMAT,
    EventRows,
    InputCounts,
    RetainedAggregates,
    ShardMessage,
    ShardQuery,
    SnapshotHeader,
    Watermark,
)

GOLDEN_PATH = Path(__file__).parent / "v1" / "records.json"

ROW_PART = RowFragment(
    key=RowKey(table="outcomes", funnel="signup", bucket=1), number=2, version=3, data=b"data"
)
MESSAGES = [
    EventRows(
        fields=("state", "device"),
        rows=memoryview(b"a"),
        id_lengths=memoryview(b"b"),
        ids=memoryview(b"c"),
        attribute_set_lengths=memoryview(b"d"),
        attribute_sets=memoryview(b"e"),
    ),
    Watermark(input_groups=(1, 2), max_event_time_us=3, low_watermark_us=4),
    InputCounts(read_count=1, rejected_count=2, filtered_count=3),
    ShardQuery(id="q1", kind="story", arguments=b"ana"),
    SnapshotHeader(snapshot_id="s1"),
    RetainedAggregates(fragment=ROW_PART),
]
TRACK_STATE = TrackState(
    checkpoint_id="a",
    fold_version="b",
    next_offset=101,
    applied_erasure_count=102,
    purged_erasure_count=103,
    end_row=104,
    as_of_us=105,
    long_history_end_row=106,
    long_history_as_of_us=107,
    max_event_time_us=108,
    low_watermarks_us={1: 109},
    read_count=110,
    rejected_count=111,
    filtered_count=112,
    snapshot_id="c",
    snapshot_record_count=113,
    snapshot_end_row=114,
    snapshot_offset=115,
    version=116,
    full_version=117,
    is_published=True,
)
ROUTE_STATE = RouteState(
    positions={"purchases": {0: 1}},
    max_event_time_us=2,
    is_caught_up=True,
    stop_time_us=3,
    planned_files=(
        PlannedArchiveFile(partition=TopicPartition(topic="purchases", partition=4), start=5, stop=6),
    ),
)
GENERATION = Generation(
    number=2,
    rules_json="{}",
    inputs=("purchases",),
    created_us=3,
    start_offsets={"purchases": {0: 4}},
    stop_offsets=StopOffsets(offsets={"purchases": {0: 5}}, created_us=6, expires_us=7),
    replay_bounds="a",
    allows_gaps=True,
    cutover_us=8,
)
DIFFERENCES = DiscrepancySummary(
    count=1, listed=[Discrepancy(location="totals", description="a", shard=2)], shards={3}
)

# Name: (value, type, format version).
BINARY_RECORDS = {
    "shard_messages": (MESSAGES, list[ShardMessage], MESSAGE_FORMAT),
    "track_state": (TRACK_STATE, TrackState, TRACK_FORMAT),
    "route_state": (ROUTE_STATE, RouteState, ROUTE_FORMAT),
    "checkpoint": (
        Checkpoint(stage="track", session_id="a", owner="b", state=b"c"),
        Checkpoint,
        CHECKPOINT_FORMAT,
    ),
    "catalog": (
        Catalog(revision=1, token="ab", live_number=2, generations={2: GENERATION}, last_number=3),
        Catalog,
        CATALOG_FORMAT,
    ),
    "shard_status": (
        PublicationStatus(
            full_version=1, as_of_us=2, read_count=3, rejected_count=4, filtered_count=5, complete_as_of_us=6
        ),
        PublicationStatus,
        AGGREGATE_FORMAT,
    ),
    "row_parts": ([ROW_PART], list[RowFragment], AGGREGATE_FORMAT),
    "table_schema": (
        TableSchema(
            name="a", keys=("b", "c"), sums=("d",), string_keys=("c",), bucket_width=7, is_high_priority=True
        ),
        TableSchema,
        AGGREGATE_FORMAT,
    ),
    "tombstone": (
        ErasureRequest(hashes=b"0123456789abcdef", until_us=1, keeps_counts=True),
        ErasureRequest,
        TOMBSTONE_FORMAT,
    ),
    "query_response": (
        QueryResponse(id="q1", shard=1, data=b"a", is_last=False, error="b"),
        QueryResponse,
        QUERY_RESPONSE_FORMAT,
    ),
    "audit_messages": (
        [AuditRequest(id="a1", generation=1), AuditResponse(id="a1", discrepancies=DIFFERENCES)],
        list[AuditRequest | AuditResponse],
        AUDIT_FORMAT,
    ),
}
JSON_RECORDS = {
    "model_version": ModelVersion(generation=1, version=2),
    "dead_letter": DeadLetter(
        format=1,
        reason="a",
        topic="b",
        partition=2,
        offset=3,
        received="2026-01-05T09:30:00Z",
        size=4,
        truncated=True,
        record="c",
        record_base64=b"\xff",
    ),
}


@pytest.fixture(scope="module")
def golden_records():
    return json.loads(GOLDEN_PATH.read_text())


@pytest.mark.parametrize("name", BINARY_RECORDS)
def test_version_1_binary_record_decodes(name, golden_records):
    expected, record_type, version = BINARY_RECORDS[name]
    decoded = codec.decode_record(bytes.fromhex(golden_records[name]), record_type, version)
    # Compared as built-in values, so that fields outside a type's equality count too.
    assert msgspec.to_builtins(decoded) == msgspec.to_builtins(expected)


@pytest.mark.parametrize("name", JSON_RECORDS)
def test_version_1_json_record_decodes(name, golden_records):
    expected = JSON_RECORDS[name]
    assert msgspec.json.decode(golden_records[name], type=type(expected)) == expected
