"""Synthetic traffic with known conversion rates and step durations, for demos, tests and benchmarks.

Each person may click ads, enters the funnel once, and advances from each step with their device's probability
after a lognormal delay. Every person who completes the funnel makes a purchase.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from stream.columnar.jit import Array, Floats
from stream.common.time import DAY_US, HOUR_US, SECOND_US, to_microseconds
from stream.errors import SettingError

_PEAK_HOUR = 15
_GRID_POINTS_PER_DAY = 96
_MEAN_EXTRA_CLICKS = 0.6
_MEAN_CLICK_LEAD_TIME_US = 18 * HOUR_US
_PURCHASE_DELAY_US = 20 * SECOND_US


class Device(NamedTuple):
    """`rates[i]` is the probability of advancing from step `i`, and `median_waits_s[i]` the median delay."""

    name: str
    share: float
    rates: tuple[float, ...]
    median_waits_s: tuple[float, ...]


class Ad(NamedTuple):
    """`pull` multiplies `share` for people who convert. `lead` multiplies the time from click to entry."""

    company: str
    ad: str
    campaign: str
    channel: str
    cost: float
    share: float = 1.0
    pull: float = 1.0
    lead: float = 1.0


class Product(NamedTuple):
    product: str
    value: float
    share: float = 1.0


class Drop(NamedTuple):
    """`factor` multiplies the probability of reaching `step` for people at the previous step from `day` on."""

    step: str
    day: float
    factor: float
    # None applies the drop to every device.
    device: str | None = None


class _Population(NamedTuple):
    """Arrays by person. Times are microseconds since the start, or infinity if the event never occurs."""

    device_indices: Array
    # Indexed by step, then by person.
    step_times_us: Floats
    exit_times_us: Floats
    starts_anonymous: Array


@dataclass(frozen=True)
class Traffic:
    """A deterministic event generator. Different seeds produce disjoint ids, so their events can be combined.

    >>> Traffic(people=100, clicking_share=0, late_share=0).events()["state"][0]
    'session'
    """

    people: int = 20_000
    days: float = 60
    start: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    seed: int = 0
    steps: tuple[str, ...] = ("session", "lead", "opportunity", "complete")
    devices: tuple[Device, ...] = (
        Device("mobile", 0.55, (0.48, 0.50, 0.45), (1_800, 108_000, 259_200)),
        Device("desktop", 0.35, (0.62, 0.64, 0.60), (600, 57_600, 151_200)),
        Device("tablet", 0.10, (0.54, 0.55, 0.50), (1_200, 86_400, 216_000)),
    )
    # The standard deviation of the natural logarithm of a step duration.
    wait_sigma: float = 0.8
    # If `exit_state` is set, `exit_share` of the people who drop out send it instead of their next step.
    exit_state: str | None = None
    exit_share: float = 0.4
    ads: tuple[Ad, ...] = (
        Ad("Acme", "brand-search", "always-on", "search", 0.85, 0.30),
        Ad("Acme", "compare-plans", "always-on", "search", 1.40, 0.15),
        Ad("Acme", "launch-video", "launch", "social", 0.55, 0.25),
        Ad("Acme", "launch-banner", "launch", "display", 0.20, 0.18),
        Ad("Acme", "monthly-digest", "newsletter", "email", 0.02, 0.12),
    )
    clicking_share: float = 0.6
    products: tuple[Product, ...] = (
        Product("Starter", 19.0, 0.55),
        Product("Team", 79.0, 0.35),
        Product("Business", 249.0, 0.10),
    )
    # The share of people who have only an anonymous id until the second step.
    anonymous_share: float = 0.3
    # `late_share` of the events, and every duplicate, arrive up to `lateness` after their timestamp.
    late_share: float = 0.05
    lateness: timedelta = timedelta(hours=6)
    duplicate_share: float = 0.01
    # The relative amplitude of the daily cycle in the entry rate. At 0, the rate is constant.
    daily_rhythm: float = 0.6
    drop: Drop | None = None

    def __post_init__(self) -> None:
        if self.people < 1 or self.days <= 0:
            raise SettingError(f"people and days must be above zero, not {self.people} and {self.days}")
        if self.start.tzinfo is None:
            raise SettingError(f"start {self.start} has no time zone; set one, such as UTC")
        for name, value in vars(self).items():
            if name.endswith(("_share", "_rhythm")) and not 0 <= value <= 1:
                raise SettingError(f"{name} must be from 0 to 1, not {value}")
        transition_count = len(self.steps) - 1
        for device in self.devices:
            if not len(device.rates) == len(device.median_waits_s) == transition_count:
                raise SettingError(
                    f"device {device.name!r} needs {transition_count} rates and median_waits_s, "
                    "one for each step after the first"
                )
        if self.drop and self.drop.step not in self.steps[1:]:
            raise SettingError(
                f"drop.step {self.drop.step!r} is invalid; choose one of: {', '.join(self.steps[1:])}"
            )

    @property
    def end(self) -> datetime:
        return self.start + timedelta(days=self.days)

    @property
    def conversion_rate(self) -> float:
        """The true probability of completing the funnel, without `drop` and without a window."""
        device_rates = [np.prod(device.rates) for device in self.devices]
        return float(np.average(device_rates, weights=[device.share for device in self.devices]))

    def outcomes(self) -> pl.DataFrame:
        """Return the ground truth for each person, including times after `end`.

        The columns are `user_id`, `anonymous_id`, `device`, a time for each step, and the time `exited`.
        A time is null if the event never occurs.
        """
        population = self._population
        times_us = dict(
            zip(self.steps, population.step_times_us, strict=True), exited=population.exit_times_us
        )
        return pl.DataFrame(times_us).select(
            self._format_ids("user", pl.row_index()).alias("user_id"),
            pl.when(pl.lit(population.starts_anonymous))
            .then(self._format_ids("anon", pl.row_index()))
            .alias("anonymous_id"),
            self._get_device_names(population.device_indices),
            *(self._to_datetimes(pl.col(name)).alias(name) for name in times_us),
        )

    def events(self) -> pl.DataFrame:
        """Return the events from `start` until `end`, in arrival order. An absent field is null."""
        rng = np.random.default_rng([self.seed, 1])
        frames = [
            *self._generate_state_events(),
            self._generate_identify_events(),
            self._generate_clicks(rng),
            self._generate_purchases(rng),
        ]
        is_in_period = pl.col("time_us").is_between(0, self.days * DAY_US, closed="left")
        events = pl.concat(frames, how="diagonal").filter(is_in_period)
        arrival_order = self._sample_arrival_order(events["time_us"].to_numpy(), rng)
        events = events.with_row_index("event_index")[arrival_order]

        population, person_indices = self._population, events["person"].to_numpy()
        identified_us = pl.lit(
            np.where(population.starts_anonymous, population.step_times_us[1], -np.inf)[person_indices]
        )
        time_us = pl.col("time_us")
        links_ids = (time_us == identified_us) & (
            (pl.col("type") == "identify") | ~_sends_identify(pl.col("person"))
        )
        return events.select(
            "type",
            self._format_ids("event", pl.col("event_index")).alias("event_id"),
            self._to_datetimes(time_us).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ").alias("timestamp"),
            pl.when(time_us >= identified_us)
            .then(self._format_ids("user", pl.col("person")))
            .alias("user_id"),
            pl.when((time_us < identified_us) | links_ids)
            .then(self._format_ids("anon", pl.col("person")))
            .alias("anonymous_id"),
            self._get_device_names(population.device_indices[person_indices]),
            pl.exclude("type", "event_index", "person", "time_us"),
        )

    @cached_property
    def _population(self) -> _Population:
        rng = np.random.default_rng([self.seed, 0])
        device_indices = _sample_indices(self.devices, self.people, rng)
        device_rates = np.array([device.rates for device in self.devices])
        median_durations_us = np.array([device.median_waits_s for device in self.devices]) * SECOND_US
        step_times_us, exit_times_us = [self._sample_entry_times_us(rng)], np.full(self.people, np.inf)
        for transition, step in enumerate(self.steps[1:]):
            previous_us, rates = step_times_us[-1], device_rates[device_indices, transition]
            if self.drop and self.drop.step == step:
                has_drop = np.array([self.drop.device in (None, device.name) for device in self.devices])
                is_affected = has_drop[device_indices] & (previous_us >= self.drop.day * DAY_US)
                rates = np.where(is_affected, rates * self.drop.factor, rates)
            duration_factors = rng.lognormal(0, self.wait_sigma, self.people)
            durations_us = median_durations_us[device_indices, transition] * duration_factors
            next_us = previous_us + _ceil_to_milliseconds(durations_us)
            advances = rng.random(self.people) < rates
            exits = ~advances & (rng.random(self.people) < self.exit_share) & (self.exit_state is not None)
            step_times_us.append(np.where(advances, next_us, np.inf))
            exit_times_us = np.minimum(exit_times_us, np.where(exits, next_us, np.inf))
        starts_anonymous = rng.random(self.people) < self.anonymous_share
        return _Population(device_indices, np.array(step_times_us), exit_times_us, starts_anonymous)

    def _sample_entry_times_us(self, rng: np.random.Generator) -> Floats:
        grid_us = np.linspace(0, self.days * DAY_US, int(self.days * _GRID_POINTS_PER_DAY) + 2)
        phase = (grid_us + to_microseconds(self.start) - _PEAK_HOUR * HOUR_US) * (2 * np.pi / DAY_US)
        # Inverse transform sampling of the intensity 1 + daily_rhythm * cos(phase).
        cumulative_intensity = phase + self.daily_rhythm * np.sin(phase)
        draws = np.sort(rng.uniform(cumulative_intensity[0], cumulative_intensity[-1], self.people))
        return _ceil_to_milliseconds(np.interp(draws, cumulative_intensity, grid_us))

    def _generate_state_events(self) -> list[pl.DataFrame]:
        state_times = list(zip(self.steps, self._population.step_times_us, strict=True))
        if self.exit_state is not None:
            state_times.append((self.exit_state, self._population.exit_times_us))
        return [
            _build_event_per_person("signup_state", times_us).with_columns(state=pl.lit(state))
            for state, times_us in state_times
        ]

    def _generate_identify_events(self) -> pl.DataFrame:
        population = self._population
        identified_us = np.where(population.starts_anonymous, population.step_times_us[1], np.inf)
        return _build_event_per_person("identify", identified_us).filter(_sends_identify(pl.col("person")))

    def _generate_clicks(self, rng: np.random.Generator) -> pl.DataFrame:
        step_times_us = self._population.step_times_us
        clicking_people = np.flatnonzero(rng.random(self.people) < self.clicking_share)
        person_indices = np.repeat(clicking_people, 1 + rng.poisson(_MEAN_EXTRA_CLICKS, len(clicking_people)))
        lead_times_us = _ceil_to_milliseconds(rng.exponential(_MEAN_CLICK_LEAD_TIME_US, len(person_indices)))
        ads, draws = pl.DataFrame([ad._asdict() for ad in self.ads]), rng.random(len(person_indices))
        default_ad_indices, converter_ad_indices = (
            np.searchsorted(weights.cum_sum() / weights.sum(), draws, "right").clip(max=ads.height - 1)
            for weights in (ads["share"], ads["share"] * ads["pull"])
        )
        converts = np.isfinite(step_times_us[-1, person_indices])
        clicked_ads = ads[np.where(converts, converter_ad_indices, default_ad_indices)]
        lead_times_us = _ceil_to_milliseconds(lead_times_us * clicked_ads["lead"].to_numpy())
        clicks = _build_events("ad_click", person_indices, step_times_us[0, person_indices] - lead_times_us)
        return clicks.hstack(clicked_ads.drop("share", "pull", "lead"))

    def _generate_purchases(self, rng: np.random.Generator) -> pl.DataFrame:
        purchases = _build_event_per_person(
            "purchase", self._population.step_times_us[-1] + _PURCHASE_DELAY_US
        )
        products = pl.DataFrame([product._asdict() for product in self.products]).drop("share")
        purchases = purchases.hstack(products[_sample_indices(self.products, purchases.height, rng)])
        return purchases.with_columns(order_id=self._format_ids("order", pl.col("person")))

    def _sample_arrival_order(self, times_us: Floats, rng: np.random.Generator) -> Array:
        """Return indices into `times_us` in arrival order. A duplicated event's index occurs twice."""
        event_count = len(times_us)
        duplicates = np.flatnonzero(rng.random(event_count) < self.duplicate_share)
        indices = np.concatenate([np.arange(event_count), duplicates])
        is_late = rng.random(len(indices)) < self.late_share
        is_late[event_count:] = True
        delays_us = is_late * rng.uniform(0, to_microseconds(self.lateness), len(indices))
        return indices.take(np.argsort(times_us[indices] + delays_us, kind="stable"))

    def _format_ids(self, prefix: str, indices: pl.Expr) -> pl.Expr:
        return pl.lit(f"{prefix}-{self.seed}-") + indices.cast(pl.String)

    def _to_datetimes(self, offsets_us: pl.Expr) -> pl.Expr:
        times_us = offsets_us.cast(pl.Int64, strict=False) + to_microseconds(self.start)
        return times_us.cast(pl.Datetime("us", "UTC"))

    def _get_device_names(self, device_indices: Array) -> pl.Series:
        return pl.Series("device", [device.name for device in self.devices]).gather(device_indices)


