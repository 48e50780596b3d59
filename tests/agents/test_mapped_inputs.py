import json

from stream.columnar.string_array import StringArray
from stream.events.marking import mark_segment

TIMESTAMP = "2025-03-01T10:00:00Z"


def test_topics_files_and_segment_messages_use_their_respective_mappings(cluster, tmp_path):
    wide_mapping = {
        "sources": "people.csv",
        "user": "who",
        "step_times": {"session": "came", "lead": "joined"},
    }
    order_mapping = {"sources": "purchases", "user": "buyer.id", "where": {"paid": True}, "event": "what"}
    cluster.configure(mappings=[wide_mapping, order_mapping], steps="session,lead,complete", by="device")
    cluster.start_worker()
    cluster.wait_until_ready()
    (tmp_path / "people.csv").write_text(
        f"who,came,joined,Device\n1,{TIMESTAMP},{TIMESTAMP},tv\n2,{TIMESTAMP},,tv\n"
    )
    cluster.send_files(tmp_path / "people.csv")
    order = {"buyer": {"id": 1}, "what": "complete", "timestamp": TIMESTAMP}
    cluster.produce_records(
        [json.dumps(order | {"paid": paid}).encode() for paid in (True, False)], "purchases"
    )
    track_message = {"type": "track", "userId": "2", "event": "lead", "timestamp": TIMESTAMP}
    cluster.produce_records(
        mark_segment(StringArray.from_strings([json.dumps(track_message)])).to_bytes(), "purchases"
    )
    cluster.wait_until_counted()

    report = cluster.get_report()
    assert report["events"] == {"read": 6, "duplicate": 0, "rejected": 0, "filtered": 1}
    [segment] = report["funnels"][0]["segments"]
    assert (segment["values"], [step["reached"] for step in segment["steps"]]) == (
        {"device": "tv"},
        [2, 2, 1],
    )
