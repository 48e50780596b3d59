"""The read API of a server on a data directory."""

import asyncio
import json

import jsonschema
import pytest

import stream
from stream.store.aggregate_reader import read_aggregates
from stream.traffic import Traffic, encode_json_lines
from stream.web.cache.response_cache import ResponseCache
from tests.support.threaded_server import ThreadedServer
from tests.web.dashboard.conftest import RULES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("query", "settings"),
    [
        ({}, {}),
        (
            {"from": "2026-01-10", "to": "2026-01-25", "count": "journeys", "trend": "week"},
            {"from_day": "2026-01-10", "to_day": "2026-01-25", "count": "journeys", "trend": "week"},
        ),
    ],
)
def test_served_report_equals_file_report(server, events_path, query, settings):
    assert server.get_json("report", **query) == stream.report(events_path, **RULES, **settings).to_dict()


def test_every_response_matches_its_openapi_schema(server):
    document = server.client.get("openapi.json").json()
    read_operations = {
        (path, method): operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if "read" in operation["tags"] and path != "/api/stream"
    }
    assert len(read_operations) >= 12
    for (path, method), operation in read_operations.items():
        body = {"rate_factors": {"lead": 1.1}} if method == "post" else None
        response = server.client.request(
            method, path, params={"id": "user-0-4"} if path == "/api/person" else None, json=body
        ).raise_for_status()
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        assert schema, path
        jsonschema.validate(response.json(), schema | {"components": document["components"]})


def test_segment_filter_returns_counts_and_forecast_of_that_segment(server):
    segments = server.get_json("segments", by="device")["segments"]
    views = [
        server.get_json("funnel", segment=f"device={segment['values']['device']}") for segment in segments
    ]
    unfiltered = server.get_json("funnel")
    assert [view["counts"]["steps"] for view in views] == [segment["steps"] for segment in segments]
    assert sum(segment["converted"] for segment in segments) == unfiltered["counts"]["converted"]
    forecast_sum = sum(view["forecast"]["expected"] for view in views)
    assert forecast_sum == pytest.approx(unfiltered["forecast"]["expected"], rel=0.02)
    assert all(segment["rate_low"] < segment["rate"] < segment["rate_high"] for segment in segments)


def test_step_drop_offs_sum_to_pending_and_lost(server):
    view = server.get_json("funnel", **{"from": "2026-01-10"})
    for outcome in ("pending", "lost"):
        assert sum(drop_off[outcome] for drop_off in view["stops"]) == view["counts"][outcome] > 0


def test_cohort_forecasts_sum_to_funnel_forecast(server):
    cohorts = server.get_json("trend")["periods"]
    forecast_cohorts = [cohort for cohort in cohorts if cohort["final_rate"]]
    assert forecast_cohorts == [cohort for cohort in cohorts if cohort["pending"]]
    forecast_sum = sum(
        cohort["final_rate"]["expected"] * cohort["entered"] - cohort["converted"]
        for cohort in forecast_cohorts
    )
    expected = server.get_json("funnel", count="journeys")["forecast"]["expected"]
    assert forecast_sum == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_message"),
    [
        ("funnel?funnel=nope", 400, "choose one of: signup"),
        ("funnel?from=yesterday", 400, "'yesterday'"),
        ("funnel?from=2026-02-01&to=2026-01-01", 400, "swap the two days"),
        ("funnel?segment=plan=pro", 400, "the segments are: device, channel"),
        ("funnel?segment=mobile", 400, "device=mobile"),
        ("segments?by=plan", 400, "no segment 'plan'"),
        ("trend?every=year", 400, "'year'"),
        ("person?id=nobody", 404, "'nobody'"),
    ],
)
def test_invalid_request_gets_specific_message(server, path, expected_status, expected_message):
    response = server.client.get(f"api/{path}")
    assert response.status_code == expected_status
    assert expected_message in response.json()["message"]


def test_oversized_simulation_is_rejected(server):
    response = server.client.post("api/simulate", json={"users": 600_000, "traffic": 2})
    assert response.status_code == 400
    assert "at most 1,000,000" in response.json()["message"]


def test_only_static_files_are_served(server):
    assert server.client.get("static/main.js").headers["content-type"].startswith("text/javascript")
    assert server.client.get("static/%2e%2e/static_files.py").status_code == 404


def test_event_stream_reports_each_change_and_responses_are_current(tmp_path):
    events = Traffic(people=1_500, days=45).events().sample(fraction=1, shuffle=True, seed=0)
    with ThreadedServer(tmp_path, shards=3) as server, server.client.stream("GET", "api/stream") as response:
        updates = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
        assert next(updates)["as_of"] is None
        sent_count = 0
        for batch in events.iter_slices(2_000):
            server.ingest_events(encode_json_lines(batch))
            sent_count += batch.height
            assert any(update["read"] == sent_count for update in updates)
            assert server.get_json("report") == stream.report(events[:sent_count]).to_dict()
        response.close()


async def test_identical_requests_share_one_computation(server):
    cache, computed_names = ResponseCache(server.context.store), []

    def build_view(snapshot, name):
        computed_names.append(name)
        return snapshot.read_count

    bodies = await asyncio.gather(*(cache.get_json(build_view, name) for name in "ab" * 20))
    await cache.get_json(build_view, "a")
    cache.close()
    assert sorted(computed_names) == ["a", "b"]
    assert set(bodies) == {b"%d" % read_aggregates(server.context.store).read_count}
