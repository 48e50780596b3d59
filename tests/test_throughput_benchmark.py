from collections import Counter, defaultdict
from xml.etree import ElementTree

import polars as pl
import pytest
from aiokafka.record.default_records import DefaultRecordBatch

from benchmarks.backlog import Backlog
from benchmarks.chart import render_chart
from benchmarks.peers import job
from benchmarks.rounds import summarize_runs
from benchmarks.workloads import WORKLOADS, JobResult, generate_hot_users, generate_usual

EVENT_COUNT = 10_000


def test_peer_job_and_funnelstream_produce_the_expected_result():
    backlog = Backlog("usual", EVENT_COUNT)
    people, transitions = defaultdict(dict), Counter()
    for event in backlog.workload.events.to_dicts():
        if transition := job.track_event(people[event["user_id"]], event):
            transitions[transition["funnel"], transition["from"], transition["to"]] += 1
    ads = sum((Counter(person.get("ad_counts")) for person in people.values()), Counter())
    assert backlog.event_count == EVENT_COUNT
    assert transitions.total() == backlog.count_transitions(EVENT_COUNT)
    assert (
        JobResult(transitions, ads) == backlog.workload.expected_result == backlog.expected_counts.job_result
    )


def test_backlog_is_lz4_batches_partitioned_and_ordered_by_user():
    backlog, records_by_key = Backlog("usual", EVENT_COUNT), defaultdict(list)
    for partition, packed_batch in backlog.warm_up_batches + backlog.timed_batches:
        batch = DefaultRecordBatch(packed_batch.serialize(-1, -1, -1))
        assert batch.validate_crc()
        assert batch.compression_type == batch.CODEC_LZ4
        for record in batch:
            records_by_key[partition, record.key.decode()].append(record.value.decode())
    expected = (
        backlog.workload.events.select("user_id", backlog.workload.encode_records()).group_by("user_id").all()
    )
    assert {user: records for (_, user), records in records_by_key.items()} == dict(expected.rows())
    assert sum(batch.record_count for _, batch in backlog.warm_up_batches) == backlog.warm_up_event_count


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_is_deterministic_with_the_documented_size_and_defects(name):
    backlog = Backlog(name, EVENT_COUNT)
    counts = backlog.expected_counts.report.events
    assert backlog.workload.encode_records().equals(WORKLOADS[name](EVENT_COUNT).encode_records())
    assert counts.read == backlog.event_count
    assert counts.rejected / counts.read == pytest.approx(0.05 * (name == "malformed"), rel=0.2)
    assert counts.duplicate / counts.read == pytest.approx(0.1 * (name == "duplicates"), rel=0.2)
    assert backlog.record_bytes == pytest.approx(2_000 if name == "large-events" else 210, rel=0.1)


def test_four_hot_users_send_a_fifth_of_the_events():
    def compute_top_four_share(workload):
        return (
            workload.events.group_by("user_id").len().select(pl.col("len").top_k(4).sum()).item()
            / EVENT_COUNT
        )

    assert compute_top_four_share(generate_hot_users(EVENT_COUNT)) == pytest.approx(0.2, rel=0.1)
    assert compute_top_four_share(generate_usual(EVENT_COUNT)) < 0.01


def test_chart_draws_medians_to_scale_in_descending_order():
    rows = [
        {"label": label, "is_peer": is_peer, **summarize_runs([{"events_per_s": rate} for rate in rates])}
        for label, is_peer, rates in [("R&D", True, [100]), ("funnelstream", False, [150, 200, 400])]
    ]
    chart = ElementTree.fromstring(render_chart({"title": "A run", "rows": rows}))
    funnelstream_bar, peer_bar = (
        chart.find(f"{{*}}rect[@class='{name}']") for name in ("funnelstream", "peer")
    )
    assert float(funnelstream_bar.get("width")) == 2 * float(peer_bar.get("width"))
    assert float(funnelstream_bar.get("y")) < float(peer_bar.get("y"))
