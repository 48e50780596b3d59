"""`stream.forecast` and `stream.backtest`: the conversions expected of pending entries, and past accuracy."""

from datetime import date
from typing import Any

from stream.analytics.arguments import validate_seed
from stream.analytics.backtest import DEFAULT_FOLD_COUNT, Backtest, run_backtest
from stream.analytics.date_range import DateRange
from stream.analytics.loading import Sources
from stream.api.inputs import WarningCallback, load_input
from stream.events.readers.event_reader import ProgressCallback
from stream.models.forecast.conversions import Forecast, fit_and_forecast


def forecast(
    source: Sources = None,
    *,
    funnel: str | None = None,
    from_day: str | date | None = None,
    to_day: str | date | None = None,
    seed: int = 0,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Forecast | None:
    """Return the forecast for the pending entries from `from_day` to `to_day`, or None with too little data.

    `funnel` defaults to the first. `stream.api` describes `source`, `settings` and the callbacks.

    >>> from stream.traffic import Traffic
    >>> result = forecast(Traffic(people=5_000).events())
    >>> result.low < result.expected < result.high < result.pending
    True
    """
    validate_seed(seed)
    date_range = DateRange.parse(from_day, to_day)
    snapshot = load_input(source, settings, progress, on_warning).snapshot
    return fit_and_forecast(snapshot, snapshot.rules.get_funnel(funnel), date_range.epoch_days, seed)


def backtest(
    source: Sources = None,
    *,
    funnel: str | None = None,
    cuts: int = DEFAULT_FOLD_COUNT,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Backtest:
    """Return the accuracy of the model and of two baselines at the latest `cuts` origins with closed windows.

    `funnel` defaults to the first. `stream.api` describes `source`, `settings` and the callbacks.
    """
    snapshot = load_input(source, settings, progress, on_warning).snapshot
    return run_backtest(snapshot, snapshot.rules.get_funnel(funnel), cuts)
