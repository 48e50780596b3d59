"""What workers write to the archive, and replays that read it."""

import asyncio
import json
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from pydantic import SecretStr

from stream.admin.erasure.raw_records import erase_from_archive
from stream.client.erasure_filter import ErasureFilter
from stream.columnar.string_array import StringArray
from stream.config.loader import load_settings
from stream.engine.erasure import TOMBSTONE_FORMAT, ErasureRequest, hash_ids
from stream.errors import FunnelstreamError
from stream.protocol.catalog import Catalog, Generation
from stream.protocol.codec import encode_record
from stream.protocol.records import OutputBatch, RecordBatch, TopicPartition
from stream.store.archive import Archive
from tests.support.cluster import SHORT_SESSION_TIMEOUT, encode_signup_event
from tests.support.polling import wait_until

TOKEN = "ab" * 16


def wait_until_archived(cluster):
    def assert_files_are_contiguous():
        archive = Archive(cluster.settings.archive, cluster.read_catalog().token)
        for partition, offsets in cluster.list_input_offset_ranges().items():
            ranges = [range(0), *archive.list_offset_ranges(partition), range(offsets.stop, offsets.stop)]
            assert all(previous.stop == current.start for previous, current in pairwise(ranges)), ranges

    wait_until(assert_files_are_contiguous, "the archive to cover every input offset once")


def expire_inputs(cluster):
    end_offsets = {
        partition: offsets.stop for partition, offsets in cluster.list_input_offset_ranges().items()
    }
    asyncio.run(cluster.broker.trim_partitions(end_offsets))


def build_erasure_request(ids, token):
    hashes = hash_ids(StringArray.from_strings(ids), token).tobytes()
    return ErasureRequest(hashes, 1_780_000_000_000_000, keeps_counts=False)


def build_record_batch(partition, records):
    times_ms = np.full(len(records), 1_767_225_600_000)
    return RecordBatch(partition, np.arange(len(records)), times_ms, StringArray.from_bytes(records))


def test_replay_reads_the_archive_and_then_the_topics(cluster, traffic_file, tmp_path):
    archive_directory = tmp_path / "archive"
    cluster.configure(
        archive=archive_directory, archive_every="1s", shards=2, session_timeout=SHORT_SESSION_TIMEOUT
    )
    files = [traffic_file(people=1_000, seed=seed) for seed in range(3)]
    first_worker = cluster.start_worker()
    cluster.send_files(files[0])
    wait_until(lambda: any(archive_directory.rglob("*.parquet")), "the first archive file")
    first_worker.kill()
    second_worker = cluster.start_worker()

    async def send_in_transactions():
        records, partition = (
            files[1].read_bytes().splitlines(),
            TopicPartition(cluster.get_topic_name("purchases"), 0),
        )
        async with cluster.broker.open_producer(cluster.get_topic_name("producer")) as producer:
            for transaction_records in (records[::2], records[1::2]):
                await producer.commit_batches([OutputBatch(partition, transaction_records)])

    asyncio.run(send_in_transactions())
    wait_until_archived(cluster)
    cluster.wait_until_counted()
    cluster.stop_process(second_worker)
    archived = pl.read_parquet(list(archive_directory.rglob("*.parquet")))
    assert sorted(archived.select("topic", "partition", "offset", "value").rows()) == sorted(
        (record.topic, record.partition, record.offset, record.value)
        for topic in ("signup-states", "ad-clicks", "purchases")
        for record in cluster.consume_records(topic)
    )

    expire_inputs(cluster)
    cluster.send_files(files[2])
    assert cluster.run_replay("--switch")["exact_seam"]
    cluster.start_worker()
    cluster.assert_matches_files(*files)
    assert cluster.get_report()["events"]["read"] == sum(
        len(path.read_bytes().splitlines()) for path in files
    )

    min(archive_directory.rglob("*.parquet")).unlink()
    message = cluster.run_command("replay", expect_success=False).stderr
    assert "have expired" in message
    assert "or in the archive" in message


