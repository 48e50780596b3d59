"""The archive: raw input records as Parquet files, in a local directory or at any fsspec URL. All calls block.

Transaction markers leave gaps in the offsets, so a file's name states the offset range that it covers, not
the offsets of its first and last records.
"""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import polars as pl
from pydantic import SecretStr

from stream.columnar.string_array import StringArray
from stream.common.file_system import write_file_atomically
from stream.common.redaction import redact_credentials
from stream.errors import FunnelstreamError, ServerError, SettingError
from stream.protocol.records import RecordBatch, TopicPartition

ARCHIVE_FORMAT = 1
_FILE_NAME = re.compile(r"(?P<start>\d{20})-(?P<stop>\d{20})\.parquet(?P<temporary_suffix>\.\w+\.tmp)?")
_SCHEMA = pl.Schema({"offset": pl.Int64(), "time": pl.Int64(), "value": pl.Binary()})


class Archive:
    """The archive at `url` for the catalog with `token`. I/O methods raise `ServerError`.

    Offsets are meaningless for another broker, so each token has a separate directory. So has each epoch of a
    recreated topic after the first, as `TOPIC@EPOCH`. With the catalog's `topic_epochs`, a topic's name selects its
    current epoch. Without them, it selects a directory, as `list_partitions` does.
    """

    def __init__(self, url: SecretStr, token: str, topic_epochs: Mapping[str, int] | None = None) -> None:
        from fsspec.core import split_protocol
        from fsspec.registry import get_filesystem_class

        self._url, self._token = url.get_secret_value(), token
        self._topic_epochs = topic_epochs or {}
        self.name = redact_credentials(self._url)
        try:
            get_filesystem_class(split_protocol(self._url.split("::")[0])[0])
        except (ImportError, ValueError) as error:
            raise SettingError(f"cannot use the archive {self.name}: {self._redact_error(error)}") from None

    def list_partitions(self) -> list[TopicPartition]:
        """Return the partitions that have a directory in the archive, with that directory's name as the topic."""
        with self._open_file_system("list") as (file_system, root):
            return [
                TopicPartition(topic, int(number))
                for topic in _list_directory(file_system, root)
                for number in _list_directory(file_system, f"{root}/{topic}")
                if number.isdigit()
            ]

    def list_offset_ranges(self, partition: TopicPartition) -> list[range]:
        """Return the offset range of each file of `partition`, in order."""
        with self._open_file_system("list") as (file_system, root):
            return [
                range(int(match["start"]), int(match["stop"]))
                for match in _match_file_names(file_system, self._format_directory(root, partition))
                if not match["temporary_suffix"]
            ]

    def read_file(self, partition: TopicPartition, offset_range: range) -> RecordBatch:
        """Return the records in the file of `partition` that covers exactly `offset_range`."""
        with self._open_file_system(f"read {self._format_path('', partition, offset_range)} from") as (
            file_system,
            root,
        ):
            content = file_system.cat_file(self._format_path(root, partition, offset_range))
            frame = pl.read_parquet(content, columns=list(_SCHEMA))
        times_ms = frame["time"].dt.epoch("ms").fill_null(-1).to_numpy(writable=True)
        values = StringArray.from_bytes(frame["value"].to_list())
        return RecordBatch(_strip_epoch(partition), frame["offset"].to_numpy(writable=True), times_ms, values)

    def write_file(
        self, partition: TopicPartition, offset_range: range, batches: Sequence[RecordBatch]
    ) -> None:
        """Atomically write `batches` as the file for `offset_range`, replacing any with the same range."""
        frames = (
            pl.DataFrame([batch.offsets, batch.times_ms, batch.values.to_bytes()], _SCHEMA, orient="col")
            for batch in batches
        )
        content = io.BytesIO()
        pl.concat([_SCHEMA.to_frame(), *frames]).select(
            topic=pl.repeat(_strip_epoch(partition).topic, pl.len()),
            partition=pl.repeat(partition.partition, pl.len(), dtype=pl.Int32),
            offset="offset",
            time=pl.when(pl.col("time") >= 0).then("time").cast(pl.Datetime("ms", "UTC")),
            value="value",
        ).write_parquet(content, compression_level=1, statistics=False)
        with self._open_file_system("write to") as (file_system, root):
            write_file_atomically(
                file_system, self._format_path(root, partition, offset_range), content.getbuffer()
            )

    def filter_file(
        self,
        partition: TopicPartition,
        offset_range: range,
        record_filter: Callable[[RecordBatch], RecordBatch],
    ) -> int:
        """Erase from a file the records that `record_filter` does not return, and return their number."""
        batch = self.read_file(partition, offset_range)
        retained = record_filter(batch)
        if erased_count := len(batch.offsets) - len(retained.offsets):
            self.write_file(partition, offset_range, [retained])
        return erased_count

    def remove_temporary_files(self, partition: TopicPartition, start_offset: int = 0) -> None:
        """Delete the temporary files that crashed writes left for `partition`, from `start_offset` on."""
        with self._open_file_system("delete temporary files from") as (file_system, root):
            directory = self._format_directory(root, partition)
            for match in _match_file_names(file_system, directory):
                if match["temporary_suffix"] and int(match["start"]) >= start_offset:
                    with suppress(FileNotFoundError):
                        file_system.rm_file(f"{directory}/{match[0]}")

    @contextmanager
    def _open_file_system(self, action: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and this archive's root directory, and translate the block's errors."""
        from fsspec.core import url_to_fs

        try:
            file_system, path = url_to_fs(self._url, skip_instance_cache=True)
            yield file_system, f"{path.rstrip('/')}/v{ARCHIVE_FORMAT}-{self._token}"
        except FunnelstreamError:
            raise
        # Each file system has different exception types, and their messages may quote the URL.
        except Exception as error:
            raise ServerError(
                f"cannot {action} the archive {self.name}: {self._redact_error(error)}"
            ) from None

    def _format_directory(self, root: str, partition: TopicPartition) -> str:
        epoch = self._topic_epochs.get(partition.topic)
        return f"{root}/{partition.topic}{f'@{epoch}' if epoch else ''}/{partition.partition}"

    def _format_path(self, root: str, partition: TopicPartition, offset_range: range) -> str:
        file_name = f"{offset_range.start:020}-{offset_range.stop:020}.parquet"
        return f"{self._format_directory(root, partition)}/{file_name}"

    def _redact_error(self, error: Exception) -> str:
        return redact_credentials(str(error) or type(error).__name__, [self._url])


def find_offset_gaps(available_ranges: Sequence[range], requested_range: range) -> list[range]:
    """Return the subranges of `requested_range` that are in none of `available_ranges`, in offset order.

    >>> find_offset_gaps([range(2, 5), range(3, 4), range(7, 20)], range(10))
    [range(0, 2), range(5, 7)]
    """
    gaps, next_offset = [], requested_range.start
    for available in sorted(available_ranges, key=attrgetter("start")):
        gaps.append(range(next_offset, min(available.start, requested_range.stop)))
        next_offset = max(next_offset, available.stop)
    gaps.append(range(next_offset, requested_range.stop))
    return [gap for gap in gaps if gap]


def _strip_epoch(partition: TopicPartition) -> TopicPartition:
    return partition._replace(topic=partition.topic.partition("@")[0])


def _match_file_names(file_system: Any, directory: str) -> Iterator[re.Match[str]]:
    return filter(None, map(_FILE_NAME.fullmatch, _list_directory(file_system, directory)))


def _list_directory(file_system: Any, directory: str) -> list[str]:
    try:
        return sorted(path.rstrip("/").rpartition("/")[2] for path in file_system.ls(directory, detail=False))
    except FileNotFoundError:
        return []
