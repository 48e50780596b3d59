"""The benchmark workloads. Each is a deterministic function of the event count."""

from collections import Counter
from datetime import UTC, datetime
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.peers.job import STEPS, build_conversion_key
from stream.traffic import Traffic, encode_json_records

_MIN_EVENTS_PER_PERSON = 2.8
_SEED = 0
# The traffic is shorter than the window, so no journey times out.
_ORDERED_TRAFFIC = {"days": 28, "anonymous_share": 0, "late_share": 0, "duplicate_share": 0}
SETTINGS = {"by": ["device"]}


class JobResult(NamedTuple):
    # By (funnel, source, target).
    transitions: dict[tuple[str, str | None, str], int]
    # Clicks by ad, and conversions by `build_conversion_key`.
    ads: dict[str, int]


class Workload(NamedTuple):
    events: pl.DataFrame
    # Set only for ordered traffic, because the peers' job supports no other.
    expected_result: JobResult | None = None
    settings: dict = SETTINGS
    malformed_share: float = 0

    def encode_records(self):
        """Return the events as JSON. A malformed one is truncated, is not JSON, or has an invalid time or type."""
        records = encode_json_records(self.events)
        if not self.malformed_share:
            return records
        record = pl.col(records.name)
        corruptions = (
            record.str.head(100),
            pl.lit("<html><body>502 Bad Gateway</body></html>"),
            record.str.replace(r'"timestamp":"[^"]*"', '"timestamp":"yesterday"'),
            record.str.replace(r'"type":"[^"]*"', '"type":"unheard_of"'),
        )
        draws = pl.lit(_create_rng().random(len(records)) / self.malformed_share * len(corruptions)).floor()
        corrupted = (pl.when(draws == index).then(corruption) for index, corruption in enumerate(corruptions))
        return records.to_frame().select(pl.coalesce(*corrupted, record)).to_series()


def generate_usual(event_count):
    """Return identified people's events, in order and without duplicates."""
    events = _generate_events(event_count)
    return Workload(events, _compute_expected_result(events))


def generate_anonymous(event_count):
    """Return traffic in which every person has only an anonymous id until their second step."""
    return Workload(_generate_events(event_count, anonymous_share=1))


def generate_long_histories(event_count):
    """Return about 1,000 events per person over a year, so that journeys also time out and restart."""
    events = _generate_events(event_count, days=365, start=datetime(2025, 1, 1, tzinfo=UTC))
    person_count = max(event_count // 1_000, 1)
    return Workload(events.with_columns(user_id=_format_user_id(_parse_person_index() % person_count)))


def generate_hot_users(event_count):
    """Return traffic in which four people send a fifth of the events."""
    hot_user_id = pl.when(_parse_person_index() % 5 == 0).then(_format_user_id(_parse_person_index() % 20))
    return Workload(_generate_events(event_count).with_columns(user_id=hot_user_id.otherwise("user_id")))


def generate_shuffled(event_count):
    return Workload(_generate_events(event_count)[_create_rng().permutation(event_count)])


def generate_duplicates(event_count):
    """Return traffic in which a tenth of the records duplicate one from the previous six hours."""
    return Workload(_generate_events(event_count, duplicate_share=1 / 9))


def generate_malformed(event_count):
    return Workload(_generate_events(event_count), malformed_share=0.05)


def generate_large_events(event_count):
    """Return 2 KB records with 45 extra properties. There are a fifth of `event_count`, to bound the total size."""
    event_count, rng = event_count // 5, _create_rng()
    values = pl.Series([rng.bytes(12).hex() for _ in range(10_000)])
    properties = {
        f"property_{index:02}": values.gather(rng.integers(len(values), size=event_count))
        for index in range(45)
    }
    return Workload(_generate_events(event_count).with_columns(**properties))


def generate_many_ads(event_count):
    ad_indexes = pl.lit(_create_rng().integers(100_000, size=event_count))
    ad = pl.when(pl.col("ad").is_not_null()).then(pl.format("ad-{}", ad_indexes))
    return Workload(_generate_events(event_count).with_columns(ad=ad))


def generate_ten_funnels(event_count):
    """Return a workload with the signup funnel, and nine funnels of two or three of its steps."""
    subsequences = [*combinations(STEPS, 3), *combinations(STEPS, 2)][:9]
    funnels = [{"name": "-".join(steps), "steps": steps} for steps in (STEPS, *subsequences)]
    return Workload(_generate_events(event_count), settings=SETTINGS | {"funnels": funnels})


WORKLOADS = {
    "usual": generate_usual,
    "anonymous": generate_anonymous,
    "long-histories": generate_long_histories,
    "hot-users": generate_hot_users,
    "shuffled": generate_shuffled,
    "duplicates": generate_duplicates,
    "malformed": generate_malformed,
    "large-events": generate_large_events,
    "many-ads": generate_many_ads,
    "ten-funnels": generate_ten_funnels,
}


def _generate_events(event_count, **overrides):
    person_count = int(event_count / _MIN_EVENTS_PER_PERSON) + 100
    traffic = Traffic(people=person_count, seed=_SEED, **_ORDERED_TRAFFIC | overrides)
    # Real events have fields that no aggregate uses. These increase a record to about 210 bytes.
    return (
        traffic.events().head(event_count).with_columns(country=pl.lit("NZ"), page=pl.lit("/pricing/teams"))
    )


def _create_rng():
    return np.random.default_rng(_SEED)


def _parse_person_index():
    return pl.col("user_id").str.strip_prefix(f"user-{_SEED}-").cast(pl.Int64)


def _format_user_id(person_index):
    return pl.format(f"user-{_SEED}-{{}}", person_index)


def _compute_expected_result(events):
    """Return the result for ordered `events`, in which every state is a transition and no click follows a purchase."""
    state_counts = Counter(dict(events["state"].value_counts().rows()))
    transitions = {
        ("signup", source, target): state_counts[target] for source, target in pairwise((None, *STEPS))
    }
    clicks = events.filter(type="ad_click")
    last_clicks = clicks.group_by("user_id").agg(pl.col("ad").last())
    credited = events.filter(type="purchase").select("user_id", "product").join(last_clicks, on="user_id")
    ads = dict(clicks.group_by("ad").len().rows())
    for ad, product, conversions in credited.group_by("ad", "product").len().rows():
        ads[build_conversion_key(ad, product)] = conversions
    return JobResult(transitions, ads)
