"""Run a simulation, and summarize its baseline, its what-if and their difference.

A point estimate is the sampled value. Its interval is a confidence interval for the true expectation at that number
of users: it includes both the Monte Carlo variance and the estimation variance of the fitted rates.

The names of the result classes and their fields are published in `schemas/simulation_reply.json`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest
from typing import Literal

import msgspec
import numpy as np

from stream.columnar.jit import Floats
from stream.common.time import to_datetime
from stream.engine.matching.layout import CONVERTED, FIRST_EXIT
from stream.engine.measures.step_durations import ADVANCED
from stream.engine.measures.time_bins import FULL_WINDOW_BIN, to_duration_bins
from stream.errors import InputError, SettingError
from stream.models.funnel_model import MIN_TRANSITIONS, FunnelModel, ModelFlag
from stream.models.intervals import Interval, build_normal_interval
from stream.models.numeric import divide_or_zero
from stream.models.serialization import encode_json
from stream.models.simulation.parameters import (
    apply_rate_changes,
    apply_scenario,
    build_simulation_parameters,
    select_segments,
)
from stream.models.simulation.sampler import SampledUsers, SimulationParameters, sample_users
from stream.models.simulation.scenario import Request, Scenario
from stream.models.survival.distributions import POOLED_SEGMENT, compute_percentiles

_RATE_DRAW_COUNT = 1_000


@dataclass(frozen=True)
class Reached(Interval):
    name: str


@dataclass(frozen=True)
class Summary:
    """The results of one simulated population. `conversion_rate` is a share of `users`.

    The times to convert are None if no user converted.
    """

    users: int
    steps: tuple[Reached, ...]
    converted: Interval
    conversion_rate: Interval
    exited: int
    timed_out: int
    revenue: dict[str, Interval]
    mean_time_to_convert_s: Interval | None
    time_to_convert_s: dict[str, float | None]


@dataclass(frozen=True)
class Difference:
    """The what-if minus the baseline."""

    converted: Interval
    conversion_rate: Interval
    revenue: dict[str, Interval]
    mean_time_to_convert_s: Interval | None


@dataclass(frozen=True)
class Simulation:
    """Simulation results with 90% intervals. `what_if` and `difference` are None if the scenario has no changes."""

    format: Literal[1]
    funnel: str
    as_of: datetime
    seed: int
    baseline: Summary
    what_if: Summary | None
    difference: Difference | None
    flags: tuple[ModelFlag, ...]


@dataclass(frozen=True)
class Reply:
    """A cluster's reply to a simulation request. Exactly one of `simulation` and `error` is set."""

    id: str | None
    simulation: Simulation | None
    error: str | None


def handle_simulation_request(request_json: bytes, models: Mapping[str, FunnelModel]) -> bytes:
    """Return the JSON `Reply` to `request_json`. An invalid request gets a reply with an `error`.

    `models` is keyed by funnel name, with the default funnel first.
    """
    try:
        request = Request.parse(request_json)
        if (model := models.get(request.funnel or next(iter(models), ""))) is None:
            funnel = f"funnel {request.funnel!r}" if request.funnel else "the default funnel"
            raise SettingError(
                f"{funnel} has no model yet; funnels with a model: {', '.join(models) or 'none'}"
            )
        return encode_json(Reply(request.id, Simulator(model, request).run(), None))
    except (SettingError, InputError) as error:
        return encode_json(Reply(_extract_request_id(request_json), None, str(error)))


def _extract_request_id(request_json: bytes) -> str | None:
    try:
        raw_id = msgspec.json.decode(request_json, type=dict[str, msgspec.Raw]).get("id", b"null")
        return str(msgspec.json.decode(raw_id, type=str | int))[:200]
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return None


class _SampleStatistics:
    """Running sums over the users that are sampled from `parameters`."""

    def __init__(self, parameters: SimulationParameters) -> None:
        self.parameters = parameters
        self.exit_count = 0
        self.last_step_counts = np.zeros(len(parameters.speeds) + 1, np.int64)
        self.conversions_by_segment = np.zeros(len(parameters.shares))
        self.time_histogram = np.zeros(FULL_WINDOW_BIN + 1)
        self.time_sum = self.squared_time_sum = 0.0

    def add_users(self, users: SampledUsers) -> None:
        converters = np.flatnonzero(users.outcome == CONVERTED)
        times = users.times[-1, converters]
        self.last_step_counts += np.bincount(users.transition_counts, minlength=len(self.last_step_counts))
        self.exit_count += int(np.count_nonzero(users.outcome == FIRST_EXIT))
        self.conversions_by_segment += np.bincount(
            users.segment[converters], minlength=len(self.conversions_by_segment)
        )
        self.time_histogram += np.bincount(to_duration_bins(times), minlength=len(self.time_histogram))
        self.time_sum += float(times.sum())
        self.squared_time_sum += float((times**2).sum())

    @property
    def reached(self) -> Floats:
        """The number of users who reached each step."""
        return np.cumsum(self.last_step_counts[::-1], dtype=np.float64)[::-1]


