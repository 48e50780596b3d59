"""The views of a fitted model: its step durations, and simulations of what-if scenarios."""

from stream.analytics.step_durations import Waits, summarize_step_durations
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulation, Simulator
from stream.web.cache.model_cache import get_fitted_model


def build_step_durations_view(snapshot: AggregateSnapshot, funnel_name: str | None) -> Waits:
    """Return the fitted step durations of `funnel_name`, by default the first funnel."""
    return summarize_step_durations(get_fitted_model(snapshot, funnel_name))


def build_simulation_view(snapshot: AggregateSnapshot, scenario_json: str) -> Simulation:
    """Return the simulation of `scenario_json`. It takes JSON because a `Scenario` cannot be a cache key."""
    scenario = Scenario.parse(scenario_json.encode())
    return Simulator(get_fitted_model(snapshot, scenario.funnel), scenario).run()
