"""The ASGI application. A request passes through authentication, then ingestion, then FastAPI's routes."""

import logging
from collections import Counter
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from stream.web.api import router
from stream.web.api.schema_names import pin_schema_names
from stream.web.auth_middleware import AuthMiddleware
from stream.web.context import ServerContext
from stream.web.erasure_monitor import ErasureMonitor
from stream.web.ingest.routes import INGEST_ROUTES, IngestMiddleware, build_openapi_paths
from stream.web.ingest.write_queue import IngestQueue
from stream.web.metrics import MetricsCollector
from stream.web.pipeline_monitor import PipelineMonitor

logger = logging.getLogger(__name__)

_HEALTH_PATHS = ("/healthz", "/readyz", "/livez")
_NOT_READY_RESPONSES: dict[int | str, dict[str, Any]] = {503: {"description": "Not ready"}}


class _Application(FastAPI):
    # Wraps FastAPI's own middleware stack, so that ingestion requests do not pay for it.
    outer_middleware: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.outer_middleware(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = pin_schema_names(super().openapi())
        document["paths"] |= build_openapi_paths()
        return document


def create_app(context: ServerContext) -> FastAPI:
    """Return the application. The caller runs the `monitor`, `erasure_monitor` and `ingest_queue` of its `state`."""
    # The interactive documentation pages are disabled because they load scripts from another site.
    app = _Application(title="funnelstream", version=version("funnelstream"), docs_url=None, redoc_url=None)
    monitor = PipelineMonitor(context)
    erasure_monitor = ErasureMonitor(context)
    queue = IngestQueue(context.broker, monitor, erasure_monitor)
    status_counts = Counter[int]()
    collector = MetricsCollector(queue, monitor, status_counts)
    app.state.context = context
    app.state.monitor = monitor
    app.state.erasure_monitor = erasure_monitor
    app.state.ingest_queue = queue

    @app.get(
        "/healthz", operation_id="ready_healthz_get", tags=["operations"], responses=_NOT_READY_RESPONSES
    )
    @app.get("/readyz", operation_id="ready_readyz_get", tags=["operations"], responses=_NOT_READY_RESPONSES)
    async def check_readiness() -> JSONResponse:
        reason = queue.unready_reason or monitor.unready_reason
        return JSONResponse({"status": reason or "ready"}, 503 if reason else 200)

    @app.get("/livez", operation_id="alive_livez_get", tags=["operations"])
    async def check_liveness() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/metrics", operation_id="metrics_metrics_get", tags=["operations"], response_class=Response)
    async def get_metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> JSONResponse:
        logger.error("%s %r failed", request.method, request.scope["path"], exc_info=error)
        return JSONResponse({"message": "the request failed; the server's log has the cause"}, 500)

    app.include_router(router)
    settings = context.settings
    ingestion = IngestMiddleware(super(_Application, app).__call__, queue, settings.write_key, status_counts)
    app.outer_middleware = AuthMiddleware(ingestion, settings, INGEST_ROUTES, _HEALTH_PATHS)
    return app
