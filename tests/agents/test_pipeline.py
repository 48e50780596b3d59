"""The whole pipeline on real servers: from the input topics to transitions, Cassandra, models and forecasts."""

import base64
import json
import socket
import time

import polars as pl
import pytest

from stream.models import FunnelModel
from tests.support import ad_matrix
from tests.support.cluster import Cluster, encode_signup_event
from tests.support.polling import wait_until


def wait_for_current_model(cluster):
    """Return the latest model, once its forecast is published and matches the report's."""

    def read_current_model():
        forecasts, model_records = cluster.consume_json("forecasts"), cluster.consume_records("models")
        assert forecasts
        forecast, report_forecast = forecasts[-1], cluster.get_report()["funnels"][0]["forecast"]
        assert forecast["expected"] == pytest.approx(report_forecast["expected"], rel=0.01)
        assert forecast["low"] < forecast["expected"] < forecast["high"]
        assert json.loads(model_records[-1].value)["version"] == forecast["version"]
        return FunnelModel.from_json(model_records[-1].value)

    return wait_until(read_current_model, "a published forecast that matches the report")


def test_partial_and_then_complete_input_give_the_counts_of_the_file(cluster, traffic_file, tmp_path):
    cluster.configure(by="device,channel,weekday", exits="cancelled", zone="Europe/Paris", window="10d")
    path = traffic_file(exit_state="cancelled")
    partial_path = tmp_path / "every-other-line.jsonl"
    partial_path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    cluster.send_files(partial_path)
    cluster.start_worker()
    cluster.assert_matches_files(partial_path)
    cluster.send_files(path)
    cluster.assert_matches_files(path)
    assert any(transition["retracted"] for transition in cluster.consume_json("transitions"))
    model = wait_for_current_model(cluster)
    assert len(model.fits) == 3
    assert model.segments

    request = {"id": "a", "where": {"device": "mobile"}, "rate_factors": {"lead": 1.2}}
    cluster.produce_records([json.dumps(request).encode(), b'{"id": "b", "users": -1}'], topic="requests")

    def read_responses():
        responses = {response["id"]: response for response in cluster.consume_json("simulations")}
        assert responses.keys() == {"a", "b"}
        return responses

    responses = wait_until(read_responses, "both simulation responses")
    assert responses["a"]["simulation"]["difference"]["converted"]["low"] > 0
    assert "users" in responses["b"]["error"]


def test_shuffled_loan_applications_give_the_reference_counts(cluster, shared_data, tmp_path):
    expected = json.loads((shared_data / "expected-funnels.json").read_text())[1]
    cluster.configure(steps=expected["steps"], window=expected["window"], user="case", event="activity")
    original_path, shuffled_path = shared_data / "bpi-2012.csv.gz", tmp_path / "shuffled.csv"
    pl.read_csv(original_path, infer_schema=False).sample(fraction=1, shuffle=True, seed=1).write_csv(
        shuffled_path
    )
    cluster.start_worker()
    cluster.send_files(shuffled_path)
    cluster.assert_matches_files(original_path)
    steps = cluster.get_report()["funnels"][0]["steps"]
    assert [step["reached"] for step in steps] == expected["users_reaching_step"]
    wait_for_current_model(cluster)


def test_one_select_returns_the_ad_matrix(cluster, tmp_path):
    path = tmp_path / "ads.parquet"
    ad_matrix.generate_ad_matrix_events().write_parquet(path)
    cluster.start_worker()
    cluster.send_files(path)
    cluster.assert_matches_files(path)
    rows = cluster.execute_cql(
        "SELECT ad, product, count FROM {keyspace}.conversion_rate WHERE company = 'Apple'"
    )
    assert {(ad, product): count for ad, product, count in rows} == {
        (ad, product): count
        for ad, click_count in ad_matrix.CLICKS.items()
        for product, count in {"NO_PRODUCT": click_count, **ad_matrix.CONVERSIONS[ad]}.items()
    }
    report = json.loads(cluster.run_command("report", "--json").stdout)
    rates = {(ad["ad"], ad["product"]): round(100 * ad["rate"], 1) for ad in report["ads"]}
    assert [rates["iPadAd", product] for product in ("iPad", "iPhone", "iPod")] == [1.2, 0.0, 0.9]
    assert rates["iPhoneAd", "iPhone"] == 5.0


