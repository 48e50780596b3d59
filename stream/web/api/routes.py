"""The routes of the read API.

Responses are encoded before they are cached, so `response_model` only documents them. Operation ids and parameter
aliases are public names, and each route's docstring is its description in the OpenAPI document.
"""

from dataclasses import replace
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from stream.analytics.explain import Explanation, build_explanation
from stream.analytics.report.schema import Report, TrendInterval
from stream.analytics.step_durations import Waits
from stream.client.shard_queries import query_person_history
from stream.common.json import to_json
from stream.events.models import encode_person_id
from stream.models.simulation.simulator import Simulation
from stream.protocol.transitions import Transition
from stream.web.api.dependencies import CachesDependency, build_json_response
from stream.web.api.error_handlers import ERROR_RESPONSES, ErrorHandlingRoute, build_error_response
from stream.web.api.live_checks import LiveChecksView
from stream.web.api.parameters import (
    CountParameter,
    DateRangeParameter,
    FiltersParameter,
    FunnelParameter,
    ServedScenario,
)
from stream.web.api.pipeline_status import PipelineView
from stream.web.views.ads import AdsView, build_ads_view
from stream.web.views.alerts import AlertsView
from stream.web.views.attribution import AttributionView, build_attribution_view
from stream.web.views.funnel import FunnelView, build_funnel_view
from stream.web.views.metadata import MetadataView, build_metadata_view
from stream.web.views.report import build_report_view
from stream.web.views.segments import SegmentsView, build_segments_view
from stream.web.views.simulation import build_simulation_view, build_step_durations_view
from stream.web.views.trend import TrendView, build_trend_view

router = APIRouter(prefix="/api", tags=["read"], route_class=ErrorHandlingRoute, responses=ERROR_RESPONSES)

# `Transition` is a msgspec struct, for which FastAPI cannot derive a schema.
_TRANSITION_SCHEMA = msgspec.json.schema(Transition)["$defs"]["Transition"]
_TRANSITION_FEED_SCHEMA = {
    "type": "object",
    "properties": {"transitions": {"type": "array", "items": _TRANSITION_SCHEMA}},
    "required": ["transitions"],
}


@router.get("/setup", operation_id="setup", response_model=MetadataView)
async def get_metadata(caches: CachesDependency) -> Response:
    """Return the configured funnels, the segment values and the as-of time."""
    return await caches.render_view(build_metadata_view)


@router.get("/report", operation_id="report", response_model=Report)
async def get_report(
    caches: CachesDependency,
    date_range: DateRangeParameter,
    count_mode: CountParameter = None,
    trend_interval: Annotated[TrendInterval | None, Query(alias="trend")] = None,
) -> Response:
    """Return the document of `funnelstream report --json`."""
    return await caches.render_view(build_report_view, date_range, count_mode, trend_interval)


@router.get("/funnel", operation_id="funnel", response_model=FunnelView)
async def get_funnel(caches: CachesDependency, filters: FiltersParameter) -> Response:
    """Return one funnel's counts, its pending and lost entries at each step, and its forecast by day."""
    return await caches.render_view(build_funnel_view, filters)


@router.get("/trend", operation_id="trend", response_model=TrendView)
async def get_trend(
    caches: CachesDependency,
    filters: FiltersParameter,
    interval: Annotated[TrendInterval, Query(alias="every")] = "day",
) -> Response:
    """Return cohorts by period of entry, each with its expected final rate. `count` defaults to journeys."""
    filters = replace(filters, count_mode=filters.count_mode or "journeys")
    return await caches.render_view(build_trend_view, filters, interval)


@router.get("/segments", operation_id="segments", response_model=SegmentsView)
async def get_segments(
    caches: CachesDependency,
    filters: FiltersParameter,
    dimension: Annotated[
        str | None, Query(alias="by", description="One dimension. By default, all of them combined.")
    ] = None,
) -> Response:
    """Return each segment's counts and conversion rate."""
    return await caches.render_view(build_segments_view, filters, dimension)


@router.get("/waits", operation_id="waits", response_model=Waits)
async def get_step_durations(caches: CachesDependency, funnel_name: FunnelParameter = None) -> Response:
    """Return each step's fitted rate and duration, and their goodness of fit."""
    return await caches.render_view(build_step_durations_view, funnel_name)


@router.post("/simulate", operation_id="simulate", response_model=Simulation)
async def simulate_scenario(caches: CachesDependency, scenario: ServedScenario) -> Response:
    """Simulate users in the fitted funnel, with and without the scenario's changes."""
    return await caches.render_view(build_simulation_view, scenario.model_dump_json())


@router.get("/ads", operation_id="ads", response_model=AdsView)
async def get_ads(caches: CachesDependency, date_range: DateRangeParameter) -> Response:
    """Return each ad's sales of each product. `from` and `to` select by the day of the click."""
    return await caches.render_view(build_ads_view, date_range)


@router.get("/attribution", operation_id="attribution", response_model=AttributionView)
async def get_attribution(caches: CachesDependency) -> Response:
    """Return each channel's credit under every attribution model."""
    return await caches.render_view(build_attribution_view)


@router.get("/alerts", operation_id="alerts", response_model=AlertsView)
async def get_alerts(caches: CachesDependency) -> Response:
    """Return the incidents in the latest records of the `alerts` topic."""
    return build_json_response(await caches.alerts.get())


@router.get(
    "/transitions",
    operation_id="transitions",
    responses={200: {"content": {"application/json": {"schema": _TRANSITION_FEED_SCHEMA}}}},
)
async def get_transitions(caches: CachesDependency) -> Response:
    """Return the latest records of the `transitions` topic, newest first."""
    return build_json_response(await caches.transitions.get())


@router.get("/person", operation_id="person", response_model=Explanation)
async def explain_person(
    caches: CachesDependency,
    person_id: Annotated[str, Query(alias="id", min_length=1, max_length=1_000)],
    is_anonymous: Annotated[bool, Query(alias="anonymous")] = False,
) -> Response:
    """Return the document of `funnelstream explain --json`. It requires a running worker."""
    encoded_id = encode_person_id(person_id, is_anonymous=is_anonymous)
    rules, links, history = await query_person_history(caches.broker, encoded_id)
    if not (links or history.event_count):
        message = f"no accepted event has the id {person_id!r}, or the person was forgotten"
        return build_error_response(404, message)
    return build_json_response(to_json(build_explanation(rules, encoded_id, links, history)))


@router.get("/pipeline", operation_id="pipeline", response_model=PipelineView)
async def get_pipeline_status(caches: CachesDependency) -> Response:
    """Return the document of `funnelstream status --json`, each agent's rate and lag, and recent rejections."""
    return build_json_response(await caches.pipeline.get())


@router.get("/live-checks", operation_id="live_checks", response_model=LiveChecksView)
async def get_live_checks(caches: CachesDependency) -> Response:
    """Return the sum of the workers' latest reports on the steps and checks of the live recipe."""
    return build_json_response(await caches.live_checks.get())