def encode_json_records(events: pl.DataFrame) -> pl.Series:
    """Return each row of `events` as a JSON object without its null fields.

    >>> encode_json_records(pl.DataFrame({"type": ["identify"], "state": [None], "user_id": [7]})).item()
    '{"type":"identify","user_id":7}'
    """
    # Quotes inside JSON strings are escaped, so the pattern cannot match within a value.
    records = pl.struct(pl.all()).struct.json_encode().str.replace_all(r',"\w+":null', "")
    return events.select(records.alias("record")).to_series()


def encode_json_lines(events: pl.DataFrame) -> bytes:
    """Return `events` as the content of a JSON Lines file."""
    content: bytes = (encode_json_records(events) + "\n").str.join("").cast(pl.Binary).item()
    return content


def _ceil_to_milliseconds(times_us: Floats) -> Floats:
    return np.ceil(times_us / 1_000) * 1_000


def _sends_identify(person_index: pl.Expr) -> pl.Expr:
    """Return whether a person links their ids with an identify event, instead of on their second step."""
    return person_index % 2 == 0


def _sample_indices(choices: tuple[Device | Product, ...], count: int, rng: np.random.Generator) -> Array:
    shares = np.array([choice.share for choice in choices])
    return rng.choice(len(choices), count, p=shares / shares.sum())


def _build_events(event_type: str, person_indices: Array, times_us: Floats) -> pl.DataFrame:
    return pl.DataFrame({"person": person_indices, "time_us": times_us}).with_columns(type=pl.lit(event_type))


def _build_event_per_person(event_type: str, times_us: Floats) -> pl.DataFrame:
    """Return an event for each person whose entry in `times_us` is finite."""
    person_indices = np.flatnonzero(np.isfinite(times_us))
    return _build_events(event_type, person_indices, times_us[person_indices])
