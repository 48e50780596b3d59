"""Physical erasure of records from the SQLite broker."""

import numpy as np

from stream.broker.sqlite.broker import SqliteBroker
from stream.config.settings import ConnectionSettings
from stream.protocol.records import OutputBatch
from stream.protocol.topics import TopicSpec


def drop_erased(batch):
    return batch.take(np.flatnonzero([value != b"erased" for value in batch.values.to_bytes()]))


async def test_filter_erases_records_from_its_topic_only_and_truncates_the_wal(tmp_path):
    settings = ConnectionSettings(data_dir=tmp_path)
    SqliteBroker.create_file(settings)
    broker = SqliteBroker(settings)
    await broker.create_topics([TopicSpec("filtered", 2), TopicSpec("other", 1)])
    partitions = await broker.list_partitions(["filtered", "other"])
    await broker.send_batches(*(OutputBatch(partition, [b"a", b"erased", b"b"]) for partition in partitions))

    await broker.filter_topics({"filtered": drop_erased})

    records = [await broker.read_records(partition) for partition in partitions]
    assert records == [[b"a", b"b"], [b"a", b"b"], [b"a", b"erased", b"b"]]
    assert (tmp_path / "log.sqlite-wal").stat().st_size == 0
