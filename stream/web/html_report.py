"""Render the dashboard as one HTML file that embeds its scripts, its API responses and Plotly."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any, get_args

from stream.analytics.date_range import DateRange
from stream.common.json import to_json
from stream.config.alerts import AlertSettings
from stream.config.funnel import CountMode
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.errors import FunnelstreamError
from stream.web.static_files import STATIC_DIRECTORY, get_plotly_path
from stream.web.views.ads import build_ads_view
from stream.web.views.alerts import build_alerts_view
from stream.web.views.attribution import build_attribution_view
from stream.web.views.filters import ViewFilters
from stream.web.views.funnel import build_funnel_view
from stream.web.views.metadata import build_metadata_view
from stream.web.views.segments import build_segments_view
from stream.web.views.simulation import build_step_durations_view
from stream.web.views.trend import build_trend_view

# The directory part of a relative import specifier.
_IMPORT_DIRECTORY_PATTERN = re.compile(r'(?<= from ")\.[./\w-]*/(?=[\w-]+\.js")')
# The elements of index.html that load other files.
_EXTERNAL_RESOURCES_PATTERN = re.compile(r"<link .*</script>", re.DOTALL)
_ENTRY_SCRIPT = 'import "main.js";'


def render_html_report(
    snapshot: AggregateSnapshot, date_range: DateRange, alert_settings: AlertSettings
) -> str:
    """Return a self-contained page with the views of `snapshot` for the entries in `date_range`."""
    import_map = _build_import_map()
    plotly_script = get_plotly_path().read_text("utf-8")
    policy = _build_content_security_policy([import_map, plotly_script, _ENTRY_SCRIPT])
    responses = list(_build_saved_responses(snapshot, date_range, alert_settings))
    # Escaping "<" keeps a name from an event from closing the script element.
    responses_json = to_json(responses).decode().replace("<", r"\u003c")
    head_elements = [
        f'<meta http-equiv="Content-Security-Policy" content="{policy}" />',
        f'<link rel="icon" href="{_encode_data_url("image/svg+xml", _read_static_file("icon.svg"))}" />',
        f"<style>{_read_static_file('page.css')}{_read_static_file('components.css')}</style>",
        f'<script type="application/json" id="saved-responses">{responses_json}</script>',
        f'<script type="importmap">{import_map}</script>',
        f"<script>{plotly_script}</script>",
        f'<script type="module">{_ENTRY_SCRIPT}</script>',
    ]
    return _EXTERNAL_RESOURCES_PATTERN.sub(
        lambda _: "\n".join(head_elements), _read_static_file("index.html")
    )


def _build_import_map() -> str:
    """Return an import map from each module's base name, which must be unique, to its source as a data URL."""
    # A module that is loaded from a data URL cannot resolve relative imports.
    imports = {
        path.name: _encode_data_url(
            "text/javascript", _IMPORT_DIRECTORY_PATTERN.sub("", path.read_text("utf-8"))
        )
        for path in sorted(STATIC_DIRECTORY.rglob("*.js"))
    }
    return to_json({"imports": imports}).decode()


def _build_content_security_policy(inline_scripts: list[str]) -> str:
    digests = (b64encode(sha256(script.encode()).digest()).decode() for script in inline_scripts)
    script_sources = " ".join(f"'sha256-{digest}'" for digest in digests)
    return f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src data: {script_sources}"


def _build_saved_responses(
    snapshot: AggregateSnapshot, date_range: DateRange, alert_settings: AlertSettings
) -> Iterator[dict[str, Any]]:
    """Yield the responses for api-client.js, which uses the first whose query is a subset of the request's."""

    def build_response(
        endpoint: str, query: dict[str, str], build_view: Callable[..., object], *arguments: object
    ) -> dict[str, Any]:
        try:
            return {"endpoint": endpoint, "query": query, "body": build_view(snapshot, *arguments)}
        except FunnelstreamError as error:
            return {"endpoint": endpoint, "query": query, "error": str(error)}

    yield build_response("setup", {}, build_metadata_view, date_range)
    yield build_response("alerts", {}, build_alerts_view, alert_settings)
    yield build_response("ads", {}, build_ads_view, date_range)
    yield build_response("attribution", {}, build_attribution_view)
    for funnel in snapshot.rules.funnels:
        yield build_response("waits", {"funnel": funnel.name}, build_step_durations_view, funnel.name)
        for count_mode in get_args(CountMode):
            query = {"funnel": funnel.name, "count": count_mode}
            filters = ViewFilters(funnel.name, count_mode, date_range)
            yield build_response("funnel", query, build_funnel_view, filters)
            for interval in ("day", "week", "month"):
                yield build_response(
                    "trend", query | {"every": interval}, build_trend_view, filters, interval
                )
            for dimension in snapshot.rules.by:
                yield build_response(
                    "segments", query | {"by": dimension}, build_segments_view, filters, dimension
                )
            yield build_response("segments", query, build_segments_view, filters)


def _read_static_file(name: str) -> str:
    return (STATIC_DIRECTORY / name).read_text("utf-8")


def _encode_data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};charset=utf-8;base64,{b64encode(text.encode()).decode()}"
