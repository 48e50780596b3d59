"""Execution of a live recipe's checks on each batch, with statistics for the `live-checks` topic."""

import logging
from datetime import UTC, datetime

import msgspec
import polars as pl

from stream.common.redaction import redact_credentials
from stream.common.throttle import Throttle
from stream.config.rules import Rules
from stream.config.settings import Settings
from stream.events.transform_decoder import ROW_INDEX_COLUMN
from stream.protocol.check_reports import LiveCheckStats, LiveReport, LiveStepStats, merge_step_stats
from stream.transforms.checks import DataCheckResult, format_check_result
from stream.transforms.errors import RecipeError
from stream.transforms.live_recipe import LiveRecipe, LiveStep, RowErrors, load_live_recipe

logger = logging.getLogger(__name__)

_REPORT_INTERVAL_S = 2
_PROBE_INTERVAL_S = 10
_PROBE_COOLDOWN_FACTOR = 200
_MAX_TEXT_BYTES = 500


class LiveCheckRunner:
    """A live transform that applies `recipe` and records statistics. Checks never alter or stop a batch."""

    def __init__(self, recipe: LiveRecipe) -> None:
        self._recipe = recipe
        self._period_start = datetime.now(UTC)
        self._step_stats: list[LiveStepStats] = []
        self._report_throttle = Throttle(_REPORT_INTERVAL_S, cooldown_factor=0)
        self._probe_throttles = {
            step.name: Throttle(_PROBE_INTERVAL_S, cooldown_factor=_PROBE_COOLDOWN_FACTOR)
            for step in recipe.steps
        }

    def __call__(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, RowErrors]:
        return self._recipe(frame, self._record_step)

    def take_report(self) -> bytes | None:
        """Return the statistics as JSON and reset them, or return None if there are none or no report is due."""
        if not self._step_stats or not self._report_throttle.is_due():
            return None
        with self._report_throttle.measure_run():
            period_end = datetime.now(UTC)
            report = LiveReport(1, self._period_start, period_end, self._step_stats)
            self._period_start, self._step_stats = period_end, []
            return msgspec.json.encode(report)

    def _record_step(
        self, step: LiveStep, step_input: pl.DataFrame, step_output: pl.DataFrame, errors: RowErrors
    ) -> None:
        error = next(iter(errors.values()), None)
        probe_throttle = self._probe_throttles[step.name]
        if step.transform and step_input.height > 1 and probe_throttle.is_due():
            with probe_throttle.measure_run():
                if not step.is_row_wise(step_input, step_output):
                    error = "the transform is not row-wise, so the counts depend on how events are batched"
                    logger.warning("live step %r: %s", step.name, error)
        results = [check.evaluate_frame(step_output.drop(ROW_INDEX_COLUMN)) for check in step.checks]
        stats = LiveStepStats(
            step=_sanitize_text(step.name),
            description=_sanitize_text(step.description),
            rows_in=step_input.height,
            rows_out=step_output.height,
            refused=len(errors),
            last_error=error and _sanitize_text(error),
            checks=[_build_check_stats(result) for result in results],
        )
        self._step_stats = merge_step_stats([*self._step_stats, stats])


def create_live_check_runner(settings: Settings, rules: Rules) -> LiveCheckRunner | None:
    """Return a runner for the version of `settings.live_recipe` that matches `rules`, or None if none does.

    The file is read again, since the worker may have switched to a generation with a newer recipe. If the file
    does not match, a version that was loaded earlier is used.
    """
    if settings.live_recipe is None:
        return None
    try:
        recipe = load_live_recipe(settings.live_recipe, rules)
    except RecipeError as error:
        logger.warning("%s", error)
    else:
        if recipe.live_steps:
            settings.cache_live_transform(recipe.live_steps, recipe)
        if recipe.live_steps == rules.live_steps:
            return LiveCheckRunner(recipe)
    cached_recipe = settings.get_live_transform(rules)
    return LiveCheckRunner(cached_recipe) if isinstance(cached_recipe, LiveRecipe) else None


def _sanitize_text(text: str) -> str:
    """Return `text` without credentials, as valid UTF-8 of at most `_MAX_TEXT_BYTES`."""
    return redact_credentials(text).encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")


def _build_check_stats(result: DataCheckResult) -> LiveCheckStats:
    is_violation = result.verdict in ("warned", "failed")
    return LiveCheckStats(
        check=result.check,
        verdict=result.verdict,
        result=_sanitize_text(format_check_result(result)),
        batches=1,
        breaches=int(is_violation),
        last_breach=_sanitize_text(result.message) if is_violation else None,
    )
