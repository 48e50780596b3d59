"""Execution of a data check, and conversion of its return value to a verdict."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import polars as pl

from stream.errors import FunnelstreamError
from stream.transforms.errors import MissingColumnError, UserAssertionError
from stream.transforms.function_binding import BoundFunction

Severity = Literal["warn", "fail"]
CheckVerdict = Literal["described", "passed", "warned", "failed", "not applicable"]

_MAX_FIGURES_BYTES = 20_000
_MAX_FIGURES_ROWS = 100


class DataCheckResult(msgspec.Struct, frozen=True):
    check: str
    verdict: CheckVerdict
    figures: Any = None
    message: str = ""


@dataclass(frozen=True)
class DataCheck:
    function: BoundFunction
    severity: Severity
    # A recipe-level check is "not applicable" to an output that lacks its column.
    is_shared: bool

    def evaluate_frame(self, frame: pl.DataFrame) -> DataCheckResult:
        """Return the result of the check on `frame`. An exception in the check counts as a violation."""
        name = self.function.name
        violation_verdict: CheckVerdict = "warned" if self.severity == "warn" else "failed"
        try:
            result = self.function(frame.clone())
        except FunnelstreamError as error:
            message = str(error)
            if isinstance(error, UserAssertionError):
                message = message.replace("AssertionError: ", "", count=1)
            is_skipped = self.is_shared and isinstance(error, MissingColumnError)
            return DataCheckResult(
                name, "not applicable" if is_skipped else violation_verdict, message=message
            )
        if not self.function.user_modules:
            figures = _to_json_value(result.figures)
            if violations := "; ".join(filter(None, result.bound_results)):
                return DataCheckResult(name, violation_verdict, figures, violations)
            return DataCheckResult(name, "passed" if result.bound_results else "described", figures)
        figures = _to_json_value(result)
        if figures is False:
            return DataCheckResult(name, violation_verdict, message="the check returned False")
        if figures is None or figures is True:
            return DataCheckResult(name, "passed")
        return DataCheckResult(name, "described", figures)


def _to_json_value(figures: object) -> Any:
    """Return `figures` as JSON types, or as truncated JSON text if it exceeds `_MAX_FIGURES_BYTES`."""
    try:
        text = json.dumps(figures, default=_to_serializable)
    except TypeError, ValueError:
        text = json.dumps(str(figures))
    if len(text) > _MAX_FIGURES_BYTES:
        return f"{text[:_MAX_FIGURES_BYTES]}..."
    return json.loads(text, parse_constant=str)


def _to_serializable(value: Any) -> object:
    if isinstance(value, pl.DataFrame):
        return value.head(_MAX_FIGURES_ROWS).to_dicts()
    if isinstance(value, pl.Series):
        return list(value.head(_MAX_FIGURES_ROWS))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def format_check_result(result: DataCheckResult) -> str:
    """Return the message and the figures of `result` as text."""
    figures_text = "" if result.figures is None else format_figures(result.figures)
    return ". ".join(filter(None, [result.message, figures_text]))


def format_figures(figures: Any) -> str:
    """Return `figures` as text, with nested dicts in parentheses.

    >>> format_figures({"rows": 2, "missing": {"device": 1}, "others": {}})
    'rows: 2, missing: (device: 1), others: none'
    """
    if not isinstance(figures, dict):
        return figures if isinstance(figures, str) else json.dumps(figures, ensure_ascii=False)
    entries = []
    for name, value in figures.items():
        text = format_figures(value)
        entries.append(f"{name}: ({text})" if value and isinstance(value, dict) else f"{name}: {text}")
    return ", ".join(entries) or "none"
