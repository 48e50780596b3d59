"""The public names of the OpenAPI component schemas.

FastAPI names a schema after its class, and generated clients depend on those names. When renaming a class that
appears in a response, add it here.
"""

from typing import Any

from stream.analytics.report.schema import ForecastSummary, StepCount
from stream.engine.queries.person_history import FunnelEntry, HistoryEvent, JourneyEntry, PurchaseCredit
from stream.models import Forecast
from stream.protocol.check_reports import LiveCheckStats, LiveStepStats
from stream.web.api.error_handlers import ErrorBody
from stream.web.api.pipeline_status import AgentStatus, RejectedRecordPreview
from stream.web.views.funnel import StepDropOff
from stream.web.views.metadata import FunnelMetadata, MetadataView, SegmentDimension

_PUBLIC_NAME_BY_CLASS: dict[type, str] = {
    AgentStatus: "Agent",
    ErrorBody: "Failure",
    Forecast: "stream__models__forecasting__Forecast",
    ForecastSummary: "stream__answers__document__Forecast",
    FunnelEntry: "Entry",
    FunnelMetadata: "FunnelSetup",
    HistoryEvent: "Event",
    JourneyEntry: "Journey",
    LiveCheckStats: "CheckTally",
    LiveStepStats: "StepTally",
    MetadataView: "Setup",
    PurchaseCredit: "Credit",
    RejectedRecordPreview: "Reject",
    SegmentDimension: "Dimension",
    StepCount: "Step",
    StepDropOff: "Stop",
}
_REFERENCE_PREFIX = "#/components/schemas/"


def pin_schema_names(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the OpenAPI `document` with the public names in its schemas and references."""
    public_names = {cls.__name__: name for cls, name in _PUBLIC_NAME_BY_CLASS.items()}
    pinned_document: dict[str, Any] = _rename_references(document, public_names)
    schemas = pinned_document["components"]["schemas"]
    for class_name, public_name in public_names.items():
        # Code generators name a type after its title, which has no module prefix.
        schemas[public_name] = schemas.pop(class_name) | {"title": public_name.rpartition("__")[2]}
    pinned_document["components"]["schemas"] = dict(sorted(schemas.items()))
    return pinned_document


def _rename_references(node: Any, public_names: dict[str, str]) -> Any:
    if isinstance(node, dict):
        return {key: _rename_references(value, public_names) for key, value in node.items()}
    if isinstance(node, list):
        return [_rename_references(item, public_names) for item in node]
    if isinstance(node, str) and node.startswith(_REFERENCE_PREFIX):
        class_name = node.removeprefix(_REFERENCE_PREFIX)
        return _REFERENCE_PREFIX + public_names.get(class_name, class_name)
    return node
