"""Fit each funnel's model once per snapshot, and share it among the views."""

import threading
from weakref import WeakKeyDictionary

from stream.analytics.date_range import DateRange
from stream.config.funnel import Funnel
from stream.engine.aggregates.aggregate_set import AggregateSnapshot, AggregateSource
from stream.models import Forecast, FunnelModel, fit_model
from stream.models.forecast.cohorts import forecast_subset
from stream.models.survival.training_data import TrainingData
from stream.web.cache.aggregate_cache import LazyAggregates

# For each source: the lock that serializes fitting, and the models by funnel name.
_models_by_source: WeakKeyDictionary[AggregateSource, tuple[threading.Lock, dict[str, FunnelModel]]] = (
    WeakKeyDictionary()
)


def get_fitted_model(snapshot: AggregateSnapshot, funnel_name: str | None) -> FunnelModel:
    """Return the model of `funnel_name`, fitting it on first use. `snapshot` must not be modified afterwards."""
    if isinstance(snapshot.aggregates, LazyAggregates):
        snapshot = snapshot.aggregates.model_snapshot or snapshot
    funnel = snapshot.rules.get_funnel(funnel_name)
    lock, models = _models_by_source.setdefault(snapshot.aggregates, (threading.Lock(), {}))
    with lock:
        if funnel.name not in models:
            models[funnel.name] = fit_model(snapshot, funnel)
        return models[funnel.name]


def prefit_models(snapshot: AggregateSnapshot, previous_snapshot: AggregateSnapshot) -> None:
    """Fit for `snapshot` the funnels that have been fitted for `previous_snapshot`."""
    _, models = _models_by_source.get(previous_snapshot.aggregates, (None, {}))
    for funnel_name in list(models):
        get_fitted_model(snapshot, funnel_name)


def forecast_selection(
    unfiltered: AggregateSnapshot, filtered: AggregateSnapshot, funnel: Funnel, date_range: DateRange
) -> Forecast | None:
    """Return the forecast for the pending entries of `filtered` in `date_range`, by the model of `unfiltered`.

    Return None if `funnel` cannot be modelled or there is too little data.
    """
    if funnel.unmodelled_feature:
        return None
    model = get_fitted_model(unfiltered, funnel.name)
    return forecast_subset(model, TrainingData(filtered, funnel), date_range.epoch_days)
