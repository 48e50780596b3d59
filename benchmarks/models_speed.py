"""Time a refit with many segments at increasing event counts, a forecast, and a simulation.

Each result is the minimum CPU time of several runs. For one core, set POLARS_MAX_THREADS=1 and OPENBLAS_NUM_THREADS=1.
"""

import argparse
import time

from stream.common.time import MAX_TIME_US, to_microseconds
from stream.config.rules import Rules
from stream.engine.aggregates.aggregate_set import AggregateSnapshot
from stream.engine.shard import Shard
from stream.events.readers.event_reader import read_events
from stream.models import fit_model, forecast_conversions
from stream.models.simulation.scenario import Scenario
from stream.models.simulation.simulator import Simulator
from stream.traffic import Traffic

_PEOPLE_PER_SHARD = 250_000
_SIMULATED_USERS = 10_000_000


def measure_min_cpu_s(function, run_count=3):
    times_s = []
    for _ in range(run_count):
        started_s = time.process_time()
        function()
        times_s.append(time.process_time() - started_s)
    return min(times_s)


def build_snapshot(person_count, segment_count):
    """Return the aggregates of 60 days of traffic, computed one shard at a time to bound memory."""
    devices = tuple(
        Traffic.devices[i % 3]._replace(name=f"device-{i}", share=1) for i in range(segment_count)
    )
    rules, read_count = Rules(by="device"), 0
    aggregates = Shard(rules).aggregates
    shard_people = min(person_count, _PEOPLE_PER_SHARD)
    for seed in range(-(-person_count // _PEOPLE_PER_SHARD)):
        traffic = Traffic(shard_people, seed=seed, devices=devices, clicking_share=0, anonymous_share=0)
        shard = Shard(rules)
        for chunk in read_events(traffic.events(), rules, now_us=MAX_TIME_US // 2):
            shard.add_events(chunk.decoded.events)
            read_count += chunk.decoded.record_count
        shard.advance_to(shard.get_latest_version(to_microseconds(traffic.end)))
        aggregates.add_rows(shard.aggregates.take_all_rows().items())
    return AggregateSnapshot(rules, aggregates, to_microseconds(traffic.end), read_count, 0)


def measure_models(person_count, segment_count):
    snapshot = build_snapshot(person_count, segment_count)
    funnel = snapshot.rules.funnels[0]
    model = fit_model(snapshot, funnel)
    simulation_s = measure_min_cpu_s(lambda: Simulator(model, Scenario(users=_SIMULATED_USERS)).run())
    refit_s = measure_min_cpu_s(lambda: fit_model(snapshot, funnel))
    forecast_s = measure_min_cpu_s(lambda: forecast_conversions(model))
    print(
        f"{segment_count:,} segments, {snapshot.read_count:,} events: refit {refit_s:.3f} s, "
        f"forecast {forecast_s:.3f} s, model {len(model.to_json()) / 1e6:.2f} MB, "
        f"simulation {_SIMULATED_USERS / simulation_s / 1e6:.1f} million users per second"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, nargs="+", default=[250_000, 2_000_000, 8_000_000])
    parser.add_argument("--segments", type=int, default=1_000)
    options = parser.parse_args()
    measure_models(20_000, 3)
    for person_count in options.people:
        measure_models(person_count, options.segments)


if __name__ == "__main__":
    main()