def test_counting_continues_while_the_archive_is_unavailable_and_the_archive_catches_up(cluster, tmp_path):
    blocking_file = tmp_path / "mount"
    blocking_file.write_text("a file in place of a directory")
    cluster.configure(archive=blocking_file / "archive", archive_every="1s", shards=1)
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    for day in (1, 2):
        records = [encode_signup_event(f"{day}-{index}", "session") for index in range(5 * day)]
        cluster.produce_records(records, timestamp_ms=1_767_225_600_000 + day * 86_400_000)
    cluster.wait_until_counted()
    assert cluster.count_entered() == 15
    assert "counting continues" in worker.log_path.read_text()
    blocking_file.unlink()
    wait_until_archived(cluster)

    expire_inputs(cluster)
    assert cluster.count_entered(generation=cluster.run_replay("--from", "2026-01-03")["generation"]) == 10


def test_next_owner_keeps_the_range_of_a_file_that_a_zombie_may_still_write(cluster, tmp_path):
    cluster.configure(archive=tmp_path / "archive", archive_every="1s", shards=1)
    worker = cluster.start_worker()
    cluster.wait_until_ready()
    cluster.produce_records([encode_signup_event("ana", "session")])
    wait_until_archived(cluster)
    cluster.stop_process(worker)
    # Simulate an owner that was suspended just before it wrote the file.
    (late_file,) = (tmp_path / "archive").rglob("*.parquet")
    content = late_file.read_bytes()
    late_file.unlink()
    cluster.produce_records([encode_signup_event("ben", "session")])
    cluster.start_worker()
    wait_until_archived(cluster)
    late_file.write_bytes(content)
    assert pl.read_parquet(sorted(late_file.parent.iterdir()))["offset"].to_list() == [0, 1]


def test_erased_people_are_not_archived(cluster, tmp_path):
    cluster.configure(archive=tmp_path / "archive", archive_every="1s", shards=1)
    worker = cluster.start_worker()
    cluster.wait_until_counted()
    cluster.stop_process(worker)
    cluster.produce_records([encode_signup_event("ana", "session"), encode_signup_event("ben", "session")])
    request = encode_record(build_erasure_request(["uana"], cluster.read_catalog().token), TOMBSTONE_FORMAT)
    erasure_partition = TopicPartition(cluster.get_topic_name("forgotten"), 0)
    asyncio.run(cluster.broker.send_batches(OutputBatch(erasure_partition, [request])))
    cluster.start_worker()
    wait_until_archived(cluster)
    archived = pl.read_parquet(list((tmp_path / "archive").rglob("*.parquet")))
    assert archived["value"].to_list() == [encode_signup_event("ben", "session")]


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_erase_from_archive_removes_only_the_records_of_erased_people(scheme, tmp_path):
    settings, partition = load_settings(archive=f"{scheme}{tmp_path}"), TopicPartition("signup-states", 0)
    link = {"type": "identify", "user_id": "ben", "anonymous_id": "phone", "timestamp": 1_767_225_600}
    erased_records = [
        encode_signup_event("ana", "session"),
        encode_signup_event("ana", "lead", timestamp="soon"),
        encode_signup_event(None, "session", anonymous_id="phone"),
        json.dumps(link).encode(),
    ]
    retained_records = [
        encode_signup_event("ben", "session", anonymous_id="phone"),
        encode_signup_event(None, "session", anonymous_id="ana"),
        encode_signup_event("phone", "session"),
        b"\xff not JSON",
        b"",
    ]
    archive, file_range = Archive(settings.archive, TOKEN), range(12)
    archive.write_file(
        partition, file_range, [build_record_batch(partition, erased_records + retained_records)]
    )
    archive.write_file(partition, range(12, 13), [])
    generation = Generation(1, settings.rules.model_dump_json(), (partition.topic,), 0)
    catalog = Catalog(1, TOKEN, 1, {1: generation}, 1)

    request = build_erasure_request(["uana", "aphone"], TOKEN)
    assert erase_from_archive(archive, ErasureFilter(catalog, [request])) == len(erased_records)
    remaining = archive.read_file(partition, file_range)
    assert (remaining.offsets.tolist(), remaining.values.to_bytes()) == ([4, 5, 6, 7, 8], retained_records)
    assert archive.list_offset_ranges(partition) == [file_range, range(12, 13)]


@pytest.mark.parametrize(
    "url", ["nosuch://ana:hunter2@store/events?key=hunter2", "memory://ana:hunter2@store/a"]
)
def test_archive_errors_omit_credentials(url):
    with pytest.raises(FunnelstreamError, match="://store/") as error_info:
        Archive(SecretStr(url), TOKEN).read_file(TopicPartition("purchases", 0), range(1))
    assert "hunter2" not in str(error_info.value)
