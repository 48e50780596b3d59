"""Translate expected errors into an HTTP status and a JSON message."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, get_origin

from fastapi import Request, Response
from fastapi.dependencies.utils import get_flat_params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute

from stream.errors import FunnelstreamError, InputError, SettingError


@dataclass(frozen=True)
class ErrorBody:
    message: str


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request is invalid, or the data is insufficient for it."},
    503: {"model": ErrorBody, "description": "The broker, the store or the workers are unavailable."},
}


def build_error_response(status: int, message: str) -> Response:
    return JSONResponse({"message": message}, status)


class ErrorHandlingRoute(APIRoute):
    """A route that responds with an `ErrorBody` to a validation error or a `FunnelstreamError`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        is_repeatable_by_name = {
            parameter.alias: get_origin(parameter.field_info.annotation) is tuple
            for parameter in get_flat_params(self.dependant)
        }

        async def handle_request(request: Request) -> Response:
            try:
                _validate_parameter_names(request, is_repeatable_by_name)
                return await handler(request)
            except RequestValidationError as error:
                return build_error_response(400, _format_validation_error(error))
            except FunnelstreamError as error:
                status = 400 if isinstance(error, SettingError | InputError) else 503
                return build_error_response(status, str(error))

        return handle_request


def _validate_parameter_names(request: Request, is_repeatable_by_name: dict[str, bool]) -> None:
    """Raise `SettingError` for a query parameter that FastAPI would ignore, and so give unfiltered numbers."""
    for name in request.query_params:
        # Clients add `_` to bypass caches.
        if name not in is_repeatable_by_name and name != "_":
            accepted = ", ".join(is_repeatable_by_name) or "none"
            raise SettingError(f"{request.url.path} has no parameter {name!r:.60}; it accepts: {accepted}")
        if len(set(request.query_params.getlist(name))) > 1 and not is_repeatable_by_name.get(name):
            raise SettingError(f"the parameter {name!r} has several values; give it once")


def _format_validation_error(error: RequestValidationError) -> str:
    first_error = error.errors()[0]
    # The location starts with "query" or "body".
    parameter = ".".join(map(str, first_error["loc"][1:] or first_error["loc"]))
    reason = first_error["msg"].removeprefix("Value error, ")
    return f"invalid {parameter!r:.200}: {reason} (got {first_error['input']!r:.60})"
