"""The read API, its server-sent events and the dashboard's static files. The app must have `state.context`."""

from fastapi import APIRouter

from stream.web.api import routes, server_sent_events, static_routes
from stream.web.api.dependencies import open_api_caches

router = APIRouter(lifespan=open_api_caches)
router.include_router(routes.router)
router.include_router(server_sent_events.router)
router.include_router(static_routes.router)
