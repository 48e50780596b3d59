"""Streaming conversion analytics.

The public names are imported on first use, which keeps the command line's start-up time low.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stream.errors import FunnelstreamError as FunnelstreamError

if TYPE_CHECKING:
    from stream.analytics.attribution.schema import Attribution as Attribution
    from stream.analytics.explain import Explanation as Explanation
    from stream.analytics.report.schema import Report as Report
    from stream.analytics.scoring import Chances as Chances
    from stream.api.attribute import attribute as attribute
    from stream.api.chances import chances as chances
    from stream.api.explain import explain as explain
    from stream.api.forecast import backtest as backtest
    from stream.api.forecast import forecast as forecast
    from stream.api.report import report as report
    from stream.api.simulate import simulate as simulate
    from stream.api.waits import waits as waits
    from stream.client.transitions_app import TransitionsApp as TransitionsApp
    from stream.protocol.transitions import Transition as Transition
    from stream.recipes.scheduler import pipe as pipe

_MODULE_BY_NAME = {
    "Attribution": "stream.analytics.attribution.schema",
    "Chances": "stream.analytics.scoring",
    "Explanation": "stream.analytics.explain",
    "Report": "stream.analytics.report.schema",
    "Transition": "stream.protocol.transitions",
    "TransitionsApp": "stream.client.transitions_app",
    "attribute": "stream.api.attribute",
    "backtest": "stream.api.forecast",
    "chances": "stream.api.chances",
    "explain": "stream.api.explain",
    "forecast": "stream.api.forecast",
    "pipe": "stream.recipes.scheduler",
    "report": "stream.api.report",
    "simulate": "stream.api.simulate",
    "waits": "stream.api.waits",
}

__all__ = ["FunnelstreamError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})
