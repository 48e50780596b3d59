"""Simulation of a scenario from aggregates, with an optional table of the simulated users."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from stream.analytics.export import export_table
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.matching.layout import CONVERTED, FIRST_EXIT, TIMED_OUT
from stream.models.fitting import fit_model
from stream.models.simulation.sampler import SampledUsers
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulation, Simulator

_OUTCOME_NAMES = {CONVERTED: "converted", TIMED_OUT: "timed out", FIRST_EXIT: "exited"}


def run_simulation(snapshot: AggregateSnapshot, scenario: Scenario, output: Path | None = None) -> Simulation:
    """Return the simulation of `scenario` under a model fitted to `snapshot`, and write its users to `output`."""
    simulator = Simulator(fit_model(snapshot, snapshot.rules.get_funnel(scenario.funnel)), scenario)
    if output:
        export_table(generate_simulated_users(simulator), output)
    return simulator.run()


def generate_simulated_users(simulator: Simulator) -> pl.LazyFrame:
    """Return one row per simulated user. The rows are sampled in chunks, as the frame is consumed."""
    model = simulator.model
    time_columns = [f"step_{position}_s" for position in range(2, len(model.steps) + 1)]
    reserved_columns = ("user", "outcome", "last_step", *time_columns)
    dimension_values = {
        f"segment_{name}" if name in reserved_columns else name: pl.Series(
            [None, *(segment[name] for segment in model.segment_values)]
        ).gather(simulator.segments)
        for name in model.dimensions
    }
    outcome_names = pl.Series([_OUTCOME_NAMES.get(code) for code in range(FIRST_EXIT + 1)])
    step_names = pl.Series(model.steps)

    def build_frame(users: SampledUsers, first_user: int) -> pl.DataFrame:
        return pl.DataFrame(
            {
                "user": np.arange(first_user, first_user + len(users.transition_counts)),
                **{name: values.gather(users.segment) for name, values in dimension_values.items()},
                "outcome": outcome_names.gather(users.outcome),
                "last_step": step_names.gather(users.transition_counts),
                **dict(zip(time_columns, (users.times * model.window_s).round(3), strict=True)),
            },
            nan_to_null=True,
        )

    def iter_frames(*_: object) -> Iterator[pl.DataFrame]:
        first_user = 1
        for users in simulator.sample_what_if_users():
            yield build_frame(users, first_user)
            first_user += len(users.transition_counts)

    empty = np.zeros(0, np.int64)
    no_users = SampledUsers(empty, empty, empty, np.zeros((len(time_columns), 0)))
    return register_io_source(iter_frames, schema=build_frame(no_users, 1).schema)
