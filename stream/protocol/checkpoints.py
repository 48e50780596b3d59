"""The records of the `checkpoints` topic, which commit in one transaction with the outputs of a stage."""

import msgspec

from stream.common.time import MIN_TIME_US
from stream.engine.state.event_history import FIRST_ROW
from stream.events.validation.field_errors import FieldError
from stream.protocol import codec
from stream.protocol.catalog import OffsetsByTopic
from stream.protocol.records import TopicPartition

CHECKPOINT_FORMAT = 1
ROUTE_FORMAT = 1
TRACK_FORMAT = 1
STAGES = ("route", "track")


class TrackState(msgspec.Struct):
    """The `track` state of a shard. With the snapshot and the later `shards` records, it restores the shard."""

    # Unique to one commit, so a worker can tell whether its in-memory shard is the committed one.
    checkpoint_id: str = msgspec.field(name="stamp", default="")
    fold_version: str = msgspec.field(name="fold", default="")
    # The next offset to read in `shards`, and the number of requests in `forgotten` that have been applied.
    next_offset: int = msgspec.field(name="offset", default=0)
    applied_erasure_count: int = msgspec.field(name="forgotten", default=0)
    # The number of applied requests whose data has also been deleted from the shard's topics.
    purged_erasure_count: int = msgspec.field(name="purged", default=0)

    # `Shard.current_version` and `Shard.long_history_version`.
    end_row: int = msgspec.field(name="end_row", default=FIRST_ROW)
    as_of_us: int = msgspec.field(name="as_of_us", default=MIN_TIME_US)
    long_history_end_row: int = msgspec.field(name="settled_row", default=FIRST_ROW)
    long_history_as_of_us: int = msgspec.field(name="settled_us", default=MIN_TIME_US)
    max_event_time_us: int = msgspec.field(name="high_us", default=MIN_TIME_US)
    # By input group. The event-time clock does not advance until every group has an entry.
    low_watermarks_us: dict[int, int] = msgspec.field(name="holds_us", default_factory=dict)
    read_count: int = msgspec.field(name="read", default=0)
    rejected_count: int = msgspec.field(name="rejected", default=0)
    filtered_count: int = msgspec.field(name="filtered", default=0)
    # The examples are masked, since an erasure does not reach them.
    field_errors: tuple[FieldError, ...] = msgspec.field(name="field_errors", default=())

    # The snapshot covers the history before `snapshot_end_row`, which is `shards` before `snapshot_offset`.
    snapshot_id: str = msgspec.field(name="series", default="first")
    snapshot_record_count: int = msgspec.field(name="snapshot_records", default=0)
    snapshot_end_row: int = msgspec.field(name="snapshot_row", default=FIRST_ROW)
    snapshot_offset: int = msgspec.field(name="snapshot_offset", default=0)

    # The versions of the last publication and the last full one, and whether every change is published.
    version: int = msgspec.field(name="version", default=0)
    full_version: int = msgspec.field(name="base", default=0)
    is_published: bool = msgspec.field(name="is_published", default=False)

    def encode(self) -> bytes:
        return codec.encode_record(self, TRACK_FORMAT)


def decode_track_state(record: bytes) -> TrackState:
    """Return the state in `record`, or the initial state if `record` is empty."""
    return codec.decode_record(record, TrackState, TRACK_FORMAT) if record else TrackState()


class PlannedArchiveFile(msgspec.Struct, frozen=True):
    """The offset range of a partition's latest archive file, which may not have been written yet."""

    partition: TopicPartition = msgspec.field(name="place")
    start: int = msgspec.field(name="start")
    stop: int = msgspec.field(name="stop")
    # The number of derived erasure requests whose records have been erased from the partition's files.
    derived_erasure_count: int = msgspec.field(name="derived_erasures", default=0)


class RouteState(msgspec.Struct, frozen=True):
    """The `route` state of an input group."""

    positions: OffsetsByTopic = msgspec.field(name="positions", default_factory=dict)
    max_event_time_us: int = msgspec.field(name="high_us", default=MIN_TIME_US)
    is_caught_up: bool = msgspec.field(name="is_caught_up", default=False)
    # `StopOffsets.created_us` of the stop offsets in force, if any.
    stop_time_us: int | None = msgspec.field(name="cut_us", default=None)
    planned_files: tuple[PlannedArchiveFile, ...] = msgspec.field(name="planned_files", default=())
    # The epochs that `positions` refer to, for topics that were recreated after the generation's creation.
    topic_epochs: dict[str, int] = msgspec.field(name="topic_epochs", default_factory=dict)

    def encode(self) -> bytes:
        return codec.encode_record(self, ROUTE_FORMAT)


def decode_route_state(record: bytes) -> RouteState:
    """Return the state in `record`, or the initial state if `record` is empty."""
    return codec.decode_record(record, RouteState, ROUTE_FORMAT) if record else RouteState()


class Checkpoint(msgspec.Struct, frozen=True):
    """The state of one stage for one shard, and the session that committed it."""

    stage: str = msgspec.field(name="stage")
    session_id: str = msgspec.field(name="session")
    owner: str = msgspec.field(name="owner")
    # An encoded `RouteState` or `TrackState`. Empty until the stage first commits.
    state: bytes = msgspec.field(name="state")
