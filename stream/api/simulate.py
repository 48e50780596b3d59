"""`stream.simulate`: hypothetical users sampled from a fitted funnel model."""

from os import PathLike
from pathlib import Path
from typing import Any

from stream.analytics.export import validate_export_path
from stream.analytics.loading import Sources
from stream.analytics.simulation import run_simulation
from stream.api.inputs import WarningCallback, load_input
from stream.config.loader import load_settings
from stream.events.readers.event_reader import ProgressCallback
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulation

# The keyword arguments of `load_source` that apply to files but are not settings.
_LOAD_ARGUMENTS = ("as_of", "on_reject")


def simulate(
    source: Sources = None,
    *,
    output: str | PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
    on_warning: WarningCallback | None = None,
    **settings: Any,
) -> Simulation:
    """Return the simulation of a scenario, and write one row per user to `output`, a .csv or .parquet file.

    `settings` also takes the fields of a `Scenario`. `stream.api` describes `source` and the callbacks.

    >>> from stream.traffic import Traffic
    >>> result = simulate(Traffic().events(), where={"device": "mobile"}, rate_factors={"lead": 1.1})
    >>> round(result.difference.converted.expected / result.baseline.converted.expected, 1)
    0.1
    """
    scenario = Scenario.parse(
        {name: settings.pop(name) for name in Scenario.model_fields if name in settings}
    )
    output_path = None if output is None else Path(output)
    if output_path:
        validate_export_path(output_path)
    if source is not None:
        # Files are aggregated on demand, so they can be segmented by any dimension that the scenario names.
        settings = _add_scenario_dimensions(settings, scenario)
    return run_simulation(load_input(source, settings, progress, on_warning).snapshot, scenario, output_path)


def _add_scenario_dimensions(settings: dict[str, Any], scenario: Scenario) -> dict[str, Any]:
    overrides = {name: value for name, value in settings.items() if name not in _LOAD_ARGUMENTS}
    dimensions = [*load_settings(**overrides).by, *scenario.where, *scenario.mix]
    return settings | {"by": list(dict.fromkeys(dimensions))}