def test_cql_syntax_and_the_reserved_product_name_are_stored_as_data(cluster):
    cluster.start_worker()
    cluster.wait_until_ready()
    ad, common_fields = "'); DROP TABLE conversion_rate; --", {"user_id": 7, "timestamp": 1_767_225_600}
    events = [
        {"type": "ad_click", "ad": ad},
        {"type": "purchase", "product": "NO_PRODUCT"},
        {"type": "purchase", "product": "\\NO_PRODUCT"},
    ]
    cluster.produce_records(json.dumps(common_fields | event).encode() for event in events)

    def assert_counters_match():
        rows = cluster.execute_cql("SELECT company, ad, product, count FROM {keyspace}.conversion_rate")
        products = ("NO_PRODUCT", "\\NO_PRODUCT", "\\\\NO_PRODUCT")
        assert sorted(rows) == [("(none)", ad, product, 1) for product in products]

    wait_until(assert_counters_match, "the click and both purchases to be counted")


def test_invalid_records_become_dead_letters_without_affecting_adjacent_records(cluster):
    cluster.start_worker()
    cluster.wait_until_ready()
    invalid_records = [
        b'{"type": "signup_state", ',
        b"\xff\xfe\x00",
        b"",
        encode_signup_event("ana", "lead", timestamp="soon"),
        encode_signup_event("ana", "lead", timestamp="2200-01-01T00:00:00Z"),
        encode_signup_event("ana", "lead", note="x" * 1_100_000),
    ]
    records = [
        record
        for index, invalid_record in enumerate(invalid_records)
        for record in (encode_signup_event(f"user-{index}", "session"), invalid_record)
    ]
    cluster.produce_records(records, partition=0)
    cluster.wait_until_counted()

    report = cluster.get_report()
    assert report["events"] == {"read": 12, "duplicate": 0, "rejected": 6, "filtered": 0}
    assert [step["reached"] for step in report["funnels"][0]["steps"]] == [6, 0, 0, 0]
    dead_letters = cluster.consume_json("dead-letters")
    assert [
        (dead_letter["topic"], dead_letter["partition"], dead_letter["offset"])
        for dead_letter in dead_letters
    ] == [(cluster.get_topic_name("signup-states"), 0, offset) for offset in range(1, 12, 2)]
    stored_records = [
        dead_letter["record"].encode()
        if "record" in dead_letter
        else base64.b64decode(dead_letter["record_base64"])
        for dead_letter in dead_letters
    ]
    assert stored_records == [*invalid_records[:-1], invalid_records[-1][: 64 * 1024]]
    assert [dead_letter["truncated"] for dead_letter in dead_letters] == [False] * 5 + [True]
    assert "'soon'" in dead_letters[3]["reason"]
    assert "1 MB" in dead_letters[5]["reason"]


def test_wall_clock_times_out_a_journey_without_further_events(cluster):
    cluster.configure(clock="wall", window="2s")
    cluster.start_worker()
    cluster.wait_until_ready()
    cluster.produce_records([encode_signup_event("ana", "session", timestamp=time.time())])

    def assert_timed_out():
        assert [transition["to"] for transition in cluster.read_net_transitions()] == [
            "session",
            "(timed out)",
        ]
        assert cluster.get_report()["funnels"][0]["timed_out"] == 1

    wait_until(assert_timed_out, "the journey to time out")


def test_worker_with_different_rules_exits_and_suggests_a_replay(cluster):
    cluster.start_worker()
    cluster.wait_until_ready()
    message = cluster.run_command("worker", "--window", "7d", expect_success=False).stderr
    assert "funnelstream replay --switch --window 7d" in message
    assert "30d" in message


@pytest.mark.parametrize("server", ["kafka", "cassandra"])
def test_unreachable_server_gives_a_one_line_error_without_the_password(
    server, kafka, cassandra, namespace, tmp_path
):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        addresses = {"kafka": kafka, "cassandra": cassandra, server: address}
        credentials = {f"{server}_username": "ana", f"{server}_password": "hunter2"}
        credentials |= {"kafka_sasl": "plain"} if server == "kafka" else {}
        with Cluster(**addresses, namespace=namespace, directory=tmp_path, **credentials) as cluster:
            (line,) = cluster.run_command("worker", expect_success=False).stderr.splitlines()
    assert line.startswith(f"error: cannot reach {server.title()} at {address}")
    assert "hunter2" not in line