class Simulator:
    """Simulate `scenario` with `model`.

    Raises `InputError` if `model` has too little data, and `SettingError` if `scenario` does not apply to it.
    """

    def __init__(self, model: FunnelModel, scenario: Scenario) -> None:
        if not model.has_enough_data:
            raise InputError(
                f"too little data to simulate; every step must have been reached at least {MIN_TRANSITIONS} times"
            )
        self.model, self.scenario = model, scenario
        self.segments = select_segments(model, scenario.where)
        self._baseline = build_simulation_parameters(model, self.segments, model.waits[0, self.segments])
        self._what_if = apply_scenario(self._baseline, model, self.segments, scenario)

    def sample_what_if_users(self) -> Iterator[SampledUsers]:
        """Return chunks of the what-if's users. If the scenario has no changes, they are the baseline's."""
        return sample_users(self._what_if, self.scenario.what_if_users, self.scenario.seed)

    def run(self) -> Simulation:
        """Sample the baseline and the what-if, and return their summaries."""
        model, scenario = self.model, self.scenario
        baseline, what_if, discordant_count = self._sample_populations()
        rate_draws = self._draw_rates()
        baseline_draws = _compute_reached_draws(baseline, rate_draws)
        what_if_summary = difference = None
        if scenario.has_changes:
            what_if_draws = _compute_reached_draws(what_if, apply_rate_changes(rate_draws, model, scenario))
            what_if_summary = self._build_summary(what_if, what_if_draws)
            difference = self._build_difference(
                baseline, what_if, baseline_draws[:, -1], what_if_draws[:, -1], discordant_count
            )
        return Simulation(
            format=1,
            funnel=model.funnel,
            as_of=to_datetime(model.as_of_us),
            seed=scenario.seed,
            baseline=self._build_summary(baseline, baseline_draws),
            what_if=what_if_summary,
            difference=difference,
            flags=model.flags,
        )

    def _sample_populations(self) -> tuple[_SampleStatistics, _SampleStatistics, int]:
        """Return the statistics of the baseline and the what-if, and how many users convert in only one of them."""
        baseline, what_if = _SampleStatistics(self._baseline), _SampleStatistics(self._what_if)
        baseline_chunks = sample_users(self._baseline, self.scenario.users, self.scenario.seed)
        what_if_chunks = self.sample_what_if_users() if self.scenario.has_changes else ()
        discordant_count = 0
        for baseline_users, what_if_users in zip_longest(baseline_chunks, what_if_chunks):
            if baseline_users:
                baseline.add_users(baseline_users)
            if what_if_users:
                what_if.add_users(what_if_users)
            if baseline_users and what_if_users:
                paired = slice(min(len(baseline_users.outcome), len(what_if_users.outcome)))
                converts_in_baseline = baseline_users.outcome[paired] == CONVERTED
                converts_in_what_if = what_if_users.outcome[paired] == CONVERTED
                discordant_count += int(np.count_nonzero(converts_in_baseline != converts_in_what_if))
        return baseline, what_if, discordant_count

    def _draw_rates(self) -> Floats:
        """Return normal draws of the transition rates, by (draw, step, segment): a parametric bootstrap."""
        rng = np.random.default_rng(self.scenario.seed)
        rates, sample_sizes = self._baseline.rates[ADVANCED], self.model.sample_sizes[:, self.segments]
        standard_errors = np.sqrt(rates * (1 - rates) / (sample_sizes + 1))
        draws: Floats = rates + standard_errors * rng.standard_normal((_RATE_DRAW_COUNT, *rates.shape))
        return draws

    def _build_summary(self, statistics: _SampleStatistics, reached_draws: Floats) -> Summary:
        reached, model = statistics.reached, self.model
        user_count, conversions = max(reached[0], 1), reached[-1]
        variances = np.r_[0, _compute_binomial_variance(reached[1:], user_count) + reached_draws.var(axis=0)]
        step_counts = [
            build_normal_interval(count, variance, minimum=0, maximum=reached[0])
            for count, variance in zip(reached, variances, strict=True)
        ]
        revenue_by_currency = {}
        for revenue in model.revenue:
            total = float(statistics.conversions_by_segment @ revenue.means[self.segments])
            variance = (
                variances[-1] * (total / max(conversions, 1)) ** 2 + conversions**2 * revenue.mean_variance
            )
            revenue_by_currency[revenue.currency] = build_normal_interval(total, variance)
        mean_time_s, time_variance = self._estimate_mean_time_s(statistics)
        return Summary(
            users=int(reached[0]),
            steps=tuple(
                Reached(**vars(count), name=name)
                for count, name in zip(step_counts, model.steps, strict=True)
            ),
            converted=step_counts[-1],
            conversion_rate=build_normal_interval(
                conversions / user_count, variances[-1] / user_count**2, minimum=0, maximum=1
            ),
            exited=statistics.exit_count,
            timed_out=int(reached[0] - conversions) - statistics.exit_count,
            revenue=revenue_by_currency,
            mean_time_to_convert_s=(
                build_normal_interval(mean_time_s, time_variance, minimum=0) if conversions else None
            ),
            time_to_convert_s=compute_percentiles(statistics.time_histogram, model.window_s),
        )

    def _build_difference(
        self,
        baseline: _SampleStatistics,
        what_if: _SampleStatistics,
        baseline_draws: Floats,
        what_if_draws: Floats,
        discordant_count: int,
    ) -> Difference:
        baseline_users, *_, baseline_conversions = baseline.reached
        what_if_users, *_, what_if_conversions = what_if.reached
        paired_users, unpaired_users = min(baseline_users, what_if_users), abs(what_if_users - baseline_users)
        baseline_rate = baseline_conversions / baseline_users
        what_if_rate = what_if_conversions / max(what_if_users, 1)
        conversion_change, rate_change = (
            what_if_conversions - baseline_conversions,
            what_if_rate - baseline_rate,
        )

        # Paired users add Monte Carlo variance only where their outcomes are discordant.
        paired_variance = max(discordant_count - paired_users * rate_change**2, 0)
        unpaired_rate = what_if_rate if what_if_users > baseline_users else baseline_rate
        unpaired_variance = unpaired_users * unpaired_rate * (1 - unpaired_rate)
        count_variance = paired_variance + unpaired_variance + (what_if_draws - baseline_draws).var()
        rate_variance = (what_if_draws / max(what_if_users, 1) - baseline_draws / baseline_users).var()
        paired_rate_variance = paired_variance / max(paired_users, 1) ** 2
        rate_variance += paired_rate_variance + unpaired_variance / max(baseline_users * what_if_users, 1)

        revenue_by_currency = {}
        segment_changes = what_if.conversions_by_segment - baseline.conversions_by_segment
        for revenue in self.model.revenue:
            revenue_by_currency[revenue.currency] = build_normal_interval(
                float(segment_changes @ revenue.means[self.segments]),
                count_variance * revenue.means[POOLED_SEGMENT] ** 2
                + conversion_change**2 * revenue.mean_variance,
            )

        time_change_s = None
        if baseline_conversions and what_if_conversions:
            baseline_s, baseline_variance = self._estimate_mean_time_s(baseline)
            what_if_s, what_if_variance = self._estimate_mean_time_s(what_if)
            time_change_s = build_normal_interval(
                what_if_s - baseline_s, baseline_variance + what_if_variance
            )
        return Difference(
            converted=build_normal_interval(conversion_change, count_variance),
            conversion_rate=build_normal_interval(rate_change, rate_variance),
            revenue=revenue_by_currency,
            mean_time_to_convert_s=time_change_s,
        )

    def _estimate_mean_time_s(self, statistics: _SampleStatistics) -> tuple[float, float]:
        """Return the mean time to convert, and its variance from both the simulated and the observed sample."""
        model, simulated_count = self.model, max(statistics.reached[-1], 1)
        observed_count = (model.sample_sizes[-1] * model.distributions.rates[ADVANCED, -1])[
            self.segments
        ].sum()
        mean = statistics.time_sum / simulated_count
        variance = max(statistics.squared_time_sum / simulated_count - mean**2, 0)
        mean_variance = variance * model.window_s**2 * (1 / simulated_count + 1 / max(observed_count, 1))
        return mean * model.window_s, mean_variance


def _compute_binomial_variance(successes: Floats, trials: float) -> Floats:
    """Return the binomial variance with Laplace smoothing, which keeps it positive at rates of 0 and 1."""
    rates = (successes + 1) / (trials + 2)
    return trials * rates * (1 - rates)


def _compute_reached_draws(statistics: _SampleStatistics, rate_draws: Floats) -> Floats:
    """Return how many users would reach each step after the first under `rate_draws`, by (draw, step)."""
    reach_probabilities = np.cumprod(rate_draws, axis=1) @ statistics.parameters.shares
    return reach_probabilities * divide_or_zero(statistics.reached[1:], reach_probabilities.mean(axis=0))
