"""Resolve a replay's `--from` and `--to` to offsets, and find the offsets between them that are unavailable."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stream.broker.base import Broker
from stream.errors import SettingError
from stream.events.parsers.time_argument import parse_time_argument
from stream.protocol.records import TopicPartition
from stream.store.archive import Archive, find_offset_gaps


@dataclass(frozen=True)
class ReplayBound:
    """The value of `flag`: a record time or an offset for all partitions, and per-partition `offsets`."""

    flag: str
    time_us: int | None = None
    offset: int | None = None
    # These override `time_us` and `offset`.
    offsets: dict[TopicPartition, int] = field(default_factory=dict)

    @classmethod
    def parse_flag(cls, flag: str, arguments: Sequence[str], zone: str) -> ReplayBound | None:
        """Parse the `arguments` of `flag`, with local times in `zone`. Return None if there are none.

        Raise `SettingError` if they are invalid.
        """
        default_values, offsets = [], {}
        for value in (value.strip() for argument in arguments for value in argument.split(",")):
            if match := re.fullmatch(r"([\w.-]+):(\d+)=(\d+)", value, re.ASCII):
                offsets[TopicPartition(match[1], int(match[2]))] = int(match[3])
            elif "=" in value:
                raise SettingError(f"{flag} {value!r} does not have the form TOPIC:PARTITION=OFFSET")
            else:
                default_values.append(value)
        if len(default_values) > 1:
            raise SettingError(
                f"{flag} takes one time or offset for all partitions, but got {default_values}"
            )
        offsets = dict(sorted(offsets.items()))
        if not default_values:
            return cls(flag, offsets=offsets) if offsets else None
        if default_values[0].isdecimal():
            return cls(flag, offset=int(default_values[0]), offsets=offsets)
        return cls(flag, time_us=parse_time_argument(flag, default_values[0], zone), offsets=offsets)

    def __str__(self) -> str:
        """Return the canonical form, which the catalog stores to identify a resumable replay."""
        values = [] if self.offset is None else [str(self.offset)]
        if self.time_us is not None:
            values.append(f"{np.datetime_as_string(np.datetime64(self.time_us, 'us'), unit='ms')}Z")
        values += [f"{partition}={offset}" for partition, offset in self.offsets.items()]
        return f"{self.flag} {','.join(values)}"

    async def resolve_offsets(
        self, broker: Broker, archive: Archive | None, available_ranges: Mapping[TopicPartition, range]
    ) -> dict[TopicPartition, int]:
        """Return the offset in each partition of `available_ranges` to which this bound applies.

        Raise `SettingError` for an unknown partition, or an offset past the end.
        """
        for partition, offset in self.offsets.items():
            if partition not in available_ranges:
                topics = ", ".join(dict.fromkeys(topic for topic, _ in available_ranges))
                raise SettingError(f"{self.flag} names {partition}, which is not a partition of {topics}")
            if offset > (end_offset := available_ranges[partition].stop):
                raise SettingError(f"{self.flag} {partition}={offset} is past the end offset {end_offset}")
        if self.time_us is not None:
            ceiling_ms = -(-self.time_us // 1000)
            return await _find_offsets_by_time(broker, archive, available_ranges, ceiling_ms) | self.offsets
        if self.offset is None:
            return self.offsets
        if all(self.offset > offsets.stop for offsets in available_ranges.values()):
            raise SettingError(
                f"{self.flag} {self.offset} is an offset past the end of every partition; "
                "write a time as 2026-01-31T18:00:00Z"
            )
        clamped = {
            partition: min(self.offset, offsets.stop) for partition, offsets in available_ranges.items()
        }
        return clamped | self.offsets


def find_unavailable_offsets(
    archive: Archive | None,
    requested_ranges: Mapping[TopicPartition, range],
    available_ranges: Mapping[TopicPartition, range],
) -> list[tuple[TopicPartition, range]]:
    """Return the parts of `requested_ranges` that are in neither the broker's `available_ranges` nor `archive`."""
    return [
        (partition, gap)
        for partition, requested in requested_ranges.items()
        if requested.start < available_ranges[partition].start
        for gap in find_offset_gaps(
            [*(archive.list_offset_ranges(partition) if archive else ()), available_ranges[partition]],
            requested,
        )
    ]


async def _find_offsets_by_time(
    broker: Broker, archive: Archive | None, available_ranges: Mapping[TopicPartition, range], time_ms: int
) -> dict[TopicPartition, int]:
    broker_offsets = await broker.find_offsets_by_time(available_ranges, max(time_ms, 0))
    return {
        partition: await asyncio.to_thread(
            _find_first_offset, archive, partition, available_range, broker_offsets.get(partition), time_ms
        )
        for partition, available_range in available_ranges.items()
    }


def _find_first_offset(
    archive: Archive | None,
    partition: TopicPartition,
    available_range: range,
    broker_offset: int | None,
    time_ms: int,
) -> int:
    """Return the offset after the last record known to precede `time_ms`. A lost record may have any time.

    `broker_offset` is the broker's first record at or after `time_ms`, if it has one.
    """
    earlier_end = 0
    for file_range in archive.list_offset_ranges(partition) if archive else ():
        if archive is None or file_range.start >= available_range.start:
            break
        batch = archive.read_file(partition, file_range)
        later_indexes = np.flatnonzero(batch.times_ms >= time_ms)
        if len(later_indexes):
            return int(batch.offsets[later_indexes[0]]) if later_indexes[0] else earlier_end
        if len(batch.offsets) or file_range.start == earlier_end:
            earlier_end = file_range.stop
    offset = available_range.stop if broker_offset is None else min(broker_offset, available_range.stop)
    return offset if offset > available_range.start else min(earlier_end, offset)
